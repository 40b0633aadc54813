"""Of a schema that is not strict, all that can be enforced is. A strict one is refused by name."""

import json
import uuid
from pathlib import Path

import pydantic
import pytest
from support.dialects import ReplyJudge
from support.schemas import tool

from foredraft import LLM, ForedraftError, SamplingParams

ASK = [{"role": "user", "content": "Go."}]
DIGIT = {"type": "string", "pattern": "^[0-9]$"}
UNENFORCEABLE = {
    "$ref": {"$ref": "#/$defs/Lost"},
    "$ref ": {"$ref": "other.json"},
    "patternProperties": {"patternProperties": {"^(?!_).*$": {}}, "additionalProperties": False},
    "pattern": {"type": "string", "pattern": "^(?!x).*$"},
    "pattern ": {"type": "string", "pattern": r"^(v)\1?$"},
    "oneOf": {"oneOf": [{"required": ["x"]}, {"required": ["y"]}, {"type": "string"}]},
    "uniqueItems": {"uniqueItems": True},
    "not": {"not": {"const": 1}},
    "maxLength": {"minLength": 1, "maxLength": 0, "type": "string"},
}


@pytest.fixture(scope="module")
def llm(target):
    with LLM(target, speculation="off") as opened:
        yield opened


def holding(schema):
    return {"type": "object", "properties": {"a": schema, "b": DIGIT}, "required": ["a"]}


def fitting_value(name):
    return {"k": 1} if name == "patternProperties" else "v"


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(arguments)}}}\n</tool_call>'


@pytest.mark.parametrize("name", UNENFORCEABLE)
def test_only_the_keyword_that_cannot_be_enforced_is_lost(llm, name):
    schema, value = holding(UNENFORCEABLE[name]), fitting_value(name)
    tools = ReplyJudge(llm, ASK, tools=[tool(schema, "odd"), tool(holding(DIGIT), "other")])
    assert tools.allows(call("odd", {"a": value, "b": "1"}))
    broken = [("odd", {"a": value, "b": "x"}), ("odd", {}), ("other", {"a": "x"})]
    assert not any(tools.allows(call(*each)) for each in broken)
    answer = ReplyJudge(llm, ASK, SamplingParams(json_schema=schema, strict_schema=False))
    assert [answer.allows(json.dumps({"a": value, "b": b})) for b in "1x"] == [True, False]


@pytest.mark.parametrize("name", UNENFORCEABLE)
def test_a_strict_schema_is_refused_with_its_property_and_keyword(llm, name):
    schema = holding(UNENFORCEABLE[name])
    place = f"({name.strip()} at /properties/a)"
    tools = [tool(holding(DIGIT), "fine", strict=True), tool(schema, "odd", strict=True)]
    with pytest.raises(ForedraftError, match="strict tool odd") as refusal:
        llm.chat(ASK, tools=tools)
    assert place in str(refusal.value)
    with pytest.raises(ForedraftError, match="strict set to false") as refusal:
        llm.chat(ASK, SamplingParams(json_schema=schema))
    assert place in str(refusal.value)


@pytest.mark.parametrize(
    "sloppy",
    [
        {"type": "int"},
        {"type": ["string", "None"]},
        {"type": "string", "required": True},
        {"type": "string", "enum": "abc", "minLength": "1"},
        {"type": "string", "enum": []},
        {"items": "string"},
        {"properties": ["x"]},
        {"anyOf": []},
        {"$ref": "#/properties/a"},
        "string",
    ],
    ids=str,
)
def test_a_mistake_in_a_tools_schema_does_not_fail_the_request(llm, sloppy):
    judge = ReplyJudge(llm, ASK, tools=[tool(holding(sloppy), "f")])
    assert [judge.allows(call("f", {"a": "v", "b": b})) for b in "1x"] == [True, False]


def test_a_strict_tool_with_a_wrong_type_is_named(llm):
    with pytest.raises(ForedraftError, match=r"strict tool odd .*int"):
        llm.chat(
            ASK, tools=[tool(None, "fine"), tool(holding({"type": "int"}), "odd", strict=True)]
        )


def test_what_pydantic_and_zod_write_is_accepted(llm):
    class Job(pydantic.BaseModel):
        path: Path
        id: pydantic.UUID4
        tags: set[int]

    schema = Job.model_json_schema()
    safe = {"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1}
    schema["properties"]["count"] = safe
    judge = ReplyJudge(llm, ASK, SamplingParams(json_schema=schema, strict_schema=False))
    job = {"path": "a/b", "id": str(uuid.UUID(int=5, version=4)), "tags": [1], "count": -3}
    assert judge.allows(json.dumps(job))
    assert not judge.allows(json.dumps(job | {"tags": ["1"]}))


def test_an_unknown_format_is_an_annotation_even_in_a_strict_schema(llm):
    def allows(form):
        schema = {"type": "string", "format": form}
        return ReplyJudge(llm, ASK, SamplingParams(json_schema=schema)).allows('"a"')

    assert (allows("path"), allows("date")) == (True, False)


def test_allowed_tools_limit_the_calls_and_leave_the_prompt_alone(llm):
    tools = [tool(None, "f"), tool(None, "g")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    judge = ReplyJudge(llm, ASK, tools=tools, choice=choice)
    assert judge.prompt == ReplyJudge(llm, ASK, tools=tools).prompt
    assert [judge.allows(each) for each in (call("g", {}), call("f", {}), "a")] == [1, 0, 0]
