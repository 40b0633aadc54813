"""Builds an engine from its config: a method becomes a drafter, a planner and a rule."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeVar

from foredraft._backends.backend import (
    Backend,
    Placement,
    active_weight_bytes,
    expert_routing,
    limits_of,
    open_backend,
    weight_bytes,
)
from foredraft._backends.footprint import CUDA_CONTEXT_BYTES
from foredraft._backends.placement import HeadSpec
from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._core.interfaces import Drafter, Model, Network
from foredraft._core.limits import Limits
from foredraft._core.records import MAX_BATCH
from foredraft._core.timeline import NoTimeline, Timeline
from foredraft._drafters.draft_model import DraftModel, DraftRunner
from foredraft._drafters.guard import GuardedDrafter
from foredraft._drafters.local import LocalDrafter
from foredraft._drafters.none import NoDrafter
from foredraft._drafters.prompt_tail import PromptTail
from foredraft._drafters.sources.base import AnyModelSource
from foredraft._drafters.sources.cross_tokenizer import CrossTokenizerSource
from foredraft._drafters.sources.heads.choice import head_source
from foredraft._drafters.sources.lookup import INDEX_POOL
from foredraft._drafters.sources.model import DraftModelSource
from foredraft._drafters.ssd.client import SsdDrafter
from foredraft._drafters.ssd.timeline import SsdTimeline
from foredraft._drafters.state import TREE_BRANCHES, SourceSet, TreeConfig
from foredraft._engine.acceptance import ratio_rule, shared_noise_rule
from foredraft._engine.loop import Engine
from foredraft._engine.planner import AdaptivePlanner, FixedPlanner, Planner
from foredraft._engine.request import InputProcessor
from foredraft._runtime import ssd
from foredraft._runtime.budget import MemoryBudget, Workload, plan_memory
from foredraft._runtime.config import LONGEST_DRAFT, adds_model_free_sources, resolve_config
from foredraft._runtime.drafts import DraftConfig
from foredraft._runtime.summary import summarise
from foredraft._runtime.tokenizer_pair import tokenizer_pair
from foredraft._runtime.trace import TraceFile
from foredraft._system import progress
from foredraft._text.chat.renderer import ChatRenderer
from foredraft._text.grammar.compiler import GrammarCompiler
from foredraft._text.grammar.pool import GrammarPool
from foredraft._text.reply.rules import ReplyCompiler
from foredraft._types.errors import OptionError
from foredraft._types.options import EngineOptions, Method, Speculation

_log = logging.getLogger("foredraft")

_RunnerT = TypeVar("_RunnerT", bound=DraftRunner[Any])

_ANSWER_TOKENS_PER_CACHED_TOKEN = 4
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
        self._draft_tokens = speculation.draft_tokens or _longest_draft(config.method)
        self._backend = open_backend(config.placement, config.threads)
        self._budget, self._max_context = self._plan_memory()
        self._cache_tokens = self._budget.cache_tokens
        self._prefix_cache_tokens = self._budget.prefix_cache_tokens

    def build(self) -> EngineParts:
        _log.info("Loading %s", self._config.target.name)
        self._budget.log(logging.DEBUG)
        if self._uses_lookup:
            INDEX_POOL.capacity = self._budget.lookup_tokens
        timeline: Timeline = NoTimeline()
        if self._options.trace is not None:
            timeline = trace = TraceFile(self._options.trace)
            self._cleanup.callback(trace.close)
        if isinstance(head := self._draft, HeadSpec):
            model = self._load_target(head)
            drafter = self._head_drafter(head, model, timeline)
            self._cleanup.callback(drafter.close)
        else:
            drafter, timeline = self._drafter(timeline)
            self._cleanup.callback(drafter.close)
            model = self._load_target(None)
        if isinstance(drafter, SsdDrafter):  # The worker has been loading at the same time.
            with progress.task("The draft worker"):
                drafter.connection.await_welcome()

        grammars = GrammarPool(self._config.tokenizer, self._budget.grammar_bytes)
        self._cleanup.callback(grammars.close)
        rule = _RULES[self._speculation.acceptance]
        tokenizer, quotes = self._config.tokenizer, not self._options.special_tokens_in_messages
        end_tokens = self._config.target.end_tokens | tokenizer.end_tokens
        inputs = InputProcessor(
            tokenizer,
            ChatRenderer(tokenizer, quotes_special_tokens=quotes),
            ReplyCompiler(tokenizer, GrammarCompiler(grammars), model.vocabulary, end_tokens),
            model.vocabulary,
            self._max_context,
            end_tokens,
            self._config.target.defaults,
            cache(partial(_warn_of_rounding, self._config.placement)),
        )
        planner = self._planner()
        drafter, rows = GuardedDrafter(drafter), self._budget.logit_rows
        limits = self._target_limits(limits_of(model, self._config.placement)).fitted_to(model)
        prefix_tokens = self._prefix_cache_tokens
        engine = Engine(model, drafter, rule, planner, timeline, prefix_tokens, rows, limits)
        _log.info("%s", summarise(self._config, self._budget, self._max_context))
        return EngineParts(engine, inputs, self._budget, self._cleanup.pop_all().close)

    def _target_limits(self, limits: Limits) -> Limits:
        """An SSD worker's messages have room for only so many sequences."""
        if self._config.method == "ssd":
            return limits._replace(sequences=min(limits.sequences, MAX_BATCH))
        return limits

    def _load_target(self, head: HeadSpec | None) -> Model:
        model = self._load(self._backend, self._config.target, "The model", head)
        self._cleanup.callback(model.halt)
        return model

    def _load(
        self, backend: Backend, checkpoint: Checkpoint, role: str, head: HeadSpec | None = None
    ) -> Model:
        checkpoint.download()  # A download shows bars of its own.
        if head:
            head.checkpoint.download()
        with progress.task(role):
            return backend.load(checkpoint, self._cache_tokens, head)

    def _planner(self) -> Planner:
        config = self._config
        if self._speculation.draft_tokens or config.method == "off":
            return FixedPlanner(self._draft_tokens)
        routing = expert_routing(config.target, config.placement)
        return AdaptivePlanner(self._draft_tokens, routing, config.placement.limits.cost_prior)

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
            limits=self._target_limits(self._config.placement.limits),
        )
        if isinstance(draft, HeadSpec):
            backend = open_backend(draft.placement, self._config.threads, self._backend)
            return replace(workload, drafts=backend.footprints(draft.checkpoint))
        if not isinstance(draft, DraftConfig):
            return workload
        [footprint] = self._draft_backend(draft).footprints(draft.checkpoint)
        workload = replace(workload, is_cross_tokenizer=draft.is_cross_tokenizer)
        is_ssd, gpus = self._config.method == "ssd", self._config.placement.devices
        weights = footprint.weight_bytes
        if is_ssd:  # A worker cannot share the weights that this process may have loaded already.
            weights = weight_bytes(draft.checkpoint, draft.placement)
            workload = replace(workload, worker_tokens=ssd.worker_tokens(self._speculation))
        is_shared_gpu = footprint.device.startswith("cuda") and footprint.device in gpus
        if is_shared_gpu and (is_ssd or len(gpus) > 1):  # A second process then uses that GPU.
            weights += CUDA_CONTEXT_BYTES
        return replace(workload, drafts=[replace(footprint, weight_bytes=weights)])

    @property
    def _uses_lookup(self) -> bool:
        return self._config.method in ("lookup", "ssd") or adds_model_free_sources(
            self._speculation
        )

    def _drafter(self, timeline: Timeline) -> tuple[Drafter, Timeline]:
        """The drafter, and the timeline to which the engine should write."""
        if self._draft is None:
            return self._lookup() if self._config.method == "lookup" else NoDrafter(), timeline
        if self._config.method != "ssd" and isinstance(self._draft, DraftConfig):
            return self._local_drafter(self._draft, timeline), timeline
        ssd_timeline, instant = SsdTimeline(timeline), self._lookup()
        settings = self._config, self._speculation, self._options, self._budget
        return ssd.build_drafter(*settings, instant, ssd_timeline), ssd_timeline

    def _lookup(self) -> Drafter:
        return self._drafter_with(None)

    def _local_drafter(self, draft: DraftConfig, timeline: Timeline) -> Drafter:
        loaded = self._load(self._draft_backend(draft), draft.checkpoint, "The draft")
        model = self._runner(DraftModel, draft, loaded, timeline)
        rule, tail = self._speculation.acceptance, self._prompt_tail(draft)
        source: AnyModelSource = DraftModelSource(model, rule, tail=tail)
        if draft.is_cross_tokenizer:
            pair = tokenizer_pair(self._config, draft)
            source = CrossTokenizerSource(model, pair, rule=rule, tail=tail)
        return self._drafter_with(source)

    def _prompt_tail(self, draft: DraftConfig) -> PromptTail:
        [footprint] = self._draft_backend(draft).footprints(draft.checkpoint)
        context = draft.checkpoint.config.max_context
        return PromptTail.sized(
            active_weight_bytes(self._config.target, self._config.placement),
            footprint.bytes_per_token,
            context if context < self._max_context else None,
        )

    def _head_drafter(self, head: HeadSpec, target: Model, timeline: Timeline) -> Drafter:
        assert target.head
        runner = self._runner(DraftRunner, head, target.head, timeline)
        return self._drafter_with(
            head_source(runner, head.checkpoint, self._speculation.acceptance)
        )

    def _runner(
        self,
        kind: type[_RunnerT],
        draft: DraftConfig | HeadSpec,
        network: Network,
        timeline: Timeline,
    ) -> _RunnerT:
        config, limits = draft.checkpoint.config, limits_of(network, draft.placement)
        if config.layer_inputs:  # The host reads each token's row of that table.
            limits = limits._replace(draft_waits_once=False)
        return kind(
            network,
            self._prefix_cache_tokens,
            timeline,
            logit_rows=self._budget.draft_logit_rows,
            routing=expert_routing(draft.checkpoint, draft.placement),
            trimmed_vocabulary=config.trimmed_vocabulary,
            limits=limits,
        )

    def _drafter_with(self, model: AnyModelSource | None) -> Drafter:
        model_free = model is None or adds_model_free_sources(self._speculation)
        # Under the ratio rule, a request that repeats a seed must not be drafted from its earlier
        # answer, since that came from the very random numbers that would test the draft.
        remembers = self._speculation.acceptance != "ratio" and self._prefix_cache_tokens > 0
        # Whoever sets a small prefix cache wants little to be kept from one request to the next.
        asked = self._options.prefix_cache_tokens
        sources = SourceSet(
            model,
            model_free=model_free,
            remembers=remembers,
            remembered_tokens=_ANSWER_TOKENS_PER_CACHED_TOKEN * asked if asked else None,
            predicts=True,
        )
        branches = TREE_BRANCHES if self._config.method == "tree" else 1
        return LocalDrafter(sources, TreeConfig(self._speculation.acceptance, branches))

    def _draft_backend(self, draft: DraftConfig) -> Backend:
        return open_backend(draft.placement, self._config.threads, beside=self._backend)


def _longest_draft(method: Method) -> int:
    return 0 if method == "off" else LONGEST_DRAFT


def _warn_of_rounding(place: Placement) -> None:
    if place.backend == "torch":
        _log.warning(
            "On the torch back end a seed fixes the noise but not the rounding, "
            "so a text may differ between runs"
        )
