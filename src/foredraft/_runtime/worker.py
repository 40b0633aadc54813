"""Builds a draft worker. Run as a module, this is the process that an engine starts for itself."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from foredraft._backends.backend import Placement, expert_routing, limits_of, open_backend
from foredraft._checkpoint.checkpoint import Checkpoint, read_checkpoint
from foredraft._checkpoint.source import open_source
from foredraft._drafters.draft_model import DraftModel
from foredraft._drafters.sources.cross_tokenizer import TokenizerPair
from foredraft._drafters.sources.lookup import INDEX_POOL
from foredraft._drafters.ssd.handshake import TargetTokenizers
from foredraft._drafters.ssd.listener import Listener
from foredraft._drafters.ssd.server import WorkerServer
from foredraft._runtime import resources
from foredraft._runtime.budget import MemoryBudget, Workload, plan_memory
from foredraft._system import machine
from foredraft._system.process import exit_with_parent, from_argument, relay_warnings
from foredraft._text.grammar.pool import GrammarPool
from foredraft._text.tokenizer import Tokenizer
from foredraft._types.errors import ForedraftError

WorkerArguments = tuple[str, Placement, int, int, int]  # build_worker's, after the listener.


class WorkerParts(NamedTuple):
    server: WorkerServer
    budget: MemoryBudget


def build_worker(
    listener: Listener,
    model: str,
    place: Placement,
    threads: int | None,
    kv_cache_tokens: int | None,
    prefix_cache_tokens: int | None,
    engine_budget: MemoryBudget | None = None,
) -> WorkerParts:
    """A local worker is counted in its engine's budget, and keeps to that one's limits."""
    source = open_source(model)
    checkpoint, tokenizer = read_checkpoint(source), Tokenizer(source)
    backend = open_backend(place, threads or machine.usable_cores())
    config, footprints = checkpoint.config, backend.footprints(checkpoint)
    if engine_budget:
        # The engine sized the KV cache before this process took any memory, so it may shrink.
        counted = resources.with_experts_on_disk(footprints, config.max_context, None)
        tokens = resources.size_cache(counted, config.max_context, kv_cache_tokens, may_shrink=True)
        budget = replace(engine_budget, cache_tokens=tokens)
    else:
        workload = Workload([], config.vocabulary, config.max_context, footprints, uses_lookup=True)
        budget = plan_memory(workload, kv_cache_tokens, prefix_cache_tokens)
    INDEX_POOL.capacity = budget.lookup_tokens
    loaded = backend.load(checkpoint, budget.cache_tokens)
    rows, routing = budget.draft_logit_rows, expert_routing(checkpoint, place)
    draft = DraftModel(
        loaded,
        budget.prefix_cache_tokens,
        logit_rows=rows,
        routing=routing,
        limits=limits_of(loaded, place),
    )
    tokenizers = target_tokenizers(model, tokenizer, checkpoint)
    grammars = GrammarPool(tokenizer, budget.grammar_bytes)
    return WorkerParts(WorkerServer(listener.socket, draft, model, tokenizers, grammars), budget)


def target_tokenizers(name: str, tokenizer: Tokenizer, checkpoint: Checkpoint) -> TargetTokenizers:
    """All three arguments are the draft model's."""
    return TargetTokenizers(
        name, tokenizer.fingerprint, lambda target: TokenizerPair.of(target, tokenizer, checkpoint)
    )


def _main(budget: str, arguments: str, address: str, parent: str) -> None:
    relay_warnings()
    exit_with_parent(int(parent), Path(address.removeprefix("ipc://")).parent)
    try:
        with Listener(address, keys=None) as listener:
            settings: WorkerArguments = from_argument(arguments, WorkerArguments)
            engine_budget = from_argument(budget, MemoryBudget)
            build_worker(listener, *settings, engine_budget).server.serve_forever()
    except ForedraftError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main(*sys.argv[1:])
