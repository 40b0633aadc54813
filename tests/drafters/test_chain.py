import pytest
from support.engines import holds_no_pages, load_model, lockstep_llm

from foredraft import SamplingParams, Speculation
from foredraft._core.records import Context, Ranking, Sampling
from foredraft._drafters.chain import ChainDrafter, ChainStyle, proposal
from foredraft._drafters.draft_model import DraftModel

SAMPLING = Sampling(vocabulary=261, prompt_length=1)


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
    drafter = ChainDrafter(DraftModel(model), "shared-noise", ChainStyle())
    [first] = drafter.propose([Context(0, [5, 6, 7], SAMPLING, 3)])
    drafter.propose([Context(0, [5, 6, 7, *first.tokens[:2], 0], SAMPLING, 2)])
    assert rows == [3, 1, 1, 1, 1]


def test_a_chain_ends_when_confidence_falls(draft):
    def length(min_confidence):
        drafter = ChainDrafter(
            DraftModel(load_model(draft)), "shared-noise", ChainStyle(min_confidence)
        )
        return len(drafter.propose([Context(0, [5, 6, 7], SAMPLING, 30)])[0].tokens)

    assert 1 == length(1.0) < length(0.01) < length(0.0) == 30


def test_a_full_cache_shortens_the_draft(draft):
    model = DraftModel(load_model(draft, cache_tokens=32))
    drafter = ChainDrafter(model, "shared-noise", ChainStyle())
    drafts = drafter.propose([Context(0, [5] * 30, SAMPLING, 8), Context(1, [6], SAMPLING, 8)])
    assert [len(each.tokens) for each in drafts] == [3, 0]
    drafter.release(0)
    assert holds_no_pages(model)


def test_saguaro_sampling_downweights_the_cached_tokens():
    ranking = Ranking([7, 8, 9, 10], [0.0, 0.0, 0.0, 0.0], eligible=3)
    q = proposal(ranking, 1.0, downweight=0.5, cached=2)
    assert (q.tokens, q.probabilities) == ((7, 8, 9), (0.25, 0.25, 0.5))
    assert proposal(ranking, 1.0, downweight=0.0, cached=3).probabilities == (1 / 3,) * 3
