"""Runs single kernels."""

from foredraft import _native


def read_out(device, table, weights=None):
    """Every row of `table`, times `weights` if there are any."""
    program = _native.Program(device)
    out = program.add_buffer(table.inputs)
    program.embed(table, out)
    if weights:
        rows, out = out, program.add_buffer(weights.outputs)
        program.linear(rows, [weights], None, [out])
    return program.run([([0] * 64, 0, list(range(table.outputs)), [], 0)], out)
