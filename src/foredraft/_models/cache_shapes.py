"""What a layer keeps of earlier tokens. Each back end decides how to store it."""

from typing import NamedTuple


class KvShape(NamedTuple):
    """Keys and values, for each token."""

    kv_heads: int
    head_dim: int
    window: int | None = None  # Tokens before the latest `window` are never read again.


class ConvolutionShape(NamedTuple):
    """A causal convolution. Its state is the inputs of the last `taps - 1` tokens."""

    channels: int
    taps: int


class DeltaShape(NamedTuple):
    """A gated delta rule. Its state is a [key_dim, value_dim] matrix for each value head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    # Value head j reads key head j % key_heads if this is set, as in GGUF files. Otherwise
    # consecutive value heads share a key head.
    cyclic_heads: bool = False


RecurrentShape = ConvolutionShape | DeltaShape
