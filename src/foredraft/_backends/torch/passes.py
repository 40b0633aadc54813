"""Prepares a pass for the kernels that a model has, or else for their reference."""

from foredraft._backends.torch.attention import Attention, PagedAttention
from foredraft._backends.torch.launch import DeviceBatch, HostBatch
from foredraft._backends.torch.ops import ModelParts, TorchOps
from foredraft._backends.torch.padded_batch import BatchShape, pad_batch
from foredraft._backends.torch.ragged_batch import RaggedBatch, RaggedEncoder
from foredraft._backends.torch.sampler import Sampler
from foredraft._core.records import Batch, Segment
from foredraft._models.config import ModelConfig

# A single request's decoding passes fall into these buckets, so they are warmed up at load. The
# largest goes first, so that the others reuse its memory. It also compiles the prefill's tiles.
_WARM_UP_RAGGED_ROWS = (160, 64, 48, 32, 16, 8, 4, 2, 1)
_WARM_UP_PADDED_ROWS = (16, 32, 64)
_WARM_UP_KEYS = (256, 512, 1024, 2048, 4096)

WARM_UP_BATCH = (Segment([0], 0, [0], window_pages=[0]),)


def has_static_passes(model: ModelConfig, kernels: frozenset[str]) -> bool:
    """Whether an encoded batch's shape alone decides a pass's launches, as CUDA graphs need.

    In the reference, the router decides the shapes of experts' matmuls, and each StatePlan decides
    a recurrence's steps. The host reads a table that is on disk.
    """
    specs = model.tensors.values()
    return not (
        (model.recurrences and "recurrent" not in kernels)
        or (any(spec.top_k for spec in specs) and "experts" not in kernels)
        or any(spec.on_disk for spec in specs)
    )


class PaddedLayout:
    """Encodes batches for the reference's attention."""

    def __init__(self, window: int | None) -> None:
        self._window = window

    def encode(self, batch: Batch, *, pads: bool) -> HostBatch:
        """With `pads`, the batch is padded to its bucket, so that the same shapes recur."""
        shape = BatchShape.of(batch, self._window)
        return pad_batch(batch, shape.bucket() if pads else shape, self._window)

    def usual_buckets(self, max_tokens: int) -> list[HostBatch]:
        """WARM_UP_BATCH, in each shape that one request's decoding has."""
        longest = BatchShape.of(WARM_UP_BATCH, self._window)._replace(keys=max_tokens).bucket()
        shapes = [
            longest._replace(rows=rows, num_logits=rows, queries=rows, keys=keys)
            for rows in _WARM_UP_PADDED_ROWS
            for keys in _WARM_UP_KEYS
            if keys <= longest.keys
        ]
        return [pad_batch(WARM_UP_BATCH, shape, self._window) for shape in shapes]


class RaggedLayout:
    """Encodes batches for the attention kernel. Its methods are those of PaddedLayout."""

    def __init__(self, model: ModelConfig, window: int | None, *, is_causal: bool) -> None:
        from foredraft._backends.torch.kernels.attention import tile_rows

        self._tile_rows = tile_rows(model)
        self._has_window, self._has_states = bool(window), bool(model.recurrences)
        self._is_causal = is_causal

    def encode(self, batch: Batch, *, pads: bool) -> HostBatch:
        encoder = self._encoder(batch)
        return encoder.encode(encoder.shape.bucket() if pads else encoder.shape)

    def usual_buckets(self, max_tokens: int) -> list[HostBatch]:
        encoder = self._encoder(WARM_UP_BATCH)
        return [encoder.encode(encoder.shape.bucket(rows)) for rows in _WARM_UP_RAGGED_ROWS]

    def _encoder(self, batch: Batch) -> RaggedEncoder:
        return RaggedEncoder(
            batch,
            self._tile_rows,
            has_window=self._has_window,
            has_states=self._has_states,
            is_causal=self._is_causal,
        )


def layout_for(
    model: ModelConfig, kernels: frozenset[str], window: int | None, *, is_causal: bool = True
) -> PaddedLayout | RaggedLayout:
    if "attention" in kernels:
        return RaggedLayout(model, window, is_causal=is_causal)
    return PaddedLayout(window)


def ops_for(model: ModelParts, encoded: DeviceBatch, batch: Batch) -> TorchOps:
    """Triton is imported only for a model that has kernels."""
    attention: Attention
    if isinstance(encoded, RaggedBatch):
        from foredraft._backends.torch.kernels.attention import RaggedAttention

        attention = RaggedAttention(model.kv_cache, encoded)
    else:
        attention = PagedAttention(model.kv_cache, encoded)
    if not model.kernels:
        return TorchOps(model, attention, batch)
    from foredraft._backends.torch.triton_ops import TritonOps

    return TritonOps(model, attention, batch)


def sampler_for(kernels: frozenset[str]) -> type[Sampler]:
    if "sampler" not in kernels:
        return Sampler
    from foredraft._backends.torch.kernels.sampler import TritonSampler

    return TritonSampler
