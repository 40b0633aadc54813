"""Runs single kernels and single passes."""

import numpy as np

from foredraft import _native
from foredraft._core.records import Segment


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
