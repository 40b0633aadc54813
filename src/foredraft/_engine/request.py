"""Checks a prompt and its parameters against a model, and fills in every default."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from threading import Event

from msgspec import structs

from foredraft._core.records import Grammar, Sampling
from foredraft._text import lark
from foredraft._text.calls import CallReader
from foredraft._text.grammar.compiler import CompiledGrammar, GrammarCompiler
from foredraft._text.prompt_encoder import too_long
from foredraft._text.tokenizer import Tokenizer
from foredraft._text.tools import ToolSet
from foredraft._types.errors import OptionError
from foredraft._types.options import SamplingParams

_BANNED = -3.4e38  # A bias below this is -inf in single precision.
_CHECKPOINT_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_SEED_STRIDE = 0xD1342543DE82EF95  # So large that a choice's seed will not meet a user's next one.


@dataclass(frozen=True)
class EngineRequest:
    prompt: list[int]
    sampling: Sampling
    max_tokens: int
    min_tokens: int
    stop_strings: tuple[str, ...]
    stop_tokens: frozenset[int]
    logprobs: int | None
    prompt_logprobs: int | None
    grammar: CompiledGrammar | None = None
    call_reader: Callable[[], CallReader] | None = None
    call_tags: frozenset[int] = frozenset()  # Special tokens that the call reader must still see.
    prediction: tuple[int, ...] = ()

    def choices(self, count: int) -> list["EngineRequest"]:
        """This request and `count` - 1 copies, each with a seed of its own."""
        seeds = [(self.sampling.seed + index * _SEED_STRIDE) % 2**64 for index in range(count)]
        return [replace(self, sampling=structs.replace(self.sampling, seed=s)) for s in seeds]


@dataclass(frozen=True)
class InputProcessor:
    tokenizer: Tokenizer
    grammars: GrammarCompiler
    vocabulary: int
    max_context: int
    end_tokens: frozenset[int]
    defaults: SamplingParams
    on_seed: Callable[[], None]  # Called for each request that sets a seed.

    def make(
        self,
        prompt: list[int],
        params: SamplingParams,
        tool_set: ToolSet | None = None,
        abandoned: Event | None = None,
        prediction: Sequence[int] = (),
    ) -> EngineRequest:
        """Waits for any grammar to compile. Once `abandoned` is set, it stops and raises.

        The caller tokenizes the prediction, as it does the prompt.
        """
        self._check(prompt, params)
        if params.seed is not None:
            self.on_seed()
        stop_strings = tuple(params.stop or ())
        stop_tokens = frozenset(params.stop_token_ids or ())
        # Special tokens never reach the text, so as stop strings they must be matched by id.
        special_tokens = self.tokenizer.special_tokens
        stop_tokens |= {special_tokens[text] for text in stop_strings if text in special_tokens}
        if not params.ignore_eos:
            stop_tokens |= self.end_tokens
        room = self.max_context - len(prompt)
        request = EngineRequest(
            prompt=prompt,
            sampling=self._sampling(len(prompt), params, stop_tokens, min(params.min_tokens, room)),
            max_tokens=min(params.max_tokens or room, room),
            min_tokens=params.min_tokens,
            stop_strings=stop_strings,
            stop_tokens=stop_tokens,
            logprobs=params.logprobs,
            prompt_logprobs=params.prompt_logprobs,
            # A tokenizer may have added tokens that the model lacks.
            prediction=tuple(token for token in prediction if token < self.vocabulary),
        )
        answer = lark.answer_rule(params)
        constrain = partial(self._constrained, request, params, abandoned)
        if tool_set:
            return self._with_tools(constrain, params, answer, tool_set)
        return constrain(f"start: {answer}") if answer else request

    def token_to_bytes(self) -> Callable[[int], bytes]:
        """Returns a function from a token id to its bytes."""
        table = self.grammars.vocabulary(self._grammar_ends).token_bytes
        return lambda token: table[token] if token < len(table) else b""

    @cached_property
    def _grammar_ends(self) -> tuple[int, ...]:
        size = min(self.tokenizer.size, self.vocabulary)
        return tuple(sorted(token for token in self.end_tokens if token < size))

    def _with_tools(
        self,
        constrain: Callable[[str], EngineRequest],
        params: SamplingParams,
        answer: str | None,
        tool_set: ToolSet,
    ) -> EngineRequest:
        form, tokenizer = self.tokenizer.template.call_format, self.tokenizer
        if tool_set.callable and answer and (params.regex is not None or form.stands_alone):
            name = "json_schema" if params.regex is None else "regex"
            raise OptionError(f"with {name}, this model's calls cannot be told from its answers")
        matched_by_id = self.grammars.vocabulary(self._grammar_ends).matched_by_id
        whole_tokens = {
            text: token
            for text, token in tokenizer.added_tokens.items()
            if token in matched_by_id and token not in self.end_tokens
            if text in form.tags or text not in tokenizer.special_tokens
        }
        rules = lark.with_calls(answer, tool_set, form, whole_tokens)
        try:
            request = constrain(rules)
        except OptionError:
            looser = lark.with_calls(answer, tool_set.loosened(), form, whole_tokens)
            if looser == rules:
                raise
            request = constrain(looser)
        if not tool_set.callable:
            return request
        after_prose = lark.prose_may_lead(answer, tool_set, form)
        return replace(
            request,
            call_reader=partial(CallReader, form, after_prose=after_prose),
            call_tags=frozenset(whole_tokens[tag] for tag in form.tags if tag in whole_tokens),
        )

    def _constrained(
        self, request: EngineRequest, params: SamplingParams, abandoned: Event | None, rules: str
    ) -> EngineRequest:
        if params.ignore_eos:
            raise OptionError(
                "ignore_eos cannot go with a schema, a regex or tools, which must end"
            )
        if not self._grammar_ends:
            raise OptionError(
                "a schema, a regex or tools need an end token, and the model has none"
            )
        grammar = Grammar(rules, self._grammar_ends)
        sampling = structs.replace(request.sampling, grammar=grammar)
        return replace(
            request, sampling=sampling, grammar=self.grammars.compile(grammar, abandoned)
        )

    def _check(self, prompt: list[int], params: SamplingParams) -> None:
        if not prompt:
            raise OptionError("the prompt is empty")
        if len(prompt) >= self.max_context:
            raise too_long(f"{len(prompt)} tokens", self.max_context)
        for name, tokens in (
            ("the prompt", prompt),
            ("logit_bias", params.logit_bias),
            ("stop_token_ids", params.stop_token_ids),
        ):
            if tokens and max(tokens) >= self.vocabulary:
                raise OptionError(
                    f"{name} has the token id {max(tokens)}, "
                    f"but the model's ids end at {self.vocabulary - 1}"
                )

    def _sampling(
        self, prompt_length: int, params: SamplingParams, stops: frozenset[int], min_tokens: int
    ) -> Sampling:
        bias = {**(self.defaults.logit_bias or {}), **(params.logit_bias or {})}
        withheld = {token for token in stops if min_tokens and token < self.vocabulary}
        if len(withheld | {token for token in bias if bias[token] < _BANNED}) == self.vocabulary:
            raise OptionError("logit_bias and min_tokens leave no token to choose")
        chosen = {
            name: value
            for source in (self.defaults, params)
            for name in _CHECKPOINT_DEFAULTS
            if (value := getattr(source, name)) is not None
        }
        return Sampling(
            vocabulary=self.vocabulary,
            prompt_length=prompt_length,
            seed=secrets.randbits(64) if params.seed is None else params.seed % 2**64,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            bias=tuple(bias.items()),
            withheld=tuple(sorted(withheld)),
            withheld_until=prompt_length + min_tokens,
            **chosen,
        )
