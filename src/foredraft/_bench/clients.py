"""Clients that time the answer to a prompt, from this engine or an OpenAI-compatible server."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, Protocol

import httpx

from foredraft._api.llm import LLM
from foredraft._api.prompt_record import PromptRecord
from foredraft._types.errors import ForedraftError
from foredraft._types.options import SamplingParams
from foredraft._types.results import Stats


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: int
    stats: Stats  # For a peer, only the two times are set.
    rounds: tuple[int, ...] = ()  # The number of tokens from each round. Empty for a peer.
    prompt_token_ids: Sequence[int] = ()  # Empty for a peer.


class BenchClient(Protocol):
    def answer(self, prompt: PromptRecord, params: SamplingParams) -> Answer: ...


@dataclass(frozen=True)
class LocalClient:
    llm: LLM
    raw: bool
    temperature: float | None = None  # If set, it overrides the shared temperature.

    def answer(self, prompt: PromptRecord, params: SamplingParams) -> Answer:
        if self.temperature is not None:
            params = replace(params, temperature=self.temperature)
        # The answer is streamed, so that it bears the same overhead as a peer's.
        pieces = list(prompt.stream(self.llm, params, raw=self.raw))
        completion, rounds = pieces[-1].completion, tuple(len(p.token_ids) for p in pieces[1:])
        assert completion
        tokens, prompt_ids = len(completion.token_ids), completion.prompt_token_ids
        return Answer(completion.text, tokens, completion.stats, rounds, prompt_ids)


class PeerClient:
    def __init__(self, url: str, model: str, extra_body: Mapping[str, Any], raw: bool) -> None:
        self._raw = raw
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._extra_body = extra_body
        # Each request gets a new connection, because llama.cpp closes one after a stream without
        # saying so.
        self._client = httpx.Client(
            timeout=httpx.Timeout(600, connect=5), headers={"Connection": "close"}, trust_env=False
        )
        try:
            listing = self._client.get(f"{self._url}/models")
            served = [each["id"] for each in listing.json()["data"]] if listing.is_success else []
        except _PEER_ERRORS as error:
            self.close()
            raise self._failure(error) from None
        self._model = model if model in served or not served else served[0]

    def close(self) -> None:
        self._client.close()

    def answer(self, prompt: PromptRecord, params: SamplingParams) -> Answer:
        began = perf_counter()
        texts, first, last, tokens = [], None, began, None
        try:
            for chunk in self._chunks(prompt, params):
                for choice in chunk.get("choices") or []:
                    last = perf_counter()
                    delta = choice.get("delta") or {}
                    if text := choice.get("text") or delta.get("content"):
                        texts.append(text)
                    # The usage counts a thought's tokens, so decoding begins with the thought.
                    if text or delta.get("reasoning_content") or delta.get("reasoning"):
                        first = first or last
                if chunk.get("usage"):
                    tokens = int(chunk["usage"]["completion_tokens"])
            if tokens is None:
                raise ValueError("its stream has no usage, so its tokens cannot be counted")
            first = first or last
            stats = Stats(prefill_seconds=first - began, decode_seconds=last - first)
            return Answer("".join(texts), tokens, stats)
        except _PEER_ERRORS as error:
            raise self._failure(error) from None

    def _chunks(self, prompt: PromptRecord, params: SamplingParams) -> Iterator[Any]:
        body = {
            "model": self._model,
            **({"prompt": prompt.content} if self._raw else {"messages": prompt.messages}),
            "stream": True,
            "stream_options": {"include_usage": True},
            "max_tokens": params.max_tokens,
            "temperature": params.temperature,
            "seed": params.seed,
            **self._extra_body,
        }
        route = "completions" if self._raw else "chat/completions"
        with self._client.stream("POST", f"{self._url}/{route}", json=body) as response:
            if not response.is_success:
                raise ValueError(f"status {response.status_code}: {response.read()[:200]!r}")
            for line in response.iter_lines():
                if line.startswith("data:") and (data := line[5:].strip()) != "[DONE]":
                    chunk = json.loads(data)
                    if "error" in chunk:
                        raise ValueError(repr(chunk["error"]))
                    yield chunk

    def _failure(self, error: Exception) -> ForedraftError:
        return ForedraftError(
            f"the peer at {self._url} failed ({error}); is an OpenAI-compatible server there?"
        )


_PEER_ERRORS = (
    httpx.HTTPError,
    httpx.InvalidURL,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
)
