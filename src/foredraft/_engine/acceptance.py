"""The rules that decide which drafted tokens are accepted. Both keep the target's distribution.

The shared-noise rule is Gumbel-max coupling, and the ratio rule is rejection sampling.
"""

from collections.abc import Callable, Sequence
from itertools import islice
from random import Random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foredraft._core.interfaces import Logits
from foredraft._core.records import ROOT, Draft, Proposal, SampleRequest


class Accepted(NamedTuple):
    path: list[int]  # The accepted nodes, from the root's child down.
    bonus: int | None  # The target's own next token. None if its mask or its logits allow none.


class VerifyInput(NamedTuple):
    """A draft to verify, with a SampleRequest for its root and then one for each node."""

    draft: Draft
    samples: list[SampleRequest]
    random: Random


Rule = Callable[[Logits, Sequence[VerifyInput]], list[Accepted]]


def shared_noise_rule(logits: Logits, inputs: Sequence[VerifyInput]) -> list[Accepted]:
    best = logits.top_k([sample for each in inputs for sample in each.samples], 1)
    chosen = (top.tokens[0] if top.tokens else None for top in best)
    return [_walk(each.draft, list(islice(chosen, len(each.samples)))) for each in inputs]


def _walk(draft: Draft, chosen: Sequence[int | None]) -> Accepted:
    """Walks down the tree for as long as a child equals the token that the target chose."""
    path, node = [], ROOT
    for child, (token, parent) in enumerate(zip(draft.tokens, draft.parents, strict=True)):
        if parent == node and token == chosen[node + 1]:
            path.append(node := child)
    return Accepted(path, chosen[node + 1])


def ratio_rule(logits: Logits, inputs: Sequence[VerifyInput]) -> list[Accepted]:
    """Takes chains only. At temperature 0 the two rules are the same."""
    return [
        _test_chain(logits, each)
        if each.samples[0].sampling.temperature
        else shared_noise_rule(logits, [each])[0]
        for each in inputs
    ]


def _test_chain(logits: Logits, chain: VerifyInput) -> Accepted:
    """Keeps x with probability min(1, p/q), else draws from max(p - q, 0): Leviathan et al."""
    draft, random = chain.draft, chain.random
    *tested, last = logits.probabilities(chain.samples)
    for node, (token, p) in enumerate(zip(draft.tokens, tested, strict=True)):
        q = draft.proposals[node] if draft.proposals else Proposal((token,), (1.0,))
        if random.random() * q.probabilities[q.tokens.index(token)] >= p[token]:
            return _draw(node, _residual(p, q), random)
    return _draw(len(draft.tokens), last, random)


def _residual(p: NDArray[np.float32], q: Proposal) -> NDArray[np.floating]:
    excess = p.astype(np.float64)
    excess[list(q.tokens)] -= q.probabilities
    # Rounding alone can reject a token and leave no excess.
    return np.maximum(excess, 0) if excess.max() > 0 else p


def _draw(accepted: int, weights: NDArray[np.floating], random: Random) -> Accepted:
    path, cumulative = list(range(accepted)), np.cumsum(weights, dtype=np.float64)
    if not cumulative[-1] > 0:
        return Accepted(path, None)
    point = (1 - random.random()) * cumulative[-1]
    return Accepted(path, int(np.searchsorted(cumulative, point)))
