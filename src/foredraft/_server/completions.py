"""The request and the response format of /v1/completions."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from msgspec import Meta

from foredraft._engine.request import EngineRequest
from foredraft._runtime.service import EncodedPrompt
from foredraft._server import limits
from foredraft._server.errors import ApiError, Json
from foredraft._server.logprobs import (
    TokenToBytes,
    TopLogprobs,
    bytes_per_token,
    encoded,
    finite,
    token_text,
)
from foredraft._server.protocol import GenerationRequest, Preparation
from foredraft._text.infill import infill_end_tokens, infill_prompt
from foredraft._types.options import Count
from foredraft._types.results import Completion, Piece, TokenLogprob

_LOGPROB_BYTES = 170  # The memory of one logprob, in the engine's records and as JSON.


class CompletionRequest(GenerationRequest, kw_only=True):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    prompt: str | Annotated[list[str | Count | list[Count]], Meta(min_length=1)]
    suffix: str | None = None
    max_tokens: Annotated[int, Meta(ge=-1, lt=2**31)] = 16  # -1 sets no limit.
    logprobs: TopLogprobs | None = None
    echo: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.prompt, list) and len(set(map(type, self.prompt))) > 1:
            message = "prompt must hold strings, token ids or lists of token ids, and not a mixture"
            raise ApiError(400, message, param="prompt")
        if self.suffix and (self.echo or not isinstance(self._prompts[0], str)):
            raise ApiError(400, "suffix needs a prompt of text, and no echo", param="suffix")
        if self.max_tokens == -1:
            self.max_tokens = 2**31 - 1
        if self.choice_count > limits.CHOICES:
            message = f"prompts times n is {self.choice_count}, over the limit of {limits.CHOICES}"
            raise ApiError(400, message, param="prompt")

    @property
    def choice_count(self) -> int:
        return len(self._prompts) * self.n

    @property
    def has_logprobs(self) -> bool:
        return self.logprobs is not None

    @property
    def repeated_bytes(self) -> int:
        return len(self.suffix or "") * (len(self._prompts) - 1)

    @property
    def _prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    def encode(self, preparation: Preparation) -> list[EncodedPrompt]:
        prompts, service = self._prompts, preparation.service
        if not isinstance(prompts[0], str):
            return list(map(EncodedPrompt, prompts))

        def encode(text: str) -> EncodedPrompt:
            if self.suffix:
                text = infill_prompt(service.tokenizer, text, self.suffix)
            return EncodedPrompt(preparation.claimed(service.encode(text, preparation.abandoned)))

        # The longest goes first, so that one that is too long is refused before more is spent.
        ids = {text: encode(text) for text in sorted(dict.fromkeys(prompts), key=len, reverse=True)}
        return [ids[text] for text in prompts]

    def choices(
        self, preparation: Preparation, prompts: list[EncodedPrompt]
    ) -> list["TextChoiceFormatter"]:
        service = preparation.service
        ends = infill_end_tokens(service.tokenizer) if self.suffix and not self.ignore_eos else []
        params = self.params(
            service,
            stop_token_ids=[*(self.stop_token_ids or ()), *ends],
            max_tokens=max(self.max_tokens, 1),
            logprobs=self.logprobs,
            prompt_logprobs=self.logprobs if self.echo else None,
        )
        to_bytes = None if self.logprobs is None else service.inputs.token_to_bytes()
        choices = []
        for given, (prompt, _) in zip(self._prompts, prompts, strict=True):
            request = service.inputs.make(prompt, params, None, preparation.abandoned)
            # SamplingParams refuses max_tokens=0, which this route allows for scoring a prompt.
            request = replace(request, max_tokens=min(request.max_tokens, self.max_tokens))
            text = given
            if not isinstance(given, str):
                # Only echo and the logprobs' offsets need the prompt's text.
                text = service.tokenizer.decode(prompt) if self.echo or to_bytes else ""
                preparation.claim.grow(sys.getsizeof(text))
            choices += [
                TextChoiceFormatter(each, text, self.echo, to_bytes)
                for each in request.choices(self.n)
            ]
        return choices


class TextChoiceFormatter:
    def __init__(
        self, request: EngineRequest, prompt: str, echo: bool, to_bytes: TokenToBytes | None
    ) -> None:
        self.request = request
        self.token_bytes = bytes_per_token(request.logprobs, _LOGPROB_BYTES)
        self.echo_bytes = 3 * sys.getsizeof(prompt) if echo else 0
        if request.prompt_logprobs is not None:
            self.echo_bytes += self.token_bytes * len(request.prompt)
        self._to_bytes = to_bytes
        self._echo = prompt if echo else ""
        self._prompt = prompt
        self._offset = len(prompt)

    def deltas(self, piece: Piece) -> list[Json]:
        delta = self._format(piece, piece.completion)
        return [delta] if delta["text"] or delta["logprobs"] or piece.completion else []

    def full(self, completion: Completion) -> Json:
        return self._format(completion, completion)

    def _format(self, output: Piece | Completion, completion: Completion | None) -> Json:
        text, self._echo = self._echo + output.text, ""
        return {
            "text": text,
            "logprobs": self._logprobs(output, self._to_bytes) if self._to_bytes else None,
            "finish_reason": completion.finish_reason if completion else None,
        }

    def _logprobs(self, output: Piece | Completion, to_bytes: TokenToBytes) -> Json:
        """Includes a final stop token, because evaluation tools always drop the last token."""
        prompt = self.request.prompt if output.prompt_logprobs else []
        positions = [*(output.prompt_logprobs or []), *(output.logprobs or [])]
        offsets = _offsets_in(self._prompt, [to_bytes(token) for token in prompt])
        for token in output.token_ids:
            offsets.append(self._offset)
            self._offset += _character_count(to_bytes(token))
        return {
            "tokens": [token_text(to_bytes(token)) for token in [*prompt, *output.token_ids]],
            "token_logprobs": [finite(each.logprob) if each else None for each in positions],
            "top_logprobs": [each and encoded(_top_logprobs(each, to_bytes)) for each in positions],
            "text_offset": offsets,
        }


def _top_logprobs(position: TokenLogprob, to_bytes: TokenToBytes) -> dict[str, float]:
    """Returns the top logprobs and the chosen token's, by the tokens' text.

    If several tokens have the same text, the likeliest one is kept.
    """
    alternatives: dict[str, float] = {}
    for token, logprob in [*position.top.items(), (position.token_id, position.logprob)]:
        alternatives.setdefault(token_text(to_bytes(token)), finite(logprob))
    return alternatives


def _offsets_in(text: str, tokens: Sequence[bytes]) -> list[int]:
    """Returns each token's offset in `text`, in characters.

    A token that is not in the text, such as BOS, has no width.
    """
    data, at, characters, offsets = text.encode(), 0, 0, []
    for token_bytes in tokens:
        offsets.append(characters)
        # Some tokenizers put a space before the first token.
        for form in (token_bytes, token_bytes.removeprefix(b" ")):
            if data.startswith(form, at):
                at, characters = at + len(form), characters + _character_count(form)
                break
    return offsets


def _character_count(data: bytes) -> int:
    """Counts the characters that begin in these bytes of UTF-8."""
    return sum(byte & 0xC0 != 0x80 for byte in data)
