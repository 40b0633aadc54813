"""A prediction changes an answer's speed, and nothing else."""

import pickle
from dataclasses import replace

import pytest
from support.checkpoints import EOS, ids, reciting_checkpoint
from support.engines import METHODS, engine_of, essence, holds_no_pages, lockstep_llm

from foredraft import LLM, ForedraftError, SamplingParams, Speculation

ANSWER = "BCDEFGHIJKLMNOPQRSTUVWabcdefghijklmnopqrstuvwxyz"
EDITED = (
    ANSWER[:15] + "0123" + ANSWER[15:30] + ANSWER[33:]
)  # It lacks three of the answer's tokens.


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    return reciting_checkpoint(tmp_path_factory.mktemp("reciter"), [*ids("A" + ANSWER), EOS])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.usefixtures("simulated_clock")
def test_every_method_drafts_from_it_and_counts_alike(reciter, draft, method):
    options = {"draft": draft, "speculation": method, "threads": 1, "prefix_cache_tokens": 0}
    with lockstep_llm(reciter, **options) as llm:
        [right] = llm.generate([ids("A")], SamplingParams(prediction=EDITED))
        [plain] = llm.generate([ids("A")], SamplingParams())
    assert right.text == plain.text == ANSWER
    counts = [
        (each.stats.accepted_prediction_tokens, each.stats.rejected_prediction_tokens)
        for each in (right, plain)
    ]
    assert counts == [(len(ANSWER) - 3, 4), (0, 0)]
    assert method == "off" or right.stats.rounds < plain.stats.rounds / 2


@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.usefixtures("simulated_clock")
def test_no_prediction_changes_a_text_in_a_batch_that_is_preempted(target, draft, method):
    # The regex keeps the answers to characters that are one token each.
    params = [
        SamplingParams(temperature=seed % 2, seed=seed, logprobs=1, regex="[a-z ]{90}")
        for seed in range(4)
    ]
    prompts = [f"prompt {number}" for number in range(4)]
    with LLM(target, speculation="off", threads=1) as llm:
        expected = llm.generate(prompts, params)
    a, b, c, _ = (each.text for each in expected)
    predictions = [a, b[:20] + "AN EDIT" + b[25:], c[45:] + c[:45], "üseless " * 9]
    params = [replace(p, prediction=text) for p, text in zip(params, predictions, strict=True)]
    with lockstep_llm(
        target, draft=draft, speculation=method, threads=1, kv_cache_tokens=256
    ) as llm:
        completions = llm.generate(prompts, params)
        assert holds_no_pages(engine_of(llm))
    assert list(map(essence, completions)) == list(map(essence, expected))
    assert completions[0].stats.accepted_prediction_tokens == len(a)


@pytest.mark.parametrize("method", ["lookup", "chain", "ssd"])
def test_the_ratio_rule_drafts_nothing_from_it(target, draft, method):
    backup = {"backup": "lookup", "outcomes": 2} if method == "ssd" else {}
    speculation = Speculation(method, draft_tokens=4, acceptance="ratio", **backup)
    params = SamplingParams(temperature=1, seed=0, max_tokens=40, ignore_eos=True)
    with lockstep_llm(target, draft=draft, speculation=speculation, threads=1) as llm:
        [plain] = llm.generate("x", params)
    with lockstep_llm(target, draft=draft, speculation=speculation, threads=1) as llm:
        [predicted] = llm.generate("x", replace(params, prediction=plain.text))
    assert (predicted.text, predicted.stats.rounds) == (plain.text, plain.stats.rounds)


@pytest.mark.parametrize(
    ("prediction", "words"),
    [
        (["a"], "prediction cannot be"),
        ("a" * 2000, "the prediction has 2000 tokens"),
        ("a" * 10**7, "the prediction has 10000000 characters"),
        ("a\ud800", "prediction"),
    ],
    ids=["a list", "too many tokens", "too many characters", "not Unicode"],
)
def test_a_bad_prediction_is_refused_by_name(target, prediction, words):
    with (
        LLM(target, speculation="off", threads=1) as llm,
        pytest.raises(ForedraftError, match=words),
    ):
        llm.generate("x", SamplingParams(prediction=prediction))


def test_its_counts_survive_pickling(reciter):
    with LLM(reciter, threads=1) as llm:
        [completion] = llm.generate([ids("A")], SamplingParams(prediction=EDITED))
    assert pickle.loads(pickle.dumps(completion)) == completion
