"""Suggests tokens from a draft model that has another tokenizer than the target.

The draft model reads the sequence's bytes in its own tokens, and its tree is in those tokens too.
For each path of target tokens, a forecast turns that tree into probabilities of the target's next
token, and a ranker applies the request's sampling settings and the shared noise to them.

No suggestion is sampled, so under the ratio rule each is a point mass.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from foredraft._core.records import Mask, MaskAfter, Sampling
from foredraft._drafters.draft_model import DraftModel
from foredraft._drafters.prompt_tail import PromptTail
from foredraft._drafters.sources.base import (
    Features,
    SequenceInfo,
    SourceQuery,
    Suggestion,
    TokenPath,
    Work,
)
from foredraft._drafters.sources.model import (
    DraftModelSource,
    DraftModelState,
    confidence_features,
)
from foredraft._drafters.top_k import DEFAULT_TOP_K
from foredraft._drafters.translation.forecast import Forecast
from foredraft._drafters.translation.guesses import FollowerTable
from foredraft._drafters.translation.pair import TokenizerPair
from foredraft._drafters.translation.prompt import PromptReader
from foredraft._drafters.translation.ranking import NoiseWeight, Ranker
from foredraft._drafters.tree import DraftTree, Node
from foredraft._types.options import Acceptance

__all__ = ["CrossTokenizerSource", "TokenizerPair"]

# The text that follows can change how the last few tokens are split, so they are not committed.
_TAIL_TOKENS = 2
_LONGEST_TEXT = 1024  # In bytes. This bounds the work for a path, however long its tokens are.
_CHEAP_ROWS = 8  # Guesses fill a pass up to this many rows, beyond which rows cost more.
# In a smaller context or KV cache, the examples of reasoning would crowd out the text.
_ROOM_FOR_EXAMPLES = 2048


class CrossTokenizerSource(DraftModelSource):
    prior = (-0.22, 0.88)
    prior_agreement = 0.62

    def __init__(
        self,
        model: DraftModel,
        pair: TokenizerPair,
        top_k: int = DEFAULT_TOP_K,
        *,
        rule: Acceptance = "shared-noise",
        tail: PromptTail | None = None,
    ) -> None:
        super().__init__(model, rule, top_k, tail)
        self.waits_once = False  # The host must translate each token to know what to run next.
        self._pair = pair
        self._noise_weight = None if rule == "ratio" else NoiseWeight()
        pages = model.model.page_count * model.pools.pages.page_size
        has_room = min(pages, model.model.max_context) >= _ROOM_FOR_EXAMPLES
        self._turns = pair.turns_with_examples if has_room else pair.turns

    def start(self, tokens: Sequence[int], info: SequenceInfo) -> DraftModelState:
        # The request's noise, penalties and masks are by the target's ids, so the ranker has them.
        plain = Sampling(vocabulary=self._pair.encoder.size, prompt_length=1)
        tree = self.model.new_tree([self._pair.first_token], plain)
        ranker = Ranker(info.sampling, self._noise_weight)
        reader = PromptReader(self._turns, info.sampling.prompt_length, self._tail)
        state = _CrossTokenizerState(tree, self._pair, reader, ranker, info.mask_after)
        state.commit(tokens)
        return state

    def run(self, paths: Mapping[DraftModelState, Sequence[TokenPath]]) -> Work:
        nodes = {}
        room = max(0, _CHEAP_ROWS - sum(map(len, paths.values()))) // max(1, len(paths))
        for state, some in paths.items():
            assert isinstance(state, _CrossTokenizerState)
            nodes[state.tree] = state.nodes_for(some, room)
        return self.model.score(nodes, self._top_k)


@dataclass(slots=True)
class _PathMemo:
    """What is known of the token after one path, until the next commit."""

    forecast: Forecast
    revision: int = 0
    allowed: Mask | None = None
    ranking: dict[int, float] | None = None


class _CrossTokenizerState(DraftModelState):
    def __init__(
        self,
        tree: DraftTree,
        pair: TokenizerPair,
        reader: PromptReader,
        ranker: Ranker,
        mask_after: MaskAfter | None,
    ) -> None:
        super().__init__(tree)
        self._pair = pair
        self._ranker = ranker
        self._reader = reader
        self._mask_after = mask_after
        self._tail = b""  # The committed text after the tree's root.
        self._last_token = 0
        self._followers = FollowerTable()
        self._memos: dict[TokenPath, _PathMemo] = {}

    def commit(self, tokens: Sequence[int]) -> None:
        self._memos = {}
        if not (tokens and self.is_live):
            return
        self._ranker.commit(tokens)
        self._last_token = tokens[-1]
        settled: list[int] = []
        for text, marker in self._reader.read(tokens):
            self._tail += self._pair.target_text(text)
            encoded = self._pair.encoder.encode(self._tail)
            if marker:
                settled += *encoded, *marker
                self._tail = b""
            elif len(encoded) > _TAIL_TOKENS:
                settled += encoded[:-_TAIL_TOKENS]
                self._tail = self._pair.draft_text(encoded[-_TAIL_TOKENS:])
        if self.tree.tokens == settled[:1]:  # A template may write the first token itself.
            del settled[0]
        if settled:
            super().commit(settled)

    def nodes_for(self, paths: Sequence[TokenPath], room: int) -> list[Node]:
        """The nodes that a pass must run for these paths, and up to `room` that it may as well."""
        nodes = [node for path in paths for node in self._memo(path).forecast.ends]
        return self._followers.with_guesses(nodes, room)

    def suggest(self, query: SourceQuery) -> list[Suggestion]:
        best = islice((self._ranking(query.path, query.allowed) or {}).items(), query.branches)
        return [Suggestion(token, confidence_features(each)) for token, each in best]

    def features_of(self, path: TokenPath, token: int) -> Features | None:
        ranking = self._ranking(path, None)
        return None if ranking is None else confidence_features(ranking.get(token, 0))

    def needs_pass(self, path: TokenPath) -> bool:
        return self.is_live and self._memo(path).forecast.needs_pass

    def next_tokens(self, path: TokenPath) -> Mapping[int, float] | None:
        return self._ranking(path, self._mask_after(path) if self._mask_after else None)

    def revision(self, path: TokenPath) -> int:
        return self._memo(path).revision

    def _ranking(self, path: TokenPath, allowed: Mask | None) -> dict[int, float] | None:
        """Without a mask it keeps the last one, so that calibration rates what was drafted."""
        memo = self._memo(path)
        if allowed is not None and allowed is not memo.allowed:
            memo.allowed, memo.ranking = allowed, None
        if memo.ranking is None and not memo.forecast.needs_pass:
            memo.ranking = self._ranker.rank(memo.forecast.probabilities, path, memo.allowed)
        return memo.ranking

    def _memo(self, path: TokenPath) -> _PathMemo:
        memo = self._memos.get(path)
        if memo and not memo.forecast.is_stale():
            return memo
        ends = memo.forecast.ends if memo else self._spell(path)
        forecast = Forecast(self._pair, ends, path[-1] if path else self._last_token)
        memo = _PathMemo(forecast, memo.revision + 1, memo.allowed) if memo else _PathMemo(forecast)
        self._memos[path] = memo
        return memo

    def _spell(self, path: TokenPath) -> list[Node]:
        """The nodes whose tokens spell the text up to the end of `path`, if it is in reach."""
        text, encode = self._tail + self._pair.target_text(path), self._pair.encoder.encode
        if not self.is_live or len(text) > _LONGEST_TEXT:
            return []
        ends = [self.tree.root.descendant(encode(text))]
        # Many tokenizers split the last character off a run of whitespace, but only before a word.
        if len(text) > 1 and text[-2:].isspace():
            split = self.tree.root.descendant(encode(text[:-1]) + encode(text[-1:]))
            if split is not ends[0]:
                ends.append(split)
        return ends
