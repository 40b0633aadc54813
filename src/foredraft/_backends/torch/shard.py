"""One rank's shard of a model under tensor parallelism, as in Megatron-LM (Shoeybi et al., 2019).

Each tensor's spec says how it is split. Attention and delta nets are split by heads, convolutions
by channels, the MLP and each expert by hidden units, and the tables by tokens. The matrices that
write to the residual stream are split by their inputs, so the ranks sum their results.
"""

import logging
import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import assert_never

from foredraft._backends.footprint import (
    Footprint,
    GroupBytes,
    activation_bytes,
    drafting_bytes,
    feature_size,
)
from foredraft._backends.placement import Placement
from foredraft._backends.torch.formats import KEPT_FORMATS, packed_format
from foredraft._backends.torch.working_memory import bytes_per_key, graph_bytes, working_bytes
from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._checkpoint.encodings import PLAIN_BYTES
from foredraft._models.cache_shapes import ConvolutionShape, DeltaShape, KvShape, RecurrentShape
from foredraft._models.config import ModelConfig
from foredraft._models.tensor_spec import (
    EvenSplit,
    KvHeadSplit,
    QueryHeadSplit,
    Replicated,
    VocabularySplit,
    tensor_name,
)
from foredraft._types.errors import OptionError

_log = logging.getLogger("foredraft")

_GPU_HOST_BYTES = 1 << 30  # An estimate of the host memory that a GPU's libraries take.
_SAMPLER_BYTES_PER_TOKEN = 64 * 50  # The sampler sorts 64 rows at a time.
_TRITON_SAMPLER_BYTES_PER_TOKEN = 64 * 16
_PACKING_ADVICE = "; Triton's kernels on CUDA, and the native back end, keep quantized types packed"


@dataclass(frozen=True)
class Shard:
    model: ModelConfig
    rank: int = 0
    ranks: int = 1

    def __post_init__(self) -> None:
        for spec in self.model.tensors.values():
            if isinstance(spec.split, QueryHeadSplit):
                self._check_divisible(spec.split.heads, spec.split.kv_heads)
        if self.ranks > 1 and any(map(_has_scattered_heads, self.model.recurrences.values())):
            raise OptionError(
                "tensor_parallel cannot split the delta net of this GGUF file, which has reordered "
                "its value heads; use the safetensors checkpoint, or leave tensor_parallel out"
            )

    @cached_property
    def kv_shapes(self) -> dict[int, KvShape]:
        """This rank's part of `ModelConfig.kv_shapes`."""
        return {
            layer: shape._replace(kv_heads=len(self._kv_heads(shape.kv_heads)))
            for layer, shape in self.model.kv_shapes.items()
        }

    @cached_property
    def recurrences(self) -> dict[str, RecurrentShape]:
        """This rank's part of `ModelConfig.recurrences`."""
        shapes: dict[str, RecurrentShape] = {}
        for name, shape in self.model.recurrences.items():
            held = len(self.spans(name)[0])  # The weight has a row for each channel or value head.
            if isinstance(shape, ConvolutionShape):
                shapes[name] = shape._replace(channels=held)
            else:
                key_heads = len(self._kv_heads(shape.key_heads))
                shapes[name] = shape._replace(key_heads=key_heads, value_heads=held)
        return shapes

    def tokens(self, rank: int) -> range:
        """The tokens whose embeddings and logits belong to a rank."""
        return _even_part(self.model.vocabulary, rank, self.ranks)

    def spans(self, name: str) -> tuple[range, ...]:
        """Returns the indices of a tensor that this rank holds, along each axis."""
        spec = self.model.tensors[name]
        spans, split = [range(size) for size in spec.shape], spec.split
        match split:
            case Replicated():
                pass
            case EvenSplit() | VocabularySplit():
                spans[split.axis] = _even_part(spec.shape[split.axis], self.rank, self.ranks)
            case QueryHeadSplit():
                head_dim = spec.shape[split.axis] // split.heads
                spans[split.axis] = _times(self._query_heads(split), head_dim)
            case KvHeadSplit():
                head_dim = spec.shape[split.axis] // split.kv_heads
                spans[split.axis] = _times(self._kv_heads(split.kv_heads), head_dim)
            case _:  # Replicating a tensor whose split is unknown could give wrong sums.
                assert_never(split)
        return tuple(spans)

    def _check_divisible(self, heads: int, kv_heads: int) -> None:
        if self.ranks > heads or (self.ranks > kv_heads and self.ranks % kv_heads):
            raise OptionError(
                f"tensor_parallel cannot be {self.ranks} for a model with {heads} heads and "
                f"{kv_heads} KV heads; choose at most {kv_heads}, or a multiple of it "
                f"up to {heads}"
            )

    def _kv_heads(self, count: int) -> range:
        """Every rank gets at least one head, so with more ranks than heads some hold copies."""
        part = _even_part(count, self.rank, self.ranks)
        return range(part.start, max(part.stop, part.start + 1))

    def _query_heads(self, split: QueryHeadSplit) -> range:
        """Returns the heads that read this rank's KV heads.

        Ranks that hold copies of one KV head divide its group of query heads between them.
        """
        kv_heads = self._kv_heads(split.kv_heads)
        group_size, copies = split.heads // split.kv_heads, self.ranks // split.kv_heads
        if copies <= 1:
            return _times(kv_heads, group_size)
        part = _even_part(group_size, self.rank % copies, copies)
        first = kv_heads.start * group_size
        return range(first + part.start, first + part.stop)


def state_shape(shape: RecurrentShape) -> tuple[int, ...]:
    if isinstance(shape, ConvolutionShape):
        return shape.taps - 1, shape.channels
    return shape.value_heads, shape.key_dim, shape.value_dim


def log_width(shape: RecurrentShape) -> int:
    """How many numbers a log row has. They are one entry's inputs to the recurrence."""
    if isinstance(shape, ConvolutionShape):
        return shape.channels
    return 2 * shape.key_heads * shape.key_dim + shape.value_heads * (shape.value_dim + 2)


def loaded_sizes(checkpoint: Checkpoint, shard: Shard, placement: Placement) -> dict[str, int]:
    """The bytes of each tensor that a rank loads."""
    dtype, sizes = compute_dtype(checkpoint, placement), {}
    for name, spec in shard.model.tensors.items():
        *outer, inputs = shard.spans(name)
        if packed := packed_format(checkpoint, name, placement):
            sizes[name] = math.prod(map(len, outer)) * packed.row_bytes(inputs)
        elif not spec.on_disk:
            size = PLAIN_BYTES["f32" if stays_float32(shard.model, name) else dtype]
            sizes[name] = math.prod(map(len, outer)) * len(inputs) * size
    return sizes


def format_names(checkpoint: Checkpoint, placement: Placement) -> dict[str, str]:
    """Each tensor's packed format, or else the type that the model computes in."""
    dtype = compute_dtype(checkpoint, placement)
    formats = {name: packed_format(checkpoint, name, placement) for name in checkpoint.tensors}
    return {name: packed.name if packed else dtype for name, packed in formats.items()}


def compute_dtype(checkpoint: Checkpoint, placement: Placement) -> str:
    """By default, the type in which most weights are stored. Quantized tensors count as bf16."""
    if placement.dtype:
        return placement.dtype
    counts: Counter[str] = Counter()
    for name, tensor in checkpoint.tensors.items():
        if not checkpoint.config.tensors[name].on_disk:
            dtype = tensor.dtype if tensor.dtype in PLAIN_BYTES else "bf16"
            counts[dtype] += math.prod(tensor.shape)
    return counts.most_common(1)[0][0]


def stays_float32(model: ModelConfig, name: str) -> bool:
    """Whether a tensor is float32 whatever type the model computes in.

    Rounding would stay in a recurrent state for many tokens, or make a router pick another expert.
    So these are the recurrences' weights, the matrices that are never quantized, and the biases of
    the matrices that are too sensitive for four bits.
    """
    spec = model.tensors[name]
    if spec.is_bias:
        weight = model.tensors[tensor_name(spec.module, spec.layer)]
        return weight.is_matrix and weight.narrowest != "int4"
    is_never_quantized = spec.is_matrix and spec.narrowest == "float"
    return name in model.recurrences or is_never_quantized or spec.holds_ids


def footprint(
    checkpoint: Checkpoint, shard: Shard, placement: Placement, *, is_shared: bool = False
) -> Footprint:
    """Weights that another engine has already loaded (`is_shared`) take no more memory."""
    dtype, device = compute_dtype(checkpoint, placement), placement.devices[shard.rank]
    size, sizes = PLAIN_BYTES[dtype], loaded_sizes(checkpoint, shard, placement)
    weights = (0 if is_shared else sum(sizes.values())) + drafting_bytes(shard.model, sizes)
    full_token, window_token = size * feature_size(shard.model), 0
    for kv_heads, head_dim, window in shard.kv_shapes.values():
        if window:
            window_token += 2 * size * kv_heads * head_dim
        else:
            full_token += 2 * size * kv_heads * head_dim
    state = 4 * sum(math.prod(state_shape(shape)) for shape in shard.recurrences.values())
    log_row = 4 * sum(map(log_width, shard.recurrences.values()))
    sampler = _TRITON_SAMPLER_BYTES_PER_TOKEN if placement.triton else _SAMPLER_BYTES_PER_TOKEN
    vocabulary = shard.model.vocabulary
    return Footprint(
        checkpoint.name,
        weights,
        full_token,
        device,
        working_bytes(shard.model, placement, size),
        # Padding, or gathering the ranks' parts, can double the logits. CUDA graphs keep copies in
        # their pool and in their output buffers.
        bytes_per_row=(6 if placement.uses_graphs else 2) * size * vocabulary
        + activation_bytes(shard.model),
        bytes_per_key=bytes_per_key(shard.model, placement, size),
        sampler_bytes=sampler * vocabulary if shard.rank == 0 else 0,
        graph_bytes=graph_bytes(shard.model, placement, size),
        host_bytes=0 if device == "cpu" else _GPU_HOST_BYTES,
        group_bytes=GroupBytes(shard.model.window, window_token, state, log_row),
        can_quantize=placement.can_quantize,
    )


def log_conversions(checkpoint: Checkpoint, placement: Placement) -> None:
    """Warns of the matrices that change their type, unless an option asked for that."""
    dtype, config = compute_dtype(checkpoint, placement), checkpoint.config
    converted: dict[str, set[str]] = {}  # The stored types, by what they become.
    for name, tensor in checkpoint.tensors.items():
        if not config.tensors[name].is_matrix or stays_float32(config, name):
            continue
        if packed := packed_format(checkpoint, name, placement):
            is_asked = tensor.dtype in PLAIN_BYTES or packed.name == placement.quantize
            if not is_asked and tensor.dtype not in KEPT_FORMATS:
                converted.setdefault(packed.name, set()).add(tensor.dtype)
        elif tensor.dtype != dtype and not (placement.dtype and tensor.dtype in PLAIN_BYTES):
            converted.setdefault(dtype, set()).add(tensor.dtype)
    for loaded, stored in converted.items():
        is_expanded = not placement.triton and stored - set(PLAIN_BYTES)
        _log.warning(
            "The torch back end cannot keep the %s tensors of %s as they are stored, so it runs "
            "them as %s, and the model takes %.1f GB%s",
            " and ".join(each.upper() for each in sorted(stored)),
            checkpoint.name,
            loaded,
            sum(loaded_sizes(checkpoint, Shard(config), placement).values()) / 1e9,
            _PACKING_ADVICE if is_expanded else "",
        )


def _has_scattered_heads(shape: RecurrentShape) -> bool:
    """Whether the value heads that share a key head lie apart, so that no slice holds just them."""
    return (
        isinstance(shape, DeltaShape)
        and shape.cyclic_heads
        and 1 < shape.key_heads < shape.value_heads
    )


def _even_part(count: int, index: int, parts: int) -> range:
    return range(count * index // parts, count * (index + 1) // parts)


def _times(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)
