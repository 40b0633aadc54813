"""Builds the engine's side of SSD: its settings, and its connection to a worker."""

from collections.abc import Callable
from functools import partial

from foredraft._core.interfaces import Drafter
from foredraft._drafters.ssd import wire
from foredraft._drafters.ssd.ahead import MOST_NODES
from foredraft._drafters.ssd.backup import BackupChooser
from foredraft._drafters.ssd.client import SsdDrafter
from foredraft._drafters.ssd.connection import Connection, Timeouts
from foredraft._drafters.ssd.keys import read_keys
from foredraft._drafters.ssd.link import Link, ProcessLink, SocketLink
from foredraft._drafters.ssd.outcomes import CacheSizer
from foredraft._drafters.ssd.timeline import SsdTimeline
from foredraft._runtime.budget import MemoryBudget
from foredraft._runtime.config import LONGEST_DRAFT, EngineConfig, adds_model_free_sources
from foredraft._system.process import to_argument
from foredraft._text.tokenizer_description import TokenizerDescription
from foredraft._types.options import EngineOptions, Speculation

LOCAL_TIMEOUTS = Timeouts(welcome=300.0)
REMOTE_TIMEOUTS = Timeouts(welcome=5.0)

# The limits for a worker of version 1, which cannot tell from prices when to stop drafting.
_UNPRICED_TOKENS, _UNPRICED_DEPTH = 16, 5


def worker_tokens(speculation: Speculation) -> int:
    """The KV cache entries for guessed outcomes' drafts, beyond the committed tokens'."""
    if not speculation.draft_tokens:
        return MOST_NODES + LONGEST_DRAFT
    return (speculation.outcomes or CacheSizer.MOST) * (speculation.draft_tokens + 1)


def build_drafter(
    config: EngineConfig,
    speculation: Speculation,
    options: EngineOptions,
    budget: MemoryBudget,
    instant: Drafter,
    timeline: SsdTimeline,
) -> SsdDrafter:
    """`instant` drafts after a miss, if the worker is not asked."""
    rule = speculation.acceptance
    settings = wire.DraftSettings(
        draft_tokens=speculation.draft_tokens or _UNPRICED_TOKENS,
        depth=speculation.draft_tokens or _UNPRICED_DEPTH,
        shape="chain" if rule == "ratio" else speculation.shape,
        lookup=adds_model_free_sources(speculation),
        acceptance=rule,
        outcomes=speculation.outcomes,
        fan_out=speculation.fan_out,
        downweight=1.0 if speculation.downweight is None else speculation.downweight,
        trace=options.trace is not None,
    )
    hello = wire.Hello(config.tokenizer.fingerprint, settings)
    connection = _connection(config, speculation, options, budget, hello)
    longest, backup = speculation.draft_tokens or LONGEST_DRAFT, BackupChooser(speculation.backup)
    remembers = budget.prefix_cache_tokens > 0
    return SsdDrafter(connection, settings, longest, instant, backup, timeline, remembers=remembers)


def _connection(
    config: EngineConfig,
    speculation: Speculation,
    options: EngineOptions,
    budget: MemoryBudget,
    hello: wire.Hello,
) -> Connection:
    connect: Callable[[], Link]
    draft = config.draft
    assert draft
    describe = partial(TokenizerDescription.of, config.tokenizer, config.target.config.vocabulary)
    if isinstance(draft, str):
        keys = None if options.draft_key is None else read_keys(options.draft_key, "engine")
        connect = partial(SocketLink, draft, keys)
        return Connection(f"the worker at {draft}", connect, hello, describe, REMOTE_TIMEOUTS)
    worker = str(draft.checkpoint.location), draft.placement, config.draft_threads
    tokens = budget.cache_tokens + worker_tokens(speculation), budget.prefix_cache_tokens
    encoded = map(to_argument, (budget, [*worker, *tokens]))
    connect = partial(ProcessLink, ["-m", "foredraft._runtime.worker", *encoded])
    return Connection("the draft worker", connect, hello, describe, LOCAL_TIMEOUTS)
