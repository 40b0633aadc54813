"""Sizes the KV cache to the memory that the weights leave, and divides the cores."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import replace

from foredraft._backends.backend import free_memory
from foredraft._backends.footprint import Footprint
from foredraft._core.records import MAX_BATCH
from foredraft._types.errors import ForedraftError, OptionError

SHORTEST_CONTEXT = 256  # A model that leaves room for fewer tokens of KV cache is refused.
USEFUL_CACHE_TOKENS = 4096  # A smaller KV cache would refuse many ordinary prompts.
OBJECT_BYTES_PER_TOKEN = 48  # A cached token's int, and its part of its page's bookkeeping.
_PAGED_EXPERTS_SHARE = 3 / 4


def spare_bytes(models: list[Footprint], available_bytes: int) -> int:
    """What these models leave on a device, with the part of their caches that has a fixed size."""
    taken = sum(model.weight_bytes + model.working_bytes for model in models)
    return available_bytes - taken - _cache_bytes(models, 0)


def fitting_tokens(models: list[Footprint], available_bytes: int, share: float = 1) -> int:
    """Returns the tokens of the largest KV cache that takes this share of the spare bytes."""
    room = int(share * spare_bytes(models, available_bytes)) + _cache_bytes(models, 0)
    sizes = range(1, room // OBJECT_BYTES_PER_TOKEN + 1)
    return bisect(sizes, room, key=lambda tokens: _cache_bytes(models, tokens))


def cache_tokens(
    models: list[Footprint],
    context: int,
    asked: int | None,
    available_bytes: int,
    *,
    may_shrink: bool = False,
    sequences: int = MAX_BATCH,
) -> int:
    """The KV cache's size before the budget's reserves, for models that share one device.

    Unless a size is `asked`, the cache takes half of the memory that the weights leave. It takes
    more if one whole context needs that, and never more than `sequences` could fill. An
    `asked` size that does not fit is an error, unless `may_shrink` allows a smaller one.
    """
    fitting, device = fitting_tokens(models, available_bytes), models[0].device
    memory = "memory" if device == "cpu" else f"memory on {device}"
    if fitting < min(context, SHORTEST_CONTEXT):
        needs = f"{_gigabytes(sum(model.weight_bytes for model in models))} for weights"
        if states := _cache_bytes(models, 0):
            needs += f", {_gigabytes(states)} for recurrent states"
        raise ForedraftError(
            f"{' with '.join(dict.fromkeys(model.name for model in models))} needs "
            f"{needs} and more for its KV cache, but "
            f"{_gigabytes(available_bytes)} of {memory} is available; {_remedy(models[0])}, or "
            "choose a smaller model"
        )
    if asked is None:
        half = fitting_tokens(models, available_bytes, 1 / 2)
        return min(sequences * context, max(half, min(fitting, context)))
    if asked > fitting and not may_shrink:
        needed = _cache_bytes(models, asked)
        raise OptionError(
            f"a KV cache of {asked} tokens needs {_gigabytes(needed)}, but {memory} has room "
            f"for {fitting} tokens; lower kv_cache_tokens"
        )
    return min(asked, fitting)


def with_experts_on_disk(
    footprints: Sequence[Footprint], context: int, asked: int | None
) -> list[Footprint]:
    """Counts only some of the pageable weights, if the model would otherwise be refused.

    Those that are counted take most of the memory that is left, since every miss reads the disk.
    """
    host = [each for each in footprints if each.device == "cpu"]
    if not (pageable := sum(each.pageable_bytes for each in host)):
        return list(footprints)
    free = free_memory("cpu")
    if fitting_tokens(host, free) >= (asked or min(context, SHORTEST_CONTEXT)):
        return list(footprints)
    tokens = asked or min(context, USEFUL_CACHE_TOKENS)
    spare = spare_bytes(host, free) - _cache_bytes(host, tokens) + _cache_bytes(host, 0)
    share_on_disk = 1 - _PAGED_EXPERTS_SHARE * max(0, spare + pageable) / pageable
    return [
        replace(
            each,
            weight_bytes=each.weight_bytes - int(share_on_disk * each.pageable_bytes),
            pageable_bytes=0,
        )
        for each in footprints
    ]


def group_by_device(footprints: Sequence[Footprint]) -> list[tuple[list[Footprint], int]]:
    """Groups the footprints by device, each group with that device's free bytes."""
    devices = dict.fromkeys(each.device for each in footprints)
    return [([f for f in footprints if f.device == name], free_memory(name)) for name in devices]


def size_cache(
    footprints: Sequence[Footprint],
    context: int,
    asked: int | None,
    *,
    may_shrink: bool = False,
    sequences: int = MAX_BATCH,
) -> int:
    """Returns one KV cache size for all the models: the smallest that any device allows."""
    return min(
        cache_tokens(group, context, asked, free, may_shrink=may_shrink, sequences=sequences)
        for group, free in group_by_device(footprints)
    )


def divide_cores(cores: int, threads: int | None, draft_threads: int | None) -> tuple[int, int]:
    """Returns the engine's and a local worker's threads. By default the worker gets a quarter."""
    if draft_threads is None:
        draft_threads = max(1, cores // 4 if threads is None else cores - threads)
    return threads or max(1, cores - draft_threads), draft_threads


def _remedy(model: Footprint) -> str:
    """What could make room for a model that does not fit on its device."""
    remedies = ["quantize to int8 or int4"] if model.can_quantize else []
    if model.device != "cpu":
        remedies.append("use more devices or the CPU")
    elif not model.can_quantize:
        remedies.append("use the native back end, which can quantize and takes no dtype")
    return ", ".join(remedies)


def _cache_bytes(models: list[Footprint], tokens: int) -> int:
    """The cache of a model with no full attention stops growing, but its bookkeeping does not."""
    return max(sum(model.cache_bytes(tokens) for model in models), tokens * OBJECT_BYTES_PER_TOKEN)


def _gigabytes(count: int) -> str:
    return f"{count / 1e9:.1f} GB"
