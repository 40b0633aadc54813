"""Tools reach the prompt, and calls come back, in each way that models write them."""

import json
from types import SimpleNamespace

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import EOS, VOCABULARY, edit_json, ids, make_tokenizer, reciting_checkpoint
from support.engines import matcher_of
from support.schemas import CITY, PERSON, TOOLS

from foredraft import LLM, ForedraftError, SamplingParams, ToolCall
from foredraft._core.records import allows
from foredraft._text.calls.formats import HERMES, LLAMA
from foredraft._text.calls.reader import CallReader
from foredraft._text.chat.tools import ToolSet
from foredraft._text.markup import Markup

ASK = [{"role": "user", "content": "Rain?"}]
CALL = {"id": "c", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
TALK = [
    *ASK,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c", "content": [{"type": "text", "text": "wet"}]},
]
WEATHER = {"type": "function", "function": {"name": "weather"}}


def tagged(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def reader_of(form, after_prose):
    markup = Markup(SimpleNamespace(added_tokens={}, special_tokens={}), [])
    return CallReader(form, markup, {"f": {}}, after_prose=after_prose)


def template(call):
    return (
        "{% for tool in tools or [] %}[{{ tool.function.description }}]{% endfor %}"
        "{% for m in messages %}{{ m.role }}: {{ m.content }}"
        "{% for c in m.tool_calls or [] %}{% set f = c.function %}"
        + call
        + "{% endfor %};{% endfor %}>"
    )


TEMPLATES = {
    "tagged": template(
        '<tool_call>{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
    ),
    "bare": template('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
    "unknown": template("<call {{ f.name }}>"),
}


@pytest.fixture
def llm(copy, request):
    if text := TEMPLATES.get(getattr(request, "param", None)):
        edit_json(copy / "tokenizer_config.json", chat_template=text)
    with LLM(copy) as opened:
        yield opened


def prompt_of(llm, messages, **options):
    [answer] = llm.chat(messages, SamplingParams(max_tokens=1), **options)
    return llm._service.tokenizer.decode(answer.prompt_token_ids)


@pytest.mark.parametrize(
    ("llm", "call"),
    [
        ("tagged", '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}'),
        ("bare", '{"name": "weather", "parameters": {"city": "Oslo"}}'),
    ],
    indirect=["llm"],
)
def test_a_template_that_knows_tools_writes_them(llm, call):
    assert prompt_of(llm, TALK, tools=TOOLS) == f"[Sky.][]user: Rain?;assistant: {call};tool: wet;>"


@pytest.mark.parametrize("llm", [None, "unknown"], indirect=True)
def test_any_other_template_gets_them_as_text(llm):
    prompt = prompt_of(llm, [{"role": "developer", "content": "Be brief."}, *TALK], tools=TOOLS)
    assert prompt.startswith("system: Be brief.\n\nYou can call")
    assert json.dumps(TOOLS[0]["function"]) in prompt
    assert "assistant: " + tagged("weather", '{"city": "Oslo"}') in prompt
    assert "user: <tool_response>\nwet\n</tool_response>" in prompt
    assert prompt_of(llm, ASK, tools=TOOLS, tool_choice="none") == prompt_of(llm, ASK)


def test_a_template_kept_for_tools_is_used_with_them(copy):
    named = [
        {"name": "default", "template": "plain"},
        {"name": "tool_use", "template": TEMPLATES["tagged"]},
    ]
    edit_json(copy / "tokenizer_config.json", chat_template=named)
    with LLM(copy) as llm:
        assert (prompt_of(llm, ASK), prompt_of(llm, ASK, tools=TOOLS)[:6]) == ("plain", "[Sky.]")


@pytest.mark.parametrize("llm", [None, "bare"], indirect=True)
@pytest.mark.parametrize("choice", ["required", WEATHER])
def test_a_call_that_is_demanded_is_made_and_streamed(llm, choice):
    names = set()
    for seed in range(12):
        params = SamplingParams(temperature=5, seed=seed, logit_bias={EOS: 20})
        *_, last = pieces = list(llm.stream_chat(ASK, params, tools=TOOLS, tool_choice=choice))
        [call] = last.completion.tool_calls
        assert (last.completion.text, last.completion.finish_reason) == ("", "tool_calls")
        assert "".join(part.arguments for p in pieces for part in p.tool_calls) == call.arguments
        schema = CITY if call.name == "weather" else {"const": {}}
        jsonschema.validate(json.loads(call.arguments), schema | {"additionalProperties": False})
        names.add(call.name)
    assert names == ({"weather", "time"} if choice == "required" else {"weather"})


def test_a_call_that_is_cut_short_says_so(llm):
    params = SamplingParams(max_tokens=len(tagged("weather", "")) - 9)
    [answer] = llm.chat(ASK, params, tools=TOOLS, tool_choice=WEATHER)
    assert (answer.finish_reason, answer.tool_calls) == (
        "length",
        [ToolCall(0, "weather", '{"cit')],
    )


@pytest.mark.parametrize("special", [False, True])
def test_tags_may_be_tokens_and_prose_may_lead_to_a_call(tmp_path, special):
    think, opening, closing = range(VOCABULARY, VOCABULARY + 3)
    script = [*ids(">H"), think, *ids("i "), opening]
    folder = reciting_checkpoint(tmp_path, script, vocab_size=VOCABULARY + 3)
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<think>"])
    (tokenizer.add_special_tokens if special else tokenizer.add_tokens)(list(HERMES.tags))
    tokenizer.save(str(folder / "tokenizer.json"))
    with LLM(folder) as llm:
        [answer] = llm.chat(ASK, tools=TOOLS[1:])
    assert (answer.text, answer.tool_calls) == ("H<think>i", [ToolCall(0, "time", "{}")])
    assert answer.token_ids[-2:] == [closing, EOS]


TIME, BARE_TIME = tagged("time", "{}"), '{"name": "time", "parameters": {}}'


@pytest.mark.parametrize(
    ("llm", "settings", "fitting", "unfitting"),
    [
        (None, {}, ["", "a <tool b", TIME, f"So: {TIME}\n{TIME}"], ["<tool_call>x", TIME + "x"]),
        (None, {"parallel": False}, [TIME], [f"{TIME}\n{TIME}", tagged("other", "{}")]),
        (None, {"choice": "none"}, ["hello"], [TIME]),
        (None, {"choice": "required"}, [TIME], ["", "hello", f"So: {TIME}"]),
        (None, {"schema": {"const": 1}}, ["1", TIME], ["hello", f"1{TIME}"]),
        ("bare", {}, [BARE_TIME], [f"{BARE_TIME}\n{BARE_TIME}"]),
        ("bare", {}, ["{ hello", BARE_TIME, f"Like {BARE_TIME}."], ['{"name": "x', BARE_TIME * 2]),
    ],
    indirect=["llm"],
)
def test_the_grammar_holds_the_choice(llm, settings, fitting, unfitting):
    tool_set = ToolSet.of(
        TOOLS, settings.get("choice", "auto"), parallel=settings.get("parallel", True)
    )
    params = SamplingParams(json_schema=settings.get("schema"))
    with matcher_of(llm, params, tool_set) as matcher:
        ended = [text for text in fitting + unfitting if allows(matcher.allowed(ids(text)), EOS)]
    assert ended == fitting


AWKWARD = st.text(alphabet='{}"\\<tol_ca> \né', max_size=12)


@given(
    AWKWARD,
    st.lists(st.dictionaries(AWKWARD, AWKWARD | st.just({TIME: {}})), max_size=3),
    st.randoms(),
)
def test_calls_are_read_wherever_the_text_is_split(prose, arguments, rng):
    calls = [ToolCall(index, "f", json.dumps(each)) for index, each in enumerate(arguments)]
    text = prose + "\n".join(tagged(call.name, call.arguments) for call in calls)
    reader, said, streamed = reader_of(HERMES, after_prose=True), "", [""] * len(calls)
    while text:
        cut = rng.choice([1, 2, 5, 200])
        new, parts = reader.push(text[:cut], is_last=cut >= len(text))
        said, text = said + new, text[cut:]
        for part in parts:
            streamed[part.index] += part.arguments
    assert (said, reader.calls) == (prose.rstrip() if calls else prose, calls)
    assert streamed == [call.arguments for call in calls]


@pytest.mark.parametrize("ending", ["b", "", tagged("f", "{}")])
def test_a_run_of_white_space_is_held_without_being_searched_again(ending):
    reader = reader_of(HERMES, after_prose=True)
    said = [reader.push(text, is_last=False)[0] for text in ["a", *[" \n"] * 500]]
    assert ("".join(said), reader._held) == ("a", "")
    prose, _ = reader.push(ending, is_last=True)
    assert prose == ("" if reader.calls else " \n" * 500 + ending)


@pytest.mark.parametrize("text", ['{"nam', '{"names": 1}', f"Like {BARE_TIME}", f" {BARE_TIME}"])
def test_where_a_call_must_come_first_all_else_is_prose(text):
    reader = reader_of(LLAMA, after_prose=False)
    said = [reader.push(char, is_last=at == len(text))[0] for at, char in enumerate(text, 1)]
    assert ("".join(said), reader.calls) == (text, [])


@pytest.mark.parametrize(
    ("messages", "options", "problem"),
    [
        (ASK, {"tools": [{"type": "code"}]}, "tools"),
        (ASK, {"tools": [{"function": {"name": 'a"b'}}]}, "name"),
        (ASK, {"tools": TOOLS * 2}, "same name"),
        (ASK, {"tools": TOOLS[1:], "tool_choice": WEATHER}, "not among"),
        (ASK, {"tool_choice": "required"}, "no tools"),
        (ASK, {"tools": TOOLS, "tool_choice": "any"}, "auto, none, required"),
        (ASK, {"tools": TOOLS, "params": SamplingParams(regex="a")}, "regex"),
        (ASK, {"tools": [{"function": {"name": "f", "parameters": {"type": "array"}}}]}, "object"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "image_url"),
        ([TALK[1] | {"tool_calls": [{"function": {"name": "f", "arguments": [1]}}]}], {}, "JSON"),
        (ASK, {"tools": [{"function": {"name": "f\n"}}]}, "name"),
        (ASK, {"tools": [{"function": {"name": "f", "input_schema": {}}}]}, "input_schema"),
    ],
)
def test_a_mistake_is_named(llm, messages, options, problem):
    with pytest.raises(ForedraftError, match=problem):
        llm.chat(messages, **options)


@pytest.mark.parametrize(
    "keyword",
    [
        {"uniqueItems": True},
        {"type": "string", "pattern": "^(?!x)[a-z]+$"},
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    ],
)
def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(llm, keyword):
    def chat(strict):
        parameters = PERSON | {"properties": {"pattern": keyword}, "required": []}
        tool = {"function": {"name": "f", "strict": strict, "parameters": parameters}}
        return llm.chat(ASK, SamplingParams(max_tokens=1), tools=[tool])

    assert len(chat(strict=False)) == 1
    with pytest.raises(ForedraftError, match="cannot be enforced"):
        chat(strict=True)


def test_an_object_with_no_list_of_properties_takes_any(llm):
    tool_set = ToolSet.of([{"function": {"name": "f", "parameters": {"type": "object"}}}], "auto")
    with matcher_of(llm, SamplingParams(), tool_set) as matcher:
        assert allows(matcher.allowed(ids(tagged("f", '{"a": 1}'))), EOS)


def test_a_stop_string_leaves_calls_whole(llm):
    [answer] = llm.chat(ASK, SamplingParams(stop=["\n", "{"]), tools=TOOLS, tool_choice=WEATHER)
    assert (answer.finish_reason, answer.tool_calls[0].arguments[-1]) == ("tool_calls", "}")


def test_a_call_that_was_cut_short_can_be_history(llm):
    broken = TALK[1] | {"tool_calls": [{"function": {"name": "f", "arguments": '{"city'}}]}
    assert "city" in prompt_of(llm, [*ASK, broken, TALK[2]])
