"""Runs single kernels and single passes."""

import numpy as np

from foredraft import _native
from foredraft._core.records import Segment
from foredraft._native import Format

# On instruction sets with 16-bit sums, these formats limit the magnitudes of the inputs that share
# a sum. Each has that limit, and a shape of a block in which axes 1 and 3 run over those inputs.
_INTERLEAVED, _WHOLE, _HALVES = (1, 4, 4, 2), (1, 8, 2, 2), (2, 4, 2, 2)
_SUM_LIMITS = (
    dict.fromkeys(["int8", "iq4_nl", "iq4_xs", "iq3_xxs", "iq3_s"], (251, _INTERLEAVED))
    | dict.fromkeys(["q5_1", "q5_k"], (1049, _WHOLE))
    | dict.fromkeys(["iq2_xxs", "iq2_xs", "iq2_s", "iq1_s", "iq1_m"], (758, _HALVES))
)


def matrix(device, values, packed):
    result = _native.Matrix(packed, *values.shape)
    result.fill(device, 0, Format.f32, values.astype(np.float32).reshape(-1).view(np.uint8))
    return result


def blockwise_int8(values, limit=None, shape=None):
    rows, width = values.shape
    blocks = np.pad(values, [(0, 0), (0, -width % 32)]).reshape(rows, -1, 32)
    amax = np.abs(blocks).max(axis=2)
    if limit:
        groups = blocks.reshape(rows, -1, *shape)
        sums = np.abs(groups).sum(axis=3).sum(axis=4).max(axis=(2, 3))
        amax = np.maximum(amax, sums * np.float32(127 / limit))
        if shape == _INTERLEAVED:  # With weights of a whole byte, a pair's sum could saturate.
            amax = np.maximum(amax, np.abs(groups.sum(axis=5)).max(axis=(2, 3, 4)))
    amax = amax[..., None]
    return (np.rint(blocks * (127 / amax)) * amax / 127).reshape(rows, -1)[:, :width]


def rounded_inputs(values, isa, packed):
    """Rounds as the kernels round a quantized matmul's inputs."""
    limits = _SUM_LIMITS.get(packed.name, ()) if isa in ("avx2", "avx512_bw") else ()
    return blockwise_int8(values, *limits)


def hard_inputs(width):
    """Returns 500 rows, from lone spikes to flat blocks, and their signs."""
    rng, shape = np.random.default_rng(2), (500, width)
    sizes = rng.random(shape) ** rng.choice([0, 0.1, 1, 8], (500, 1))
    sizes *= (rng.random(shape) < rng.choice([0.1, 0.5, 1], (500, 1))) | (
        np.arange(width) % 32 == 0
    )
    signs = np.where(rng.random(shape) < rng.choice([0, 0.5, 1], (500, 1)), -1, 1)
    return (sizes * signs).astype(np.float32), signs


def read_out(device, table, weights=None):
    """Every row of `table`, times `weights` if there are any."""
    program = _native.Program(device)
    out = program.add_buffer(table.inputs)
    program.embed(table, False, out)
    if weights:
        rows, out = out, program.add_buffer(weights.outputs)
        program.linear(rows, [weights], None, [out])
    program.run([Segment([0] * 64, 0, list(range(table.outputs)), [], 0)])
    return program.take(out)


def relative_error(values, expected):
    return np.linalg.norm(values - expected) / np.linalg.norm(expected)
