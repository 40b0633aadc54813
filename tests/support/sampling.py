"""The definitions of sampling and of the shared noise, written out in NumPy."""

from collections import Counter

import numpy as np
from hypothesis import strategies as st
from scipy.special import softmax

from foredraft._core.history import TokenCounter
from foredraft._core.records import SampleRequest, Sampling

SETTINGS = st.fixed_dictionaries(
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
)
# The drafted path has a token of the prompt, one of the output, and a new one twice.
COMMITTED, PATH = [0, 1, 1, 3, 3, 3], [2, 3, 0, 2]


def query(size, position=3, history=(), path=(), **settings):
    """The first two tokens of `history` are the prompt."""
    sampling = Sampling(vocabulary=size, prompt_length=2, **settings)
    return SampleRequest(
        0, sampling, position, TokenCounter(2).history(history, path) if history else None
    )


def random_bits(key, counters):
    bits = np.array(key, np.uint64) + (np.array(counters, np.uint64) + 1) * 0x9E3779B97F4A7C15
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return bits ^ bits >> 31


def noise(seed, position, size):
    bits = random_bits(random_bits(random_bits([seed], [0]), [position]), range(size))
    return -np.log(-np.log1p(-((bits >> 12) + 0.5) * 2.0**-52))


def distribution(values, asked, history):
    sampling, scores = asked.sampling, values.astype(np.float64)
    for token in set(history):
        scores[token] *= sampling.repetition_penalty ** (-1 if scores[token] > 0 else 1)
    for token, count in Counter(history[sampling.prompt_length :]).items():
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
