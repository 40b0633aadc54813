"""Requests as clients write them for other servers, and the routes that only tokenize."""

import json
import re

import pytest
from support.checkpoints import BOS, END_OF_TURN, EOS, ids, reciting_checkpoint
from support.commands import served_in_thread
from support.dialects import Family, write_family

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 24, "seed": 3}


def said(server, **fields):
    response = server.http.post(CHAT, json=HELLO | fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    "fields",
    [
        {"store": True, "verbosity": "low", "cache_prompt": False, "keep_alive": "5m"},
        {"reasoning_effort": "low", "service_tier": "flex", "mirostat": 0, "mirostat_tau": 5},
        {"enable_thinking": True, "reasoning_effort": "low", "reasoning": {"enabled": True}},
        {"typical_p": 1.0, "repeat_penalty": 1, "top_a": 0, "n_predict": 24, "grammar": ""},
        {"model": "", "tool_choice": "", "response_format": {}, "logit_bias": [], "stop": []},
        {"max_completion_tokens": -1, "top_k": -1, "repetition_penalty": 0, "tools": []},
    ],
)
def test_a_field_that_asks_for_nothing_is_dropped(server, fields):
    assert said(server, **fields) == said(server)


CONST = {"type": "json_schema", "json_schema": {"schema": {"const": [1]}}}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repeat_penalty": 0.2}, {"repetition_penalty": 0.2}),
        ({"max_tokens": None, "n_predict": 3}, {"max_tokens": 3}),
        ({"max_tokens": -1, "n_predict": 3}, {"max_tokens": 3}),
        (
            {"guided_json": '{"const": [1]}', "response_format": {"type": "text"}},
            {"regex": r"\[1\]"},
        ),
        ({"guided_json": {"const": [1]}}, {"response_format": CONST}),
        ({"structured_outputs": {"json": {"const": [1]}}}, {"response_format": CONST}),
        (
            {"response_format": {"type": "json_object", "schema": {"const": [1]}}},
            {"regex": r"\[1\]"},
        ),
        ({"guided_choice": ["a+b (c)"]}, {"regex": r"a\+b \(c\)"}),
    ],
)
def test_another_engines_name_for_a_field_is_read(server, theirs, ours):
    assert said(server, **theirs) == said(server, **ours) != said(server)


def test_the_other_fields_are_refused_together(server):
    body = HELLO | {"typical_p": 0.5, "mirostat": 2, "keep_alive": 0, "audio": {}}
    error = server.http.post(CHAT, json=body).json()["error"]
    assert error["message"] == "typical_p, mirostat, audio are not supported"
    twice = server.http.post(CHAT, json=HELLO | {"n_predict": 5})
    assert "max_tokens is set twice" in twice.json()["error"]["message"]


def test_minus_one_is_no_seed_and_no_limit(server):
    assert len({said(server, seed=-1, min_tokens=24) for _ in range(3)}) == 3
    assert len(said(server, max_tokens=-1, regex="a{40}")) == 40
    body = {"prompt": "a", "max_tokens": -1, "regex": "a{40}"}
    assert server.http.post(TEXT, json=body).json()["choices"][0]["text"] == "a" * 40


@pytest.mark.parametrize(
    ("sent", "read"),
    [
        ("a\ud83d", "a\ufffd"),
        ("\ude00\ud83d\ud83d\ude00", "\ufffd\ufffd😀"),
        ("\\ud83d \\\ud83d", "\\ud83d \\\ufffd"),
    ],
    ids=ascii,
)
def test_half_of_an_emoji_becomes_a_replacement_character(server, sent, read):
    headers = {"Content-Type": "application/json"}
    body = json.dumps({"content": sent})
    assert server.http.post("/tokenize", content=body, headers=headers).json()["tokens"] == ids(
        read
    )


def test_a_schema_is_refused_only_if_it_is_strict(server):
    def post(**strict):
        schema = {"schema": {"type": "array", "uniqueItems": True}, **strict}
        form = {"type": "json_schema", "json_schema": schema}
        return server.http.post(CHAT, json=HELLO | {"response_format": form})

    assert post().json()["choices"][0]["message"]["content"].startswith("[")
    assert "uniqueItems" in post(strict=True).json()["error"]["message"]


def test_a_final_message_is_continued(server):
    messages = [*HELLO["messages"], {"role": "assistant", "content": "one, "}]
    fields = {"messages": messages, "continue_final_message": True}
    raw = {"prompt": "user: Hello\nassistant: one, ", "max_tokens": 24, "seed": 3}
    expected = server.http.post(TEXT, json=raw).json()["choices"][0]["text"]
    assert said(server, **fields, add_generation_prompt=False) == said(server, **fields) == expected
    both = server.http.post(CHAT, json=HELLO | fields | {"add_generation_prompt": True})
    assert both.status_code == 400


def test_a_prompt_that_is_too_long_is_refused_in_openais_words(server):
    error = server.http.post(TEXT, json={"prompt": "a" * 2000}).json()["error"]
    assert "This model's maximum context length is 1024 tokens" in error["message"]


@pytest.mark.parametrize(
    ("stop", "text"), [("<end>us", "ab"), ("b<end>", "a"), ("<end>x", "abuser"), ("bu", "a")]
)
def test_a_stop_string_may_hold_a_special_token_beside_text(tmp_path, stop, text):
    script = [*ids(">ab"), END_OF_TURN, *ids("user"), EOS]
    with served_in_thread(reciting_checkpoint(tmp_path, script), "off") as server:
        reply = server.http.post(TEXT, json={"prompt": ">", "stop": stop, "temperature": 0})
    assert reply.json()["choices"][0]["text"] == text


def test_text_goes_to_tokens_and_back_under_vllms_and_llama_cpps_names(server):
    def post(route, **body):
        return server.http.post(route, json=body).json()

    expected = {"tokens": [BOS, *ids("é"), EOS], "count": 4, "max_model_len": 1024}
    assert post("/tokenize", prompt="é</s>", model="tiny") == expected
    assert post("/tokenize", content="é</s>")["tokens"] == expected["tokens"][1:]
    assert post("/tokenize", prompt="a" * 2000, add_special_tokens=False)["count"] == 2000
    chat = post("/tokenize", messages=HELLO["messages"], add_generation_prompt=False)["tokens"]
    text = "<s>user: Hello\n"
    assert post("/detokenize", tokens=chat) == {"prompt": text, "content": text}
    assert "ids end at" in post("/detokenize", tokens=[10**6])["error"]["message"]
    assert "one of prompt" in post("/tokenize")["error"]["message"]
    assert post("/tokenize", prompt="a", model="other")["error"]["code"] == "model_not_found"


def test_a_suffix_makes_a_fill_in_the_middle_prompt(server, tmp_path):
    body = {"prompt": "a</s>", "suffix": "b", "temperature": 0}
    assert re.search("suffix needs a model", server.http.post(TEXT, json=body).text)
    tags = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>")
    script = "<|fim_middle|>xy<|file_sep|>z</s>"
    folder = write_family(tmp_path, Family("", visible=tags), reciting_checkpoint, script=script)
    with served_in_thread(folder, "off") as own:
        reply = own.http.post(TEXT, json=body).json()
    assert (reply["choices"][0]["text"], reply["usage"]["prompt_tokens"]) == ("xy", 10)
