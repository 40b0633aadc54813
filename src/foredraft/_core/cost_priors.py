"""What passes cost on a typical CPU and on a typical GPU, before any has been timed.

All times are in units of a one-row pass. The terms are those of the formula in costs.py.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True, eq=False)
class CostPrior:
    """A normal distribution over the coefficients w0, w1, w2, and then v_k for each knee."""

    knees: NDArray[np.int64]
    mean: NDArray[np.float64]
    covariance: NDArray[np.float64]

    @classmethod
    def of(
        cls, key: float, pair: float, knees: Mapping[int, float], spread: ArrayLike, slow_row: float
    ) -> "CostPrior":
        """`knees` gives each knee's v_k, and `spread` the standard deviation of each.

        A processor differs from the prior in each coefficient alone, and along two shared
        directions. The first is a processor so slow that no row overlaps the wait for memory, and
        each costs `slow_row` more. The second is one on which all rows are cheaper: it makes cheap
        rows so far count as evidence about larger drafts.
        """
        mean = np.array([1, key, pair, *knees.values()])
        deviation = np.array([0.5, 2 * key, 2 * pair, *np.broadcast_to(spread, len(knees))])
        toward_slow = np.array([-0.4, 0, 0, slow_row, *[0] * (len(knees) - 1)])
        toward_fast = np.array([0, 0, 0, *-mean[3:]])
        covariance = (
            np.diag(deviation**2)
            + np.outer(toward_slow, toward_slow)
            + np.outer(toward_fast, toward_fast)
        )
        return cls(np.array(list(knees)), mean, covariance)


# Any small number of rows can be the last that is free.
_CPU_KNEES = {
    1: 0.008,
    2: 0.006,
    3: 0.004,
    4: 0.013,
    5: 0.01,
    6: 0.025,
    8: 0.03,
    12: 0.02,
    16: 0.006,
    24: 0.005,
    32: 0.003,
    48: 0.0005,
    64: 0.0005,
}
CPU_PRIOR = CostPrior.of(key=1e-4, pair=1e-5, knees=_CPU_KNEES, spread=0.03, slow_row=0.14)

# These come from a roofline, and were not measured. A model with P weights of b bytes, on a card
# with B bytes/s and F FLOP/s, reads its weights in P b / B seconds and computes a row in 2 P / F.
# Rows are nearly free up to the ridge point, where those are equal: b F / 2 B rows. Cards reach an
# F / B of 100 to 250, so the ridge is at 100 to 250 rows in bf16, and at a quarter of that in int4.
# Past it, a row adds about 1 / 128 of a pass, which is the sum of the v_k. Before it, a row costs
# only its sampling and the host's work, some 10 us in a pass of 10 ms.
#
# An 8B model in bf16 has 16 GB of weights and 128 KB of KV cache for each token, so a key costs
# 8e-6. A pair takes 0.5 MFLOP where a row takes 16 GFLOP. At half a matmul's efficiency it costs
# 2 * 0.5e6 / 16e9 / 128 = 5e-7.
#
# Passes are padded to the sizes of the CUDA graphs, so the knees up to 512 are among those sizes.
# The later ones let prefill chunks have a slope of their own, apart from that of drafts.
_GPU_KNEES = {
    1: 0.001,
    8: 0.0002,
    16: 0.0003,
    32: 0.0007,
    48: 0.0005,
    64: 0.0015,
    96: 0.001,
    128: 0.0012,
    192: 0.0007,
    256: 0.0005,
    512: 0.0001,
    1024: 0.00005,
    2048: 0.00005,
}
# If the ridge were at knee k, v_k would be 1 / k. A poor kernel can bring it down to a few rows.
_GPU_SPREAD = [0.4 / max(knee, 8) for knee in _GPU_KNEES]
GPU_PRIOR = CostPrior.of(key=8e-6, pair=5e-7, knees=_GPU_KNEES, spread=_GPU_SPREAD, slow_row=0.02)
