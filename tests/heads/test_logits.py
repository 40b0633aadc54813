"""In a running engine, each head gives its reference's logits at every depth of every round.

A wrong head changes no text and only loses speed, so nothing but its own logits can show a fault.
"""

from functools import cache
from itertools import cycle, pairwise

import numpy as np
import pytest
from support.checkpoints import VOCABULARY
from support.engines import engine_of, essence
from support.families import TOKENS
from support.head_references import DEPTH, as_tensors, head_logits, run_target
from support.head_rounds import drafted_paths, late_rope, open_plain, open_with_head, record_rounds
from support.heads import HEADS

from foredraft import SamplingParams

# The text passes every short window, and its drafts cross the ends of pages.
PROMPT = TOKENS[:21]
PARAMS = SamplingParams(temperature=0, max_tokens=22, ignore_eos=True, logprobs=2)
# A random head is never right, so the target verifies drafts with this many right tokens instead.
RIGHT_TOKENS = [0, 2, 3, 1, 0, 3]
# Logits spread over about 2. The native back end rounds features, keys and values to float16.
TOLERANCES = {"native": 0.08, "torch": 0.001}
PAIR_TOLERANCE = 0.01  # On both back ends, the drafter rounds the pair tables to float16.
SHARPNESS = 1.1  # The drafter's confidences are the softmax of this multiple of the scores.
PAIR_TABLES = ("markov_head.markov_w2.weight", "candidate_selector.successor_codebook")


@pytest.fixture(scope="module")
def plain_answer(tiny_target):
    @cache
    def answer(family, backend):
        with open_plain(tiny_target(family), backend) as llm:
            return llm.generate([PROMPT], PARAMS)[0]

    return answer


@pytest.fixture(scope="module")
def drafted(tiny_target, tiny_head, plain_answer):
    """Maps a head's name and a back end to the text, and the rounds that wrote it."""

    @cache
    def draft(name, backend, spoil=lambda head: None):
        head, counts = HEADS[name], cycle(RIGHT_TOKENS)
        plain = plain_answer(head.target, backend)
        text = PROMPT + plain.token_ids

        def partly_right(length):
            right, truth = next(counts), text[length : length + DEPTH]
            return truth[:right] + [(token + 1) % VOCABULARY for token in truth[right:]]

        with open_with_head(head, tiny_target(head.target), tiny_head(name), backend) as llm:
            spoil(engine_of(llm).model.head)
            rounds = record_rounds(llm, partly_right)
            [answer] = llm.generate([PROMPT], PARAMS)
        assert answer.token_ids == plain.token_ids
        assert backend == "torch" or essence(answer) == essence(plain)
        accepted = [later.row - earlier.row - 1 for earlier, later in pairwise(rounds)]
        assert accepted[: len(RIGHT_TOKENS)] == RIGHT_TOKENS
        return text, rounds

    return draft


def reference(name, weights, target, text, rounds, **options):
    run, paths = run_target(target, [text]), drafted_paths(text, rounds)
    logits = head_logits(HEADS[name], as_tensors(weights), run, paths, **options)
    return logits[0, [each.row for each in rounds]].numpy()


@pytest.mark.parametrize("backend", TOLERANCES)
@pytest.mark.parametrize("name", HEADS)
def test_logits_match_three_steps_deep_and_after_rejections(name, backend, drafted, tiny_target):
    head, (text, rounds) = HEADS[name], drafted(name, backend)
    weights = head.weights()
    zeroed = {table: weights[table] * 0 for table in PAIR_TABLES if table in weights}
    target = tiny_target(head.target)
    expected = reference(name, weights | zeroed, target, text, rounds, prunes=not zeroed)
    logits = np.stack([each.logits for each in rounds])
    if name == "assistant_centroids":  # Rounding may swap a row's last centroid for the next best.
        is_swapped = (np.isfinite(logits) != np.isfinite(expected)).any(-1)
        assert is_swapped.sum() <= 2
        logits, expected = logits[~is_swapped], expected[~is_swapped]
    np.testing.assert_allclose(logits, expected, atol=TOLERANCES[backend], rtol=0)


def put_nodes_one_position_late(head):
    """The native back end traces a head's pass only once, so this works only on torch."""
    run, run_late = head.run, late_rope()(head.run)
    head.run = lambda batch, features: (run_late if batch[0].parents else run)(batch, features)


@pytest.mark.parametrize("name", ["mtp", "eagle3"])
def test_the_deeper_logits_differ_if_drafted_rows_are_one_position_late(name, drafted, tiny_target):
    head, (text, rounds) = HEADS[name], drafted(name, "torch", put_nodes_one_position_late)
    expected = reference(name, head.weights(), tiny_target(head.target), text, rounds)
    logits = np.stack([each.logits for each in rounds])
    assert np.allclose(logits[:, 0], expected[:, 0], atol=TOLERANCES["torch"])
    for depth in range(1, DEPTH):
        assert not np.allclose(logits[:, depth], expected[:, depth], atol=TOLERANCES["native"])


@pytest.mark.parametrize("backend", TOLERANCES)
@pytest.mark.parametrize("name", [name for name in HEADS if name.startswith(("dspark", "dflash2"))])
def test_pair_scores_are_added_for_each_drafted_parent(name, backend, drafted, tiny_target):
    head, (text, rounds) = HEADS[name], drafted(name, backend)
    target = tiny_target(head.target)
    expected = reference(name, head.weights(), target, text, rounds, prunes=False)
    for each, levels in zip(rounds, expected, strict=True):
        for logits, confidences, scores in zip(each.logits, each.confidences, levels, strict=True):
            candidates = list(confidences)
            if head.variant == "dflash2":
                assert set(candidates) == set(logits.argsort()[-head.selector_top_k :])
            assert len(candidates) >= head.selector_top_k
            # A softmax fixes the scores only up to a constant.
            errors = np.log(list(confidences.values())) / SHARPNESS - scores[candidates]
            assert np.ptp(errors) < 2 * (TOLERANCES[backend] + PAIR_TOLERANCE)
