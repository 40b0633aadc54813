"""Divides the memory that an engine or a worker may use.

A model is refused only if its weights and KV cache do not fit, which `resources` decides. All else
here is needed only under load, and many programs never need it. So each reserve is a share of the
memory that is left, with a floor, and the default KV cache shrinks to make room for the reserves.
"""

import logging
from bisect import bisect
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from foredraft._backends.footprint import Footprint
from foredraft._core.limits import CPU_LIMITS, Limits
from foredraft._core.records import PREFILL_ROWS
from foredraft._drafters.sources.suffix_index import INDEX_BYTES_PER_TOKEN
from foredraft._runtime import resources
from foredraft._system import machine
from foredraft._types.options import MAX_DRAFT_TOKENS

_log = logging.getLogger("foredraft")

_HOST = "cpu"
_HEADROOM = 0.1  # This share of what the weights leave is kept out of the budget.


class _Share(NamedTuple):
    fraction: float
    floor: int
    ceiling: int

    def of(self, room: int) -> int:
        return min(max(int(self.fraction * room), self.floor), self.ceiling)


_LOGIT_ROWS = _Share(1 / 16, MAX_DRAFT_TOKENS + 8, CPU_LIMITS.logit_rows)
_GRAMMAR_BYTES = _Share(1 / 8, 96 << 20, 1536 << 20)
_REQUEST_BYTES = _Share(1 / 16, 64 << 20, 512 << 20)
_LOOKUP_BYTES = _Share(1 / 16, 32 << 20, 512 << 20)

# One long prompt is tokenized at a time. Ordinary text that fills the context is always allowed.
_TOKENIZING_BYTES_PER_CHARACTER, _TOKENIZING_BYTES_PER_TOKEN = 90, 270
_CHARACTERS_PER_TOKEN = 8
_PROMPT_CHARACTERS = _Share(1 / 32 / _TOKENIZING_BYTES_PER_CHARACTER, 1 << 17, 4 << 20)


class _Overhead(NamedTuple):
    fixed: int
    per_token: int  # For each token of the vocabulary.

    def of(self, vocabulary: int) -> int:
        return self.fixed + self.per_token * vocabulary


# These were measured with CPython 3.11 on Linux.
_GROWTH = _Overhead(48_000_000, 150)  # Later imports, threads, and freed memory that malloc keeps.
_INTERPRETER = _Overhead(60_000_000, 800)  # A new process with a tokenizer.
_GRAMMAR_PARENT = _Overhead(35_000_000, 850)  # The process that starts the grammars' processes.
_TOKEN_TABLE = _Overhead(0, 700)  # Every token's bytes, for drafting with another tokenizer.
_DRAFT_TREES = 32_000_000  # The top-k of the nodes that a draft model has scored.
_WORKER_DRAFT_TREES = 96_000_000  # A worker has a draft for each guessed outcome.
# Sequences share the pages of a common prompt, but each has a list of its tokens and a page table,
# and so does its draft model. Lookup keeps two arrays.
_SEQUENCE_BYTES_PER_TOKEN = 12
_LOOKUP_TEXT_BYTES_PER_TOKEN = 8
_RECYCLED_LOGITS = 7_000_000  # The tables of the target's runners-up have a fixed limit.


@dataclass(frozen=True)
class Workload:
    """What an engine or a worker will run."""

    models: Sequence[Footprint]  # The target's shards. A worker has only `drafts`.
    vocabulary: int
    context: int
    drafts: Sequence[Footprint] = ()
    worker_tokens: int = 0  # What a local worker's KV cache has beyond the engine's; 0 if none.
    uses_lookup: bool = False
    uses_ratio_rule: bool = False
    is_cross_tokenizer: bool = False
    limits: Limits = CPU_LIMITS


@dataclass(frozen=True)
class MemoryBudget:
    """The limits that keep a process within its memory. A local worker has the same again."""

    logit_rows: int = 0  # The most rows of logits in one pass of the target.
    grammar_bytes: int = 0  # For all the processes that compute grammars' masks.
    request_bytes: int = 0  # For a server's request bodies and unsent responses.
    lookup_tokens: int = 0  # The most tokens in all of a process's lookup indexes.
    prompt_characters: int = 0  # A prompt may have this many, however short the context.
    cache_tokens: int = 0
    prefix_cache_tokens: int = 0
    parts: Mapping[str, int] = field(default_factory=dict)  # The most bytes of the host, by use.
    limit: int = 0  # The host's bytes that were resident or available at the start.
    bytes_on_disk: int = 0  # Of mapped experts that memory has no room for.
    overflows_a_gpu: bool = False

    @property
    def draft_logit_rows(self) -> int:
        return min(self.logit_rows, PREFILL_ROWS)

    def longest_text(self, context: int) -> int:
        return max(self.prompt_characters, _CHARACTERS_PER_TOKEN * context)

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    def log(self, level: int = logging.INFO) -> None:
        parts = ", ".join(f"{use} {_megabytes(size)}" for use, size in self.parts.items() if size)
        _log.log(
            level,
            "Memory budget: %d MB of %d MB (%s); %d tokens of KV cache, %d of them kept when idle; "
            "%d rows of logits",
            _megabytes(self.total),
            _megabytes(self.limit),
            parts,
            self.cache_tokens,
            self.prefix_cache_tokens,
            self.logit_rows,
        )
        if self.bytes_on_disk:
            _log.warning(
                "%d MB of experts do not fit in memory, so they are read from disk when they are "
                "needed, which is slower",
                _megabytes(self.bytes_on_disk),
            )
        if self.total > self.limit or self.overflows_a_gpu:
            _log.warning(
                "Memory may run out under heavy load; quantize the model, lower kv_cache_tokens "
                "or max_context, or free some memory"
            )


def plan_memory(
    workload: Workload,
    kv_cache_tokens: int | None = None,
    prefix_cache_tokens: int | None = None,
    *,
    keeps_context: bool = False,
) -> MemoryBudget:
    """Call it before loading weights. With `keeps_context`, reserves never shorten the context."""
    context, footprints = workload.context, [*workload.models, *workload.drafts]
    asked = kv_cache_tokens or (context if keeps_context else None)
    counted = resources.with_experts_on_disk(footprints, context, asked)
    on_disk = sum(a.weight_bytes - b.weight_bytes for a, b in zip(footprints, counted, strict=True))
    split = len(workload.models)
    planner = _MemoryPlanner(replace(workload, models=counted[:split], drafts=counted[split:]))
    sequences = workload.limits.sequences
    most = resources.size_cache(planner.footprints, context, kv_cache_tokens, sequences=sequences)
    if on_disk:  # Memory is better spent on experts than on a larger KV cache.
        most = min(most, asked or resources.USEFUL_CACHE_TOKENS)
    if kv_cache_tokens:
        fewest = most
    elif keeps_context:
        fewest = min(most, context)
    else:
        fewest = min(most, context, planner.useful_tokens())
    budget = planner.with_reserves(fewest)
    if planner.overflows(budget) and not (kv_cache_tokens or keeps_context):
        fewest = min(fewest, resources.USEFUL_CACHE_TOKENS)  # A long context has other costs too.
    sizes = range(fewest + 1, most + 1)
    tokens = fewest + bisect(
        sizes, False, key=lambda size: planner.overflows(replace(budget, cache_tokens=size))
    )
    if prefix_cache_tokens is None:
        prefix_cache_tokens = min(tokens, planner.idle_tokens(tokens))
    budget = replace(budget, cache_tokens=tokens, prefix_cache_tokens=prefix_cache_tokens)
    resident = machine.resident_memory()
    parts = {"resident": resident, **planner.parts(budget, _HOST)}
    gpus = planner.free.keys() - {_HOST}
    return replace(
        budget,
        parts=parts,
        limit=resident + planner.free[_HOST],
        bytes_on_disk=on_disk,
        overflows_a_gpu=any(planner.parts(budget, gpu).total() > planner.free[gpu] for gpu in gpus),
    )


def has_room_under_load(workload: Workload, cache_tokens: int) -> bool:
    """Whether the models' devices hold a KV cache of this size and all the reserves."""
    planner = _MemoryPlanner(workload)
    return not planner.overflows(planner.with_reserves(cache_tokens))


class _MemoryPlanner:
    def __init__(self, workload: Workload) -> None:
        self.footprints = [*workload.models, *workload.drafts]
        self.free = {_HOST: machine.available_memory()}
        self._workload = workload
        self._groups: dict[str, list[Footprint]] = {}
        for group, free in resources.group_by_device(self.footprints):
            self._groups[group[0].device], self.free[group[0].device] = group, free

    def useful_tokens(self) -> int:
        """The KV cache that comes before the reserves.

        It is an eighth of what the weights leave, or up to half if a useful cache needs that. On
        GPUs it may be all, since they were chosen for having room for a useful cache.
        """
        share = 1 / 2 if _HOST in self._groups else 1
        useful = min(self._fitting_tokens(share), resources.USEFUL_CACHE_TOKENS)
        return max(self._fitting_tokens(1 / 8), useful, resources.SHORTEST_CONTEXT)

    def idle_tokens(self, cache_tokens: int) -> int:
        """An eighth of what the weights leave, or up to a quarter if one context needs that."""
        if _HOST not in self._groups:  # A GPU's pages take memory whether or not they are used.
            return cache_tokens
        models = self._groups[_HOST]
        spare = resources.spare_bytes(models, self.free[_HOST])
        fitting = spare // sum(each.bytes_per_idle_token for each in models)
        return max(fitting // 8, min(fitting // 4, self._workload.context))

    def with_reserves(self, cache_tokens: int) -> MemoryBudget:
        """Gives each reserve its share of what a KV cache of this size leaves."""
        bare = MemoryBudget(cache_tokens=cache_tokens)
        room = self._room(bare, _HOST)
        rows = min(
            self._room(bare, device) // max(1, sum(each.bytes_per_row for each in group))
            for device, group in self._groups.items()
        )
        lookup_bytes = _LOOKUP_BYTES.of(room) if self._workload.uses_lookup else 0
        return replace(
            bare,
            logit_rows=_LOGIT_ROWS._replace(ceiling=self._workload.limits.logit_rows).of(rows),
            grammar_bytes=_GRAMMAR_BYTES.of(room),
            request_bytes=_REQUEST_BYTES.of(room),
            prompt_characters=_PROMPT_CHARACTERS.of(room),
            lookup_tokens=lookup_bytes // INDEX_BYTES_PER_TOKEN,
        )

    def overflows(self, budget: MemoryBudget) -> bool:
        """Whether the budget is too large for a device that holds a KV cache."""
        return any(self._room(budget, device) < 0 for device in self._groups)

    def parts(self, budget: MemoryBudget, device: str) -> Counter[str]:
        """The most bytes that each use may add on a device."""
        work, parts = self._workload, Counter[str]()
        longest = min(work.context, budget.cache_tokens)
        # A draft model's pass may hold the end of one prefill chunk and the whole of another.
        for footprints, extra_tokens, chunks, rows in (
            (work.models, 0, 1, budget.logit_rows),
            (work.drafts, work.worker_tokens, 2, budget.draft_logit_rows),
        ):
            for each in (each for each in footprints if each.device == device):
                parts["weights"] += each.weight_bytes
                parts["KV cache"] += each.cache_bytes(budget.cache_tokens + extra_tokens)
                parts["passes"] += chunks * each.working_bytes + rows * each.bytes_per_row
                parts["passes"] += longest * each.bytes_per_key
                parts["passes"] += each.sampler_bytes + each.graph_bytes
        if device == _HOST:
            parts.update(self._host_parts(budget, longest))
        return parts

    def _host_parts(self, budget: MemoryBudget, longest: int) -> dict[str, int]:
        work, vocabulary = self._workload, self._workload.vocabulary
        processes = 2 if work.worker_tokens else 1
        per_token = _SEQUENCE_BYTES_PER_TOKEN * (2 if work.drafts else 1)
        per_token += _LOOKUP_TEXT_BYTES_PER_TOKEN * processes if work.uses_lookup else 0
        sequences = work.limits.sequences * longest * per_token
        sequences += processes * budget.cache_tokens * resources.OBJECT_BYTES_PER_TOKEN
        other = processes * _GROWTH.of(vocabulary) + (processes - 1) * _INTERPRETER.of(vocabulary)
        tokenizing = budget.longest_text(longest) * _TOKENIZING_BYTES_PER_CHARACTER
        tokenizing += longest * _TOKENIZING_BYTES_PER_TOKEN
        other += sum(each.host_bytes for each in self.footprints)
        if work.worker_tokens or not work.models:
            other += _WORKER_DRAFT_TREES
        elif work.drafts:
            other += _DRAFT_TREES
        other += _RECYCLED_LOGITS if work.uses_lookup and work.models else 0
        other += 2 * _TOKEN_TABLE.of(vocabulary) if work.is_cross_tokenizer else 0
        # The ratio rule holds one chain's distributions as floats, and a few more as doubles.
        probabilities = (MAX_DRAFT_TOKENS + 8) * 4 * vocabulary if work.uses_ratio_rule else 0
        return {
            "passes": probabilities,
            "sequences": sequences,
            "lookup": processes * budget.lookup_tokens * INDEX_BYTES_PER_TOKEN,
            "grammars": processes * (_GRAMMAR_PARENT.of(vocabulary) + budget.grammar_bytes),
            "requests": budget.request_bytes,
            "tokenizing": tokenizing if work.models else 0,
            "other": other,
        }

    def _room(self, budget: MemoryBudget, device: str) -> int:
        """The bytes that a budget leaves on a device, beyond the headroom."""
        parts, free = self.parts(budget, device), self.free[device]
        return free - parts.total() - int(_HEADROOM * (free - parts["weights"]))

    def _fitting_tokens(self, share: float) -> int:
        return min(
            resources.fitting_tokens(group, self.free[device], share)
            for device, group in self._groups.items()
        )


def _megabytes(count: int) -> int:
    return -(-count // 1_000_000)
