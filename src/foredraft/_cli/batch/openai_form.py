"""Answers a record in the form of OpenAI's Batch API, with the server's own code for its route."""

import asyncio
import sys
import threading
from functools import partial
from typing import Any

import msgspec

from foredraft._api.prompt_record import PromptRecord
from foredraft._cli.batch.answers import Defaults, has_system_message
from foredraft._runtime.service import Service
from foredraft._server import choices
from foredraft._server.active_request import ActiveRequest
from foredraft._server.chat import ChatCompletionRequest
from foredraft._server.completions import CompletionRequest
from foredraft._server.errors import ApiError, Json
from foredraft._server.memory import RequestMemory
from foredraft._server.protocol import Preparation, new_id
from foredraft._server.response import Parser
from foredraft._server.responses import request as responses
from foredraft._server.writer import ParsedRequest
from foredraft._types.errors import OptionError
from foredraft._types.results import Completion
from foredraft._types.validation import json_object

_CHAT, _COMPLETIONS, _RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
_PARSERS: dict[str, Parser] = {
    _CHAT: partial(choices.parse_request, ChatCompletionRequest),
    _COMPLETIONS: partial(choices.parse_request, CompletionRequest),
    _RESPONSES: responses.parse_request,
}


def answer_request(
    service: Service, record: PromptRecord, defaults: Defaults
) -> tuple[Json, list[Completion]]:
    url = record.fields.get("url", _CHAT)
    if url not in list(_PARSERS):
        raise OptionError(f"url must be one of {', '.join(_PARSERS)}")
    misplaced = list(record.settings())
    if record.system:
        misplaced.append("system")
    if misplaced:
        raise OptionError(f"{misplaced[0]} belongs in the request's body")
    try:
        parsed = _PARSERS[url](_body(url, record, defaults), service.name)
        body, completions = asyncio.run(_respond(service, parsed))
    except ApiError as error:
        raise OptionError(str(error)) from None
    response = {"status_code": 200, "request_id": new_id("req_"), "body": body}
    first = completions[0]
    fields = {"text": first.text, "finish_reason": first.finish_reason}
    return fields | {"response": response, "error": None}, completions


def _body(url: str, record: PromptRecord, defaults: Defaults) -> Json:
    """The flags fill in what the body leaves out. The route refuses any that it cannot obey."""
    # The file names another service's model, and a line cannot be streamed.
    unused = ("model", "stream", "stream_options")
    own = {k: v for k, v in record.fields["body"].items() if v is not None and k not in unused}
    flags: Json = defaults.sampling | {"reasoning_effort": defaults.reasoning_effort}
    if defaults.raw and url != _COMPLETIONS:
        raise OptionError(f"--raw cannot go with a request for {url}")
    flags.pop("prediction", None)  # It changes only the speed, and not every route has it.
    is_strict = flags.pop("strict_schema", True)
    if own.keys() & {"regex", "response_format", "text"}:  # An answer can have only one rule.
        flags |= {"regex": None, "json_schema": None}
    if url == _CHAT and (top := flags.pop("logprobs", None)) is not None and "logprobs" not in own:
        flags |= {"logprobs": True, "top_logprobs": top}
    if schema := flags.pop("json_schema", None):
        named = {
            "name": "answer",
            "schema": json_object("json_schema", schema),
            "strict": is_strict,
        }
        if url == _RESPONSES:
            flags["text"] = {"format": {"type": "json_schema", **named}}
        else:
            flags["response_format"] = {"type": "json_schema", "json_schema": named}
    if url == _RESPONSES:
        flags["max_output_tokens"] = flags.pop("max_tokens", None)
        flags["reasoning"] = {"effort": flags.pop("reasoning_effort")}
        if not has_system_message(_listed(own.get("input"))):
            flags["instructions"] = defaults.system
    elif defaults.system and url == _COMPLETIONS:
        raise OptionError(f"--system cannot go with a request for {url}")
    elif defaults.system and not has_system_message(messages := _listed(own.get("messages"))):
        own["messages"] = [{"role": "system", "content": defaults.system}, *messages]
    return flags | own


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


async def _respond(service: Service, parsed: ParsedRequest) -> tuple[Json, list[Completion]]:
    """Each request has its own thread and event loop, so this may block while it tokenizes."""
    body, writer = parsed
    # The job bounds its memory by the number of records that it holds.
    with RequestMemory(sys.maxsize).claim() as claim:
        preparation = Preparation(service, claim, threading.Event(), lambda model: None, False)
        formatters = body.choices(preparation, body.encode(preparation))
        active = ActiveRequest(service, body, formatters, claim, asyncio.get_running_loop())
        try:
            service.submit(active.sequences)
            completions = await active.completions()
        finally:
            active.cancel()
    # Parts of the response are already encoded.
    return msgspec.json.decode(msgspec.json.encode(writer.whole(active, completions))), completions
