"""Samples drafted tokens, for the ratio rule."""

import math
from random import Random

from foredraft._core.records import Proposal, TopK
from foredraft._drafters.top_k import DEFAULT_TOP_K
from foredraft._drafters.tree import Node


def draw(node: Node, temperature: float, downweight: float, fan_out: int) -> tuple[int, Proposal]:
    """The token after a scored node, and the distribution that it was drawn from."""
    assert node.top_k
    if node.drawn is None:
        q = proposal(node.top_k, temperature, downweight, fan_out)
        # A random number must decide only one verified token. The token after any one text is
        # verified at most once, so seeding by the text holds even if the drafter restarts.
        node.drawn = Random(node.text_hash).choices(q.tokens, q.probabilities)[0], q
    return node.drawn


def proposal(top_k: TopK, temperature: float, downweight: float, fan_out: int) -> Proposal:
    """q over the top-k, with the best `fan_out` downweighted (Definition 14 of the SSD paper)."""
    scores = top_k.scores[: min(top_k.eligible, DEFAULT_TOP_K)]
    plain = [math.exp((score - scores[0]) / temperature) for score in scores]
    weights = [weight * downweight for weight in plain[:fan_out]] + plain[fan_out:]
    if not any(weights):
        weights = plain
    total = sum(weights)
    return Proposal(tuple(top_k.tokens[: len(scores)]), tuple(w / total for w in weights))
