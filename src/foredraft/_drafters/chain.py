"""Drafts one token after another with a draft model."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from foredraft._core.records import Context, Draft, Proposal, Ranking
from foredraft._drafters.draft_model import RANKED_TOKENS, DraftModel, Work
from foredraft._drafters.tree import DraftTree, Node
from foredraft._options import Acceptance


@dataclass(frozen=True)
class ChainStyle:
    min_confidence: float = 0.0  # A chain ends once it is less likely than this to be accepted.
    downweight: float = 1.0  # Saguaro sampling's C...
    fan_outs: Sequence[int] = ()  # ...and its F at each step.


class Chain:
    """A draft that grows from `start`, as far as the tree has been scored."""

    def __init__(self, tree: DraftTree, start: Node, length: int, style: ChainStyle) -> None:
        self.tree = tree
        self.tip = start
        self._length = length
        self._style = style
        self._tokens: list[int] = []
        self._proposals: list[Proposal] = []
        self._confidence = 1.0

    @property
    def draft(self) -> Draft:
        return Draft.chain(self._tokens, self._proposals)

    def extend(self) -> bool:
        """Returns whether it would go on if its tip were scored.

        Whether a token is drafted is settled before it is drawn, as the ratio rule requires.
        """
        while len(self._tokens) < self._length and self._confidence >= self._style.min_confidence:
            ranking = self.tip.ranking
            if not ranking:
                return True
            if not ranking.tokens:
                break
            self._confidence *= self.tip.chances[ranking.tokens[0]]
            self._tokens.append(self._pick(ranking))
            self.tip = self.tip.child(self._tokens[-1])
        return False

    def _pick(self, ranking: Ranking) -> int:
        if not self.tree.sampled:
            return ranking.tokens[0]
        if self.tip.drawn is None:
            step, style = len(self._tokens), self._style
            cached = style.fan_outs[step] if step < len(style.fan_outs) else 0
            q = proposal(ranking, self.tree.sampling.temperature, style.downweight, cached)
            # A text is tested once at most, so its number is never used again, even by a drafter
            # that starts afresh after a preemption or a restart.
            self.tip.drawn = Random(self.tip.key).choices(q.tokens, q.probabilities)[0], q
        token, q = self.tip.drawn
        self._proposals.append(q)
        return token


def proposal(ranking: Ranking, temperature: float, downweight: float, cached: int) -> Proposal:
    """q over the ranked tokens, with the best `cached` of them downweighted (Definition 14)."""
    scores = ranking.scores[: min(ranking.eligible, RANKED_TOKENS)]
    plain = [math.exp((score - scores[0]) / temperature) for score in scores]
    weights = [weight * downweight for weight in plain[:cached]] + plain[cached:]
    if not any(weights):
        weights = plain
    total = sum(weights)
    return Proposal(tuple(ranking.tokens[: len(scores)]), tuple(w / total for w in weights))


def grow(model: DraftModel, chains: Sequence[Chain], width: int = RANKED_TOKENS) -> Work:
    """Extends all the chains together, by one pass of the model for each step."""
    growing = [chain for chain in chains if chain.extend()]
    while growing:
        tips: defaultdict[DraftTree, list[Node]] = defaultdict(list)
        for chain in growing:
            tips[chain.tree].append(chain.tip)
        yield from model.score(tips, width)
        if growing := [chain for chain in growing if chain.tip.ranking and chain.extend()]:
            yield


class ChainDrafter:
    """Drafts in the verifier's own process, between its passes."""

    def __init__(self, model: DraftModel, rule: Acceptance, style: ChainStyle) -> None:
        self.model = model
        self._rule: Acceptance = rule
        self._style = style
        self._trees: dict[int, DraftTree] = {}

    def propose(self, contexts: Sequence[Context]) -> list[Draft]:
        trees = [self._follow(context) for context in contexts]
        chains = [
            Chain(tree, tree.root, context.budget, self._style)
            for tree, context in zip(trees, contexts, strict=True)
        ]
        # The roots come first, so that a prompt is read in step with the target.
        for work in (
            self.model.score({tree: [tree.root] for tree in trees}),
            grow(self.model, chains),
        ):
            for _ in work:
                pass
        return [chain.draft for chain in chains]

    def release(self, sequence: int) -> None:
        if tree := self._trees.pop(sequence, None):
            tree.fell()

    def close(self) -> None:
        self._trees.clear()

    def _follow(self, context: Context) -> DraftTree:
        if tree := self._trees.get(context.sequence):
            self.model.advance(tree, context.tokens[len(tree.tokens) :])
        else:
            tree = self.model.plant(context.tokens, context.sampling, self._rule)
            self._trees[context.sequence] = tree
        return tree
