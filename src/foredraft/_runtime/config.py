"""Resolves the options against the models and the machine, before the target is downloaded."""

import logging
from dataclasses import dataclass, replace

from foredraft._backends.backend import Placement
from foredraft._backends.placement import HeadSpec
from foredraft._checkpoint.checkpoint import Checkpoint, read_checkpoint
from foredraft._checkpoint.source import open_source
from foredraft._runtime.drafts import DraftChoice, DraftConfig, DraftFinder, LocalDraft, TargetModel
from foredraft._runtime.layout import DeviceLayout, draft_has_own_hardware
from foredraft._runtime.placement import PlacementPolicy
from foredraft._runtime.trimming import trimmed
from foredraft._system import machine
from foredraft._text.chat.template import read_template
from foredraft._text.tokenizer import Tokenizer
from foredraft._types.errors import OptionError
from foredraft._types.options import METHODS_WITH_A_MODEL, EngineOptions, Method, Speculation

_log = logging.getLogger("foredraft")

LONGEST_DRAFT = 48  # The limit when draft_tokens is unset.


@dataclass(frozen=True)
class EngineConfig:
    target: Checkpoint
    tokenizer: Tokenizer
    placement: Placement
    draft: DraftChoice
    method: Method  # Never "auto".
    threads: int
    draft_threads: int  # The local worker's threads, or 0 if there is none.
    is_draft_too_large: bool  # If so, "auto" runs without the draft model.

    @property
    def local_draft(self) -> LocalDraft | None:
        """The draft model or head, unless it is a remote worker's."""
        return None if isinstance(self.draft, str) else self.draft


def resolve_config(model: str, speculation: Speculation, options: EngineOptions) -> EngineConfig:
    return _Resolver(model, speculation, options).resolve()


def adds_model_free_sources(speculation: Speculation) -> bool:
    """Whether lookup and its like draft beside the model."""
    is_fixed = speculation.draft_tokens or speculation.shape == "chain"
    is_planned_ssd = speculation.method == "ssd" and not is_fixed
    return (speculation.method == "auto" or is_planned_ssd) and speculation.acceptance != "ratio"


class _Resolver:
    def __init__(self, model: str, speculation: Speculation, options: EngineOptions) -> None:
        self._speculation, self._options = speculation, options
        template = None if options.chat_template is None else read_template(options.chat_template)
        source = open_source(model)
        self._target = read_checkpoint(source)
        self._tokenizer = Tokenizer(source, template)
        self._policy = PlacementPolicy(options)
        self._placement = self._policy.place_target(self._target)
        target = TargetModel(source, self._target, self._tokenizer, self._placement)
        self._finder = DraftFinder(target, self._policy, speculation.method, options)
        self._draft = self._finder.find() if speculation.method in METHODS_WITH_A_MODEL else None
        self._method = self._choose_method()

    def resolve(self) -> EngineConfig:
        self._warn_of_unused_options()
        if is_too_large := self._method != "ssd" and self._finder.is_too_large(self._draft):
            _log.warning("The draft model is too large to save any time")
            if self._speculation.method == "auto":
                _log.warning("Continuing without the draft model")
                self._draft, self._method = None, "lookup"
        self._trim_draft_model()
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

    def _trim_draft_model(self) -> None:
        """Without the target's runners-up, a trimmed vocabulary misses too many tokens.

        Neither a worker nor a model with another tokenizer can be shown those.
        """
        draft = self._draft
        if (
            isinstance(draft, DraftConfig)
            and self._method != "ssd"
            and not draft.is_cross_tokenizer
        ):
            self._draft = replace(draft, checkpoint=trimmed(draft.checkpoint, draft.placement))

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

    def _suits_ssd(self, draft: DraftConfig | HeadSpec | str) -> bool:
        if not isinstance(draft, DraftConfig):
            return isinstance(draft, str)
        device = draft.placement.devices[0]
        return draft_has_own_hardware(self._placement.devices, device, self._options)

    def _layout(self) -> DeviceLayout:
        if not isinstance(self._draft, DraftConfig):
            return DeviceLayout(self._placement.devices)
        device = self._draft.placement.devices[0]
        return DeviceLayout(self._placement.devices, device, has_worker=self._method == "ssd")

    def _warn_of_unused_options(self) -> None:
        layout = self._layout()
        has_draft = layout.draft is not None
        can_quantize_head = isinstance(self._draft, HeadSpec) and self._placement.can_quantize
        has_native_model = self._placement.backend == "native" or (
            isinstance(self._draft, DraftConfig) and self._draft.placement.backend == "native"
        )
        for name, is_used in (
            ("draft", self._draft is not None or self._options.draft is None),
            ("draft_quantize", has_draft or can_quantize_head),
            ("draft_device", has_draft),
            ("draft_backend", has_draft),
            ("threads", layout.engine_uses_cpu),
            ("draft_threads", layout.worker_uses_cpu),
            ("cuda_graphs", any(device.startswith("cuda") for device in layout.devices)),
            ("draft_key", isinstance(self._draft, str)),
            ("weight_cache", has_native_model or self._options.weight_cache is None),
        ):
            if not is_used and getattr(self._options, name) != getattr(EngineOptions, name):
                _log.warning("The option %s has no effect on this %r engine", name, self._method)
