"""The Gumbel noise that the target and its draft share, for a few tokens at a time.

It must match csrc/noise.h. A draft source whose candidates are not a row of logits uses it to rank
them as the target will.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_STRIDE = 0x9E3779B97F4A7C15
_MIX_STEPS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)  # (shift, factor)
_LAST_SHIFT = 31


def gumbel_noise(seed: int, position: int, tokens: Sequence[int]) -> NDArray[np.float64]:
    """The noise that is added to each of these tokens when the one at `position` is sampled."""
    key = _random_bits(_random_bits(seed, 0), position)
    bits = np.array(tokens, np.uint64) * np.uint64(_STRIDE) + np.uint64((key + _STRIDE) % 2**64)
    for shift, factor in _MIX_STEPS:
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(_LAST_SHIFT)
    uniform = ((bits >> np.uint64(12)) + 0.5) * 2.0**-52
    noise: NDArray[np.float64] = -np.log(-np.log1p(-uniform))
    return noise


def _random_bits(key: int, counter: int) -> int:
    """Output number `counter` of SplitMix64 seeded with `key`."""
    bits = (key + (counter + 1) * _STRIDE) % 2**64
    for shift, factor in _MIX_STEPS:
        bits = (bits ^ bits >> shift) * factor % 2**64
    return bits ^ bits >> _LAST_SHIFT
