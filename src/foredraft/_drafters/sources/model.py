"""Suggests a draft model's likeliest tokens."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from itertools import count, islice
from typing import Any, Generic, TypeVar

from foredraft._core.costs import CostModel
from foredraft._core.interfaces import Logits
from foredraft._core.records import Verification
from foredraft._drafters.draft_model import DraftModel, DraftRunner
from foredraft._drafters.prompt_tail import PromptTail
from foredraft._drafters.rollout import Rollout
from foredraft._drafters.sources.base import (
    Features,
    ModelSource,
    ModelState,
    RankedPath,
    SequenceInfo,
    SourceQuery,
    StateT,
    Suggestion,
    TokenPath,
    Work,
    finish,
)
from foredraft._drafters.sources.proposals import draw
from foredraft._drafters.top_k import DEFAULT_TOP_K
from foredraft._drafters.tree import DraftTree, Node, TokenTree
from foredraft._types.options import Acceptance


def confidence_features(confidence: float) -> Features:
    """For a token to which a draft model gives this probability: 1, and its log-odds."""
    confidence = min(max(confidence, 1e-3), 1 - 1e-3)
    return 1, math.log(confidence / (1 - confidence))


_TreeT = TypeVar("_TreeT", bound=TokenTree)


class NodeState(ModelState, Generic[_TreeT]):
    """Suggests from the top-k that a pass has left in a tree's nodes."""

    def __init__(self, tree: _TreeT) -> None:
        self.tree = tree

    def node(self, path: TokenPath) -> Node:
        """The node that the model must score to continue `path`."""
        return self.tree.root.descendant(path)

    def suggest(self, query: SourceQuery) -> list[Suggestion]:
        node = self.node(query.path)
        if not node.is_scored:
            return []
        best = islice(node.confidences.items(), query.branches)
        suggestions = [Suggestion(token, self._features(query.path, each)) for token, each in best]
        if not (suggestions and self.tree.is_sampled):
            return suggestions
        # Rejection sampling is exact only if a token's inclusion does not depend on which token
        # was drawn. So the drawn token gets the features of the best token, whichever it is.
        token, q = draw(node, self.tree.sampling.temperature, query.downweight, query.fan_out)
        return [Suggestion(token, suggestions[0].features, proposal=q)]

    def features_of(self, path: TokenPath, token: int) -> Features | None:
        node = self.node(path)
        return self._features(path, node.confidences.get(token, 0)) if node.is_scored else None

    def commit(self, tokens: Sequence[int]) -> None:
        self.tree.commit(tokens)

    def free(self) -> None:
        self.tree.free()

    def needs_pass(self, path: TokenPath) -> bool:
        return self.is_live and not self.node(path).is_scored

    def next_tokens(self, path: TokenPath) -> Mapping[int, float] | None:
        node = self.node(path)
        return node.confidences if node.is_scored else None

    def revision(self, path: TokenPath) -> int:
        return self.node(path).is_scored

    @property
    def is_live(self) -> bool:
        return not self.tree.is_freed

    def _features(self, path: TokenPath, confidence: float) -> Features:
        return confidence_features(confidence)


class DraftModelState(NodeState[DraftTree]):
    @property
    def num_entries(self) -> int:
        return self.tree.num_entries

    @property
    def backlog(self) -> int:
        return self.tree.backlog

    def trim_backlog(self) -> None:
        self.tree.trim_backlog()


_RunnerT = TypeVar("_RunnerT", bound=DraftRunner[Any])


class NetworkSource(ModelSource[StateT], Generic[_RunnerT, StateT]):
    """A draft model or a head, whose token ids are the target's."""

    prior: Features = (-0.07, 0.98)
    prior_agreement = 0.7

    def __init__(self, model: _RunnerT, rule: Acceptance) -> None:
        self.model = model
        self.waits_once = model.waits_once
        self._rule = rule

    @property
    def cost(self) -> CostModel:
        return self.model.passes.cost

    def observe(self, observed: Sequence[tuple[Any, Verification]], logits: Logits) -> None:
        if self.model.trimmed:
            self.model.trimmed.add_runners_up([each for _, each in observed], logits)

    def _track(self, tree: TokenTree) -> None:
        """Makes a trimmed vocabulary forget a new tree's tokens, if requests must be kept apart.

        SourceSet explains when they must.
        """
        remembers = self._rule != "ratio" and self.model.pools.pages.keeps_prefixes
        if self.model.trimmed and not remembers:
            self.model.trimmed.forget_after(tree)

    def _is_sampled(self, info: SequenceInfo) -> bool:
        return self._rule == "ratio" and info.sampling.temperature > 0


_NodeStateT = TypeVar("_NodeStateT", bound=NodeState[Any])


class RolloutSource(NetworkSource[_RunnerT, _NodeStateT]):
    """A network that takes a pass for each level of a draft, so that a rollout saves it waits."""

    _top_k = DEFAULT_TOP_K

    def drafts_by_rank(self, state: _NodeStateT) -> bool:
        """False where the host must see each token, to draw it or to find the mask after it."""
        tree: TokenTree = state.tree
        return not (tree.is_sampled or tree.is_masked)

    def run(self, paths: Mapping[_NodeStateT, Sequence[TokenPath]]) -> Work:
        return self._score({state: list(map(state.node, each)) for state, each in paths.items()})

    def roll_out(self, plan: Mapping[_NodeStateT, Sequence[RankedPath]]) -> None:
        """Like `run`, with one wait. Paths may have ranks only where it `drafts_by_rank`."""
        rollout = Rollout(self._top_k)
        nodes: dict[tuple[_NodeStateT, RankedPath], Node] = {}
        for level in count():
            batch: dict[_NodeStateT, list[Node]] = {}
            for state, paths in plan.items():
                for path in (path for path in paths if len(path.ranks) == level):
                    if not level:
                        node: Node | None = state.node(path.tokens)
                    else:
                        node = rollout.placeholder(nodes.get((state, path.parent)), path.ranks[-1])
                    if node:
                        nodes[state, path] = node
                        batch.setdefault(state, []).append(node)
            if not batch:
                break
            finish(self._score(batch, rollout))
        self.model.finish_rollout(rollout)

    @abstractmethod
    def _score(
        self, nodes: Mapping[_NodeStateT, Sequence[Node]], rollout: Rollout | None = None
    ) -> Work:
        """With a `rollout`, the passes join it and are not awaited."""


class DraftModelSource(RolloutSource[DraftModel, DraftModelState]):
    def __init__(
        self,
        model: DraftModel,
        rule: Acceptance = "shared-noise",
        top_k: int = DEFAULT_TOP_K,
        tail: PromptTail | None = None,
    ) -> None:
        """Without a `tail`, the model reads whole prompts."""
        super().__init__(model, rule)
        self._top_k = top_k
        self._tail = tail

    def start(self, tokens: Sequence[int], info: SequenceInfo) -> DraftModelState:
        tree = self.model.new_tree(
            tokens,
            info.sampling,
            info.mask_after,
            is_sampled=self._is_sampled(info),
            start=self._tail.skipped(info.sampling.prompt_length) if self._tail else 0,
        )
        self._track(tree)
        return DraftModelState(tree)

    def _score(
        self, nodes: Mapping[DraftModelState, Sequence[Node]], rollout: Rollout | None = None
    ) -> Work:
        by_tree = {state.tree: some for state, some in nodes.items()}
        return self.model.score(by_tree, self._top_k, rollout)
