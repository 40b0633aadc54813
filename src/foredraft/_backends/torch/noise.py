"""The Gumbel noise that the target and its draft share, as PyTorch operations.

The noise is a function of (seed, position, token), through SplitMix64. It must match csrc/noise.h,
so that a native draft and a torch target still choose the same tokens.
"""

import torch
from torch import Tensor

STRIDE = 0x9E3779B97F4A7C15
MIX_STEPS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)  # (shift, factor)
LAST_SHIFT = 31


def noise_key(seed: int, position: int) -> int:
    """The key from which every token's noise at one position is derived, as a signed int64."""
    return _as_int64(_random_bits(_random_bits(seed, 0), position))


def gumbel(keys: Tensor, tokens: Tensor) -> Tensor:
    """-log(-log(1 - u)), for a uniform u that is hashed from each key and token. They broadcast.

    The native sampler uses float64, but float32 is enough. The large noise that decides a sample
    comes from u near zero, where float32 is precise.
    """
    bits = keys + (tokens + 1) * _as_int64(STRIDE)
    for shift, factor in MIX_STEPS:
        bits.bitwise_xor_(_logical_shift_right(bits, shift)).mul_(_as_int64(factor))
    bits.bitwise_xor_(_logical_shift_right(bits, LAST_SHIFT))
    uniform = _logical_shift_right(bits, 12).float().add_(0.5).mul_(2.0**-52)
    below_one = uniform.clamp_(max=1 - torch.finfo(torch.float32).eps / 2)
    return below_one.neg_().log1p_().neg_().log_().neg_()


def _random_bits(key: int, counter: int) -> int:
    bits = (key + (counter + 1) * STRIDE) % 2**64
    for shift, factor in MIX_STEPS:
        bits = (bits ^ bits >> shift) * factor % 2**64
    return bits ^ bits >> LAST_SHIFT


def _logical_shift_right(bits: Tensor, shift: int) -> Tensor:
    """PyTorch's shift of an int64 copies the sign bit, so the copies are masked off."""
    return (bits >> shift).bitwise_and_((1 << 64 - shift) - 1)


def _as_int64(bits: int) -> int:
    return bits - 2**64 if bits >= 2**63 else bits
