"""How much memory a model needs."""

from dataclasses import dataclass, field

from foredraft._core.cache_groups import PAGE_SIZE, CacheGroups
from foredraft._models.config import ModelConfig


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
    host_bytes: int = 0  # For the libraries that drive a GPU.
    group_bytes: GroupBytes = field(default_factory=GroupBytes)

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


def activation_bytes(config: ModelConfig) -> int:
    """Estimates one row's activations as floats. The layers take turns with the same buffers.

    A gated MLP holds three of the widest rows, and a matmul a copy of its input. Attention and the
    residual stream hold about eight of the hidden size.
    """
    layer_tensors = [spec for spec in config.tensors.values() if spec.layer is not None]
    widest = max(max(spec.shape) for spec in layer_tensors)
    return 4 * (4 * widest + 8 * config.hidden_size)
