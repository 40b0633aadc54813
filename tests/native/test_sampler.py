"""Sampling on every instruction set, against the definitions written out in NumPy."""

from array import array

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax, softmax
from scipy.stats import chisquare
from support.sampling import COMMITTED, PATH, SETTINGS, distribution, noise, query

from foredraft import _native
from foredraft._backends.native.logits import NativeLogits
from foredraft._core.history import History


def logits_of(isa, values):
    return NativeLogits(_native.Device(isa, 1), np.array([values], np.float32))


@settings(max_examples=150)
@given(
    size=st.sampled_from([5, 37, 3000]),
    chosen=SETTINGS,
)
def test_the_sample_is_the_argmax_of_log_p_plus_noise(isa, size, chosen):
    values = (np.random.default_rng(chosen["seed"]).normal(size=size) * 2).astype(np.float32)
    request = query(size, 6, COMMITTED, PATH, **chosen)
    logits, p = logits_of(isa, values), distribution(values, request, COMMITTED + PATH)
    np.testing.assert_allclose(logits.probabilities([request])[0], p, rtol=1e-4, atol=1e-12)
    with np.errstate(divide="ignore"):
        expected = np.argsort(-np.log(p) - noise(chosen["seed"], 6, size))
    [best] = logits.top_k([request], 4)
    assert best.eligible == min(4, np.count_nonzero(p))
    assert best.tokens[: best.eligible] == list(expected[: best.eligible])
    assert best.scores == sorted(best.scores, reverse=True)


@pytest.mark.parametrize(("size", "mask_bytes"), [(5, 1), (101, 13), (101, 9), (128, 40)])
def test_a_mask_allows_its_bits_and_nothing_past_its_end(isa, size, mask_bytes):
    bits = np.random.default_rng(0).random(8 * mask_bytes) < 0.5
    request = query(size, 6, COMMITTED, PATH, temperature=1)
    masked = request._replace(allowed=np.packbits(bits, bitorder="little").tobytes())
    [p] = logits_of(isa, np.zeros(size)).probabilities([masked])
    np.testing.assert_array_equal(np.flatnonzero(p), np.flatnonzero(bits[:size]))


@settings(max_examples=100)
@given(
    seed=st.integers(0, 2**32),
    # Some of these fall halfway between two floats, some cross zero, and some are lost in rounding.
    frequency=st.sampled_from([0.1, -0.3, 2**-20, 3 * 2**-22, 1 + 2**-12, 1e-9, -1e6, 0.0])
    | st.floats(-2, 2, width=32, allow_subnormal=False),
)
def test_penalties_have_the_bits_of_one_subtraction_for_each_occurrence(seed, frequency):
    rng, size = np.random.default_rng(seed), 24
    values = (rng.normal(size=size) * 10 ** rng.uniform(-2, 3, size)).astype(np.float32)
    counts = (10 ** rng.uniform(-0.5, 5.2, size)).astype(int).tolist()
    penalties = {"repetition_penalty": 1.05, "presence_penalty": 0.7}
    request = query(size, frequency_penalty=frequency, **penalties)._replace(
        history=History(array("i", range(size)), array("i", counts), [])
    )
    expected = np.where(values > 0, values / np.float32(1.05), values * np.float32(1.05))
    for token in np.flatnonzero(counts):
        terms = np.full(counts[token] + 2, frequency, np.float32)
        terms[:2] = expected[token], 0.7
        expected[token] = np.subtract.accumulate(terms)[-1]
    [best] = logits_of("portable", values).top_k([request], size)
    assert dict(zip(best.tokens, best.scores, strict=True)) == dict(enumerate(expected.tolist()))


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_samples_follow_the_distribution(isa, varied):
    values = np.linspace(-4, 2, 20).astype(np.float32)
    queries = [query(20, temperature=1.0, **{varied: draw}) for draw in range(20000)]
    tokens = [best.tokens[0] for best in logits_of(isa, values).top_k(queries, 1)]
    expected = softmax(values.astype(np.float64)) * len(tokens)
    assert chisquare(np.bincount(tokens, minlength=20), expected).pvalue > 0.001


def test_ties_go_to_the_lowest_id(isa):
    values = np.zeros(100)
    values[[71, 13, 40]] = 1
    assert logits_of(isa, values).top_k([query(100)], 4)[0].tokens == [13, 40, 71, 0]


@pytest.mark.parametrize("temperature", [5e-324, 1e-38, 1e-6])
@pytest.mark.parametrize("top_p", [1.0, 0.9])
def test_a_tiny_temperature_is_greedy(isa, temperature, top_p):
    logits, request = (
        logits_of(isa, [1, 30, 29.9, -5]),
        query(4, temperature=temperature, top_p=top_p),
    )
    assert logits.top_k([request], 1)[0].tokens == [1]
    assert list(logits.probabilities([request])[0]) == [0, 1, 0, 0]


def test_ids_beyond_the_targets_vocabulary_are_never_chosen(isa):
    assert logits_of(isa, [1, 2, 9, 9]).top_k([query(2)], 4)[0].tokens == [1, 0]


def test_logits_that_are_not_finite_give_no_tokens(isa):
    for values in ([np.nan] * 40, [0, np.inf], [0, np.nan]):
        assert logits_of(isa, values).top_k([query(40, temperature=1.0)], 2)[0].tokens == []


@pytest.mark.parametrize("change", [{"history": [1]}, {"bias": ((1, -100.0),)}])
def test_a_penalty_or_a_bias_does_not_hide_an_infinite_logit(isa, change):
    asked = [query(2, repetition_penalty=1.1, **change)]
    assert logits_of(isa, [0, np.inf]).top_k(asked, 2)[0].tokens == []


def test_logprobs_match_log_softmax(isa):
    values = (np.random.default_rng(0).normal(size=1001) * 5).astype(np.float32)
    expected = log_softmax(values.astype(np.float64))
    [scored] = logits_of(isa, values).logprobs([(0, 17)], 3)
    assert scored.logprob == pytest.approx(expected[17], abs=1e-5)
    assert scored.top == pytest.approx({t: expected[t] for t in np.argsort(-values)[:3]}, abs=1e-5)
