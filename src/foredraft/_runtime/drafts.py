"""Opens the draft that the options name, or finds the best that can be had for "auto"."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from msgspec import structs

from foredraft._backends.backend import active_sizes, active_weight_bytes, open_backend
from foredraft._backends.placement import HeadSpec, Placement
from foredraft._checkpoint.checkpoint import Checkpoint, read_checkpoint
from foredraft._checkpoint.gguf_file import GgufFile
from foredraft._checkpoint.heads import built_in_head, is_head, read_head
from foredraft._checkpoint.siblings import automatic_drafts
from foredraft._checkpoint.source import CheckpointSource, open_source
from foredraft._drafters.ssd import sockets
from foredraft._runtime import resources
from foredraft._runtime.placement import PlacementPolicy, draft_format
from foredraft._runtime.trimming import trimmed
from foredraft._text.gguf_tokenizer import have_same_tokenizer
from foredraft._text.tokenizer import Tokenizer
from foredraft._types.errors import ForedraftError, OptionError
from foredraft._types.options import EngineOptions, Method

_log = logging.getLogger("foredraft")

# A forward pass takes about as long as reading its active weights. If the draft model's are more
# than this share of the target's, drafting costs nearly as much as it could save.
_LARGEST_USEFUL_DRAFT = 2 / 3
# An unrelated model is right less often, so "auto" downloads one only if it is this much smaller.
_LARGEST_UNRELATED_DRAFT = 1 / 5


class TargetModel(NamedTuple):
    source: CheckpointSource
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    placement: Placement


@dataclass(frozen=True)
class DraftConfig:
    checkpoint: Checkpoint
    placement: Placement
    tokenizer: Tokenizer
    is_cross_tokenizer: bool  # Whether its tokenizer differs from the target's.


LocalDraft = DraftConfig | HeadSpec
DraftChoice = LocalDraft | str | None  # A string is the address of a remote worker.


class DraftFinder:
    def __init__(
        self, target: TargetModel, policy: PlacementPolicy, method: Method, options: EngineOptions
    ) -> None:
        self._target, self._policy = target, policy
        self._method, self._options = method, options

    def find(self) -> DraftChoice:
        name = self._options.draft
        if name is None:
            return None
        if sockets.is_address(name):
            return sockets.tcp_address(name)
        if name == "auto":
            return self._first_available()
        source = open_source(name)
        if is_head(source) and (reason := self._reason_against_heads()):
            raise OptionError(f"the draft {name} is a head, {reason}")
        return self._open(source)

    def is_too_large(self, draft: DraftChoice, share: float | None = None) -> bool:
        if not isinstance(draft, DraftConfig):
            return False
        target = active_weight_bytes(self._target.checkpoint, self._target.placement)
        return (
            active_weight_bytes(draft.checkpoint, draft.placement)
            > (share or _LARGEST_USEFUL_DRAFT) * target
        )

    def _first_available(self) -> LocalDraft | None:
        failures: list[str] = []  # An exception's traceback would keep a closed model in memory.
        for candidate in self._candidates():
            try:
                if draft := candidate():
                    self._download(draft)
                    for failure in failures:
                        _log.warning("Passing over a better draft: %s", failure)
                    return draft
            except ForedraftError as error:
                failures.append(str(error))
        reason = None if failures or self._method == "auto" else self._reason_against_heads()
        if reason and (head := self._built_in_head()):
            name = self._target.checkpoint.name
            raise OptionError(f"{name} has only its {head.config.title} as a draft, {reason}")
        if not failures:
            _log.debug("No draft model is known for %s", self._target.checkpoint.name)
        elif self._method != "auto":
            raise OptionError(f"the method {self._method!r} needs a draft model: {failures[0]}")
        else:
            _log.warning("Continuing without a draft model: %s", failures[0])
        return None

    def _candidates(self) -> Iterator[Callable[[], LocalDraft | None]]:
        """Best first. Each opens its draft, or returns None if that does not suit this engine."""
        options = self._options
        # These options ask for a draft model on hardware of its own, which a head cannot have.
        is_apart = options.draft_threads or {options.draft_device, options.draft_backend} != {
            "auto"
        }
        takes_heads = not (is_apart or self._reason_against_heads())
        if takes_heads:
            yield self._built_in_head
        for name in automatic_drafts(self._target.source, self._target.checkpoint):
            yield partial(self._automatic, name, takes_heads)

    def _built_in_head(self) -> HeadSpec | None:
        head = built_in_head(self._target.source, self._target.checkpoint)
        return self._place_head(head) if head else None

    def _automatic(self, name: str, takes_heads: bool) -> LocalDraft | None:
        source = open_source(name)
        if not takes_heads and is_head(source):
            return None
        draft = self._open(source)
        is_unrelated = isinstance(draft, DraftConfig) and draft.is_cross_tokenizer
        return (
            None if is_unrelated and self.is_too_large(draft, _LARGEST_UNRELATED_DRAFT) else draft
        )

    def _download(self, draft: LocalDraft) -> None:
        """Other weights are downloaded as they load, but the engine can do without these."""
        target, options = self._target, self._options
        if self._method == "auto" and self.is_too_large(draft):
            return
        models = open_backend(target.placement, 1).footprints(target.checkpoint)
        models += open_backend(draft.placement, 1).footprints(draft.checkpoint)
        context = options.max_context or target.checkpoint.config.max_context
        # Every expert is counted, since a draft would not make up for reading some from disk.
        resources.size_cache(models, context, options.kv_cache_tokens)
        draft.checkpoint.download()

    def _reason_against_heads(self) -> str | None:
        if self._method == "ssd":
            return (
                "which drafts from the hidden states of the pass that 'ssd' would draft during; "
                "use 'auto', 'tree' or 'chain', or give 'ssd' a draft model"
            )
        if len(self._target.placement.devices) > 1:
            return (
                "which reads the target's tables and cache, and tensor_parallel splits those; "
                "leave that out, or use a draft model"
            )
        return None

    def _open(self, source: CheckpointSource) -> LocalDraft:
        if head := read_head(source, self._target.checkpoint):
            return self._place_head(head)
        checkpoint, tokenizer = read_checkpoint(source), self._tokenizer_of(source)
        # Only SSD gains from a second GPU.
        placement = self._policy.place_draft(
            checkpoint, prefers_own_gpu=self._method in ("auto", "ssd")
        )
        is_cross_tokenizer = not tokenizer.has_same_tokens(self._target.tokenizer)
        return DraftConfig(checkpoint, placement, tokenizer, is_cross_tokenizer)

    def _tokenizer_of(self, source: CheckpointSource) -> Tokenizer:
        """Building one is slow, and a draft's own template is unused if its tokens are the same."""
        target = self._target.source
        if (
            isinstance(source, GgufFile)
            and isinstance(target, GgufFile)
            and have_same_tokenizer(source, target)
        ):
            return self._target.tokenizer
        return Tokenizer(source)

    def _place_head(self, checkpoint: Checkpoint) -> HeadSpec:
        target = self._target
        head = HeadSpec(checkpoint, target.placement)
        if target.placement.can_quantize:
            quantize = draft_format(self._options)
            head = head._replace(placement=structs.replace(target.placement, quantize=quantize))
        table = head.config.target_output
        table_bytes = active_sizes(target.checkpoint, target.placement)[table] if table else 0
        return head._replace(checkpoint=trimmed(checkpoint, head.placement, table_bytes))
