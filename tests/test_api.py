"""The public interface, and what it says of bad input."""

import importlib.metadata
import logging
import pickle
import socket
import subprocess
import sys
from typing import Literal
from unittest import mock

import numpy as np
import pydantic
import pytest
from support.checkpoints import BOS, VOCABULARY, edit_json, ids
from support.engines import drafter_of

import foredraft
from foredraft import LLM, ForedraftError, SamplingParams, Speculation, Stats
from foredraft._drafters.ssd.client import SsdDrafter
from foredraft._runtime import drafts
from foredraft._system import machine
from foredraft._types.options import EngineOptions

BRIEF = SamplingParams(max_tokens=8, ignore_eos=True)
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def llm(target):
    with LLM(target, max_context=64) as opened:
        yield opened


def test_prompts_may_be_a_string_strings_or_ids(llm):
    [one] = llm.generate("hello", BRIEF)
    assert one.prompt_token_ids == [BOS, *ids("hello")]
    several = llm.generate(["hello", one.prompt_token_ids, np.array(one.prompt_token_ids)], BRIEF)
    assert [each.token_ids for each in several] == [one.token_ids] * 3
    assert llm.generate([]) == []


def test_chat_takes_one_conversation_or_several(llm):
    [one] = llm.chat(HELLO, BRIEF)
    assert one.prompt_token_ids == [BOS, *ids("user: hello\n>")]
    assert [each.text for each in llm.chat([HELLO, HELLO], BRIEF)] == [one.text] * 2
    assert "".join(piece.text for piece in llm.stream_chat(HELLO, BRIEF)) == one.text


def test_template_options_reach_the_template(llm):
    [completion] = llm.chat(HELLO, BRIEF, template_options={"opening": "?"})
    assert completion.prompt_token_ids[-1:] == ids("?")


def test_logprobs_are_absent_unless_asked_for_and_ignore_temperature(llm):
    [bare] = llm.generate("hello", BRIEF)
    assert (bare.logprobs, bare.prompt_logprobs) == (None, None)
    [cold] = llm.generate("hello", SamplingParams(max_tokens=1, logprobs=0))
    assert cold.logprobs[0].top == {}
    [hot] = llm.generate("hello", SamplingParams(max_tokens=1, logprobs=999, temperature=9))
    assert hot.logprobs[0].top[cold.token_ids[0]] == cold.logprobs[0].logprob
    assert np.exp(list(hot.logprobs[0].top.values())).sum() == pytest.approx(1)


def test_rates_follow_from_the_counts():
    stats = Stats(rounds=4, drafted=16, accepted=6, rejections=2, outcome_hits=1, outcome_misses=3)
    assert (stats.tokens_per_round, stats.acceptance_rate, stats.hit_rate) == (2.5, 0.75, 0.25)
    assert (Stats().tokens_per_round, Stats().acceptance_rate, Stats().hit_rate) == (None,) * 3


@pytest.mark.parametrize(
    ("generation", "params", "expected"),
    [
        ({"temperature": 0.6, "top_k": 7}, {}, (0.0, 7)),
        ({"do_sample": True}, {}, (1.0, 0)),
        ({"do_sample": True, "temperature": 0.6, "top_k": 7}, {}, (0.6, 7)),
        ({"do_sample": True, "top_k": 7}, {"temperature": 0, "top_k": 0}, (0.0, 0)),
        ({"do_sample": False}, {"temperature": 0.3}, (0.3, 0)),
    ],
)
def test_unset_parameters_come_from_the_generation_config(copy, generation, params, expected):
    edit_json(copy / "generation_config.json", **generation)
    with LLM(copy) as llm:
        sampling = llm._service.inputs.make([5], SamplingParams(**params)).sampling
    assert (sampling.temperature, sampling.top_k) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -0.1),
        ("temperature", float("nan")),
        ("temperature", float("inf")),
        ("temperature", "hot"),
        ("top_k", -1),
        ("top_k", 1.5),
        ("top_k", 2**40),
        ("top_p", 0),
        ("top_p", 1.1),
        ("min_p", 2),
        ("repetition_penalty", 0),
        ("presence_penalty", float("nan")),
        ("logit_bias", {-1: 1.0}),
        ("logit_bias", {1: float("nan")}),
        ("logit_bias", {1: float("inf")}),
        ("seed", 1.5),
        ("max_tokens", 0),
        ("max_tokens", True),
        ("min_tokens", 11),
        ("stop", [""]),
        ("stop", ""),
        ("stop", [1]),
        ("logprobs", -1),
    ],
)
def test_a_parameter_out_of_range_is_named(name, value):
    with pytest.raises(ForedraftError, match=name):
        SamplingParams(**{"max_tokens": 10, name: value})


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"method": "fast"}, "one of auto, off"),
        ({"draft_tokens": 0}, "draft_tokens"),
        ({"method": "off", "draft_tokens": 4}, "draft_tokens has no meaning"),
        ({"method": "chain", "outcomes": 4}, "outcomes has no meaning"),
        ({"method": "lookup", "backup": "draft"}, "backup has no meaning"),
        ({"method": "tree", "shape": "tree"}, "shape has no meaning"),
        ({"method": "tree", "acceptance": "ratio"}, "chains only"),
        ({"method": "ssd", "shape": "tree", "acceptance": "ratio"}, "chains only"),
        ({"method": "ssd", "downweight": 0.5}, "needs acceptance='ratio'"),
        ({"method": "ssd", "acceptance": "ratio", "downweight": 2}, "downweight"),
    ],
)
def test_speculation_that_makes_no_sense_is_refused(settings, problem):
    with pytest.raises(ForedraftError, match=problem):
        Speculation(**settings)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"quantize": "int3"}, "one of int8, int4"),
        ({"kv_quantize": "int4"}, "kv_quantize.*int8"),
        ({"threads": 0}, "threads"),
        ({"speculation": 4}, "speculation"),
        ({"speculation": "chain"}, "needs a draft model"),
        ({"speculation": "ssd", "draft": None}, "needs a draft model"),
        ({"draft": "tcp://127.0.0.1"}, "tcp://host:port"),
        ({"max_context": 1025}, "cannot exceed"),
        ({"max_context": 100, "kv_cache_tokens": 64}, "holds 64 tokens"),
        ({"kv_cache_tokens": 2**31 - 1}, "lower kv_cache_tokens"),
        ({"trace": "/no/such/folder/trace.json"}, "cannot write"),
    ],
)
def test_a_bad_option_is_named(target, options, problem):
    with pytest.raises(ForedraftError, match=problem):
        LLM(target, **options)


@pytest.mark.parametrize(
    ("scheme", "method", "problem"),
    [("tcp", "chain", "serves the method 'ssd'"), ("http", "auto", "tcp://host:port")],
)
def test_a_workers_address_that_cannot_be_used_is_named(target, scheme, method, problem):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"{scheme}://127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(ForedraftError, match=problem):
            LLM(target, draft=address, speculation=method)


def test_the_keywords_of_llm_are_the_engines_options_and_each_is_passed_on():
    chosen = EngineOptions(
        draft="draft",
        quantize="int4",
        draft_quantize="int8",
        device="cuda:1",
        draft_device="cpu",
        backend="torch",
        draft_backend="native",
        tensor_parallel=2,
        cuda_graphs=False,
        threads=3,
        draft_threads=4,
        max_context=5,
        kv_cache_tokens=6,
        prefix_cache_tokens=7,
        draft_key="key",
        trace="trace",
        kv_quantize="int8",
        weight_cache="weights",
        chat_template="template",
        special_tokens_in_messages=True,
        dtype="float16",
    )
    assert not vars(chosen).items() & vars(EngineOptions()).items()
    for keywords, options in (({}, EngineOptions()), (vars(chosen), chosen)):
        with mock.patch("foredraft._api.llm.Service") as service:
            LLM("model", **keywords)
        service.assert_called_once_with("model", Speculation(), options)


def test_an_unknown_option_is_an_error(target):
    with pytest.raises(TypeError, match="quantise"):
        LLM(target, quantise="int8")


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda llm: llm.generate(""), "empty"),
        (lambda llm: llm.generate([[]]), "empty"),
        (lambda llm: llm.stream(""), "empty"),
        (lambda llm: llm.generate("x" * 63), "64 tokens"),
        (lambda llm: llm.generate([[VOCABULARY]]), "token id 261"),
        (lambda llm: llm.generate([[-1]]), r"a prompt cannot be \[-1\]"),
        (lambda llm: llm.generate([1, 2]), "prompts"),
        (lambda llm: llm.generate(None), "prompts"),
        (lambda llm: llm.generate("a\ud800"), "Unicode"),
        (lambda llm: llm.generate(["a", "b"], [BRIEF]), "1 params for 2 prompts"),
        (lambda llm: llm.generate("a", {"max_tokens": 1}), "SamplingParams"),
        (lambda llm: llm.generate("a", SamplingParams(logit_bias={999: 1})), "logit_bias"),
        (lambda llm: llm.generate("a", SamplingParams(stop_token_ids=[999])), "stop_token_ids"),
        (
            lambda llm: llm.generate("a", SamplingParams(min_tokens=1, stop_token_ids=range(261))),
            "no token",
        ),
        (lambda llm: llm.chat([]), "empty"),
        (lambda llm: llm.chat("hello"), "conversations"),
        (lambda llm: llm.chat([{"role": "user"}]), "content of message 1"),
    ],
)
def test_a_bad_request_is_named(llm, call, problem):
    with pytest.raises(ForedraftError, match=problem):
        call(llm)


def test_a_model_too_large_for_memory_is_refused(copy, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 1000)
    with pytest.raises(ForedraftError, match=r"needs .* GB for weights.*quantize"):
        LLM(copy)


def test_an_instruction_set_that_the_processor_lacks_is_refused(target, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_ISA", "abacus")
    with pytest.raises(ForedraftError, match="portable"):
        LLM(target)


def test_auto_takes_a_known_sibling_or_else_looks_up(target, draft, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "foredraft")
    for names, has_model, words in (
        ([str(draft)], True, f"drafting with {draft};"),
        ([str(tmp_path), str(draft)], True, "Passing over a better draft"),
        ([str(tmp_path)], False, "without a draft model"),
        ([], False, "with no draft model"),
    ):
        monkeypatch.setattr(drafts, "automatic_drafts", lambda *_, names=names: names)
        with LLM(target) as llm:
            assert bool(drafter_of(llm).sources.model) == has_model
        assert words in caplog.text


def test_a_method_that_needs_the_automatic_draft_says_why_it_is_of_no_use(
    target, tmp_path, monkeypatch
):
    monkeypatch.setattr(drafts, "automatic_drafts", lambda *_: [str(tmp_path)])
    with pytest.raises(ForedraftError, match=r"'chain' needs a draft model: .*config\.json"):
        LLM(target, speculation="chain")


def test_auto_rules_out_a_draft_that_is_too_large(target, draft, caplog):
    for speculation, quantize, has_model in (
        ("auto", None, True),
        ("tree", "int8", True),
        ("auto", "int8", False),
    ):
        with LLM(target, draft=draft, speculation=speculation, quantize=quantize) as llm:
            assert bool(drafter_of(llm).sources.model) == has_model
        assert ("too large" in caplog.text) == (quantize == "int8")
        caplog.clear()


def test_auto_means_ssd_when_the_drafter_has_its_own_threads(target, draft):
    with LLM(target, draft=draft, draft_threads=1) as llm:
        assert isinstance(drafter_of(llm), SsdDrafter)


def test_an_option_with_no_effect_is_warned_of(target, draft, caplog):
    LLM(target, draft=draft, speculation="chain", draft_threads=1).close()
    assert caplog.messages == ["The option draft_threads has no effect on this 'chain' engine"]


def test_a_script_needs_no_main_guard_no_close_and_no_torch(target, draft, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, foredraft\n"
        f"llm = foredraft.LLM({str(target)!r}, draft={str(draft)!r}, speculation='ssd')\n"
        "stream = llm.stream('hi', foredraft.SamplingParams(ignore_eos=True))\n"
        "print(len(next(stream).token_ids), 'torch' in sys.modules)\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "1 False\n", "")


def test_the_tokenizer_gives_the_ids_that_generate_reads(target):
    with LLM(target, max_context=64) as llm:
        [answer] = llm.generate("Héllo", SamplingParams(max_tokens=1))
        assert llm.tokenize("Héllo") == answer.prompt_token_ids
        assert llm.tokenize(llm.detokenize(answer.prompt_token_ids)) == answer.prompt_token_ids
        assert llm.detokenize(np.array(answer.prompt_token_ids[1:])) == "Héllo"
        assert (llm.max_context, len(llm.tokenize("#" * 200))) == (64, 201)
        for call, argument, words in (
            (llm.tokenize, b"text", "must be a string"),
            (llm.tokenize, "\ud800", "not valid Unicode"),
            (llm.detokenize, [10**6], "ids end at"),
            (llm.detokenize, [-1], "ids cannot be"),
            (llm.detokenize, "text", "ids cannot be"),
        ):
            with pytest.raises(ForedraftError, match=words):
                call(argument)


def test_an_error_names_the_prompt_at_fault(target):
    fine, hello = SamplingParams(max_tokens=2), [{"role": "user", "content": "Hello"}]
    hopeless = SamplingParams(regex="ab", logit_bias={ids("b")[0]: -np.inf})  # It fails as it runs.
    with LLM(target) as llm:
        for bad, params, words in (
            ("", fine, "the prompt is empty"),
            ("#" * 2000, fine, "the prompt has"),
            ([10**6], fine, "the prompt has the token id"),
            (1.5, fine, "a prompt cannot be"),
            ("a", SamplingParams(regex="("), "the .*regex"),
            ("a", hopeless, "logit_bias bans"),
        ):
            with pytest.raises(ValueError, match=rf"^prompts\[2\]: {words}"):
                llm.generate(["a", "b", bad, "c"], [fine, fine, params, fine])
            with pytest.raises(ValueError, match=f"^{words}"):
                llm.generate([bad], params)
        with pytest.raises(ValueError, match=r"^conversations\[1\]: the content of message 1"):
            llm.chat([hello, [{"role": "user"}]], fine)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    likes: set[Literal["fish", "wool"]] = pydantic.Field(max_length=2)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    is_good: bool


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


def test_a_pydantic_class_is_a_schema(target):
    params = [SamplingParams(json_schema=Home, temperature=2, seed=seed) for seed in range(8)]
    assert pickle.loads(pickle.dumps(params[0])).json_schema == Home.model_json_schema()
    with LLM(target) as llm:
        homes = [Home.model_validate_json(each.text) for each in llm.generate(["a"] * 8, params)]
        assert {home.pet.kind for home in homes} == {"cat", "dog"}
        with pytest.raises(ForedraftError, match="uniqueItems"):
            llm.generate("a", SamplingParams(json_schema=Cat, strict_schema=True))
    for kind, words in ((dict, "has no model_json_schema"), (pydantic.BaseModel, "no JSON schema")):
        with pytest.raises(ForedraftError, match=words):
            SamplingParams(json_schema=kind)


def test_the_version_is_the_packages():
    assert foredraft.__version__ == importlib.metadata.version("foredraft")
