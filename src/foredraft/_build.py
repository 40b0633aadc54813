"""Turns options into objects. This is the only place that knows which method is in use."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial

import msgspec

from foredraft import _machine, _resources
from foredraft._backends.place import Backend, Place, open_backend, size_cache, weight_bytes
from foredraft._core.interfaces import Drafter
from foredraft._core.timeline import NoTimeline, Timeline
from foredraft._drafters.draft_model import DraftModel
from foredraft._drafters.foreign import ForeignDrafter, Translation
from foredraft._drafters.guide import TREE_BRANCHES, Style
from foredraft._drafters.local import LocalDrafter
from foredraft._drafters.none import NoDrafter
from foredraft._drafters.ssd import sockets, wire
from foredraft._drafters.ssd.backup import BackupChooser
from foredraft._drafters.ssd.client import SsdDrafter
from foredraft._drafters.ssd.connection import Connection, Patience
from foredraft._drafters.ssd.keys import read_keys
from foredraft._drafters.ssd.link import Link, ProcessLink, SocketLink
from foredraft._engine.acceptance import ratio_rule, shared_noise_rule
from foredraft._engine.loop import Engine
from foredraft._engine.planner import AdaptivePlanner, FixedPlanner
from foredraft._engine.request import RequestMaker
from foredraft._errors import ForedraftError, OptionError
from foredraft._model.checkpoint import Checkpoint, read_checkpoint
from foredraft._model.siblings import small_sibling
from foredraft._model.source import is_on_disk, open_source
from foredraft._options import EngineOptions, Method, Speculation
from foredraft._placement import Placer
from foredraft._text.grammar import Grammars
from foredraft._text.spelling import Spelling
from foredraft._text.tokenizer import Tokenizer
from foredraft._trace import TraceFile

_log = logging.getLogger("foredraft")

LOCAL_PATIENCE = Patience(welcome=300.0)
REMOTE_PATIENCE = Patience(welcome=5.0)

# Where draft_tokens is unset. A worker's passes ahead must fit inside one verification.
_LONGEST_DRAFT = {"off": 0, "lookup": 48, "chain": 48, "tree": 48, "ssd": 16}
_SSD_DEPTH = 5
# A pass costs about what its weights take to read. Above this share, few drafted tokens could pay.
_LARGEST_USEFUL_DRAFT = 2 / 3
_RULES = {"shared-noise": shared_noise_rule, "ratio": ratio_rule}


@dataclass(frozen=True)
class Parts:
    engine: Engine
    requests: RequestMaker
    close: Callable[[], None]


@dataclass(frozen=True)
class _LocalDraft:
    checkpoint: Checkpoint
    place: Place
    tokenizer: Tokenizer
    is_foreign: bool  # Whether its tokenizer is another than the target's.


def build(model: str, speculation: Speculation, options: EngineOptions) -> Parts:
    with ExitStack() as cleanup:
        return _Builder(model, speculation, options, cleanup).build()


class _Builder:
    """Everything that can be refused is refused in __init__, before any weights are loaded."""

    def __init__(
        self, model: str, speculation: Speculation, options: EngineOptions, cleanup: ExitStack
    ) -> None:
        self._speculation, self._options, self._cleanup = speculation, options, cleanup
        source = open_source(model)
        self._target = read_checkpoint(source)
        self._tokenizer = Tokenizer(source)
        self._grammars = Grammars(self._tokenizer)
        self._placer = Placer(options)
        self._place = self._placer.place_target(self._target)
        self._draft = None if speculation.method in ("off", "lookup") else self._find_draft()
        self._method = self._choose_method()
        self._warn_of_unused_options()
        if self._method != "ssd" and self._is_draft_too_large():
            _log.warning("The draft model is too large to save any time")
            if speculation.method == "auto":
                _log.warning("Going on without it")
                self._draft, self._method = None, "lookup"
        self._draft_tokens = speculation.draft_tokens or _LONGEST_DRAFT[self._method]

        self._threads, self._draft_threads = self._divide_cores()
        if (busy := self._threads + self._draft_threads) > (cores := _machine.usable_cores()):
            _log.info("%d threads will share %d cores, which is slower", busy, cores)
        self._backend = open_backend(self._place, self._threads)
        self._cache_tokens, self._max_context = self._size_cache()
        self._kept_tokens = _resources.kept_tokens(
            self._cache_tokens, self._max_context, options.prefix_cache_tokens
        )

    def build(self) -> Parts:
        timeline: Timeline = NoTimeline()
        if self._options.trace is not None:
            timeline = trace = TraceFile(self._options.trace)
            self._cleanup.callback(trace.close)
        drafter = self._drafter(timeline)
        self._cleanup.callback(drafter.close)
        model = self._backend.load(self._target, self._cache_tokens)
        self._cleanup.callback(model.halt)
        if isinstance(drafter, SsdDrafter):  # It has been loading beside the target.
            drafter.connection.await_welcome()

        rule = _RULES[self._speculation.acceptance]
        requests = RequestMaker(
            self._tokenizer,
            self._grammars,
            model.vocabulary,
            self._max_context,
            self._target.end_tokens | self._tokenizer.end_tokens,
            self._target.defaults,
            cache(partial(_tell_of_rounding, self._place)),
        )
        is_fixed = self._speculation.draft_tokens or self._method == "off"
        planner = (FixedPlanner if is_fixed else AdaptivePlanner)(self._draft_tokens)
        engine = Engine(model, drafter, rule, planner, timeline, self._kept_tokens)
        return Parts(engine, requests, self._cleanup.pop_all().close)

    def _find_draft(self) -> _LocalDraft | str | None:
        """A checkpoint, a worker's address, or nothing."""
        name = self._options.draft
        if name is None:
            return None
        if sockets.is_address(name):
            return sockets.tcp_address(name)
        if name != "auto":
            return self._open_draft(name)
        # Nothing is downloaded for a model on disk.
        if is_on_disk(self._target.name) or not (sibling := small_sibling(self._target.name)):
            _log.info("No draft model is known for %s", self._target.name)
            return None
        try:
            draft = self._open_draft(sibling)
        except ForedraftError as error:
            _log.warning("Going on without a draft model: %s", error)
            return None
        _log.info("Drafting with %s", sibling)
        return draft

    def _open_draft(self, name: str) -> _LocalDraft:
        source = open_source(name)
        tokenizer = Tokenizer(source)
        is_foreign = tokenizer.fingerprint != self._tokenizer.fingerprint
        if is_foreign and self._speculation.method == "ssd":
            raise OptionError(
                f"the draft {name} has another tokenizer than {self._target.name}, which 'ssd' "
                "cannot use; choose another method, or a draft from the target's own family"
            )
        if is_foreign:
            _log.info("%s has another tokenizer, so it drafts through text", name)
        checkpoint = read_checkpoint(source)
        apart = self._speculation.method in ("auto", "ssd") and not is_foreign
        place = self._placer.place_draft(checkpoint, may_work_apart=apart)
        return _LocalDraft(checkpoint, place, tokenizer, is_foreign)

    def _choose_method(self) -> Method:
        method, is_remote = self._speculation.method, isinstance(self._draft, str)
        if method == "auto":
            if not self._draft:
                return "lookup"
            if isinstance(self._draft, _LocalDraft) and self._draft.is_foreign:
                return "chain"
            if self._has_own_hardware(self._draft):
                return "ssd"
            return "chain" if self._speculation.acceptance == "ratio" else "tree"
        if method in ("chain", "tree", "ssd") and not self._draft:
            raise OptionError(f"the method {method!r} needs a draft model; name one with draft")
        if method in ("chain", "tree") and is_remote:
            raise OptionError("a worker serves the method 'ssd'; use that, or a local draft model")
        return method

    def _has_own_hardware(self, draft: _LocalDraft | str) -> bool:
        if isinstance(draft, str) or (draft.place.is_cpu and self._options.draft_threads):
            return True
        return draft.place.devices[0] not in self._place.devices

    def _is_draft_too_large(self) -> bool:
        if not isinstance(self._draft, _LocalDraft):
            return False
        draft = weight_bytes(self._draft.checkpoint, self._draft.place)
        return draft > _LARGEST_USEFUL_DRAFT * weight_bytes(self._target, self._place)

    def _divide_cores(self) -> tuple[int, int]:
        """The verifier's threads, and a local worker's."""
        options, cores = self._options, _machine.usable_cores()
        if not (self._method == "ssd" and isinstance(self._draft, _LocalDraft)):
            return options.threads or cores, 0
        # A model on a GPU needs one core, to feed it.
        threads = options.threads or (None if self._place.is_cpu else len(self._place.devices))
        draft_threads = options.draft_threads or (None if self._draft.place.is_cpu else 1)
        return _resources.divide_cores(cores, threads, draft_threads)

    def _warn_of_unused_options(self) -> None:
        places = [self._place]
        if isinstance(self._draft, _LocalDraft):
            places.append(self._draft.place)
        has_draft, has_worker = len(places) > 1, len(places) > 1 and self._method == "ssd"
        for name, is_used in (
            ("draft", self._draft is not None or self._options.draft is None),
            ("draft_quantize", has_draft),
            ("draft_device", has_draft),
            ("draft_backend", has_draft),
            ("threads", places[0].is_cpu or (places[-1].is_cpu and not has_worker)),
            ("draft_threads", has_worker and places[-1].is_cpu),
            ("cuda_graphs", any(each.devices[0].startswith("cuda") for each in places)),
            ("draft_key", isinstance(self._draft, str)),
        ):
            if not is_used and getattr(self._options, name) != getattr(EngineOptions, name):
                _log.warning("The option %s has no effect on this %r engine", name, self._method)

    def _size_cache(self) -> tuple[int, int]:
        """The cache's size, and the longest sequence."""
        options, longest = self._options, self._target.description.max_context
        if (options.max_context or 0) > longest:
            raise OptionError(f"max_context cannot exceed the model's own, {longest}")
        context = options.max_context or longest
        models = self._backend.footprints(self._target)
        if isinstance(self._draft, _LocalDraft):
            models += self._draft_backend(self._draft).footprints(self._draft.checkpoint)
        tokens = size_cache(models, context, options.kv_cache_tokens)
        if tokens < context and options.max_context:
            raise OptionError(
                f"max_context is {context}, but the cache holds {tokens} tokens; "
                "lower it, or give the cache more room with kv_cache_tokens or free memory"
            )
        if tokens < context:
            _log.info("The cache's size limits the context to %d tokens", tokens)
        return tokens, min(context, tokens)

    def _drafter(self, timeline: Timeline) -> Drafter:
        speculation, rule = self._speculation, self._speculation.acceptance
        joins_lookup = speculation.method == "auto" and rule != "ratio"
        lookup = LocalDrafter(None, Style(rule, lookup=True), self._grammars)
        if self._draft is None:
            return lookup if self._method == "lookup" else NoDrafter()
        if self._method != "ssd" and isinstance(self._draft, _LocalDraft):
            loaded = self._draft_backend(self._draft).load(
                self._draft.checkpoint, self._cache_tokens
            )
            model = DraftModel(loaded, self._kept_tokens)
            if self._draft.is_foreign:
                partner = lookup if joins_lookup else NoDrafter()
                return ForeignDrafter(
                    model, self._translation(self._draft), partner, self._grammars
                )
            branches = TREE_BRANCHES if self._method == "tree" else 1
            return LocalDrafter(model, Style(rule, branches, joins_lookup), self._grammars)
        settings = wire.Settings(
            draft_tokens=self._draft_tokens,
            depth=speculation.draft_tokens or _SSD_DEPTH,
            shape="chain" if rule == "ratio" else speculation.shape,
            lookup=joins_lookup,
            acceptance=rule,
            outcomes=speculation.outcomes,
            fan_out=speculation.fan_out,
            downweight=1.0 if speculation.downweight is None else speculation.downweight,
            trace=self._options.trace is not None,
        )
        connection = self._connection(
            self._draft, wire.Hello(self._tokenizer.fingerprint, settings)
        )
        return SsdDrafter(connection, settings, lookup, BackupChooser(speculation.backup), timeline)

    def _draft_backend(self, draft: _LocalDraft) -> Backend:
        return open_backend(draft.place, self._threads, beside=self._backend)

    def _translation(self, draft: _LocalDraft) -> Translation:
        return Translation(
            Spelling(self._grammars.table(()), self._target.description.vocabulary),
            Spelling(Grammars(draft.tokenizer).table(()), draft.checkpoint.description.vocabulary),
            draft.tokenizer.first_token or min(draft.checkpoint.end_tokens, default=0),
        )

    def _connection(self, draft: _LocalDraft | str, hello: wire.Hello) -> Connection:
        connect: Callable[[], Link]
        if isinstance(draft, str):
            key_file = self._options.draft_key
            keys = None if key_file is None else read_keys(key_file, "engine")
            connect = partial(SocketLink, draft, keys)
            return Connection(f"the worker at {draft}", connect, hello, REMOTE_PATIENCE)
        # Branches take entries too, beyond those of the committed text.
        branches = (self._speculation.outcomes or 64) * (self._draft_tokens + 1)
        worker = str(draft.checkpoint.location), draft.place, self._draft_threads
        settings = msgspec.json.encode([*worker, self._cache_tokens + branches, self._kept_tokens])
        arguments = ["-m", "foredraft._worker", settings.decode()]
        return Connection(
            "the draft worker", partial(ProcessLink, arguments), hello, LOCAL_PATIENCE
        )


def _tell_of_rounding(place: Place) -> None:
    if place.backend == "torch":
        _log.warning(
            "On the torch back end a seed fixes the noise but not the rounding, "
            "so a text may differ between runs"
        )
