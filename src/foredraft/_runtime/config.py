"""Resolves the options against the models and the machine, before the target is downloaded."""

import logging
from dataclasses import dataclass

from foredraft._backends.backend import Placement, active_weight_bytes, open_backend
from foredraft._checkpoint.checkpoint import Checkpoint, read_checkpoint
from foredraft._checkpoint.siblings import accessible_copy, small_sibling
from foredraft._checkpoint.source import open_source
from foredraft._drafters.ssd import sockets
from foredraft._runtime import resources
from foredraft._runtime.layout import DeviceLayout, draft_has_own_hardware
from foredraft._runtime.placement import PlacementPolicy
from foredraft._system import machine
from foredraft._text.tokenizer import Tokenizer
from foredraft._types.errors import ForedraftError, OptionError
from foredraft._types.options import METHODS_WITH_A_MODEL, EngineOptions, Method, Speculation

_log = logging.getLogger("foredraft")

# A forward pass takes about as long as reading its active weights. If the draft model's are more
# than this share of the target's, drafting costs nearly as much as it could save.
_LARGEST_USEFUL_DRAFT = 2 / 3


@dataclass(frozen=True)
class DraftConfig:
    checkpoint: Checkpoint
    placement: Placement
    tokenizer: Tokenizer
    is_cross_tokenizer: bool  # Whether its tokenizer differs from the target's.


@dataclass(frozen=True)
class EngineConfig:
    target: Checkpoint
    tokenizer: Tokenizer
    placement: Placement
    draft: DraftConfig | str | None  # A string is the address of a remote worker.
    method: Method  # Never "auto".
    threads: int
    draft_threads: int  # The local worker's threads, or 0 if there is none.
    is_draft_too_large: bool  # If so, "auto" runs without the draft model.


def resolve_config(model: str, speculation: Speculation, options: EngineOptions) -> EngineConfig:
    return _Resolver(model, speculation, options).resolve()


def adds_model_free_sources(speculation: Speculation) -> bool:
    """Whether lookup and its like draft beside the model."""
    return speculation.method == "auto" and speculation.acceptance != "ratio"


class _Resolver:
    def __init__(self, model: str, speculation: Speculation, options: EngineOptions) -> None:
        self._speculation, self._options = speculation, options
        source = open_source(model)
        self._target = read_checkpoint(source)
        self._tokenizer = Tokenizer(source)
        self._policy = PlacementPolicy(options)
        self._placement = self._policy.place_target(self._target)
        self._draft = self._find_draft() if speculation.method in METHODS_WITH_A_MODEL else None
        self._method = self._choose_method()

    def resolve(self) -> EngineConfig:
        self._warn_of_unused_options()
        if is_too_large := self._method != "ssd" and self._is_draft_too_large():
            _log.warning("The draft model is too large to save any time")
            if self._speculation.method == "auto":
                _log.warning("Continuing without the draft model")
                self._draft, self._method = None, "lookup"
        if self._options.draft == "auto" and isinstance(self._draft, DraftConfig):
            self._download_automatic_draft(self._draft)
        cores = machine.usable_cores()
        threads, draft_threads = self._layout().thread_counts(cores, self._options)
        if (total := threads + draft_threads) > cores:
            _log.info("%d threads will share %d cores, which is slower", total, cores)
        return EngineConfig(
            target=self._target,
            tokenizer=self._tokenizer,
            placement=self._placement,
            draft=self._draft,
            method=self._method,
            threads=threads,
            draft_threads=draft_threads,
            is_draft_too_large=is_too_large,
        )

    def _find_draft(self) -> DraftConfig | str | None:
        """Returns a local draft model, a remote worker's address, or None if there is no draft."""
        name = self._options.draft
        if name is None:
            return None
        if sockets.is_address(name):
            return sockets.tcp_address(name)
        if name != "auto":
            return self._open_draft(name)
        if not (sibling := small_sibling(self._target.name)):
            _log.info("No draft model is known for %s", self._target.name)
            return None
        try:
            return self._open_draft(accessible_copy(sibling))
        except ForedraftError as error:
            self._report_lost_draft(error)
            return None

    def _download_automatic_draft(self, draft: DraftConfig) -> None:
        """Other weights are downloaded as they load, but the engine can do without these."""
        options = self._options
        models = open_backend(self._placement, 1).footprints(self._target)
        models += open_backend(draft.placement, 1).footprints(draft.checkpoint)
        context = options.max_context or self._target.config.max_context
        try:
            resources.size_cache(models, context, options.kv_cache_tokens)
            draft.checkpoint.download()
        except ForedraftError as error:
            self._report_lost_draft(error)
            self._draft, self._method = None, "lookup"
        else:
            _log.info("Drafting with %s", draft.checkpoint.name)

    def _report_lost_draft(self, error: ForedraftError) -> None:
        if (method := self._speculation.method) != "auto":
            raise OptionError(f"the method {method!r} needs a draft model: {error}") from error
        _log.warning("Continuing without a draft model: %s", error)

    def _open_draft(self, name: str) -> DraftConfig:
        source = open_source(name)
        checkpoint, tokenizer = read_checkpoint(source), Tokenizer(source)
        is_cross_tokenizer = tokenizer.fingerprint != self._tokenizer.fingerprint
        if is_cross_tokenizer and self._speculation.method == "ssd":
            raise OptionError(
                f"the draft {name} has another tokenizer than {self._target.name}, which 'ssd' "
                "cannot use; choose another method, or a draft with the same tokenizer"
            )
        # Only SSD gains from a second GPU, and it needs the target's tokenizer.
        may_use_ssd = self._speculation.method in ("auto", "ssd") and not is_cross_tokenizer
        placement = self._policy.place_draft(checkpoint, prefers_own_gpu=may_use_ssd)
        return DraftConfig(checkpoint, placement, tokenizer, is_cross_tokenizer)

    def _choose_method(self) -> Method:
        method, is_remote = self._speculation.method, isinstance(self._draft, str)
        if method == "auto":
            if not self._draft:
                return "lookup"
            if self._suits_ssd(self._draft):
                return "ssd"
            return "chain" if self._speculation.acceptance == "ratio" else "tree"
        if method in ("chain", "tree", "ssd") and not self._draft:
            raise OptionError(f"the method {method!r} needs a draft model; name one with draft")
        if method in ("chain", "tree") and is_remote:
            raise OptionError("a worker serves the method 'ssd'; use that, or a local draft model")
        return method

    def _suits_ssd(self, draft: DraftConfig | str) -> bool:
        if isinstance(draft, str):
            return True
        if draft.is_cross_tokenizer:
            return False
        device = draft.placement.devices[0]
        return draft_has_own_hardware(self._placement.devices, device, self._options)

    def _is_draft_too_large(self) -> bool:
        if not isinstance(self._draft, DraftConfig):
            return False
        draft = active_weight_bytes(self._draft.checkpoint, self._draft.placement)
        return draft > _LARGEST_USEFUL_DRAFT * active_weight_bytes(self._target, self._placement)

    def _layout(self) -> DeviceLayout:
        if not isinstance(self._draft, DraftConfig):
            return DeviceLayout(self._placement.devices)
        device = self._draft.placement.devices[0]
        return DeviceLayout(self._placement.devices, device, has_worker=self._method == "ssd")

    def _warn_of_unused_options(self) -> None:
        layout = self._layout()
        has_draft = layout.draft is not None
        for name, is_used in (
            ("draft", self._draft is not None or self._options.draft is None),
            ("draft_quantize", has_draft),
            ("draft_device", has_draft),
            ("draft_backend", has_draft),
            ("threads", layout.engine_uses_cpu),
            ("draft_threads", layout.worker_uses_cpu),
            ("cuda_graphs", any(device.startswith("cuda") for device in layout.devices)),
            ("draft_key", isinstance(self._draft, str)),
        ):
            if not is_used and getattr(self._options, name) != getattr(EngineOptions, name):
                _log.warning("The option %s has no effect on this %r engine", name, self._method)
