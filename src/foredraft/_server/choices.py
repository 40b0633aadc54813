"""Writes the responses of /v1/chat/completions and /v1/completions, which are lists of choices."""

import time
from collections.abc import Sequence

from foredraft._server.active_request import ActiveRequest
from foredraft._server.errors import ApiError, Json
from foredraft._server.protocol import GenerationRequest, StreamOptions, new_id
from foredraft._server.request_body import parse_fields
from foredraft._server.writer import ParsedRequest, event
from foredraft._types.results import Completion, Piece


def parse_request(kind: type[GenerationRequest], fields: Json, model: str) -> ParsedRequest:
    body = parse_fields(fields, kind)
    return ParsedRequest(body, ChoicesWriter(body, model))


class ChoicesWriter:
    def __init__(self, body: GenerationRequest, model: str) -> None:
        self._options = body.stream_options or StreamOptions()
        self._has_prediction = body.has_prediction
        self._common_fields = {
            "id": new_id(f"{body.ID_PREFIX}-"),
            "object": body.CHUNK_OBJECT if body.stream else body.OBJECT,
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, active: ActiveRequest, completions: Sequence[Completion]) -> Json:
        choices = [
            {"index": index, **choice.full(completions[index])}
            for index, choice in enumerate(active.choices)
        ]
        return {**self._common_fields, "choices": choices, "usage": self._usage(active)}

    def begin(self, active: ActiveRequest) -> bytes:
        return b""

    def write(self, active: ActiveRequest, index: int, piece: Piece) -> bytes:
        usage: Json = {"usage": None} if self._options.include_usage else {}
        if self._options.continuous_usage_stats:
            usage = {"usage": self._usage(active)}
        return b"".join(
            event({**self._common_fields, "choices": [{"index": index, **delta}], **usage})
            for delta in active.choices[index].deltas(piece)
        )

    def end(self, active: ActiveRequest) -> bytes:
        last = {**self._common_fields, "choices": [], "usage": self._usage(active)}
        return (event(last) if self._options.include_usage else b"") + b"data: [DONE]\n\n"

    def fail(self, error: ApiError) -> bytes:
        return event(error.body)

    def _usage(self, active: ActiveRequest) -> Json:
        counts = active.usage()
        usage: Json = {
            "prompt_tokens": counts.prompt,
            "completion_tokens": counts.generated,
            "total_tokens": counts.prompt + counts.generated,
            "prompt_tokens_details": {"cached_tokens": counts.cached},
        }
        details = {"reasoning_tokens": counts.reasoning} if counts.reasoning else {}
        if self._has_prediction:
            details["accepted_prediction_tokens"] = counts.accepted_prediction
            details["rejected_prediction_tokens"] = counts.rejected_prediction
        return usage | ({"completion_tokens_details": details} if details else {})
