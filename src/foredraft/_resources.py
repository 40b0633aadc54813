"""Divides the machine's memory and cores among the models."""

from dataclasses import dataclass

from foredraft._core.records import MAX_BATCH
from foredraft._errors import ForedraftError, OptionError

_WORKING_BYTES = 128 << 20  # Activations and logits.
_SHORTEST_CONTEXT = 256  # With less room than this, a model does not usefully fit.


@dataclass(frozen=True)
class Footprint:
    name: str
    weight_bytes: int
    bytes_per_token: int


def cache_tokens(
    models: list[Footprint], context: int, asked: int | None, available_bytes: int
) -> int:
    """The size of the cache. Its pages take memory only once used, so it can be generous."""
    weights = sum(model.weight_bytes for model in models)
    per_token = sum(model.bytes_per_token for model in models)
    fitting = (available_bytes - weights - _WORKING_BYTES) // per_token
    if fitting < min(context, _SHORTEST_CONTEXT):
        raise ForedraftError(
            f"{' with '.join(model.name for model in models)} needs {_gigabytes(weights)} for "
            f"weights and more for its cache, but {_gigabytes(available_bytes)} of memory is "
            "available; quantize to int8 or int4, or choose a smaller model"
        )
    if asked is None:
        return min(MAX_BATCH * context, max(fitting // 2, min(fitting, context)))
    if asked > fitting:
        raise OptionError(
            f"a cache of {asked} tokens needs {_gigabytes(asked * per_token)}, but memory has room "
            f"for {fitting} tokens; lower kv_cache_tokens"
        )
    return asked


def kept_tokens(cache: int, context: int, asked: int | None) -> int:
    """How much of the cache finished requests may fill. Kept pages do take memory."""
    return max(context, cache // 4) if asked is None else asked


def divide_cores(cores: int, threads: int | None, draft_threads: int | None) -> tuple[int, int]:
    """The verifier's and a local worker's threads. Verification needs the larger share."""
    if draft_threads is None:
        draft_threads = max(1, cores // 4 if threads is None else cores - threads)
    return threads or max(1, cores - draft_threads), draft_threads


def _gigabytes(count: int) -> str:
    return f"{count / 1e9:.1f} GB"
