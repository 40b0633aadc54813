import pytest
from support.engines import holds_no_pages, load_model, lockstep_llm

from foredraft import SamplingParams, Speculation
from foredraft._core.records import ROOT, DraftRequest, Prices, Sampling, TopK
from foredraft._drafters.draft_model import DraftModel
from foredraft._drafters.local import LocalDrafter
from foredraft._drafters.sources.model import DraftModelSource
from foredraft._drafters.sources.proposals import proposal
from foredraft._drafters.state import SourceSet, TreeConfig

SAMPLING = Sampling(vocabulary=261, prompt_length=1)


def local(model, model_free=False, **config):
    sources = SourceSet(DraftModelSource(DraftModel(model)), model_free=model_free)
    return LocalDrafter(sources, TreeConfig(**config))


@pytest.mark.parametrize("method", ["chain", "ssd"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_target_accepts_all_of_its_own_drafts(target, method, temperature):
    """Only if the drafter has the right cache, noise and penalties at every position."""
    params = SamplingParams(
        temperature=temperature,
        seed=1,
        top_p=0.95,
        repetition_penalty=1.5,
        frequency_penalty=1,
        max_tokens=201,
        ignore_eos=True,
    )
    speculation = Speculation(method, draft_tokens=4, backup="draft" if method == "ssd" else "auto")
    with lockstep_llm(target, draft=target, draft_quantize=None, speculation=speculation) as llm:
        [completion] = llm.generate("x" * 300, params)
    assert (completion.stats.acceptance_rate, completion.stats.tokens_per_round) == (1, 5)


def test_accepted_tokens_are_not_run_again(draft):
    model, rows = load_model(draft), []
    run = model.run
    model.run = lambda batch: rows.append(len(batch[0].tokens)) or run(batch)
    drafter = local(model)
    [first] = drafter.propose([DraftRequest(0, [5, 6, 7], SAMPLING, 3)], Prices.fixed(3))
    drafter.propose(
        [DraftRequest(0, [5, 6, 7, *first.tokens[:2], 0], SAMPLING, 2)], Prices.fixed(3)
    )
    assert rows == [3, 1, 1, 1, 1]


def drafted(draft, prices, text=(5, 6, 7), **config):
    drafter = local(load_model(draft), **config)
    return drafter.propose([DraftRequest(0, text, SAMPLING, 30)], prices)[0]


def test_a_chain_ends_when_its_chance_falls_below_the_price(draft):
    def length(price):
        return len(drafted(draft, Prices(0.0, [price] * 30, 1)).tokens)

    assert 0 == length(1.0) < length(0.01) < length(-1.0) == 30


def test_a_tree_of_fixed_size_is_full_and_branches(draft):
    tree = drafted(draft, Prices.fixed(12), branches=4)
    assert len(set(tree.parents)) < len(set(zip(tree.parents, tree.tokens, strict=True))) == 12


def test_lookup_carries_the_draft_models_tree_on_without_its_passes(draft):
    model, passes = load_model(draft), []
    run = model.run
    model.run = lambda batch: passes.append(batch) or run(batch)
    text = [*range(10, 90), *range(10, 50)]
    drafter = local(model, model_free=True, branches=4, depth=1)
    # It is as if the drafter had learnt to doubt the model.
    drafter.sources.calibration.regressions[0].weights = [-2, 0, 4, 0, 0]
    drafter.sources.agreement.value = 1
    request = DraftRequest(0, text, Sampling(vocabulary=261, prompt_length=len(text)), 30)
    [tree] = drafter.propose([request], Prices(0.0, [0.05] * 30, 1))
    paths = [tree.path_to(node) for node in range(len(tree.tokens))]
    assert [50, 51, 52, 53] in paths
    assert tree.parents.count(ROOT) > 1
    assert len(passes) == 1


def test_a_model_far_behind_drafts_from_the_latest_tokens(draft):
    text = [3 + token * 7 % 200 for token in range(600)]
    behind, fresh = (local(load_model(draft), branches=4) for _ in "ab")
    for _ in range(3):
        [tree] = behind.propose([DraftRequest(0, text, SAMPLING, 9)], Prices.fixed(9))
        assert [tree] == fresh.propose(
            [DraftRequest(0, text[:1] + text[600 - 127 :], SAMPLING, 9)], Prices.fixed(9)
        )
        text = [*text, *tree.path_to(8), 5]


def test_a_full_cache_shortens_the_draft(draft):
    drafter = local(load_model(draft, cache_tokens=32))
    drafts = drafter.propose(
        [DraftRequest(0, [5] * 30, SAMPLING, 8), DraftRequest(1, [6], SAMPLING, 8)],
        Prices.fixed(8, 2),
    )
    assert [len(each.tokens) for each in drafts] == [3, 0]
    drafter.release(0)
    assert holds_no_pages(drafter.sources.model.model)


def test_saguaro_sampling_downweights_the_cached_tokens():
    top_k = TopK([7, 8, 9, 10], [0.0, 0.0, 0.0, 0.0], eligible=3)
    q = proposal(top_k, 1.0, downweight=0.5, fan_out=2)
    assert (q.tokens, q.probabilities) == ((7, 8, 9), (0.25, 0.25, 0.5))
    assert proposal(top_k, 1.0, downweight=0.0, fan_out=3).probabilities == (1 / 3,) * 3
