"""How much memory a model needs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from foredraft._core.cache_groups import PAGE_SIZE, TOKENS_PER_STATE, CacheGroups
from foredraft._models.cache_shapes import ConvolutionShape
from foredraft._models.config import LayerConfig, ModelConfig
from foredraft._models.heads.base import HeadConfig

CUDA_CONTEXT_BYTES = 640 << 20  # An estimate for each process on a GPU, with its libraries' code.
STREAM_ROWS = 8  # Attention and the residual stream hold about this many rows of the hidden size.


@dataclass(frozen=True)
class GroupBytes:
    """The bytes of one item in each of the CacheGroups."""

    window: int | None = None  # The sliding window's length, in tokens.
    window_token: int = 0
    state: int = 0
    log_row: int = 0


@dataclass(frozen=True)
class Footprint:
    """The memory that a model, or one shard of it, needs on one device."""

    name: str
    weight_bytes: int
    bytes_per_token: int  # The KV cache's bytes for one token, in the layers without a window.
    device: str = "cpu"
    working_bytes: int = 0  # For a prefill chunk's activations, without which it cannot run.
    # The rest is needed only under load.
    bytes_per_row: int = 0  # For a row of logits and its activations.
    bytes_per_key: int = 0  # For attention's scores, for each token of the longest sequence.
    sampler_bytes: int = 0  # For the sampler's temporary arrays.
    graph_bytes: int = 0  # For the memory pool of CUDA graphs.
    host_bytes: int = 0  # For the libraries that drive a GPU.
    group_bytes: GroupBytes = field(default_factory=GroupBytes)
    pageable_bytes: int = 0  # The part of weight_bytes that can stay on disk until it is read.
    can_quantize: bool = True  # Whether its back end has the option quantize on this device.

    def cache_bytes(self, tokens: int) -> int:
        """The size of the whole cache of a model that was loaded with `cache_tokens=tokens`."""
        sizes = self.group_bytes
        groups = CacheGroups.sized(tokens, sizes.window, is_recurrent=sizes.state > 0)
        return (
            tokens * self.bytes_per_token
            + groups.window_pages * PAGE_SIZE * sizes.window_token
            + groups.state_slots * sizes.state
            + groups.log_rows * sizes.log_row
        )

    @property
    def bytes_per_idle_token(self) -> int:
        """The most that the prefix cache holds for each of its tokens, in all the groups."""
        sizes = self.group_bytes
        return self.bytes_per_token + sizes.window_token + -(-sizes.state // TOKENS_PER_STATE)


def feature_size(config: ModelConfig) -> int:
    """The numbers that a head has the target store for each token. It is 0 for a model."""
    return config.feature_size if isinstance(config, HeadConfig) else 0


def drafting_bytes(config: ModelConfig, sizes: Mapping[str, int]) -> int:
    """What a draft needs beside its loaded tensors, whose bytes are `sizes`.

    That is a copy of the trimmed vocabulary's rows, and a head's tables of pair scores.
    """
    size, total = config.trimmed_vocabulary or 0, 0
    for name, spec in config.tensors.items():
        if spec.module == config.output_table:
            total += sizes[name] * size // config.vocabulary
        elif spec.on_disk and isinstance(config, HeadConfig):
            total += 2 * math.prod(spec.shape)
    if isinstance(config, HeadConfig) and config.target_output:
        total += 2 * size * config.hidden_size  # The target's table seldom has wider numbers.
    return total


def activation_bytes(config: ModelConfig) -> int:
    """Estimates one row's activations as floats.

    The layers take turns with the same buffers, but only where their widths are equal. So each
    size of head has its own STREAM_ROWS.
    """
    layers = [_layer_floats(layer, config.hidden_size) for layer in config.layer_configs]
    floats = sum(sum(set(use)) for use in zip(*layers, strict=True))
    head_dims = {shape.head_dim for shape in config.kv_shapes.values()}
    floats += STREAM_ROWS * config.hidden_size * max(1, len(head_dims))
    if config.layer_inputs:  # The table's rows, the projection, their sum, and that sum scaled.
        floats += 4 * config.layers * config.layer_inputs.size
    return 4 * floats


class _LayerFloats(NamedTuple):
    dense: int
    experts: int
    recurrent: int


def _layer_floats(layer: LayerConfig, hidden_size: int) -> _LayerFloats:
    widest = experts = recurrent = 0
    for spec in layer.tensors(hidden_size):
        if spec.top_k:  # Each chosen expert has two rows of the hidden size, and two of its own.
            experts = 2 * spec.top_k * sum(spec.shape[1:])
        elif spec.is_matrix:
            widest = max(widest, *spec.shape)
    for shape in layer.mixer.recurrences.values():
        if isinstance(shape, ConvolutionShape):  # Its input, its output, and that output activated.
            recurrent += 3 * shape.channels
        else:  # The delta rule's output, its norm, and the gate.
            recurrent += 3 * shape.value_heads * shape.value_dim
    # A gated MLP holds three of the widest rows, and a matmul a copy of its input.
    return _LayerFloats(4 * widest, experts, recurrent)
