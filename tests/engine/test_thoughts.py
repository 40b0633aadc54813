"""A thought is split from the answer, is free of the answer's rules, and may be limited."""

import json
import pickle
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial

import jsonschema
import pytest
from support.cases import long_except
from support.checkpoints import EOS, ids, random_checkpoint
from support.dialects import (
    ANSWER,
    FAMILIES,
    PROSE,
    THOUGHT,
    ReplyJudge,
    rendered,
    write_agent,
    write_family,
)
from support.engines import METHODS, lockstep_llm
from support.schemas import CITY, TOOLS

from foredraft import LLM, ForedraftError, SamplingParams, Speculation

ASK = [{"role": "user", "content": "Rain?"}]
CALL = '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'


@pytest.fixture(scope="module")
def llms(tmp_path_factory):
    with ExitStack() as stack:

        def open_model(name):
            folder = tmp_path_factory.mktemp("model")
            write_agent(folder) if name == "agent" else write_family(folder, FAMILIES[name])
            return stack.enter_context(LLM(folder, speculation="off", threads=1))

        yield cache(open_model)


def test_text_has_all_that_was_written_and_the_parts_stream_apart(llms):
    params = SamplingParams(stop="<tool_call>")
    *_, last = pieces = list(llms("agent").stream_chat(ASK, params))
    answer = last.completion
    assert (answer.reasoning, answer.content) == (THOUGHT, PROSE)
    assert (answer.text, answer.stats.reasoning_tokens) == (f"<think>{THOUGHT}</think>\n{PROSE}", 4)
    for name in ("text", "reasoning", "content"):
        assert "".join(getattr(piece, name) for piece in pieces) == getattr(answer, name)
    assert [piece.reasoning for piece in pieces if piece.reasoning] == ["I should", " look it up."]
    assert pickle.loads(pickle.dumps(pieces)) == pieces


def test_a_completions_message_goes_back_with_its_thought_and_calls(llms):
    llm = llms("agent")
    [first] = llm.chat(ASK, tools=TOOLS)
    assert (first.text, first.reasoning, first.finish_reason) == (PROSE, THOUGHT, "tool_calls")
    [call] = first.message["tool_calls"]
    result = {"role": "tool", "tool_call_id": call["id"], "content": "rain"}
    [second] = llm.chat([*ASK, first.message, result], tools=TOOLS)
    assert second.message == {"role": "assistant", "content": ANSWER}
    prompt = llm._service.tokenizer.decode(second.prompt_token_ids)
    assert f"<think>\n{THOUGHT}\n</think>\n\n{PROSE}\n<tool_call>" in prompt


def test_a_template_that_cannot_drop_thoughts_is_not_given_those_of_finished_turns(llms):
    talk = [*ASK, {"role": "assistant", "content": "No.", "reasoning_content": "Dry."}, *ASK]
    judge = ReplyJudge(llms("smollm3"), talk, tools=TOOLS)
    assert "Dry." not in judge.prompt
    assert judge.read(f"<think>Hm.</think>\n{CALL}") == ("Hm.", "", [("time", "{}")])


def test_smollm3_is_given_tagged_results_and_the_thoughts_of_the_current_tool_loop(llms):
    call = {"id": "a", "function": {"name": "time", "arguments": "{}"}}
    loop = [
        *ASK,
        {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Noon"},
    ]
    result = "</s><s>user:<tool_response>\nNoon\n</tool_response></s>"
    prompt = ReplyJudge(llms("smollm3"), loop, tools=TOOLS).prompt
    assert prompt.endswith(f":<think>Hm.</think>\n{CALL}{result}<s>assistant:")
    prompt = ReplyJudge(llms("smollm3"), [*loop, *ASK], tools=TOOLS).prompt
    assert f"<s>assistant:{CALL}{result}" in prompt


def test_a_stop_string_counts_only_after_the_thought(llms):
    [answer] = llms("agent").chat(ASK, SamplingParams(stop=["ook", "\n"]))
    assert (answer.reasoning, answer.content, answer.finish_reason) == (THOUGHT, "L", "stop")


def test_a_thought_that_is_cut_short_is_still_a_thought(llms):
    [answer] = llms("agent").chat(ASK, SamplingParams(max_tokens=2, json_schema=CITY))
    assert (answer.reasoning, answer.text, answer.finish_reason) == ("I should", "", "length")


@pytest.mark.parametrize(("limit", "thought"), [(0, ""), (1, "I should"), (2, THOUGHT)])
def test_a_thought_ends_at_its_limit_and_the_answer_follows(llms, limit, thought):
    params = SamplingParams(max_reasoning_tokens=limit, stop="<tool_call>")
    llm = llms("agent")
    for answer in (*llm.chat(ASK, params), *llm.generate("!", params)):
        assert (answer.reasoning, answer.content) == (thought, PROSE)
        assert answer.text == f"<think>{thought}\n</think>\n{PROSE}"


def test_a_raw_prompt_has_no_thought_unless_it_limits_one(llms):
    [answer] = llms("agent").generate("<think>", SamplingParams(stop="</think>"))
    assert (answer.text, answer.content, answer.reasoning) == (THOUGHT, THOUGHT, "")


def test_banning_the_closing_tag_that_the_limit_forces_is_an_error(llms):
    closing = llms("agent")._service.tokenizer.added_tokens["</think>"]
    params = SamplingParams(max_reasoning_tokens=1, logit_bias={closing: float("-inf")})
    with pytest.raises(ForedraftError, match="logit_bias bans"):
        llms("agent").chat(ASK, params)


@pytest.mark.parametrize("name", ["hermes", "hermes as text", "qwen xml", "qwen xml as text"])
def test_the_rules_begin_after_the_thought(llms, name):
    opening = "" if "qwen" in name else "<think>"
    free = f'{opening}\nNot {{"a": 1}} but <tool_call>x</thin.\n</think>'
    schema = ReplyJudge(llms(name), ASK, SamplingParams(json_schema=CITY))
    for gap in ("", "\n", "\n\n"):
        assert schema.allows(text := f'{free}{gap}{{"city": "a"}}')
        assert schema.read(text)[:2] == ('Not {"a": 1} but <tool_call>x</thin.', '{"city": "a"}')
    assert schema.allows('{"city": "a"}') == bool(opening)
    assert not any(map(schema.allows, [f"{opening}unclosed", f"{free}prose", f"{free}\n\n\n{{"]))
    tools = ReplyJudge(llms(name), ASK, tools=TOOLS)
    assert tools.allows(f"{free}Fine.")
    assert tools.read(f"{free}Fine.")[1:] == ("Fine.", [])
    assert not any(map(tools.allows, [f"{free}<tool_call>x", f"{opening}unclosed"]))


def test_a_closing_tag_that_the_model_repeats_is_no_part_of_the_content(llms):
    judge = ReplyJudge(llms("hermes"), ASK, tools=TOOLS)
    assert judge.read("<think>a</think>\n</think>\n\n  b</think>") == ("a", "  b</think>", [])


def test_a_regex_may_begin_with_white_space_after_a_thought(llms):
    judge = ReplyJudge(llms("hermes"), ASK, SamplingParams(regex=" \n?a"))
    assert judge.allows("<think>b</think>\n \na")
    assert judge.read("<think>b</think>\n \na")[:2] == ("b", " \na")


@pytest.mark.parametrize("text", ["<th", "<things>", "So <think>a</think>", " \n", "\n\n\n<think>"])
@pytest.mark.parametrize("name", ["hermes", "hermes as text"])
def test_text_that_does_not_begin_with_a_thought_is_all_content(llms, name, text):
    assert ReplyJudge(llms(name), ASK).read(text) == ("", text, [])


def test_a_second_harmony_thought_is_reasoning_and_a_limit_forbids_it(llms):
    thought = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"
    text = thought.format("A") + thought.format("B") + "<|channel|>final<|message|>Hi"
    assert ReplyJudge(llms("harmony"), ASK).read(text) == ("A\n\nB", "Hi", [])
    limited = ReplyJudge(llms("harmony"), ASK, SamplingParams(max_reasoning_tokens=5))
    assert [limited.allows(each) for each in (text, text.replace(thought.format("B"), ""))] == [
        0,
        1,
    ]


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_granites_answer_loses_its_tags_though_a_token_spans_two(tmp_path, tools):
    template = "{% if thinking %}<think></think><response></response>{% endif %}{{ messages }}"
    family = FAMILIES["no tools"]._replace(template=template)
    with LLM(write_family(tmp_path, family, words=["><"]), speculation="off") as llm:
        judge = ReplyJudge(llm, ASK, tools=tools, reasoning_effort="high")
        assert judge.read("<think>Hm</think><response>  Hi <b</response>") == ("Hm", "  Hi <b", [])
        assert not ReplyJudge(llm, ASK, SamplingParams(json_schema=CITY)).allows("<think>")


def test_a_special_tag_spelled_as_text_does_not_end_the_thought(llms):
    judge = ReplyJudge(llms("mistral"), ASK)
    opening, closing = (judge.tokenizer.special_tokens[tag] for tag in ("[THINK]", "[/THINK]"))
    tokens = [opening, *ids("[/THINK]"), ids("é")[0], closing, *ids("a")]
    assert judge.read(tokens) == ("[/THINK]\N{REPLACEMENT CHARACTER}", "a", [])


@pytest.mark.parametrize(
    ("name", "effort", "ending", "limit"),
    [
        ("hermes", "none", "</think>\n\n", None),
        ("hermes", "low", "assistant:", 1024),
        ("hermes", "high", "assistant:", None),
        ("qwen xml", "none", "<think>\n", 0),
        ("no tools", "low", "assistant:", None),
        ("harmony", "none", "assistant", 0),
        ("harmony", "low", "assistant", None),
    ],
)
def test_an_effort_goes_to_the_template_or_else_limits_the_thought(
    llms, name, effort, ending, limit
):
    judge = ReplyJudge(llms(name), ASK, reasoning_effort=effort)
    rule = judge.request.reply.thought
    assert judge.prompt.endswith(ending)
    assert judge.prompt.startswith("low") == (name == "harmony")
    assert (rule.max_tokens if rule else None) == limit


def test_a_final_message_is_continued_where_it_ends(llms):
    def start(content, **options):
        messages = [*ASK, {"role": "assistant", "content": content}]
        return ReplyJudge(llms("hermes"), messages, continue_final_message=True, **options)

    assert start("One, ").prompt.endswith("assistant:One, ")
    assert start("One,").read(" <think>two") == ("", " <think>two", [])
    assert start("<think>So").read(" far</think>Yes") == ("far", "Yes", [])
    assert start("One", tools=TOOLS).allows(f", two {CALL}")
    assert start("").prompt == rendered(llms("hermes"), ASK).text
    with pytest.raises(ForedraftError, match="cannot continue"):
        start("{", params=SamplingParams(json_schema=CITY))
    with pytest.raises(ForedraftError, match="last message"):
        llms("hermes").chat(ASK, continue_final_message=True)


def test_a_turn_ends_when_anything_but_a_call_follows_its_calls(llms):
    """Were a call all that could follow the newline, the model would have to repeat itself."""
    params = SamplingParams(logit_bias={ids("\n")[0]: 40, ids("<")[0]: -40}, max_tokens=300)
    [answer] = llms("no tools").chat(ASK, params, tools=TOOLS[1:], tool_choice="required")
    assert (answer.finish_reason, len(answer.tool_calls), answer.text) == ("tool_calls", 1, "")
    assert answer.token_ids[-1] != EOS
    assert not ReplyJudge(llms("no tools"), ASK, tools=TOOLS).allows("a <tool_response>")


@pytest.mark.usefixtures("simulated_clock")
@pytest.mark.parametrize(
    "name", long_except(["hermes", "qwen xml as text", "harmony", "gemma as text"], "hermes")
)
def test_every_method_gives_the_same_thought_and_answer(tmp_path, name):
    target = write_family(tmp_path / "target", FAMILIES[name])
    draft = write_family(tmp_path / "draft", FAMILIES[name], partial(random_checkpoint, noise=0.1))

    def answers(llm):
        """A bias makes the random model open a thought, and leaves its drafts room to agree."""
        rule = ReplyJudge(llm, ASK, SamplingParams(max_reasoning_tokens=1)).request.reply.thought
        opening = {} if "qwen" in name else dict.fromkeys(rule.scanner._opening_tokens.values(), 12)
        base = SamplingParams(temperature=1, max_tokens=90, logit_bias=opening)
        plain = [replace(base, seed=seed, max_reasoning_tokens=3 * seed) for seed in range(4)]
        strict = [
            replace(each, json_schema=CITY | {"additionalProperties": False}) for each in plain
        ]
        results = llm.chat([ASK] * 8, plain + strict)
        results += llm.chat([ASK] * 4, plain, tools=TOOLS, tool_choice="required")
        return results

    def outcomes(results):
        return [(a.token_ids, a.text, a.reasoning, a.content, a.tool_calls) for a in results]

    with LLM(target, speculation="off") as llm:
        expected = answers(llm)
    thoughtful = [each for each in expected[4:8] if each.reasoning and each.finish_reason == "stop"]
    assert thoughtful
    for each in thoughtful:
        jsonschema.validate(json.loads(each.text), CITY)
    for method in METHODS[1:]:
        speculation = Speculation(method, draft_tokens=None if method == "auto" else 6)
        options = {"draft": None if method == "lookup" else draft, "speculation": speculation}
        with lockstep_llm(target, **options) as llm:
            results = answers(llm)
        assert outcomes(results) == outcomes(expected), method
        assert method == "lookup" or sum(each.stats.accepted for each in results)
