"""What a draft model has computed for one sequence: its KV cache, and a tree of continuations.

The root is the last committed token, and each other node is a token that might follow. A node is
scored once the model has run it, which gives it a KV cache entry and the top-k of the next token.
The tree is a memo: no node is scored twice, whichever draft or round asks for it.

The KV cache holds the committed tokens that the model has read, and then the scored nodes below
the root, in the order in which they were scored:

    entries    tokens[skipped:cached] | branches[0], branches[1], ...

These invariants hold between calls:

1. A scored node's ancestors are scored. So there are branches only when the model has read every
   committed token, and a parent's entry always comes before its children's.
2. `node.entry` is the index of each scored node's entry.
3. The cache holds just the memory for those entries. Only this class resizes it.
4. The model may never read the start of a long prompt. Pages are published to the prefix cache as
   those of the text after that start, and not at all once a backlog has been trimmed.

A commit makes the last new token the root. Scored nodes on the way to it become committed entries,
the subtree below it stays as the branches, and all other nodes are dropped, with any placeholders
that a rollout left unused. Entries only ever move to a lower index, so copying them in order
overwrites nothing that is still needed.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, reduce

from foredraft._core.cache import CachePools, SequenceCache
from foredraft._core.history import TokenCounter
from foredraft._core.interfaces import DeviceRows, Model
from foredraft._core.records import (
    MaskAfter,
    Proposal,
    SampleRequest,
    Sampling,
    Segment,
    TopK,
)

# For the softmax from scores to confidences. The scores include the shared noise, so one value
# serves every sampling temperature.
_INVERSE_TEMPERATURE = 1.1

# A model that has fallen too far behind reads only this many of the latest tokens.
_RECENT_TOKENS = 128


def trimmed_backlog(unread: int, longest: int) -> int:
    return _RECENT_TOKENS if unread > longest else unread


def _extend_hash(prefix_hash: int, token: int) -> int:
    return hash((prefix_hash, token))


class Node:
    def __init__(self, token: int, parent: "Node | None", position: int, text_hash: int) -> None:
        self.token = token
        self.parent = parent
        self.position = position
        self.text_hash = text_hash  # Of the seed and every token up to this one.
        self.children: dict[int, Node] = {}
        self.entry = -1
        self.top_k: TopK | None = None
        self.drawn: tuple[int, Proposal] | None = None  # The next token, under the ratio rule.
        self.state: DeviceRows = None  # What a head's row for this node gives to its children.

    @property
    def is_scored(self) -> bool:
        return self.top_k is not None

    def child(self, token: int) -> "Node":
        if token not in self.children:
            text_hash = _extend_hash(self.text_hash, token)
            self.children[token] = Node(token, self, self.position + 1, text_hash)
        return self.children[token]

    def descendant(self, tokens: Iterable[int]) -> "Node":
        return reduce(Node.child, tokens, self)

    def path(self) -> list["Node"]:
        """The nodes from the root's child down to this one."""
        return list(self._ancestry())[::-1]

    def _ancestry(self) -> Iterator["Node"]:
        node = self
        while node.parent:
            yield node
            node = node.parent

    @cached_property
    def confidences(self) -> dict[int, float]:
        """For a scored node, the model's probability for each of its top-k, best first."""
        assert self.top_k
        tokens, scores, _ = self.top_k
        weights = [math.exp(_INVERSE_TEMPERATURE * (score - scores[0])) for score in scores]
        total = sum(weights)
        return {token: weight / total for token, weight in zip(tokens, weights, strict=True)}


class TokenTree:
    """A sequence's tokens, and the nodes below the last. A commit drops all of those nodes."""

    def __init__(
        self,
        tokens: Sequence[int],
        sampling: Sampling,
        mask_after: MaskAfter | None,
        *,
        is_sampled: bool,
    ) -> None:
        self.tokens = list(tokens)
        self.sampling = sampling
        self.is_sampled = is_sampled  # True if tokens are drawn from q, without the shared noise.
        self.is_freed = False
        text_hash = reduce(_extend_hash, tokens, sampling.seed)
        self.root = Node(tokens[-1], None, len(tokens) - 1, text_hash)
        self._mask_after = mask_after
        self._counter = TokenCounter(sampling.prompt_length)

    def commit(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens
        self._restart_from(self.root.descendant(tokens))

    def free(self) -> None:
        """Work that is still under way scores no more of this tree."""
        self.is_freed = True
        self._restart_from(self.root)

    @property
    def is_masked(self) -> bool:
        """Whether a grammar limits the token after the root."""
        return self._mask_after is not None and self._mask_after(()) is not None

    def take_over(self, placeholder: Node, node: Node) -> None:
        """Gives `node` what the model computed for a rollout's placeholder with the same path."""
        node.entry, node.state = placeholder.entry, placeholder.state

    def sample_request(self, node: Node, row: int) -> SampleRequest:
        path = [step.token for step in node.path()]
        history = self._counter.history(self.tokens, path) if self.sampling.penalises else None
        allowed = self._mask_after(path) if self._mask_after else None
        return SampleRequest(row, self.sampling, node.position + 1, history, allowed)

    def _restart_from(self, node: Node) -> None:
        self.root = Node(node.token, None, node.position, node.text_hash)


class DraftTree(TokenTree):
    def __init__(
        self,
        model: Model,
        pools: CachePools,
        tokens: Sequence[int],
        sampling: Sampling,
        mask_after: MaskAfter | None,
        *,
        is_sampled: bool,
        start: int,
        longest_backlog: int,
    ) -> None:
        """The model reads from the position `start` on, which `tokens` need not reach yet."""
        self._readable = range(start, start + model.max_context)
        # One token past the context is enough to mark the sequence as too long.
        tokens = tokens[: self._readable.stop + 1]
        super().__init__(tokens, sampling, mask_after, is_sampled=is_sampled)
        self._model = model
        self._chunk = pools.prefill_rows
        self._longest_backlog = longest_backlog
        self._cache = SequenceCache(pools, sampling.prompt_length - start)
        self._skipped = self._cached = start
        self._branches: list[Node] = []
        self._reuse_prefix()

    @property
    def num_entries(self) -> int:
        return self._cached - self._skipped + len(self._branches)

    @property
    def backlog(self) -> int:
        """The committed tokens that the model has yet to read, after `trim_backlog`."""
        return trimmed_backlog(max(len(self.tokens) - self._cached, 0), self._longest_backlog)

    def can_score(self, node: Node) -> bool:
        return node.position in self._readable

    def trim_backlog(self) -> None:
        if (start := len(self.tokens) - self.backlog) > self._cached:
            self._skipped = self._cached = start
            self._cache.clear()  # The old pages may be shared, so they cannot be overwritten.

    def commit(self, tokens: Sequence[int]) -> None:
        if len(self.tokens) + len(tokens) > self._readable.stop:
            self.free()
        if self.is_freed:
            return
        self.tokens += tokens
        self.root = self.root.descendant(tokens)
        accepted = [node for node in self.root.path() if node.is_scored]
        self.root.parent = None
        subtree, branches = {self.root}, []
        for node in self._branches:
            if node.parent in subtree and node.is_scored:
                subtree.add(node)
                branches.append(node)

        first = self._cache.length
        kept = [node.entry - first for node in accepted + branches]
        self._cache.keep(self._model, kept, len(accepted))
        for entry, node in enumerate(accepted + branches, first):
            node.entry = entry
        self._cached += len(accepted)
        self._branches = branches
        self._cache.publish(self._shareable_text)
        self._reuse_prefix()

    def free(self) -> None:
        self._cache.clear()
        super().free()

    def take_over(self, placeholder: Node, node: Node) -> None:
        super().take_over(placeholder, node)
        self._branches[node.entry - self._cache.length] = node

    def begin_pass(self, nodes: Iterable[Node]) -> tuple[Segment, list[Node]] | None:
        """The next rows toward scoring `nodes`, and the nodes whose logits those rows give.

        Returns None if there are too few pages. Otherwise the rows count as cached from now on, so
        the caller must run them and then call `end_pass`.
        """
        unread = self._text(self._cached, self._cached + self._chunk)
        reaches_root = self._cached + len(unread) == len(self.tokens)
        paths = [node.path() for node in nodes] if reaches_root else []
        fresh = list(dict.fromkeys(step for path in paths for step in path if not step.is_scored))
        start, tokens = self.num_entries, [*unread, *(node.token for node in fresh)]
        known, num_nodes = self._cache.length + len(unread), len(self._branches) + len(fresh)
        if self.is_freed or num_nodes > self._cache.node_room(known):
            return None
        self._cache.reserve(known, num_nodes)

        scored = [self.root, *fresh] if unread and reaches_root else fresh
        for entry, node in enumerate(scored, start + len(tokens) - len(scored)):
            node.entry = entry
        self._cached += len(unread)
        self._branches += fresh
        parents = [node.parent.entry for node in self._branches if node.parent]
        return self._cache.segment(start, tokens, parents, len(scored)), scored

    def end_pass(self) -> None:
        self._cache.end_pass(self._cached - self._skipped, self._shareable_text)

    def _text(self, start: int, stop: int) -> list[int]:
        """The committed tokens as the model reads them.

        After a skip it still reads the text's first token first, since many models need their BOS.
        """
        text = self.tokens[start:stop]
        if text and start == self._skipped:
            text[0] = self.tokens[0]
        return text

    @property
    def _shareable_text(self) -> list[int] | None:
        start = self._readable.start
        if self._skipped > start:
            return None
        return self._text(start, len(self.tokens)) if start else self.tokens

    def _reuse_prefix(self) -> None:
        """Skips committed tokens that are in the prefix cache. The root still needs its logits."""
        if text := self._shareable_text:
            self._cache.reuse(text, len(text) - 1)
            self._cached = self._skipped + self._cache.length
