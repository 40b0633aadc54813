"""Checks a prompt and its parameters against a model, and fills in every default."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from threading import Event

from msgspec import structs

from foredraft._core.records import Sampling
from foredraft._text.chat.renderer import ChatRenderer, ReplyContext
from foredraft._text.prompt_encoder import too_long
from foredraft._text.reply.rules import ReplyCompiler, ReplyRules
from foredraft._text.tokenizer import Tokenizer
from foredraft._types.errors import OptionError
from foredraft._types.options import SamplingParams

_BANNED = -3.4e38  # A bias below this is -inf in single precision.
_CHECKPOINT_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_RAW_ENDING = 16  # This many tokens hold any tags that a raw prompt ends with.
_SEED_STRIDE = 0xD1342543DE82EF95  # So large that a choice's seed will not meet a user's next one.


@dataclass(frozen=True)
class EngineRequest:
    prompt: list[int]
    sampling: Sampling
    max_tokens: int
    min_tokens: int
    stop_tokens: frozenset[int]
    logprobs: int | None
    prompt_logprobs: int | None
    reply: ReplyRules
    prediction: tuple[int, ...] = ()

    def choices(self, count: int) -> list["EngineRequest"]:
        """This request and `count` - 1 copies, each with a seed of its own."""
        seeds = [(self.sampling.seed + index * _SEED_STRIDE) % 2**64 for index in range(count)]
        return [replace(self, sampling=structs.replace(self.sampling, seed=s)) for s in seeds]


@dataclass(frozen=True)
class InputProcessor:
    tokenizer: Tokenizer
    renderer: ChatRenderer
    replies: ReplyCompiler
    vocabulary: int
    max_context: int
    end_tokens: frozenset[int]
    defaults: SamplingParams
    on_seed: Callable[[], None]  # Called for each request that sets a seed.

    def make(
        self,
        prompt: list[int],
        params: SamplingParams,
        context: ReplyContext | None = None,
        abandoned: Event | None = None,
        prediction: Sequence[int] = (),
    ) -> EngineRequest:
        """Waits for any grammar to compile. Once `abandoned` is set, it stops and raises.

        A raw prompt has no `context`. The caller tokenizes the prediction, as it does the prompt.
        """
        self._check(prompt, params)
        if params.seed is not None:
            self.on_seed()
        stop_tokens = frozenset(params.stop_token_ids or ())
        # Special tokens never reach the text, so as stop strings they must be matched by id.
        special_tokens = self.tokenizer.special_tokens
        stop_tokens |= {special_tokens[s] for s in params.stop or () if s in special_tokens}
        if not params.ignore_eos:
            stop_tokens |= self.end_tokens
        room = self.max_context - len(prompt)
        sampling = self._sampling(len(prompt), params, stop_tokens, min(params.min_tokens, room))
        reply = self.replies.compile(
            params, context or self._raw_context(prompt, params), abandoned
        )
        # A worker cannot tell where a thought ends, so it then drafts without the grammar.
        if reply.grammar and not reply.thought:
            sampling = structs.replace(sampling, grammar=reply.grammar.grammar)
        return EngineRequest(
            prompt=prompt,
            sampling=sampling,
            max_tokens=min(params.max_tokens or room, room),
            min_tokens=params.min_tokens,
            stop_tokens=stop_tokens,
            logprobs=params.logprobs,
            prompt_logprobs=params.prompt_logprobs,
            reply=reply,
            # A tokenizer may have added tokens that the model lacks.
            prediction=tuple(token for token in prediction if token < self.vocabulary),
        )

    def token_to_bytes(self) -> Callable[[int], bytes]:
        """Returns a function from a token id to its bytes."""
        table = self.replies.grammars.vocabulary(self.replies.grammar_ends).token_bytes
        return lambda token: table[token] if token < len(table) else b""

    def _raw_context(self, prompt: list[int], params: SamplingParams) -> ReplyContext:
        """What follows a raw prompt is plain text, unless the request speaks of a thought."""
        if params.max_reasoning_tokens is None:
            return ReplyContext()
        ending = self.tokenizer.decode(prompt[-_RAW_ENDING:], with_special=True)
        return self.renderer.raw_context(ending)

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
