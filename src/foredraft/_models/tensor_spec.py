"""What a model declares about each of its tensors.

Loading, quantizing, sharding and training all read these declarations. A tensor's name is only a
key, and nothing infers a role from it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

TensorShape = tuple[int, ...]  # A matrix is [outputs, inputs], and experts add a first axis.
Precision = Literal["int4", "int8", "float"]


@dataclass(frozen=True)
class Replicated:
    """Every rank holds the whole tensor."""

    axis: ClassVar[None] = None


@dataclass(frozen=True)
class EvenSplit:
    """The ranks hold nearly equal slices along `axis`."""

    axis: int


@dataclass(frozen=True)
class QueryHeadSplit:
    """The ranks hold whole query heads along `axis`, each head beside the KV head that it reads."""

    axis: int
    heads: int
    kv_heads: int


@dataclass(frozen=True)
class KvHeadSplit:
    """The ranks hold whole KV heads. If ranks outnumber heads, several hold a copy of one head."""

    axis: ClassVar[int] = 0
    kv_heads: int


@dataclass(frozen=True)
class VocabularySplit:
    """The ranks hold the rows of different tokens, so they combine embeddings and logits."""

    axis: ClassVar[int] = 0


# How tensor parallelism divides a tensor. A matrix that is split by its outputs (axis 0) gives each
# rank a slice of the result. One that is split by its inputs (axis 1) takes such a slice, and the
# ranks sum their results.
TensorSplit = Replicated | EvenSplit | QueryHeadSplit | KvHeadSplit | VocabularySplit


@dataclass(frozen=True)
class TensorSpec:
    module: str  # What the forward pass calls it, such as "query". Its bias has the same module.
    shape: TensorShape
    split: TensorSplit
    narrowest: Precision  # Quantizing goes no lower, so a "float" tensor is never quantized.
    trainable: bool  # Whether distillation updates it.
    is_bias: bool = False
    layer: int | None = None  # ModelConfig fills this in, so that layers can share one config.
    is_elementwise: bool = False  # No matmul reads it, so it is kept as plain floats.
    on_disk: bool = False  # A table that is not loaded. Each pass reads its rows from the file.
    top_k: int | None = None  # For experts' matrices: how many of them one token reads.
    holds_ids: bool = False  # Its values are token ids, which no narrower type than float32 keeps.

    @property
    def is_matrix(self) -> bool:
        """Whether it is loaded for matmuls or lookups, and so may be stored in quantized blocks."""
        return not (self.is_elementwise or self.on_disk)

    @property
    def name(self) -> str:
        return tensor_name(self.module, self.layer, is_bias=self.is_bias)


def tensor_name(module: str, layer: int | None = None, *, is_bias: bool = False) -> str:
    """Distillation folders store trained tensors under these names, so they must not change."""
    name = module if layer is None else f"{layer}.{module}"
    return f"{name}_bias" if is_bias else name


def float_spec(module: str, shape: TensorShape, split: TensorSplit | None = None) -> TensorSpec:
    """Declares a small tensor that no matmul reads, such as a norm's weight."""
    return TensorSpec(module, shape, split or Replicated(), "float", False, is_elementwise=True)


def linear_specs(
    module: str,
    outputs: int,
    inputs: int,
    split: TensorSplit,
    *,
    has_bias: bool,
    narrowest: Precision = "int4",
) -> Iterator[TensorSpec]:
    """Declares a linear layer, whose matrix can be trained."""
    yield TensorSpec(module, (outputs, inputs), split, narrowest, trainable=True)
    if has_bias:
        # With split inputs, each rank adds the whole bias after the ranks have summed.
        bias = float_spec(module, (outputs,), split if split.axis == 0 else None)
        yield replace(bias, is_bias=True)
