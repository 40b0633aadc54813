"""Sampling on every instruction set, against the definitions written out in NumPy."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax, softmax
from scipy.stats import chisquare

from foredraft import _native
from foredraft._backends.native.logits import NativeLogits
from foredraft._core.records import Query, Sampling


def logits_of(isa, values):
    return NativeLogits(_native.Device(isa, 1), np.array([values], np.float32))


def query(size, position=3, history=(), **settings):
    return Query(0, Sampling(vocabulary=size, prompt_length=2, **settings), position, history)


def random_bits(key, counters):
    bits = np.array(key, np.uint64) + (np.array(counters, np.uint64) + 1) * 0x9E3779B97F4A7C15
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return bits ^ bits >> 31


def noise(seed, position, size):
    bits = random_bits(random_bits(random_bits([seed], [0]), [position]), range(size))
    return -np.log(-np.log1p(-((bits >> 12) + 0.5) * 2.0**-52))


def distribution(values, asked):
    sampling, scores = asked.sampling, values.astype(np.float64)
    for token in set(asked.history):
        scores[token] *= sampling.repetition_penalty ** (-1 if scores[token] > 0 else 1)
    for token, count in Counter(asked.history[sampling.prompt_length :]).items():
        scores[token] -= sampling.presence_penalty + count * sampling.frequency_penalty
    for token, bias in sampling.bias:
        scores[token] += bias
    if asked.position < sampling.withheld_until:
        scores[list(sampling.withheld)] = -np.inf
    p = softmax(scores / sampling.temperature)
    order = np.argsort(-scores, kind="stable")
    p[order[sampling.top_k or len(p) :]] = 0
    p /= p.sum()
    if sampling.top_p < 1:
        p[order[np.cumsum(p[order]) - p[order] >= sampling.top_p]] = 0
    p[p < sampling.min_p * p.max()] = 0
    return p / p.sum()


@settings(max_examples=150)
@given(
    size=st.sampled_from([5, 37, 3000]),
    chosen=st.fixed_dictionaries(
        {"seed": st.integers(0, 2**64 - 1), "temperature": st.sampled_from([0.3, 1.0, 5.0])},
        optional={
            "top_k": st.sampled_from([1, 3, 100, 5000]),
            "top_p": st.sampled_from([0.01, 0.5, 0.95]),
            "min_p": st.sampled_from([0.001, 0.2, 1.0]),
            "repetition_penalty": st.sampled_from([0.5, 1.7]),
            "presence_penalty": st.sampled_from([-1.0, 1.5]),
            "frequency_penalty": st.just(0.8),
            "bias": st.just(((0, 4.0), (4, -np.inf))),
            "withheld": st.just((1, 2)),
            "withheld_until": st.sampled_from([6, 7]),
        },
    ),
)
def test_the_sample_is_the_argmax_of_log_p_plus_noise(isa, size, chosen):
    values = (np.random.default_rng(chosen["seed"]).normal(size=size) * 2).astype(np.float32)
    asked = query(size, 6, [0, 1, 1, 3, 3, 3], **chosen)
    logits, p = logits_of(isa, values), distribution(values, asked)
    np.testing.assert_allclose(logits.probabilities(asked), p, rtol=1e-4, atol=1e-12)
    with np.errstate(divide="ignore"):
        expected = np.argsort(-np.log(p) - noise(chosen["seed"], 6, size))
    [ranking] = logits.rank([asked], 4)
    assert ranking.eligible == min(4, np.count_nonzero(p))
    assert ranking.tokens[: ranking.eligible] == list(expected[: ranking.eligible])
    assert ranking.scores == sorted(ranking.scores, reverse=True)


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_samples_follow_the_distribution(isa, varied):
    values = np.linspace(-4, 2, 20).astype(np.float32)
    queries = [query(20, temperature=1.0, **{varied: draw}) for draw in range(20000)]
    tokens = [ranking.tokens[0] for ranking in logits_of(isa, values).rank(queries, 1)]
    expected = softmax(values.astype(np.float64)) * len(tokens)
    assert chisquare(np.bincount(tokens, minlength=20), expected).pvalue > 0.001


def test_ties_go_to_the_lowest_id(isa):
    values = np.zeros(100)
    values[[71, 13, 40]] = 1
    assert logits_of(isa, values).rank([query(100)], 4)[0].tokens == [13, 40, 71, 0]


@pytest.mark.parametrize("temperature", [5e-324, 1e-38, 1e-6])
@pytest.mark.parametrize("top_p", [1.0, 0.9])
def test_a_tiny_temperature_is_greedy(isa, temperature, top_p):
    logits, asked = (
        logits_of(isa, [1, 30, 29.9, -5]),
        query(4, temperature=temperature, top_p=top_p),
    )
    assert logits.rank([asked], 1)[0].tokens == [1]
    assert list(logits.probabilities(asked)) == [0, 1, 0, 0]


def test_ids_beyond_the_targets_vocabulary_are_never_ranked(isa):
    assert logits_of(isa, [1, 2, 9, 9]).rank([query(2)], 4)[0].tokens == [1, 0]


def test_logits_that_are_not_finite_rank_nothing(isa):
    for values in ([np.nan] * 40, [0, np.inf], [0, np.nan]):
        assert logits_of(isa, values).rank([query(40, temperature=1.0)], 2)[0].tokens == []


def test_logprobs_match_log_softmax(isa):
    values = (np.random.default_rng(0).normal(size=1001) * 5).astype(np.float32)
    expected = log_softmax(values.astype(np.float64))
    [scored] = logits_of(isa, values).logprobs([(0, 17)], 3)
    assert scored.logprob == pytest.approx(expected[17], abs=1e-5)
    assert scored.top == pytest.approx({t: expected[t] for t in np.argsort(-values)[:3]}, abs=1e-5)
