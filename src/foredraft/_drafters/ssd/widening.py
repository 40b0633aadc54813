"""Gives the verifier's spare rows to the draft model's lesser choices.

A worker has many drafts to keep up, so it builds each from few candidates. Where the verifier's
rows are cheap, more tokens are worth a row. These are added as leaves just before a draft is sent.
"""

import heapq
from collections.abc import Sequence

from foredraft._core.records import ROOT, Draft
from foredraft._drafters.sources.base import TokenPath
from foredraft._drafters.state import DraftState

_LEAST_CHANCE = 0.002


def widened(draft: Draft, state: DraftState, start: TokenPath, prices: Sequence[float]) -> Draft:
    """`draft` follows the path `start`. It may have one token for each of the `prices`."""
    spare = prices[len(draft.tokens) :]
    if not (spare and draft.tokens and state.model):
        return draft
    least = max(spare[0], _LEAST_CHANCE)
    nodes = {each: node for node, each in enumerate(zip(draft.parents, draft.tokens, strict=True))}
    leaves: list[tuple[float, int, int]] = []
    unvisited = [(1.0, ROOT, start)]
    while unvisited:
        reached, parent, path = unvisited.pop()
        for token, share in (state.model.next_tokens(path) or {}).items():
            if (chance := reached * share) <= least:
                break
            if (parent, token) in nodes:
                unvisited.append((chance, nodes[parent, token], (*path, token)))
            elif token < state.sampling.vocabulary:
                leaves.append((chance, parent, token))
    tokens, parents = list(draft.tokens), list(draft.parents)
    best = heapq.nlargest(len(spare), leaves)
    for (chance, parent, token), price in zip(best, spare, strict=False):
        if chance <= price:
            break
        tokens.append(token)
        parents.append(parent)
    return draft._replace(tokens=tuple(tokens), parents=tuple(parents))
