"""Reads the top-k of each row of a draft pass, with or without the shared noise."""

from collections.abc import Iterable, Sequence
from itertools import chain

from foredraft._core.interfaces import Logits, Queued, collect
from foredraft._core.records import SampleRequest, TopK
from foredraft._drafters.tree import Node, TokenTree

DEFAULT_TOP_K = 32  # The tokens kept for each node. They are also q's support under the ratio rule.


def rank_nodes(
    logits: Logits, scored: Sequence[tuple[TokenTree, Node]], top_k: int = DEFAULT_TOP_K
) -> None:
    """Gives each node the top-k of its row. There is one row for each, in order."""
    requests = [(tree, tree.sample_request(node, row)) for row, (tree, node) in enumerate(scored)]
    for (_, node), result in zip(scored, queue_rankings(logits, requests, top_k)(), strict=True):
        node.top_k = result


def queue_rankings(
    logits: Logits, requests: Sequence[tuple[TokenTree, SampleRequest]], top_k: int
) -> Queued[TopK]:
    """Queues each request's top-k. The results come in the order of the requests."""
    groups = group_by_noise(tree for tree, _ in requests)
    queued = [
        logits.queue_top_k([requests[at][1] for at in indices], top_k, noisy=noisy)
        for noisy, indices in groups.items()
    ]

    def read() -> list[TopK]:
        results = dict(zip(chain(*groups.values()), chain(*collect(queued)), strict=True))
        return [results[at] for at in range(len(requests))]

    return read


def group_by_noise(trees: Iterable[TokenTree]) -> dict[bool, list[int]]:
    """The trees' indices, by whether their rows are ranked with the shared noise.

    A tree that draws its tokens from q is ranked without it. No group is empty.
    """
    groups: dict[bool, list[int]] = {}
    for index, tree in enumerate(trees):
        groups.setdefault(not tree.is_sampled, []).append(index)
    return groups
