"""Runs all of a round's draft passes with one wait for the device.

Best-first drafting looks at each pass's tokens before it chooses the next pass's nodes. A rollout
names its nodes by rank instead, such as "the second choice after the root's first choice". The host
then knows every row's parent, position and page beforehand, and only the token ids are missing.
Those go from one pass to the next on the device.

Until the wait, such a node is a placeholder: it has a parent and an entry, but is not among its
parent's children. Afterwards the node of its real token takes over its entry and its top-k. If that
node is scored already, or the parent has no token of that rank, the entry is left unused.
"""

from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple, cast

from foredraft._core.costs import PassShape
from foredraft._core.interfaces import (
    DeviceLogits,
    DeviceRows,
    Logits,
    PendingToken,
    Queued,
    collect,
)
from foredraft._core.records import SampleRequest, TopK
from foredraft._drafters.top_k import group_by_noise
from foredraft._drafters.tree import Node, TokenTree

_Scored = Sequence[tuple[TokenTree, Node]]


class _Placeholder(NamedTuple):
    known: Node  # The last of its ancestors whose token the host knows.
    path: tuple[PendingToken, ...]  # The tokens below that ancestor, down to its own.


class _QueuedRow(NamedTuple):
    tree: TokenTree
    top_k: Queued[TopK]
    request: int


class Rollout:
    """The passes that have been queued. A node counts as scored once its row is among them."""

    def __init__(self, top_k: int) -> None:
        self.began = perf_counter()
        self.shapes: list[PassShape] = []  # One for each pass.
        self.is_typical = True  # Whether the passes' time predicts that of others.
        self._top_k = top_k
        self._placeholders: dict[Node, _Placeholder] = {}
        self._rows: dict[Node, _QueuedRow] = {}  # Parents come first.
        self._logits: DeviceLogits | None = None  # Of the latest pass.

    def placeholder(self, parent: Node | None, rank: int) -> Node | None:
        """The child of this rank, or None if the parent could not be run."""
        if not (parent and (row := self._rows.get(parent))):
            return None
        node = Node(0, parent, parent.position + 1, 0)
        known, path = self._placeholders.get(parent, (parent, ()))
        token = PendingToken(row.top_k, row.request, rank)
        self._placeholders[node] = _Placeholder(known, (*path, token))
        return node

    def tokens(self, scored: _Scored) -> DeviceRows | None:
        """The tokens for a pass of placeholders, or None for a pass of known tokens."""
        # The last pass's logits are let go here, so that the next pass can have their memory.
        logits, self._logits = self._logits, None
        if not (logits and scored and scored[0][1] in self._placeholders):
            return None
        return logits.gather([self._placeholders[node].path[-1] for _, node in scored])

    def add_pass(self, shape: PassShape, logits: Logits, scored: _Scored) -> None:
        """Queues each node's top-k. There is one row of logits for each, in order."""
        self.shapes.append(shape)
        self._logits = logits = cast(DeviceLogits, logits)
        for noisy, rows in group_by_noise(tree for tree, _ in scored).items():
            requests, drafted = zip(*(self._request(*scored[at], at) for at in rows), strict=True)
            queued = logits.queue_top_k(requests, self._top_k, noisy=noisy, drafted=drafted)
            for request, row in enumerate(rows):
                tree, node = scored[row]
                self._rows[node] = _QueuedRow(tree, queued, request)
                node.top_k = TopK([], [], 0)

    def finish(self) -> list[int]:
        """Waits for the device and fills in the trees. Returns the placeholders' tokens."""
        queued = list(dict.fromkeys(row.top_k for row in self._rows.values()))
        results = dict(zip(queued, collect(queued), strict=True))
        real: dict[Node | None, Node] = {}
        for node, row in self._rows.items():
            top_k = results[row.top_k][row.request]
            if node not in self._placeholders:
                node.top_k, real[node] = top_k, node
                continue
            node.top_k = None
            parent_top_k, parent_request, rank = self._placeholders[node].path[-1]
            tokens = results[parent_top_k][parent_request].tokens
            if node.parent in real and rank < len(tokens):
                real[node] = child = real[node.parent].child(tokens[rank])
                if not child.is_scored:
                    child.top_k = top_k
                    row.tree.take_over(node, child)
        return [real[node].token for node in self._placeholders if node in real]

    def _request(
        self, tree: TokenTree, node: Node, row: int
    ) -> tuple[SampleRequest, Sequence[PendingToken]]:
        if node not in self._placeholders:
            return tree.sample_request(node, row), ()
        # A mask depends on the tokens, so there is none. The builder drops what it would forbid.
        known, path = self._placeholders[node]
        request = tree.sample_request(known, row)
        return request._replace(position=node.position + 1, allowed=None), path
