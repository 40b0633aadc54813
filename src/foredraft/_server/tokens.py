"""The routes that only tokenize. They read vLLM's and llama.cpp's names for their fields."""

from typing import Annotated

from msgspec import Meta

from foredraft._server import limits
from foredraft._server.chat import ChatCompletionRequest
from foredraft._server.errors import ApiError, Json
from foredraft._server.messages.request import TokenCountRequest
from foredraft._server.protocol import Preparation, StrictStruct
from foredraft._server.request_body import parse_fields
from foredraft._server.responses import request as responses
from foredraft._types.errors import OptionError
from foredraft._types.options import Count


class TokenizeRequest(StrictStruct):
    """With `messages`, the body is a chat completion's instead."""

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    content: str | None = None
    add_special: bool = False


class DetokenizeRequest(StrictStruct):
    tokens: Annotated[list[Count], Meta(max_length=limits.DETOKENIZED)]
    model: str | None = None


def tokenize(fields: Json, preparation: Preparation) -> Json:
    if fields.get("messages") is not None:
        if fields.get("add_special_tokens") is False:  # The chat template adds its own.
            del fields["add_special_tokens"]
        tokens = _chat_tokens(parse_fields(fields, ChatCompletionRequest), preparation)
    else:
        body = parse_fields(fields, TokenizeRequest)
        preparation.check_model(body.model)
        if (body.prompt is None) == (body.content is None):
            raise ApiError(400, "give one of prompt, content and messages", param="prompt")
        tokens = preparation.service.encoder.encode(
            body.prompt or body.content or "",
            add_special_tokens=body.add_special if body.prompt is None else body.add_special_tokens,
            must_fit=False,
        )
        preparation.claimed(tokens)
    max_context = preparation.service.inputs.max_context
    return {"tokens": tokens, "count": len(tokens), "max_model_len": max_context}


def detokenize(fields: Json, preparation: Preparation) -> Json:
    body, tokenizer = parse_fields(fields, DetokenizeRequest), preparation.service.tokenizer
    preparation.check_model(body.model)
    try:
        preparation.service.check_decodable("tokens", body.tokens)
    except OptionError as error:
        raise ApiError(400, str(error), param="tokens") from None
    # The text is held as a string, and then twice in the response.
    preparation.claim.grow(6 * sum(len(tokenizer.spell(token)) + 8 for token in body.tokens))
    text = tokenizer.decode(body.tokens, with_special=True)
    return {"prompt": text, "content": text}


def count_message_tokens(fields: Json, preparation: Preparation) -> Json:
    chat = parse_fields(fields, TokenCountRequest).chat()
    return {"input_tokens": len(_chat_tokens(chat, preparation))}


def count_response_tokens(fields: Json, preparation: Preparation) -> Json:
    chat = responses.parse_request(fields, "").generation
    assert isinstance(chat, ChatCompletionRequest)
    return {"object": "response.input_tokens", "input_tokens": len(_chat_tokens(chat, preparation))}


def _chat_tokens(body: ChatCompletionRequest, preparation: Preparation) -> list[int]:
    """A client counts to learn whether a conversation fits, so it may be too long."""
    preparation.check_model(body.model)
    return body.encode_messages(preparation, must_fit=False).tokens
