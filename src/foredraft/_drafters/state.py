"""A drafter's sources, and their state for each sequence."""

from collections.abc import Sequence
from dataclasses import dataclass

from foredraft._core.ema import Ema
from foredraft._core.interfaces import Logits
from foredraft._core.records import Verification
from foredraft._drafters.calibration import Calibration, Candidate
from foredraft._drafters.sources import MODEL_FREE_SOURCES
from foredraft._drafters.sources.base import (
    AnyModelSource,
    DraftSource,
    ModelState,
    SequenceInfo,
    SourceQuery,
    SourceState,
    TokenPath,
)
from foredraft._drafters.sources.copies import PredictionSource
from foredraft._drafters.sources.earlier_answers import EarlierAnswersSource
from foredraft._drafters.sources.recycling import RecyclingSource
from foredraft._types.options import MAX_DRAFT_TOKENS, Acceptance

TREE_BRANCHES = 4  # A draft model's fifth choice is hardly ever worth a row.
# When a model's first choice is wrong, its next ones are right about this often.
_RUNNER_UP_SHARES = (0.38, 0.15, 0.08)
_LEAST_AGREEMENT = 0.01  # The chances of a long chain would otherwise round to 0.


@dataclass(frozen=True)
class TreeConfig:
    """The limits on a draft's shape."""

    rule: Acceptance = "shared-noise"  # The ratio rule allows chains only.
    branches: int = 1  # How many tokens each source may suggest after a node.
    depth: int = MAX_DRAFT_TOKENS  # How deep a model is run. Model-free sources may go deeper.
    downweight: float = 1.0  # The constant C of Saguaro sampling.
    fan_outs: Sequence[int] = ()  # Its fan-out F at each depth.


class SourceSet:
    """A drafter's sources, and what it has learnt about them from all its sequences.

    If it `remembers`, one request's text may be drafted for another. Timing could then show a
    client what others have written, so this is allowed only where the prefix cache is.
    The ratio rule forbids it too: an earlier answer with the same seed used the same random
    numbers, and a draft must be independent of those that test it.

    If it `predicts`, it follows a request's prediction even without the other model-free sources.
    """

    def __init__(
        self,
        model: AnyModelSource | None,
        *,
        model_free: bool,
        remembers: bool = False,
        remembered_tokens: int | None = None,
        predicts: bool = False,
    ) -> None:
        self.model = model
        # The model comes first, so that it rates the other sources' tokens where it has run.
        self.sources: list[DraftSource] = [model] if model else []
        if model_free:
            self.sources += [source() for source in MODEL_FREE_SOURCES]
            if remembers:
                self.sources.append(EarlierAnswersSource(remembered_tokens))
            if not model:  # A draft model's other choices are better than the recycled ones.
                self.sources.append(RecyclingSource(remembers=remembers))
        elif predicts:
            self.sources.append(PredictionSource())
        self.calibration = Calibration(self.sources)
        # How often the model's best suggestion is right, which predicts what a pass will gain.
        self.agreement = Ema(model.prior_agreement if model else 0, weight=8, memory=60)
        self.runner_up_shares = [Ema(share, weight=16, memory=120) for share in _RUNNER_UP_SHARES]

    @property
    def rates_by_rank(self) -> list[float]:
        """How often the model's first choice is right, how often its second, and so on."""
        first = max(self.agreement.value, _LEAST_AGREEMENT)
        return [first, *((1 - first) * share.value for share in self.runner_up_shares)]

    def observe(
        self, observed: Sequence[tuple["DraftState", Verification]], logits: Logits
    ) -> None:
        for index, source in enumerate(self.sources):
            source.observe([(state.states[index], each) for state, each in observed], logits)


class DraftState:
    """One sequence, as all of a drafter's sources know it."""

    def __init__(self, sources: SourceSet, tokens: Sequence[int], info: SequenceInfo) -> None:
        self.sources = sources
        self.sampling = info.sampling
        self.length = len(tokens)
        self._mask_after = info.mask_after
        self.states: list[SourceState] = []  # One for each source.
        try:
            for source in sources.sources:
                self.states.append(source.start(tokens, info))
        except BaseException:
            self.free()  # An earlier source may already hold pages of the prefix cache.
            raise
        self.model = next((each for each in self.states if isinstance(each, ModelState)), None)

    def candidates(self, path: TokenPath, config: TreeConfig, depth: int) -> list[Candidate]:
        """The tokens that may follow `path`, whose end is `depth` tokens into a draft."""
        allowed = self._mask_after(path) if self._mask_after else None
        fan_out = config.fan_outs[depth] if depth < len(config.fan_outs) else 0
        query = SourceQuery(path, config.branches, allowed, config.downweight, fan_out)
        candidates = self.sources.calibration.candidates(self.states, query)
        candidates = [each for each in candidates if each.token < self.sampling.vocabulary]
        if config.rule == "ratio" and candidates:
            return [max(candidates, key=lambda candidate: candidate.chance)]
        return candidates

    def commit(self, tokens: Sequence[int], config: TreeConfig) -> None:
        """Appends tokens. If they are a round's outcome, first learns from what was suggested."""
        if self.length >= self.sampling.prompt_length and len(tokens) <= MAX_DRAFT_TOKENS + 1:
            for depth, token in enumerate(tokens):
                # The grammar's matcher has moved past these tokens, so the query has no mask.
                self._learn(SourceQuery(tuple(tokens[:depth]), config.branches), token)
        self.length += len(tokens)
        for state in self.states:
            state.commit(tokens)

    def free(self) -> None:
        for state in self.states:
            state.free()

    def _learn(self, query: SourceQuery, token: int) -> None:
        self.sources.calibration.learn(self.states, query, token)
        if self.model and (suggestions := self.model.suggest(query)):
            first, *runners_up = suggestions
            self.sources.agreement.add(first.token == token)
            if first.token != token:
                for share, each in zip(self.sources.runner_up_shares, runners_up, strict=False):
                    share.add(each.token == token)


class DraftCursor:
    """A path in one sequence, with its candidates cached. It is valid until the next commit."""

    __slots__ = ("_candidates", "_children", "_revision", "path", "state")

    def __init__(self, state: DraftState, path: TokenPath = ()) -> None:
        self.state = state
        self.path = path
        self._children: dict[int, DraftCursor] = {}
        self._candidates: list[Candidate] = []
        self._revision: int | None = None

    def child(self, token: int) -> "DraftCursor":
        if token not in self._children:
            self._children[token] = DraftCursor(self.state, (*self.path, token))
        return self._children[token]

    def candidates(self, config: TreeConfig, depth: int) -> list[Candidate]:
        revision = self.state.model.revision(self.path) if self.state.model else 0
        if revision != self._revision:
            self._revision = revision
            self._candidates = self.state.candidates(self.path, config, depth)
        return self._candidates
