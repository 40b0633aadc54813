"""The official SDKs complete tool loops through chat, Responses and Messages."""

import json

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from support.commands import metric, served, served_in_thread
from support.dialects import ANSWER, FAMILIES, PROSE, THOUGHT, write_agent, write_family
from support.engines import engine_of, eventually
from support.families import SMALL, TOKENS, make
from support.schemas import CITY, TOOLS

ASK = [{"role": "user", "content": "Rain?"}]
WEATHER = {"name": "weather", "description": "Sky."}
FUNCTION = {"type": "function", **WEATHER, "parameters": CITY}
ANTHROPIC_TOOL = {**WEATHER, "input_schema": CITY}
RESPONSES, MESSAGES, CHAT = "/v1/responses", "/v1/messages", "/v1/chat/completions"
BODIES = {RESPONSES: {"input": "Hi"}, MESSAGES: {"messages": ASK, "max_tokens": 9}}


def recurrent_checkpoint(folder, **settings):
    make(folder, SMALL["qwen3_5"] | settings, TOKENS)


# Windows and recurrent states can resume a text only at a few points.
LAYERS = {
    "attention": {},
    "windows": {"model_type": "mistral", "sliding_window": 40},
    "recurrent": {"make": recurrent_checkpoint},
}
STREAMED = pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])


def claude(server, key="key"):
    """With strict validation, the SDK checks each response and event against its types."""
    options = {"max_retries": 0, "_strict_response_validation": True, "timeout": 120}
    http = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=server.url, api_key=key, http_client=http, **options)


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with served(write_agent(tmp_path_factory.mktemp("agent")), "--api-key", "key") as process:
        process.http.headers["Authorization"] = "Bearer key"
        with claude(process) as process.claude:
            yield process
        assert "Traceback" not in process.log()


def events_of(server, route, body):
    *blocks, rest = server.http.post(route, json=body | {"stream": True}).text.split("\n\n")
    events = [json.loads(block.partition("\ndata: ")[2]) for block in blocks]
    assert [block.split("\n")[0] for block in blocks] == [f"event: {e['type']}" for e in events]
    assert rest == ""
    return events


def chat_prompt_length(server, messages):
    return server.http.post("/tokenize", json={"messages": messages, "tools": TOOLS[:1]}).json()[
        "count"
    ]


HISTORY = [
    *ASK,
    {
        "role": "assistant",
        "content": PROSE,
        "reasoning_content": THOUGHT,
        "tool_calls": [{"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}],
    },
    {"role": "tool", "content": "rain"},
]


@STREAMED
def test_a_tool_loop_through_chat(agent, streams):
    def ask(messages):
        fields = {"model": "tiny", "messages": messages, "tools": TOOLS[:1]}
        if not streams:
            return agent.client.chat.completions.create(**fields)
        usage = {"include_usage": True}
        with agent.client.chat.completions.stream(**fields, stream_options=usage) as stream:
            return stream.get_final_completion()

    first = ask(ASK)
    message = first.choices[0].message
    [call] = message.tool_calls
    assert (message.reasoning_content, message.content) == (THOUGHT, PROSE)
    assert (call.function.name, call.function.arguments) == ("weather", '{"city": "Oslo"}')
    assert first.usage.completion_tokens_details.reasoning_tokens == 4
    second = ask([*ASK, message, {"role": "tool", "tool_call_id": call.id, "content": "rain"}])
    assert second.choices[0].message.content == ANSWER
    assert second.usage.prompt_tokens == chat_prompt_length(agent, HISTORY)


@STREAMED
def test_a_tool_loop_through_responses(agent, streams):
    def ask(items):
        fields = {"model": "tiny", "input": items, "tools": [FUNCTION], "store": False}
        if not streams:
            return agent.client.responses.create(**fields)
        with agent.client.responses.stream(**fields) as stream:
            return stream.get_final_response()

    first = ask(ASK)
    thought, _, call = first.output
    assert (thought.content[0].text, first.output_text) == (THOUGHT, PROSE)
    assert (call.name, call.arguments, first.status) == ("weather", '{"city": "Oslo"}', "completed")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
    second = ask([*ASK, *first.output, result])
    assert second.output_text == ANSWER
    assert second.usage.input_tokens == chat_prompt_length(agent, HISTORY)
    counted = agent.client.responses.input_tokens.count(input=ASK, tools=[FUNCTION])
    assert counted.input_tokens == first.usage.input_tokens
    assert second.usage.input_tokens_details.cached_tokens > 0


@STREAMED
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_tool_loop_through_messages(agent, streams, display):
    thinking = {"type": "adaptive", "display": display}
    fields = {"model": "tiny", "tools": [ANTHROPIC_TOOL], "thinking": thinking}

    def ask(messages):
        if not streams:
            return agent.claude.messages.create(**fields, messages=messages, max_tokens=50)
        with agent.claude.messages.stream(**fields, messages=messages, max_tokens=50) as stream:
            return stream.get_final_message()

    first = ask(ASK)
    thought, text, call = first.content
    assert (thought.thinking, text.text) == (THOUGHT * (display != "omitted"), PROSE)
    assert (call.name, call.input, first.stop_reason) == ("weather", {"city": "Oslo"}, "tool_use")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "rain"}
    talk = [
        *ASK,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    second = ask(talk)
    assert ([each.text for each in second.content], second.stop_reason) == ([ANSWER], "end_turn")
    counted = agent.claude.messages.count_tokens(**fields, messages=talk).input_tokens
    read = second.usage.input_tokens + second.usage.cache_read_input_tokens
    assert counted == read == chat_prompt_length(agent, HISTORY)


def test_anthropics_tool_runner_falls_back_to_sending_the_whole_conversation(agent):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Sky."""
        return "rain"

    fields = {"model": "tiny", "max_tokens": 50, "messages": ASK, "tools": [weather]}
    assert agent.claude.beta.messages.tool_runner(**fields).until_done().content[0].text == ANSWER
    assert [model.display_name for model in agent.claude.with_options().models.list()] == ["tiny"]


@STREAMED
def test_one_seed_gives_one_text_through_all_three_routes(server, streams):
    extra = {"seed": 5, "min_tokens": 30, "top_k": 20}
    shared = {"model": "tiny", "extra_body": extra, "stream": streams}
    system = [{"role": "system", "content": "Be odd."}]
    chat = server.client.chat.completions.create(**shared, messages=system + ASK, max_tokens=30)
    response = server.client.responses.create(
        **shared, input="Rain?", instructions="Be odd.", max_output_tokens=30
    )
    with claude(server) as client:
        message = client.messages.create(**shared, messages=ASK, system="Be odd.", max_tokens=30)
        if streams:
            texts = [
                "".join(chunk.choices[0].delta.content or "" for chunk in chat),
                "".join(e.delta for e in response if e.type == "response.output_text.delta"),
                "".join(e.delta.text for e in message if e.type == "content_block_delta"),
            ]
        else:
            texts = [chat.choices[0].message.content, response.output_text, message.content[0].text]
            assert response.incomplete_details.reason == "max_output_tokens"
            assert (response.output[0].status, message.stop_reason) == ("incomplete", "max_tokens")
    assert texts == [texts[0]] * 3
    assert len(set(texts[0])) > 5


def test_a_responses_stream_has_every_event_in_order_and_fits_the_sdks_types(agent):
    body = {"input": ASK, "tools": [FUNCTION], "include": ["reasoning.encrypted_content"]}
    events = events_of(agent, RESPONSES, body)
    for each in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(each)
    names = [each["type"].removeprefix("response.") for each in events]
    steps = [name for at, name in enumerate(names) if name != names[at - 1]]

    def item(name, *, has_part):
        inner = [f"{name}.delta", f"{name}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if has_part else inner
        return ["output_item.added", *inner, "output_item.done"]

    assert steps == [
        *("created", "in_progress"),
        *item("reasoning_text", has_part=True),
        *item("output_text", has_part=True),
        *item("function_call_arguments", has_part=False),
        "completed",
    ]
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    items = [each["item"] for each in events if each["type"] == "response.output_item.done"]
    assert events[-1]["response"]["output"] == items
    Response.model_validate(agent.http.post(RESPONSES, json=body).json())

    # A client may send a thought back by its opaque field alone.
    del items[0]["content"]
    result = {"type": "function_call_output", "output": [{"type": "input_text", "text": "rain"}]}
    usage = agent.http.post(RESPONSES, json=body | {"input": [*ASK, *items, result]}).json()[
        "usage"
    ]
    assert usage["input_tokens"] == chat_prompt_length(agent, HISTORY)


def test_a_custom_tool_in_a_namespace_takes_free_text(server):
    form = {"type": "grammar", "syntax": "regex", "definition": 'a"\n[é😀]{3}'}
    custom = {"type": "custom", "name": "patch", "format": form}
    tools = [FUNCTION, {"type": "namespace", "name": "files", "description": "", "tools": [custom]}]
    choice = {"type": "custom", "name": "patch", "namespace": "files"}
    body = {"input": ASK, "tools": tools, "tool_choice": choice, "seed": 1}
    *events, last = events_of(server, RESPONSES, body)
    [call] = Response.model_validate(last["response"]).output
    deltas = [e["delta"] for e in events if e["type"] == "response.custom_tool_call_input.delta"]
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "files", "patch")
    assert ("".join(deltas), call.input[:3], len(call.input)) == (call.input, 'a"\n', 6)
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "ok"}
    reply = server.http.post(RESPONSES, json=body | {"input": [*ASK, call.to_dict(), result]})
    assert reply.json()["status"] == "completed"


def test_structured_output_through_both_adapters(server):
    class Choice(pydantic.BaseModel):
        is_wet: bool

    reply = server.client.responses.parse(model="tiny", input="Rain?", text_format=Choice)
    assert isinstance(reply.output_parsed, Choice)
    with claude(server) as client:
        message = client.messages.parse(
            model="tiny", messages=ASK, max_tokens=50, output_format=Choice
        )
    assert isinstance(message.parsed_output, Choice)


@pytest.mark.parametrize(
    ("route", "fields", "thought"),
    [
        (CHAT, {"messages": ASK, "reasoning_effort": "none"}, ""),
        (CHAT, {"messages": ASK, "max_reasoning_tokens": 1}, "I should"),
        (RESPONSES, {"reasoning": {"effort": "none", "summary": "auto"}}, ""),
        (RESPONSES, {"max_reasoning_tokens": 1}, "I should"),
        (MESSAGES, {"thinking": {"type": "disabled"}}, ""),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 1}}, "I should"),
    ],
)
def test_each_route_controls_the_thought(agent, route, fields, thought):
    text = agent.http.post(route, json=BODIES.get(route, {}) | fields).text
    assert (PROSE in text, "I should" in text, THOUGHT in text) == (True, bool(thought), False)


def test_inline_reasoning_leaves_the_thought_in_the_content(tmp_path):
    with served(write_agent(tmp_path), "--inline-reasoning") as server:
        for fields in ({"stop": "<tool_call>"}, {"tools": TOOLS}):
            body = server.http.post(CHAT, json={"messages": ASK} | fields).json()
            message = body["choices"][0]["message"]
            assert message["content"] == f"<think>{THOUGHT}</think>\n{PROSE}"
            assert "reasoning_content" not in message


def test_a_message_names_its_stop_sequence_and_continues_the_last_message(agent):
    fields = {"model": "tiny", "max_tokens": 50}
    begun = [*ASK, {"role": "assistant", "content": [{"type": "text", "text": "It "}]}]
    begun.append({"role": "assistant", "content": "is"})
    for stops, text, reason in (([], " wet.", "end_turn"), (["x", "et"], " w", "stop_sequence")):
        reply = agent.claude.messages.create(**fields, messages=begun, stop_sequences=stops)
        assert (reply.content[0].text, reply.stop_reason) == (text, reason)
        assert reply.stop_sequence == (stops[-1] if stops else None)


def test_messages_errors_have_anthropics_form(agent):
    fields = {"model": "tiny", "messages": ASK, "max_tokens": 5}
    long = [{"role": "user", "content": "a" * 20_000}]
    for key, changes, kind, name, words in (
        ("wrong", {}, anthropic.AuthenticationError, "authentication_error", "x-api-key"),
        ("key", {"model": "other"}, anthropic.NotFoundError, "not_found_error", "tiny"),
        ("key", {"messages": long}, anthropic.BadRequestError, "invalid_request_error", "too long"),
    ):
        with claude(agent, key) as client, pytest.raises(kind, match=words) as error:
            client.messages.create(**fields | changes)
        assert (error.value.body["type"], error.value.body["error"]["type"]) == ("error", name)
    assert agent.claude.messages.count_tokens(model="tiny", messages=long).input_tokens > 20_000
    assert metric(agent, 'requests_total{route="/v1/messages",status="401"}') == 1


LOOKS_AHEAD = {"type": "grammar", "syntax": "regex", "definition": "(?=a)a"}
UNIQUE = {"type": "json_schema", "schema": {"uniqueItems": True}}
IMAGE = {"role": "user", "content": [{"type": "image", "source": {}}]}


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id: this server stores"),
        (RESPONSES, {"conversation": "c"}, "conversation"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"input": [{"id": "msg_1"}]}, "input[0]: an item_reference"),
        (RESPONSES, {"input": [{"type": "web_search_call"}]}, "web_search_call"),
        (RESPONSES, {"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id is"),
        (RESPONSES, {"input": [IMAGE]}, "input[0].content[0]: only text"),
        (
            RESPONSES,
            {"tools": [FUNCTION, {"type": "web_search"}]},
            "tools[1]: the tool 'web_search'",
        ),
        (RESPONSES, {"tools": [FUNCTION | {"name": f"f{n}"} for n in range(129)]}, "128"),
        (RESPONSES, {"tools": [FUNCTION | {"name": "a b"}]}, "tools[0].name"),
        (RESPONSES, {"tools": [{"type": "custom", "name": "c", "format": LOOKS_AHEAD}]}, "tool c"),
        (RESPONSES, {"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options"),
        (MESSAGES, {"output_config": {"format": UNIQUE}}, "uniqueItems"),
        (RESPONSES, {"tool_choice": {"type": "file_search"}}, "file_search"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "logprobs"),
        (RESPONSES, {"text": {"format": {"type": "grammar"}}}, "text.format.type"),
        (MESSAGES, {"max_tokens": None}, "max_tokens is required"),
        (MESSAGES, {"messages": [IMAGE]}, "messages[0].content[0]: a block of type 'image'"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        (MESSAGES, {"container": "c", "mcp_servers": [{}]}, "container, mcp_servers are not"),
        (MESSAGES, {"tool_choice": {"type": "any"}}, "no tools"),
        (MESSAGES, {"stop_sequences": ["a"] * 17}, "stop_sequences"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(agent, route, fields, words):
    response = agent.http.post(route, json=BODIES[route] | fields)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


def test_a_stored_response_is_not_found(agent):
    with pytest.raises(openai.NotFoundError, match="stores no responses"):
        agent.client.responses.retrieve("resp_1")


def test_a_failure_inside_a_stream_is_an_event_that_each_sdk_raises(target):
    with served_in_thread(target, "off") as own:
        model = engine_of(own.llm).model
        model.run = lambda segments: 1 / 0
        with pytest.raises(openai.APIError, match="failed on this request"):
            list(own.client.responses.create(model="tiny", input="Hi", stream=True))
        assert events_of(own, RESPONSES, BODIES[RESPONSES])[-1]["response"]["status"] == "failed"
        with claude(own) as client, pytest.raises(anthropic.APIStatusError, match="api_error"):
            list(client.messages.create(model="tiny", **BODIES[MESSAGES], stream=True))


@pytest.mark.parametrize("route", [RESPONSES, MESSAGES])
def test_a_client_that_leaves_is_cancelled(endless, route):
    limit = {"max_tokens" if route == MESSAGES else "max_output_tokens": 250_000}
    body = BODIES[route] | limit | {"stream": True, "ignore_eos": True}
    with served_in_thread(endless, "off") as server:
        with server.http.stream("POST", route, json=body) as response:
            lines = response.iter_lines()
            assert any("delta" in line for line in lines)
            assert metric(server, "running") == 1
        eventually(lambda: metric(server, "running") == 0)


@pytest.mark.parametrize("name", ["hermes", "qwen xml", "gemma", "harmony", "no tools"])
@pytest.mark.parametrize("layers", list(LAYERS))
def test_each_later_turn_of_a_tool_loop_reads_only_what_is_new(tmp_path, name, layers):
    folder = write_family(tmp_path / "model", FAMILIES[name], **LAYERS[layers])
    talk = [{"role": "system", "content": "Follow the rules. " * 170}, *ASK]
    fields = {"tools": TOOLS, "tool_choice": TOOLS[0], "max_reasoning_tokens": 20, "seed": 1}
    with served_in_thread(folder, "off") as server:
        earlier = None
        for turn in range(3):
            reply = server.http.post(CHAT, json={"messages": talk} | fields).json()
            usage, message = reply["usage"], reply["choices"][0]["message"]
            total, cached = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
            assert total > 3000
            assert earlier is None or earlier - cached < 0.05 * total
            earlier = total
            result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"]}
            talk += [message, result | {"content": f"Result {turn}. " * 20}]
