"""OpenAI's own client, against a running server."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from support.checkpoints import BOS, EOS, edit_json, ids, reciting_checkpoint
from support.commands import answer_that_needs_each, metric, served_in_thread
from support.dialects import FAMILIES, write_family
from support.engines import METHODS
from support.schemas import PERSON, TOOLS

from foredraft import LLM, SamplingParams, Speculation

HELLO = [{"role": "user", "content": "hello"}]
SEEDED = {"model": "tiny", "seed": 3, "max_tokens": 24}


@pytest.fixture(scope="module")
def llm(target):
    with LLM(target, speculation="off", prefix_cache_tokens=0) as opened:
        yield opened


def chat(client, **fields):
    reply = client.chat.completions.create(**SEEDED | {"messages": HELLO} | fields)
    ChatCompletion.model_validate(reply.to_dict())
    return reply


def test_the_model_is_listed(client):
    [model] = client.models.list()
    assert (model.id, model.max_model_len, client.models.retrieve("tiny")) == ("tiny", 1024, model)
    with pytest.raises(openai.NotFoundError) as caught:
        client.models.retrieve("other/model")
    assert caught.value.code == "model_not_found"


@pytest.mark.parametrize(
    ("fields", "extras"),
    [
        ({}, {}),
        ({"temperature": 0}, {"repetition_penalty": 1.4}),
        ({"temperature": 1.5, "top_p": 0.8, "stop": ["5", "+"]}, {"min_tokens": 9}),
        ({"presence_penalty": -2, "frequency_penalty": 0.5}, {"top_k": 4}),
        ({}, {"min_p": 0.5}),
        ({"logit_bias": {EOS: 7, 70: 5}}, {"ignore_eos": True, "stop_token_ids": [247]}),
        ({}, {"regex": "[a-z]{5}!"}),
    ],
)
def test_fields_mean_what_the_librarys_options_do(client, llm, fields, extras):
    seed, expected = answer_that_needs_each(
        llm, HELLO, fields | extras, temperature=1, max_tokens=24
    )
    fields = fields | {"seed": seed}
    reply = chat(client, **fields, extra_body=extras)
    [choice], usage = reply.choices, reply.usage
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    counts = len(expected.prompt_token_ids), len(expected.token_ids)
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (
        *counts,
        sum(counts),
    )
    text = client.completions.create(
        **SEEDED | fields, prompt=expected.prompt_token_ids, extra_body=extras
    )
    assert Completion.model_validate(text.to_dict()).choices[0].text == expected.text


def test_newer_spellings_mean_the_same(client):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    new = chat(
        client,
        messages=[{"role": "developer", "content": "Hi"}, {"role": "user", "content": parts}],
        max_tokens=None,
        max_completion_tokens=24,
        top_p=0,
        user="someone",
        store=False,
    )
    old = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "one\ntwo"}]
    assert new.choices == chat(client, messages=old, temperature=0).choices
    assert new.usage.completion_tokens == 24


def test_a_top_k_of_minus_one_keeps_all_tokens(client):
    assert chat(client, extra_body={"top_k": -1}).choices == chat(client).choices


def test_template_options_reach_the_template(client):
    reply = chat(client, extra_body={"chat_template_kwargs": {"opening": "1234"}})
    assert reply.usage.prompt_tokens == len([BOS, *ids("user: hello\n1234")])


def test_the_default_temperature_is_the_checkpoints_if_it_samples(copy, client):
    edit_json(copy / "generation_config.json", do_sample=True, temperature=2)
    with served_in_thread(copy) as server:
        choices = chat(server.client).choices
    assert choices == chat(client, temperature=2).choices != chat(client).choices


def test_seeded_choices_differ_and_repeat(client):
    reply = chat(client, n=4)
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert len({choice.message.content for choice in reply.choices}) == 4
    assert chat(client, n=4).choices == reply.choices
    single = chat(client)
    assert (single.choices, single.usage.prompt_tokens) == (
        reply.choices[:1],
        reply.usage.prompt_tokens,
    )
    assert chat(client, seed=None).choices != chat(client, seed=None).choices


def test_a_stream_adds_up_to_the_whole(client):
    fields = {"n": 3, "logprobs": True, "top_logprobs": 2, "stop": ["5+", "Z"], "max_tokens": 80}
    whole = chat(client, **fields)
    assert whole.choices != chat(client, **fields | {"stop": None}).choices
    *chunks, last = client.chat.completions.create(
        **SEEDED | fields, messages=HELLO, stream=True, stream_options={"include_usage": True}
    )
    assert (last.choices, last.usage) == ([], whole.usage)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    deltas = [ChatCompletionChunk.model_validate(chunk.to_dict()).choices[0] for chunk in chunks]
    for choice in whole.choices:
        own = [delta for delta in deltas if delta.index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [
            choice.finish_reason
        ]
        logprobs = [entry for each in own if each.logprobs for entry in each.logprobs.content]
        assert logprobs == choice.logprobs.content


def test_a_prediction_is_counted_and_changes_no_answer(client):
    fields = {"temperature": 0, "n": 2, "extra_body": {"regex": "[a-z]{20}"}}
    plain = chat(client, **fields)
    assert plain.usage.completion_tokens_details is None
    text = plain.choices[0].message.content
    parts = [{"type": "text", "text": part} for part in (text[:9], text[9:], "123")]
    for content in (text + "123", parts):
        fields["prediction"] = {"type": "content", "content": content}
        reply = chat(client, **fields)
        details = reply.usage.completion_tokens_details
        assert reply.choices == plain.choices
        assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (40, 6)
    *_, last = client.chat.completions.create(
        **SEEDED | fields, messages=HELLO, stream=True, stream_options={"include_usage": True}
    )
    assert last.usage.completion_tokens_details == details


def test_a_predictions_part_may_have_a_cache_breakpoint(client):
    part = {"type": "text", "text": "abc", "prompt_cache_breakpoint": {"mode": "explicit"}}
    reply = chat(client, prediction={"type": "content", "content": [part]})
    details = reply.usage.completion_tokens_details
    assert details.accepted_prediction_tokens + details.rejected_prediction_tokens == 3


def test_continuous_usage_counts_the_tokens_so_far(client):
    chunks = client.completions.create(
        **SEEDED, prompt="a", stream=True, stream_options={"continuous_usage_stats": True}
    )
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(set(counts))
    assert counts[0] < counts[-1] == 24


def test_logprobs_are_the_targets_and_spell_the_content(client, llm):
    [expected] = llm.chat(
        HELLO, SamplingParams(seed=3, temperature=1, logprobs=3, regex="(é|😀){4}")
    )
    [choice] = chat(
        client, logprobs=True, top_logprobs=3, extra_body={"regex": "(é|😀){4}"}
    ).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == expected.text
    assert re.fullmatch(r"bytes:\\x(c3|f0)", entries[0].token)
    assert [(e.logprob, [top.logprob for top in e.top_logprobs]) for e in entries] == [
        (each.logprob, list(each.top.values())) for each in expected.logprobs[:-1]
    ]


@pytest.mark.parametrize("max_tokens", [0, 1, 5])
def test_echo_scores_the_prompt_warm_or_cold_streamed_or_not(client, llm, max_tokens):
    prompt = f"{max_tokens}é XYZ" + "long enough to be cached " * 3
    fields = SEEDED | {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    [expected] = llm.generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=1))
    reply = client.completions.create(**fields)
    [choice], count = reply.choices, len(expected.prompt_token_ids)
    scores = choice.logprobs
    assert (choice.text[: len(prompt)], reply.usage.completion_tokens) == (prompt, max_tokens)
    assert scores.token_logprobs[:count] == [
        each and each.logprob for each in expected.prompt_logprobs
    ]
    assert {len(each) for each in scores.to_dict().values()} == {count + max_tokens}
    assert scores.tokens[:6] == ["<s>", str(max_tokens), "bytes:\\xc3", "bytes:\\xa9", " ", "XYZ"]
    assert scores.text_offset[:7] == [0, 0, 1, 2, 2, 3, 6]
    assert scores.top_logprobs[1][scores.tokens[1]] == scores.token_logprobs[1]
    assert client.completions.create(**fields).choices == reply.choices
    parts = [chunk.choices[0] for chunk in client.completions.create(**fields, stream=True)]
    assert "".join(part.text for part in parts) == choice.text
    for name, whole in scores.to_dict().items():
        assert [item for part in parts for item in getattr(part.logprobs, name)] == whole


def test_without_echo_only_the_answer_is_scored(client):
    [choice] = client.completions.create(**SEEDED, prompt="a", logprobs=1).choices
    assert {len(each) for each in choice.logprobs.to_dict().values()} == {24}


def test_a_batch_of_prompts_gets_n_choices_each(client):
    def texts(prompt):
        reply = client.completions.create(
            model="tiny", seed=1, prompt=prompt, n=2, extra_body={"ignore_eos": True}
        )
        assert reply.usage.completion_tokens == 16 * len(reply.choices)  # The default max_tokens.
        return [choice.text for choice in reply.choices]

    batch = texts(["a", "b"])
    assert len(set(batch)) == 4
    assert batch == texts("a") + texts("b") == texts([[BOS, *ids("a")], [BOS, *ids("b")]])


def test_structured_output_parses(client):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        is_good: bool

    class Home(pydantic.BaseModel):
        pet: Pet
        other: Pet | None

    reply = client.chat.completions.parse(
        model="tiny", messages=HELLO, response_format=Home, seed=0
    )
    assert isinstance(reply.choices[0].message.parsed.pet, Pet)
    closing = {ids("}")[0]: 100}
    [choice] = chat(client, response_format={"type": "json_object"}, logit_bias=closing).choices
    assert json.loads(choice.message.content) == {}


def test_several_calls_are_made_and_streamed(tmp_path):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "'
    words = [f"{call}Os", f'lo"}}}}\n</tool_call>\n{call}Ro', 'me"}}\n</tool_call>']
    script = f":{''.join(words)}</s>"
    folder = write_family(tmp_path, FAMILIES["no tools"], reciting_checkpoint, words, script=script)
    with served_in_thread(folder) as server:
        [several] = chat(server.client, tools=TOOLS).choices
        with server.client.chat.completions.stream(**SEEDED, messages=HELLO, tools=TOOLS) as stream:
            *_, last = (event.snapshot for event in stream if event.type == "chunk")
    for message in (several.message, last.choices[0].message):
        cities = [json.loads(call.function.arguments)["city"] for call in message.tool_calls]
        assert (cities, len({call.id for call in message.tool_calls})) == (["Oslo", "Rome"], 2)


def test_a_tool_is_called_and_answered(client):
    fields = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 190, "temperature": 2}
    again = {ids("\n")[0]: 30}
    [one] = chat(client, **fields, logit_bias=again, parallel_tool_calls=False).choices
    [call] = one.message.tool_calls
    assert (one.finish_reason, one.message.content) == ("tool_calls", None)
    assert isinstance(json.loads(call.function.arguments), dict)
    result = {"role": "tool", "tool_call_id": call.id, "content": "wet"}
    reply = chat(client, messages=[*HELLO, one.message, result], tools=TOOLS, tool_choice="none")
    assert reply.choices[0].message.tool_calls is None


def test_line_separators_in_the_text_do_not_split_events(tmp_path):
    with served_in_thread(reciting_checkpoint(tmp_path, [*ids(">\n\u2028\x85"), EOS])) as server:
        body = {"messages": HELLO, "stream": True, "temperature": 0}
        *events, done = filter(
            None, server.http.post("/v1/chat/completions", json=body).text.splitlines()
        )
    deltas = [json.loads(event.removeprefix("data: "))["choices"][0]["delta"] for event in events]
    assert ("".join(d.get("content", "") for d in deltas), done) == ("\n\u2028\x85", "data: [DONE]")


@pytest.mark.parametrize("method", METHODS)
def test_a_seed_gives_one_text_cold_warm_in_a_crowd_and_preempted(target, draft, llm, method):
    talk = [{"role": "user", "content": "A question that fills more than one page of the cache."}]
    schema = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}
    kinds = [{"extra_body": {"min_tokens": 56}}, {"response_format": schema}]
    expected = [
        llm.chat(talk, SamplingParams(seed=3, temperature=1, max_tokens=56, **kind))[0].text
        for kind in ({"min_tokens": 56}, {"json_schema": PERSON})
    ]
    # Under ssd, every round waits for the worker, or lookup alone could make all the drafts.
    settings = {"outcomes": 4, "backup": "draft"} if method == "ssd" else {}
    speculation = Speculation(method, draft_tokens=None if method == "off" else 3, **settings)
    options = {"draft": None if method in ("off", "lookup") else draft, "kv_cache_tokens": 512}
    with served_in_thread(target, speculation, **options) as server:

        def ask(kind):
            return chat(server.client, messages=talk, max_tokens=56, **kind)

        replies = [ask(kind) for kind in kinds * 2]
        cached = [reply.usage.prompt_tokens_details.cached_tokens for reply in replies]
        assert cached == [0, 32, 32, 32]
        with ThreadPoolExecutor(5) as pool:
            crowd = pool.submit(ask, kinds[0] | {"n": 8, "seed": None})
            replies += pool.map(ask, kinds * 2)
            replies += [ask(kind | {"n": 17}) for kind in kinds]
        assert [reply.choices[0].message.content for reply in replies] == expected * 5
        assert len(crowd.result().choices) == 8
        assert metric(server, "preemptions_total") > 0
        assert metric(server, "cache_held_pages") == 0
        if method != "off":
            assert metric(server, "accepted_total") > 0 < metric(server, "rejections_total")
        assert (metric(server, "hit_rate") > 0) == (method == "ssd")


def test_metrics_follow_the_requests(server, client):
    names = [
        "generated_tokens_total",
        "prompt_tokens_total",
        "first_token_seconds_count",
        'requests_total{route="/v1/chat/completions",status="200"}',
    ]
    chat(client)
    before = [metric(server, name) for name in names]
    usage = chat(client).usage
    growth = [metric(server, name) - value for name, value in zip(names, before, strict=True)]
    assert growth == [usage.completion_tokens, usage.prompt_tokens, 1, 1]
    assert 0 < metric(server, "acceptance_rate") < 1
    assert server.http.get("/health").json() == {"status": "ok"}
