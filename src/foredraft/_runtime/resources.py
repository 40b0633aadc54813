"""Divides the machine's memory and cores among the models."""

from collections.abc import Sequence

from foredraft._backends.backend import free_memory
from foredraft._backends.footprint import Footprint
from foredraft._core.records import MAX_BATCH
from foredraft._types.errors import ForedraftError, OptionError

SHORTEST_CONTEXT = 256  # A model that leaves room for fewer tokens of KV cache is refused.
USEFUL_CACHE_TOKENS = 4096  # A smaller KV cache would refuse many ordinary prompts.


def fitting_tokens(models: list[Footprint], available_bytes: int) -> int:
    """Returns how many tokens of KV cache fit on a device beside these models' weights."""
    taken = sum(model.weight_bytes + model.working_bytes for model in models)
    return (available_bytes - taken) // sum(model.bytes_per_token for model in models)


def cache_tokens(
    models: list[Footprint],
    context: int,
    asked: int | None,
    available_bytes: int,
    *,
    may_shrink: bool = False,
) -> int:
    """The KV cache's size before the budget's reserves, for models that share one device.

    Unless a size is `asked`, the cache takes half of the memory that the weights leave. It takes
    more if one whole context needs that, and never more than a full batch could fill. An
    `asked` size that does not fit is an error, unless `may_shrink` allows a smaller one.
    """
    fitting, device = fitting_tokens(models, available_bytes), models[0].device
    memory = "memory" if device == "cpu" else f"memory on {device}"
    if fitting < min(context, SHORTEST_CONTEXT):
        weights = sum(model.weight_bytes for model in models)
        remedy = "quantize to int8 or int4" if device == "cpu" else "use more devices or the CPU"
        raise ForedraftError(
            f"{' with '.join(dict.fromkeys(model.name for model in models))} needs "
            f"{_gigabytes(weights)} for weights and more for its KV cache, but "
            f"{_gigabytes(available_bytes)} of {memory} is available; {remedy}, or choose a "
            "smaller model"
        )
    if asked is None:
        return min(MAX_BATCH * context, max(fitting // 2, min(fitting, context)))
    if asked > fitting and not may_shrink:
        needed = asked * sum(model.bytes_per_token for model in models)
        raise OptionError(
            f"a KV cache of {asked} tokens needs {_gigabytes(needed)}, but {memory} has room "
            f"for {fitting} tokens; lower kv_cache_tokens"
        )
    return min(asked, fitting)


def group_by_device(footprints: Sequence[Footprint]) -> list[tuple[list[Footprint], int]]:
    """Groups the footprints by device, each group with that device's free bytes."""
    devices = dict.fromkeys(each.device for each in footprints)
    return [([f for f in footprints if f.device == name], free_memory(name)) for name in devices]


def size_cache(
    footprints: Sequence[Footprint], context: int, asked: int | None, *, may_shrink: bool = False
) -> int:
    """Returns one KV cache size for all the models: the smallest that any device allows."""
    return min(
        cache_tokens(group, context, asked, free, may_shrink=may_shrink)
        for group, free in group_by_device(footprints)
    )


def divide_cores(cores: int, threads: int | None, draft_threads: int | None) -> tuple[int, int]:
    """Returns the engine's and a local worker's threads. By default the worker gets a quarter."""
    if draft_threads is None:
        draft_threads = max(1, cores // 4 if threads is None else cores - threads)
    return threads or max(1, cores - draft_threads), draft_threads


def _gigabytes(count: int) -> str:
    return f"{count / 1e9:.1f} GB"
