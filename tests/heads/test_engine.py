"""A head drafts the same whatever else the engine is doing, and never changes the text.

A wrong draft only loses speed, so equal texts would prove little. These tests also compare the
head's own probabilities after each text, which on the native back end keep their bits.
"""

import random
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pytest
from scipy.stats import chi2_contingency
from support.backends import running, ways
from support.clock import simulated_timings
from support.engines import (
    assert_accepted_and_rejected,
    drafted_tokens,
    drafter_of,
    engine_of,
    essence,
    holds_no_pages,
)
from support.heads import HEADS, Mtp
from support.waits import gpu_limits

from foredraft import LLM, SamplingParams, Speculation
from foredraft._runtime import trimming
from foredraft._types.errors import OptionError

KINDS = [
    "mtp",
    "mtp_moe",
    "assistant_centroids",
    "eagle3",
    "eagle3_two_layers",
    "dflash_sliding",
    "dspark",
    "dflash2",
    "medusa",
]
TREE = Speculation("tree", draft_tokens=9)
_rng = random.Random(0)
PROMPTS = [_rng.choices(range(3, 90), k=length) for length in (1, 33, 70, 100)]
# At this temperature the shared noise decides many tokens, so even a random head is often right.
PARAMS = [
    SamplingParams(
        temperature=4, seed=seed, max_tokens=40, ignore_eos=True, logprobs=1, frequency_penalty=0.2
    )
    for seed in range(len(PROMPTS))
]


@pytest.fixture(params=KINDS)
def start(request, tiny_head, tiny_target):
    head, folder = HEADS[request.param], tiny_head(request.param)

    def start(speculation=TREE, **options):
        options = {"speculation": speculation, "threads": 1, "prefix_cache_tokens": 0} | options
        if isinstance(head, Mtp):
            return LLM(folder, **options)
        draft = None if speculation == "off" else folder
        return LLM(tiny_target(head.target), draft=draft, **options)

    return start


@contextmanager
def guesses_of(llm):
    """Gathers the head's probabilities after each text and each drafted path, by seed."""
    drafter, guesses = drafter_of(llm), {}
    propose = drafter.propose

    def spy(requests, prices):
        drafts = propose(requests, prices)
        for request, draft in zip(requests, drafts, strict=True):
            state = drafter._states[request.sequence_id].model
            for node in range(-1, len(draft.tokens)) if request.budget else ():
                path = tuple(draft.path_to(node))
                if tokens := state.next_tokens(path):
                    guesses[request.sampling.seed, tuple(request.tokens), path] = dict(tokens)
        return drafts

    drafter.propose = spy
    yield guesses
    assert drafter_of(llm).status().outages == engine_of(llm).drafter.status().outages == 0
    assert holds_no_pages(engine_of(llm))
    assert holds_no_pages(drafter.sources.model.model)


def assert_same_guesses(guesses, expected):
    shared = guesses.keys() & expected.keys()
    assert len(shared) > 20
    assert [key for key in shared if guesses[key] != expected[key]] == []


def one_by_one(llm):
    return [llm.generate([prompt], each)[0] for prompt, each in zip(PROMPTS, PARAMS, strict=True)]


def test_mapped_weights_give_the_same_guesses(start, tmp_path):
    with start(weight_cache=None) as llm, guesses_of(llm) as expected:
        answers = list(map(essence, llm.generate(PROMPTS[:2], PARAMS[:2])))
    with start(weight_cache=tmp_path) as llm, guesses_of(llm) as guesses:
        assert list(map(essence, llm.generate(PROMPTS[:2], PARAMS[:2]))) == answers
    assert len(list(tmp_path.iterdir())) == 2
    assert_same_guesses(guesses, expected)


def test_it_survives_trees_batches_preemption_and_prefix_hits(start):
    with start("off") as llm:
        plain = list(map(essence, one_by_one(llm)))
    # A chain's accepted entries are never moved, so it shows what the trees' features should be.
    with start(Speculation("chain", draft_tokens=2)) as llm, guesses_of(llm) as expected:
        assert list(map(essence, one_by_one(llm))) == plain

    with start(prefix_cache_tokens=2048, threads=2) as llm:
        for is_cached in (False, True):
            with guesses_of(llm) as guesses:
                answers = llm.generate(PROMPTS, PARAMS)
            assert list(map(essence, answers)) == plain
            assert bool(answers[-1].stats.cached_prompt_tokens) == is_cached
            assert_accepted_and_rejected(answers)
            assert_same_guesses(guesses, expected)
            expected |= guesses

    with start(kv_cache_tokens=224) as llm, guesses_of(llm) as guesses:
        assert list(map(essence, llm.generate([PROMPTS[2]] * 2, PARAMS[2]))) == [plain[2]] * 2
        assert engine_of(llm).scheduler.preemptions
    assert_same_guesses(guesses, expected)


def test_a_cached_page_is_shared_only_by_the_texts_that_it_depends_on(start):
    """A head's entry depends on the first token, and may depend on the one after its page."""
    first = PROMPTS[-1]
    others = [[5, *first[1:]], [*first[:64], 5, *first[65:]], [*first[:63], 5, *first[64:]]]
    with start() as llm, guesses_of(llm) as expected:
        llm.generate(others, PARAMS[0])
    with start(prefix_cache_tokens=2048) as llm, guesses_of(llm) as guesses:
        for prompt in (first, *others):
            llm.generate([prompt], PARAMS[0])
    assert_same_guesses(guesses, expected)


@pytest.mark.parametrize("start", ["eagle3", "dspark"], indirect=True)
def test_choices_of_one_prompt_share_the_heads_pages_as_they_do_the_targets(start):
    prompt = random.Random(2).choices(range(3, 90), k=400)
    params = [SamplingParams(seed=seed, max_tokens=8, ignore_eos=True) for seed in range(8)]
    chain = Speculation("chain", draft_tokens=2)
    with start(chain, kv_cache_tokens=768, prefix_cache_tokens=768) as llm, guesses_of(llm):
        answers = llm.generate([prompt] * len(params), params)
    assert all(answer.stats.drafted for answer in answers)


@pytest.mark.parametrize("start", ["assistant", "medusa"], indirect=True)
def test_no_feature_is_read_that_the_target_did_not_store(start):
    """After the prefix hit, one token is left to prefill, and the row before it had no logits."""
    with start(prefix_cache_tokens=256) as llm:
        head, read = engine_of(llm).model.head, []
        read_features = head.read_features
        head.read_features = lambda *where: read.append(read_features(*where)) or read[-1]
        for length in (38, 33):
            [answer] = llm.generate([PROMPTS[2][:length]], replace(PARAMS[0], max_tokens=3))
    assert answer.stats.cached_prompt_tokens == 32
    assert read
    assert all(rows.any() for rows in read)


def test_a_prompt_of_several_chunks_is_read_whole(start):
    """The prompt's own last tokens were drafted for before, when they were an answer."""
    prompt = random.Random(1).choices(range(3, 90), k=250)
    params = SamplingParams(max_tokens=40, ignore_eos=True, seed=0, temperature=0)
    with start(Speculation("chain", draft_tokens=3)) as llm:
        with guesses_of(llm) as expected:
            [answer] = llm.generate([prompt], params)
        with guesses_of(llm) as guesses:
            llm.generate([prompt + answer.token_ids[:12]], params)
    assert_same_guesses(guesses, expected)


@pytest.mark.usefixtures("simulated_clock")
@pytest.mark.parametrize("method", ["auto", "tree"])
def test_planned_drafts_keep_to_a_grammar(start, method):
    params = SamplingParams(regex="[a-h]{40}", temperature=2, seed=0)
    with start("off") as llm:
        [expected] = llm.generate("x", params)
        allowed = set(llm._service.encode("abcdefgh")) | llm._service.inputs.end_tokens
    with start(method) as llm, guesses_of(llm):
        drafted = drafted_tokens(llm)
        [answer] = llm.generate("x", params)
    assert essence(answer) == essence(expected)
    assert answer.stats.accepted > 5
    assert drafted <= allowed


def test_it_drafts_under_the_ratio_rule(start):
    ratio = Speculation("chain", draft_tokens=3, acceptance="ratio")
    with start(ratio) as llm, guesses_of(llm):
        assert_accepted_and_rejected(llm.generate(PROMPTS, PARAMS))


@pytest.mark.parametrize("way", ways("torch", "padded", "cuda"))
def test_the_torch_back_end_guesses_alike_in_a_batch_of_trees(start, way):
    assert_guesses_alike(start, way, nullcontext())


@pytest.mark.parametrize("start", ["mtp", "assistant_centroids", "eagle3"], indirect=True)
def test_a_rollout_guesses_as_steps_do(start):
    assert_guesses_alike(start, "torch", gpu_limits())


def assert_guesses_alike(start, way, limits):
    """Compares the torch back end, opened within `limits`, with the native one."""
    with start(draft_quantize=None) as llm, guesses_of(llm) as expected:
        llm.generate(PROMPTS, PARAMS)
    with running(way) as options, limits:
        llm = start(backend=options["backend"], device=options["device"], draft_quantize=None)
    with llm, guesses_of(llm) as guesses:
        assert_accepted_and_rejected(llm.generate(PROMPTS, PARAMS))
    shared = guesses.keys() & expected.keys()
    # Rounding may change a router's or a centroid's choice, so a few are allowed to differ.
    alike = [
        all(abs(guesses[key].get(token, 0) - p) < 0.02 for token, p in expected[key].items())
        for key in shared
    ]
    assert len(alike) > 40
    assert sum(alike) > 0.95 * len(alike)


def test_ssd_and_tensor_parallelism_refuse_a_head_with_the_reason(tiny_head, tiny_target):
    target, head = tiny_target("llama"), tiny_head("eagle3")
    with pytest.raises(OptionError, match=r"is a head, which drafts from the hidden states"):
        LLM(target, draft=head, speculation="ssd")
    with pytest.raises(OptionError, match=r"is a head, .* tensor_parallel splits"):
        LLM(target, draft=head, tensor_parallel=2)
    with pytest.raises(OptionError, match=r"MTP head.* drafts from the hidden states"):
        LLM(tiny_head("mtp"), speculation="ssd")


@pytest.mark.parametrize("start", ["dspark"], indirect=True)
def test_the_ratio_rule_keeps_the_distribution_under_a_grammar(start):
    """A block's later levels get their masks on the host, and q must be what is left."""
    params = [SamplingParams(regex="[ab]{4}", temperature=3, seed=seed) for seed in range(500)]
    counts = []
    for speculation in ("off", Speculation("chain", draft_tokens=2, acceptance="ratio")):
        with simulated_timings(), start(speculation) as llm:
            answers = llm.generate(["x"] * len(params), params)
        counts.append(Counter(answer.text for answer in answers))
    assert_accepted_and_rejected(answers)
    common = [text for text, count in (counts[0] + counts[1]).items() if count >= 10]
    assert chi2_contingency([[each[text] for text in common] for each in counts]).pvalue > 1e-4


@pytest.mark.parametrize("start", ["mtp", "assistant", "dflash2", "medusa"], indirect=True)
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_trimmed_head_ranks_its_tokens_as_the_whole_head_does(start, backend, monkeypatch):
    chain = Speculation("chain", draft_tokens=1)
    with start(chain, backend=backend) as llm, guesses_of(llm) as expected:
        llm.generate([PROMPTS[1]], PARAMS[1])
    monkeypatch.setattr(trimming, "TRIMMED_TOKENS", 80)
    monkeypatch.setattr(trimming, "_LEAST_SAVING", 0)
    with start(chain, backend=backend) as llm, guesses_of(llm) as guesses:
        llm.generate([PROMPTS[1]], PARAMS[1])
    shared = guesses.keys() & expected.keys()
    assert any(guesses[key].keys() != expected[key].keys() for key in shared)
    assert any(token >= 80 for key in shared for token in guesses[key])
    for key in shared:
        ratios = [
            p / expected[key][token] for token, p in guesses[key].items() if token in expected[key]
        ]
        assert ratios == pytest.approx(ratios[:1] * len(ratios), rel=1e-2)
