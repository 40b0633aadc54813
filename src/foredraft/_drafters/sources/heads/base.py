"""What the sources for all kinds of head share."""

from collections.abc import Sequence
from typing import TypeVar

from foredraft._core.interfaces import DeviceRows, Head, Logits
from foredraft._core.records import CacheView, Verification
from foredraft._drafters.draft_model import DraftRunner
from foredraft._drafters.head_cache import HeadCache
from foredraft._drafters.sources.base import SequenceInfo
from foredraft._drafters.sources.model import NetworkSource, NodeState
from foredraft._drafters.tree import TokenTree
from foredraft._models.heads.base import HeadConfig
from foredraft._types.options import Acceptance

HeadRunner = DraftRunner[Head]


class HeadState(NodeState[TokenTree]):
    """The tree's root is the newest token. The target has run only the tokens before it.

    So a draft starts from the root and the feature of the token before the root.
    """

    def __init__(
        self, runner: HeadRunner, tree: TokenTree, target: CacheView, cache: HeadCache | None
    ) -> None:
        super().__init__(tree)
        self.cache = cache
        self._runner = runner
        self._target = target
        # For a head with no cache, the target stores features only in the rows that it samples.
        self.has_features = cache is not None
        self._read(tree.tokens)

    @property
    def can_draft(self) -> bool:
        """False during prefill, while the target has yet to run the tokens before the root."""
        is_at_root = 0 < self._target.length == len(self.tree.tokens) - 1
        return self.is_live and self.has_features and is_at_root

    def features(self, entries: range) -> DeviceRows:
        return self._runner.model.read_features(self._target.pages, entries)

    def last_feature(self) -> DeviceRows:
        return self.features(range(self._target.length - 1, self._target.length))

    def commit(self, tokens: Sequence[int]) -> None:
        if tokens:
            self.tree.commit(tokens)
            self._read(tokens)

    def free(self) -> None:
        self.tree.free()
        if self.cache:
            self.cache.clear()

    @property
    def num_entries(self) -> int:
        return self.cache.num_entries if self.cache else 0

    @property
    def backlog(self) -> int:
        return self.cache.backlog if self.cache else 0

    def trim_backlog(self) -> None:
        if self.cache:
            self.cache.trim_backlog()

    def _read(self, new_tokens: Sequence[int]) -> None:
        self._runner.add_to_vocabulary(new_tokens)
        if self.cache:
            self.cache.commit(self.tree.tokens)


_StateT = TypeVar("_StateT", bound=HeadState)


class HeadSource(NetworkSource[HeadRunner, _StateT]):
    def __init__(self, runner: HeadRunner, config: HeadConfig, rule: Acceptance) -> None:
        super().__init__(runner, rule)
        self._config = config

    def observe(self, observed: Sequence[tuple[_StateT, Verification]], logits: Logits) -> None:
        super().observe(observed, logits)
        for state, _ in observed:
            state.has_features = True

    def _parts(
        self, tokens: Sequence[int], info: SequenceInfo
    ) -> tuple[HeadRunner, TokenTree, CacheView, HeadCache | None]:
        """The arguments of a new HeadState."""
        assert info.cache, "a head runs only beside its target"
        tree = TokenTree(tokens, info.sampling, info.mask_after, is_sampled=self._is_sampled(info))
        self._track(tree)
        cache, kind = None, self._config.kind
        if kind in ("cached", "block"):
            pools, prompt_length = self.model.pools, info.sampling.prompt_length
            longest = self.model.longest_backlog
            cache = HeadCache(
                pools, info.cache, prompt_length, longest, reads_next_token=kind == "cached"
            )
        return self.model, tree, info.cache, cache
