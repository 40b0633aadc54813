"""Builds an engine from its config. Nothing below this module knows which method is in use."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial

import msgspec

from foredraft._backends.backend import (
    Backend,
    Placement,
    expert_routing,
    open_backend,
    weight_bytes,
)
from foredraft._core.interfaces import Drafter
from foredraft._core.timeline import NoTimeline, Timeline
from foredraft._drafters.draft_model import DraftModel
from foredraft._drafters.guard import GuardedDrafter
from foredraft._drafters.local import LocalDrafter
from foredraft._drafters.none import NoDrafter
from foredraft._drafters.sources.cross_tokenizer import CrossTokenizerSource, TokenizerPair
from foredraft._drafters.sources.lookup import INDEX_POOL
from foredraft._drafters.sources.model import DraftModelSource
from foredraft._drafters.ssd import wire
from foredraft._drafters.ssd.backup import BackupChooser
from foredraft._drafters.ssd.client import SsdDrafter
from foredraft._drafters.ssd.connection import Connection, Timeouts
from foredraft._drafters.ssd.keys import read_keys
from foredraft._drafters.ssd.link import Link, ProcessLink, SocketLink
from foredraft._drafters.ssd.outcomes import CacheSizer
from foredraft._drafters.ssd.timeline import SsdTimeline
from foredraft._drafters.state import TREE_BRANCHES, SourceSet, TreeConfig
from foredraft._engine.acceptance import ratio_rule, shared_noise_rule
from foredraft._engine.loop import Engine
from foredraft._engine.planner import AdaptivePlanner, FixedPlanner, Planner
from foredraft._engine.request import InputProcessor
from foredraft._runtime.budget import MemoryBudget, Workload, plan_memory
from foredraft._runtime.config import DraftConfig, resolve_config
from foredraft._runtime.trace import TraceFile
from foredraft._text.grammar.compiler import GrammarCompiler
from foredraft._text.grammar.pool import GrammarPool
from foredraft._text.token_bytes import TokenBytes
from foredraft._types.errors import OptionError
from foredraft._types.options import EngineOptions, Speculation

_log = logging.getLogger("foredraft")

LOCAL_TIMEOUTS = Timeouts(welcome=300.0)
REMOTE_TIMEOUTS = Timeouts(welcome=5.0)

# The limits when draft_tokens is unset. SSD's are lower, since the worker must finish drafting
# ahead within one verification.
_LONGEST_DRAFT = {"off": 0, "lookup": 48, "chain": 48, "tree": 48, "ssd": 16}
_SSD_DEPTH = 5
_RULES = {"shared-noise": shared_noise_rule, "ratio": ratio_rule}


@dataclass(frozen=True)
class EngineParts:
    engine: Engine
    inputs: InputProcessor
    budget: MemoryBudget
    close: Callable[[], None]


def build(model: str, speculation: Speculation, options: EngineOptions) -> EngineParts:
    with ExitStack() as cleanup:
        return _EngineBuilder(model, speculation, options, cleanup).build()


class _EngineBuilder:
    """__init__ raises every error about the options, before any weights are loaded."""

    def __init__(
        self, model: str, speculation: Speculation, options: EngineOptions, cleanup: ExitStack
    ) -> None:
        self._speculation, self._options, self._cleanup = speculation, options, cleanup
        self._config = config = resolve_config(model, speculation, options)
        self._draft = config.draft
        self._draft_tokens = speculation.draft_tokens or _LONGEST_DRAFT[config.method]
        self._backend = open_backend(config.placement, config.threads)
        self._budget, self._max_context = self._plan_memory()
        self._cache_tokens = self._budget.cache_tokens
        self._prefix_cache_tokens = self._budget.prefix_cache_tokens

    def build(self) -> EngineParts:
        self._budget.log()
        if self._uses_lookup:
            INDEX_POOL.capacity = self._budget.lookup_tokens
        timeline: Timeline = NoTimeline()
        if self._options.trace is not None:
            timeline = trace = TraceFile(self._options.trace)
            self._cleanup.callback(trace.close)
        drafter, timeline = self._drafter(timeline)
        self._cleanup.callback(drafter.close)
        model = self._backend.load(self._config.target, self._cache_tokens)
        self._cleanup.callback(model.halt)
        if isinstance(drafter, SsdDrafter):  # The worker has been loading at the same time.
            drafter.connection.await_welcome()

        grammars = GrammarPool(self._config.tokenizer, self._budget.grammar_bytes)
        self._cleanup.callback(grammars.close)
        rule = _RULES[self._speculation.acceptance]
        inputs = InputProcessor(
            self._config.tokenizer,
            GrammarCompiler(grammars),
            model.vocabulary,
            self._max_context,
            self._config.target.end_tokens | self._config.tokenizer.end_tokens,
            self._config.target.defaults,
            cache(partial(_warn_of_rounding, self._config.placement)),
        )
        planner = self._planner()
        drafter, rows = GuardedDrafter(drafter), self._budget.logit_rows
        engine = Engine(model, drafter, rule, planner, timeline, self._prefix_cache_tokens, rows)
        return EngineParts(engine, inputs, self._budget, self._cleanup.pop_all().close)

    def _planner(self) -> Planner:
        config = self._config
        if self._speculation.draft_tokens or config.method == "off":
            return FixedPlanner(self._draft_tokens)
        return AdaptivePlanner(self._draft_tokens, expert_routing(config.target, config.placement))

    def _plan_memory(self) -> tuple[MemoryBudget, int]:
        """Returns the budget, and the longest sequence allowed."""
        options, longest = self._options, self._config.target.config.max_context
        if (options.max_context or 0) > longest:
            raise OptionError(f"max_context cannot exceed the model's own, {longest}")
        context = options.max_context or longest
        budget = plan_memory(
            self._workload(context),
            options.kv_cache_tokens,
            options.prefix_cache_tokens,
            keeps_context=bool(options.max_context),
        )
        tokens = budget.cache_tokens
        if tokens < context and options.max_context:
            raise OptionError(
                f"max_context is {context}, but the cache holds {tokens} tokens; "
                "lower it, or give the cache more room with kv_cache_tokens or free memory"
            )
        if tokens < context:
            _log.info("The cache's size limits the context to %d tokens", tokens)
        return budget, min(context, tokens)

    def _workload(self, context: int) -> Workload:
        target, draft = self._config.target, self._draft
        workload = Workload(
            self._backend.footprints(target),
            target.config.vocabulary,
            context,
            uses_lookup=self._uses_lookup,
            uses_ratio_rule=self._speculation.acceptance == "ratio",
        )
        if not isinstance(draft, DraftConfig):
            return workload
        [footprint] = self._draft_backend(draft).footprints(draft.checkpoint)
        if self._config.method != "ssd":
            return replace(
                workload, drafts=[footprint], is_cross_tokenizer=draft.is_cross_tokenizer
            )
        # A worker cannot share the weights that this process may have loaded already.
        footprint = replace(footprint, weight_bytes=weight_bytes(draft.checkpoint, draft.placement))
        return replace(workload, drafts=[footprint], worker_tokens=self._worker_tokens)

    @property
    def _worker_tokens(self) -> int:
        """The KV cache entries for guessed outcomes' drafts, beyond the committed tokens'."""
        return (self._speculation.outcomes or CacheSizer.MOST) * (self._draft_tokens + 1)

    @property
    def _uses_lookup(self) -> bool:
        return self._config.method in ("lookup", "ssd") or self._adds_model_free_sources

    def _drafter(self, timeline: Timeline) -> tuple[Drafter, Timeline]:
        """The drafter, and the timeline to which the engine should write."""
        if self._draft is None:
            return self._lookup() if self._config.method == "lookup" else NoDrafter(), timeline
        if self._config.method != "ssd" and isinstance(self._draft, DraftConfig):
            return self._local_drafter(self._draft, timeline), timeline
        ssd_timeline = SsdTimeline(timeline)
        return self._ssd_drafter(self._draft, ssd_timeline), ssd_timeline

    @property
    def _adds_model_free_sources(self) -> bool:
        return self._speculation.method == "auto" and self._speculation.acceptance != "ratio"

    def _lookup(self) -> Drafter:
        sources = SourceSet(None, model_free=True)
        return LocalDrafter(sources, TreeConfig(self._speculation.acceptance))

    def _local_drafter(self, draft: DraftConfig, timeline: Timeline) -> Drafter:
        loaded = self._draft_backend(draft).load(draft.checkpoint, self._cache_tokens)
        rows = self._budget.draft_logit_rows
        routing = expert_routing(draft.checkpoint, draft.placement)
        model = DraftModel(loaded, self._prefix_cache_tokens, timeline, rows, routing)
        rule = self._speculation.acceptance
        source = DraftModelSource(model, rule)
        if draft.is_cross_tokenizer:
            _log.info("%s has another tokenizer, so it drafts through text", draft.checkpoint.name)
            source = CrossTokenizerSource(model, self._tokenizer_pair(draft))
        branches = TREE_BRANCHES if self._config.method == "tree" else 1
        sources = SourceSet(source, model_free=self._adds_model_free_sources)
        return LocalDrafter(sources, TreeConfig(rule, branches))

    def _ssd_drafter(self, draft: DraftConfig | str, timeline: SsdTimeline) -> Drafter:
        speculation, rule = self._speculation, self._speculation.acceptance
        settings = wire.DraftSettings(
            draft_tokens=self._draft_tokens,
            depth=speculation.draft_tokens or _SSD_DEPTH,
            shape="chain" if rule == "ratio" else speculation.shape,
            lookup=self._adds_model_free_sources,
            acceptance=rule,
            outcomes=speculation.outcomes,
            fan_out=speculation.fan_out,
            downweight=1.0 if speculation.downweight is None else speculation.downweight,
            trace=self._options.trace is not None,
        )
        connection = self._connection(
            draft, wire.Hello(self._config.tokenizer.fingerprint, settings)
        )
        backup = BackupChooser(speculation.backup)
        return SsdDrafter(connection, settings, self._lookup(), backup, timeline)

    def _draft_backend(self, draft: DraftConfig) -> Backend:
        return open_backend(draft.placement, self._config.threads, beside=self._backend)

    def _tokenizer_pair(self, draft: DraftConfig) -> TokenizerPair:
        return TokenizerPair(
            TokenBytes(self._config.tokenizer, self._config.target.config.vocabulary),
            TokenBytes(draft.tokenizer, draft.checkpoint.config.vocabulary),
            draft.tokenizer.bos_token or min(draft.checkpoint.end_tokens, default=0),
        )

    def _connection(self, draft: DraftConfig | str, hello: wire.Hello) -> Connection:
        connect: Callable[[], Link]
        if isinstance(draft, str):
            key_file = self._options.draft_key
            keys = None if key_file is None else read_keys(key_file, "engine")
            connect = partial(SocketLink, draft, keys)
            return Connection(f"the worker at {draft}", connect, hello, REMOTE_TIMEOUTS)
        worker = str(draft.checkpoint.location), draft.placement, self._config.draft_threads
        settings = msgspec.json.encode(
            [*worker, self._cache_tokens + self._worker_tokens, self._prefix_cache_tokens]
        )
        budget = msgspec.json.encode(self._budget)
        arguments = ["-m", "foredraft._runtime.worker", budget.decode(), settings.decode()]
        return Connection(
            "the draft worker", partial(ProcessLink, arguments), hello, LOCAL_TIMEOUTS
        )


def _warn_of_rounding(place: Placement) -> None:
    if place.backend == "torch":
        _log.warning(
            "On the torch back end a seed fixes the noise but not the rounding, "
            "so a text may differ between runs"
        )
