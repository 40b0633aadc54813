"""The rules that decide which drafted tokens are accepted. Both keep the target's distribution.

The shared-noise rule is Gumbel-max coupling, and the ratio rule is rejection sampling.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from random import Random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foredraft._core.interfaces import Logits
from foredraft._core.records import ROOT, Draft, Proposal, SampleRequest, TopK
from foredraft._types.options import MAX_DRAFT_TOKENS

# The ratio rule fetches this many distributions at once. The memory budget has room for no more.
_DISTRIBUTIONS = MAX_DRAFT_TOKENS + 1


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
    return _walk_all(inputs, logits.top_k(_samples(inputs), 1))


def _samples(inputs: Sequence[VerifyInput]) -> list[SampleRequest]:
    return [sample for each in inputs for sample in each.samples]


def _walk_all(inputs: Sequence[VerifyInput], best: Sequence[TopK]) -> list[Accepted]:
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
    greedy = [each for each in inputs if _is_greedy(each)]
    best = logits.queue_top_k(_samples(greedy), 1)
    groups = _groups([each for each in inputs if not _is_greedy(each)])
    tested = iter([outcome for group in groups for outcome in _test_chains(logits, group)])
    walked = iter(_walk_all(greedy, best()))
    return [next(walked if _is_greedy(each) else tested) for each in inputs]


def _is_greedy(chain: VerifyInput) -> bool:
    return not chain.samples[0].sampling.temperature


def _groups(chains: Sequence[VerifyInput]) -> Iterator[Sequence[VerifyInput]]:
    """Splits the chains into runs whose distributions fit in memory together."""
    first = rows = 0
    for index, chain in enumerate(chains):
        if rows + len(chain.samples) > _DISTRIBUTIONS:
            yield chains[first:index]
            first, rows = index, 0
        rows += len(chain.samples)
    if rows:
        yield chains[first:]


def _test_chains(logits: Logits, chains: Sequence[VerifyInput]) -> list[Accepted]:
    rows = iter(logits.probabilities(_samples(chains)))
    return [_test_chain(each, list(islice(rows, len(each.samples)))) for each in chains]


def _test_chain(chain: VerifyInput, distributions: Sequence[NDArray[np.float32]]) -> Accepted:
    """Keeps x with probability min(1, p/q), else draws from max(p - q, 0): Leviathan et al."""
    draft, random = chain.draft, chain.random
    *tested, last = distributions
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
