"""Checks a prompt and its parameters against a model, and settles every default."""

import secrets
from dataclasses import dataclass

from foredraft._core.records import Sampling
from foredraft._errors import OptionError
from foredraft._options import SamplingParams

_BANNED = -3.4e38  # A bias below this is -inf in single precision.
_CHECKPOINT_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    sampling: Sampling
    max_tokens: int
    min_tokens: int
    stop_strings: tuple[str, ...]
    stop_tokens: frozenset[int]
    logprobs: int | None
    prompt_logprobs: int | None


@dataclass(frozen=True)
class RequestMaker:
    vocabulary: int
    max_context: int
    end_tokens: frozenset[int]
    special_tokens: dict[str, int]
    defaults: SamplingParams

    def make(self, prompt: list[int], params: SamplingParams) -> Request:
        self._check(prompt, params)
        stop_strings = tuple(params.stop or ())
        stop_tokens = frozenset(params.stop_token_ids or ())
        # Special tokens never reach the text, so as stop strings they must be matched by id.
        stop_tokens |= {id_ for text, id_ in self.special_tokens.items() if text in stop_strings}
        if not params.ignore_eos:
            stop_tokens |= self.end_tokens
        room = self.max_context - len(prompt)
        return Request(
            prompt=prompt,
            sampling=self._sampling(len(prompt), params, stop_tokens, min(params.min_tokens, room)),
            max_tokens=min(params.max_tokens or room, room),
            min_tokens=params.min_tokens,
            stop_strings=stop_strings,
            stop_tokens=stop_tokens,
            logprobs=params.logprobs,
            prompt_logprobs=params.prompt_logprobs,
        )

    def _check(self, prompt: list[int], params: SamplingParams) -> None:
        if not prompt:
            raise OptionError("the prompt is empty")
        if len(prompt) >= self.max_context:
            raise OptionError(
                f"the prompt has {len(prompt)} tokens, which leaves no room in a context of "
                f"{self.max_context}; shorten it, or raise max_context and kv_cache_tokens if the "
                "model allows"
            )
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
        bias = params.logit_bias or {}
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
