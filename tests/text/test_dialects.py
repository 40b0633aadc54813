"""What each family's template writes is allowed by the grammar, and is read back as it was."""

import json
from contextlib import ExitStack
from functools import cache

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import EOS
from support.dialects import FAMILIES, ReplyJudge, rendered, write_family
from support.schemas import tool

from foredraft import LLM, ForedraftError, SamplingParams
from foredraft._text.calls.reader import CallReader

ASK = [{"role": "user", "content": "Go."}]
NODE = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"$ref": "#/$defs/node"}}}
PARAMETERS = {
    "type": "object",
    "properties": {
        "path": {"type": "string"},
        "offset": {"type": "integer", "minimum": 0},
        "ratio": {"type": "number"},
        "deep": {"type": "boolean"},
        "mode": {"enum": ["r", "w+"]},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[0-9]+$", "maxLength": 4},
        "tags": {"type": "array", "items": {"type": "string"}},
        "tree": {"$ref": "#/$defs/node"},
        "extra": {"type": "object"},
    },
    "required": ["path"],
    "$defs": {"node": NODE},
}
TOOLS = [tool(PARAMETERS, "read"), tool(None, "read.all")]
ARGUMENTS = {
    "tree": {"b": {"a": -1}, "a": 2},
    "tags": ["x", "it's"],
    "code": "007",
    "note": None,
    "mode": "w+",
    "deep": True,
    "ratio": -1.5,
    "offset": 3,
    "extra": {"a b": [1, None, False, {"c": "d"}], "e": {}},
    "path": ' a "b"\n\\ é}, <x>\n',
}


@pytest.fixture(scope="module")
def llms(tmp_path_factory):
    with ExitStack() as stack:

        def open_family(name):
            folder = write_family(tmp_path_factory.mktemp("family"), FAMILIES[name])
            return stack.enter_context(LLM(folder, speculation="off", threads=1))

        yield cache(open_family)


def message_with(calls, content="", thought=""):
    listed = [
        {"id": f"call_{at}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for at, (name, arguments) in enumerate(calls)
    ]
    message = {"role": "assistant", "content": content, "tool_calls": listed}
    return message | {"reasoning_content": thought}


def as_written(llm, judge, message, tools=TOOLS):
    options = {"add_generation_prompt": False}
    text = rendered(llm, [*ASK, message], tools, template_options=options).text
    assert text.startswith(judge.prompt)
    return text.removeprefix(judge.prompt)


def parsed(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_message_comes_back_as_itself(llms, name):
    llm, family = llms(name), FAMILIES[name]
    calls = [("read", ARGUMENTS), ("read.all", {})][: 1 + family.is_parallel]
    thought = "Use <tool_call> or {.\n\nYes." * family.thinks
    judge = ReplyJudge(llm, ASK, tools=TOOLS)
    for content, made in (("So <b>." * family.has_prose, calls), ("", calls[-1:]), ("Done.", [])):
        text = as_written(llm, judge, message_with(made, content, thought))
        assert judge.refused(text) is None
        reply = judge.read(text)
        assert (reply.reasoning, reply.content, parsed(reply.calls)) == (thought, content, made)


TEXT = st.text(' \n"\\é😀<>|/{}[](),:=aN5', max_size=8)
VALUES = st.recursive(
    TEXT | st.integers(-9, 99) | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("ab", min_size=1), inner),
    max_leaves=5,
)


@pytest.mark.parametrize("name", FAMILIES)
@given(TEXT, VALUES, st.randoms())
def test_calls_are_read_wherever_the_stream_is_cut(llms, name, path, value, rng):
    llm, calls = llms(name), [("read", {"extra": {"k": value}, "path": path})]
    calls *= 1 + FAMILIES[name].is_parallel
    judge = ReplyJudge(llm, ASK, tools=TOOLS)
    written = as_written(llm, judge, message_with(calls))
    written = written.rpartition("</think>")[2].removesuffix("</s>").removesuffix("<|call|>")
    form = judge.request.reply.form
    text, reader = form.markup.mark(written.lstrip("\n")), form.new_call_reader()
    assert isinstance(reader, CallReader)
    while text:
        cut = rng.choice([1, 2, 3, 7, 200])
        assert reader.push(text[:cut], is_last=cut >= len(text))[0] == ""
        text = text[cut:]
    assert parsed((call.name, call.arguments) for call in reader.calls) == calls
    assert reader.has_whole_calls


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"offset": 1},
        {"path": "a", "offset": -1},
        {"path": "a", "other": 1},
        {"path": "a", "mode": "x"},
        {"path": "a", "code": "1a"},
        {"path": "a", "code": "12345"},
        {"path": "a", "tree": {"b": {"a": "1"}}},
        {"path": "a", "tags": [1]},
    ],
    ids=str,
)
def test_arguments_that_break_the_schema_are_masked(llms, name, arguments):
    judge = ReplyJudge(llms(name), ASK, tools=TOOLS)
    assert not judge.allows(as_written(llms(name), judge, message_with([("read", arguments)])))


A, B = ({"properties": {name: {"type": "string", "minLength": 1}}} for name in "ab")
BOTH = {"properties": A["properties"] | B["properties"]}
PAIR = {"type": "array", "prefixItems": [{"type": "string"}, {"type": "integer"}], "items": False}


@pytest.mark.parametrize("name", ["hermes", "qwen xml", "gemma", "lfm2"])
@pytest.mark.parametrize(
    ("schema", "wrong"),
    [
        ({"$ref": "#/$defs/both", "$defs": {"both": BOTH | {"type": "object"}}}, {"a": ""}),
        (BOTH | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, {}),
        (BOTH | {"minProperties": 1, "patternProperties": {"^x": {}}}, {"a": ""}),
        ({"allOf": [A, B | {"required": ["b"]}]}, {"a": "x"}),
        (BOTH | {"type": "dict", "additionalProperties": PAIR}, {"c": ["x", 1, 2]}),
    ],
)
def test_arguments_come_in_any_order_however_their_schema_is_put_together(
    llms, name, schema, wrong
):
    tools = [tool(schema, "f")]
    judge = ReplyJudge(llms(name), ASK, tools=tools)
    right = {"c": ["x", 1], "b": "it's", "a": "x\ny"}
    texts = [as_written(llms(name), judge, message_with([("f", a)]), tools) for a in (right, wrong)]
    assert list(map(judge.allows, texts)) == [True, False]
    assert parsed(judge.read(texts[0]).calls) == [("f", right)]


def test_shared_references_are_followed_once(llms):
    """Following each path through these would never end."""
    levels = {str(at): {"anyOf": [{"$ref": f"#/$defs/{at + 1}"}] * 2} for at in range(40)}
    schema = {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": levels | {"40": {"enum": [7]}}}
    tools = [tool(schema, "f")]
    judge = ReplyJudge(llms("qwen xml"), ASK, tools=tools)
    text = as_written(llms("qwen xml"), judge, message_with([("f", {"a": 7})]), tools)
    assert judge.read(text).calls == [("f", '{"a": 7}')]


def test_a_strict_xml_string_is_never_read_as_a_value_that_does_not_fit(llms):
    def judge_of(other):
        schema = {"properties": {"a": {"anyOf": [{"type": "string"}, other]}}}
        return ReplyJudge(llms("qwen xml"), ASK, tools=[tool(schema, "f", strict=True)])

    text = "</think><tool_call>\n<function=f>\n<parameter=a>\n1.10\n</parameter>\n</function>"
    assert judge_of({"type": "integer"}).read(text).calls == [("f", '{"a": "1.10"}')]
    with pytest.raises(ForedraftError, match="strict tool f"):
        judge_of({"type": "integer", "minimum": 10})


def test_a_system_message_stays_though_the_template_writes_it_only_before_a_question(target):
    template = FAMILIES["hermes"].template.replace(
        "m in messages %}", "m in messages if m.role != 'system' or messages[-1].role == 'user' %}"
    )
    with LLM(target, chat_template=template, speculation="off") as llm:
        first, later = (rendered(llm, LOOP[:end], TOOLS).text for end in (4, 7))
    assert "First rule." in first
    assert later.startswith(first)


def test_an_argument_cannot_come_twice(llms):
    judge = ReplyJudge(llms("hermes"), ASK, tools=TOOLS)
    text = as_written(llms("hermes"), judge, message_with([("read", {"path": "a", "offset": 1})]))
    assert judge.allows(text)
    assert not judge.allows(text.replace('"offset": 1', '"offset": 1, "offset": 2'))


def test_a_tool_may_have_more_properties_than_a_rule_can_track(llms):
    wide = {"properties": {f"p{at}": {"type": "integer"} for at in range(70)}, "required": ["p69"]}
    tools = [tool(wide, "wide")]
    judge = ReplyJudge(llms("gemma"), ASK, tools=tools)
    for arguments, fits in (({"p68": 1, "p69": 2, "p0": 3}, True), ({"p68": 1}, False)):
        text = as_written(llms("gemma"), judge, message_with([("wide", arguments)]), tools)
        assert judge.allows(text) == fits


SMALL = {
    "properties": {
        "s": {"type": "string", "maxLength": 3},
        "n": {"type": ["integer", "null"], "minimum": 0, "maximum": 9},
        "l": {"type": "array", "items": {"enum": ["a", 1, True]}, "minItems": 1, "maxItems": 2},
        "o": {"properties": {"k": {"const": "v"}}, "additionalProperties": False},
        "p": {"type": "array", "prefixItems": [{"$ref": "#/properties/s"}], "maxItems": 1},
    },
    "required": ["s", "l"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("name", FAMILIES)
def test_whatever_a_model_writes_under_the_grammar_is_a_valid_call(llms, name):
    settings = {"temperature": 5, "max_tokens": 600, "max_reasoning_tokens": 2}
    params = [SamplingParams(seed=seed, logit_bias={EOS: 20}, **settings) for seed in range(8)]
    tools = [tool(SMALL, strict=True)]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    for answer in llms(name).chat([ASK] * len(params), params, **options):
        [call] = answer.tool_calls
        assert (answer.finish_reason, answer.content) == ("tool_calls", "")
        jsonschema.validate(json.loads(call.arguments), SMALL)


@pytest.mark.parametrize(
    ("name", "text", "content"),
    [
        (
            "llama",
            '<|python_tag|>{"type": "function", "name": "f", "parameters": {}}<|eom_id|>',
            "",
        ),
        ("llama", '{"type": "function", "name": "f", "parameters": {}}', ""),
        ("harmony", "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}", ""),
        (
            "harmony",
            "<|channel|>commentary<|message|>I will.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.f<|message|>{}<|call|>",
            "I will.",
        ),
        ("mistral as text", "[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{}", ""),
        ("mistral list", '[TOOL_CALLS] [{"name": "f", "arguments": {}}]', ""),
        ("gemma", "Sure.<|tool_call>call:f{}<tool_call|>", "Sure."),
    ],
)
def test_a_model_may_write_a_call_otherwise_than_its_template(llms, name, text, content):
    judge = ReplyJudge(llms(name), ASK, tools=[tool(None, "f")])
    assert judge.refused(text) is None
    assert judge.read(text)[1:] == (content, [("f", "{}")])


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("'it's'", "it's"),
        ("'a\nb'", "a\nb"),
        (r"'\x41\u00e9\'\n'", "Aé'\n"),
        (r"'C:\users\Up\U0001F600'", r"C:\users\Up😀"),
    ],
)
def test_pythons_strings_may_be_escaped_or_not(llms, written, value):
    judge = ReplyJudge(llms("lfm2"), ASK, tools=TOOLS)
    text = f"<|tool_call_start|>[read(path={written})]<|tool_call_end|>"
    assert judge.refused(text) is None
    assert parsed(judge.read(text).calls) == [("read", {"path": value})]


@pytest.mark.parametrize(
    ("name", "written", "value"),
    [
        ("ratio", "1e999", "1e999"),
        ("note", "null", "null"),
        ("note", "[NaN]", '"[NaN]"'),
        ("path", "5", '"5"'),
    ],
)
def test_the_schema_tells_what_an_xml_parameter_is(llms, name, written, value):
    text = f"</think><tool_call>\n<function=read>\n<parameter={name}>\n{written}\n</parameter>\n"
    judge = ReplyJudge(llms("qwen xml"), ASK, tools=TOOLS)
    assert judge.read(text + "</function>").calls == [("read", f'{{"{name}": {value}}}')]


def test_harmonys_headers_are_no_part_of_the_content_even_without_a_grammar(llms):
    reply = ReplyJudge(llms("harmony"), ASK).read(
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
        "<|channel|>final <|constrain|>JSON<|message|>Use to=functions.f"
    )
    assert reply == ("Hm.", "Use to=functions.f", [])


LOOP = [
    {"role": "system", "content": "First rule."},
    {"role": "developer", "content": "Second rule."},
    {"role": "user", "content": "Context."},
    *ASK,
    message_with([("read", {"path": "one"}), ("read", {"path": "two"})], "Prose.", "Thought."),
    {"role": "tool", "tool_call_id": "call_1", "content": "Result two."},
    {"role": "tool", "tool_call_id": "call_0", "content": "Result one."},
    {"role": "system", "content": "Third rule."},
    {"role": "user", "content": "Sum up."},
]


@pytest.mark.parametrize("name", FAMILIES)
def test_no_part_of_a_conversation_is_lost(llms, name):
    text = rendered(llms(name), LOOP, TOOLS).text
    expected = ["First rule.", "Second rule.", "Third rule.", "Context.", "Go.", "Sum up."]
    expected += ["Thought."] * FAMILIES[name].thinks + ["Prose."] * (name != "llama")
    assert [text.count(each) for each in expected] == [1] * len(expected)
    assert [text.count(each) for each in ("one", "two")] >= [2, 2]
    if not FAMILIES[name].is_parallel:
        assert text.index('"one"') < text.index("Result one.") < text.index('"two"')


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_was_cut_short_can_be_history(llms, name):
    broken = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"ci'}}]}
    assert "ci" in rendered(llms(name), [*ASK, broken, {"role": "tool", "content": ""}], TOOLS).text


EACH = "{% for m in messages %}"
TURN = "[{{ m.role }}:{{ m.content }}]{% endfor %}"
REFUSE = "{{ raise_exception('No.') if "


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (EACH + TURN, "[system:a][system:b][user:c][system:d][user:e]"),
        (
            "{% for m in messages if m.role != 'system' or m is sameas messages[0] %}" + TURN,
            "[system:a\n\nb][user:c][user:d][user:e]",
        ),
        (EACH + REFUSE + "m.role == 'system' }}" + TURN, "[user:a\n\nb\n\nc][user:d][user:e]"),
        (
            EACH + REFUSE + "(m.role == 'user') != loop.index is odd }}" + TURN,
            "[user:a\n\nb\n\nc\n\nd\n\ne]",
        ),
    ],
)
def test_system_messages_go_where_the_template_can_write_them(target, template, expected):
    roles = ["system", "system", "user", "system", "user"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, "abcde", strict=True)]
    with LLM(target, chat_template=template, speculation="off") as llm:
        assert rendered(llm, messages).text == expected
        # The messages that foredraft adds for tools obey the template too.
        text = rendered(llm, LOOP, TOOLS).text
        assert all(each in text for each in ("You can call", "Result one.", "Sum up."))


def test_a_template_that_needs_every_tool_described_gets_empty_descriptions(target):
    template = FAMILIES["hermes"].template.replace(
        "t.function | tojson", "'#' + t.function.description"
    )
    with LLM(target, chat_template=template, speculation="off") as llm:
        assert rendered(llm, ASK, TOOLS).text.startswith("#\n#\n")


def test_a_strict_tool_is_refused_if_the_familys_syntax_cannot_hold_it(llms):
    parameters = {"patternProperties": {"^x": {"type": "integer"}}, "additionalProperties": False}
    judge = ReplyJudge(llms("gemma"), ASK, tools=[tool(parameters, "f")])
    assert judge.allows("<|tool_call>call:f{x1:1}<tool_call|>")
    with pytest.raises(ForedraftError, match=r"strict tool f \(patternProperties"):
        ReplyJudge(llms("gemma"), ASK, tools=[tool(parameters, "f", strict=True)])
