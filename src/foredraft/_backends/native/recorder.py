"""Records the transformer's operations as a native program, which then runs without Python."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from foredraft import _native
from foredraft._backends.native.weights import Weights


@dataclass(frozen=True, eq=False)
class Value:
    buffer: int
    width: int


class Recorder:
    """Implements Ops. A buffer is reused once the transformer has let go of its value."""

    def __init__(self, program: _native.Program, weights: Weights, cache: _native.Cache) -> None:
        self._program = program
        self._weights = weights
        self._cache = cache
        self._spare: defaultdict[int, list[int]] = defaultdict(list)

    def embed(self, table: str) -> Value:
        matrix = self._weights.matrices[table]
        out = self._value(matrix.inputs)
        self._program.embed(matrix, out.buffer)
        return out

    def norm(self, x: Value, weight: str, epsilon: float) -> Value:
        out = self._value(x.width)
        self._program.norm(x.buffer, self._weights.vectors[weight], epsilon, out.buffer)
        return out

    def linear(self, x: Value, *weights: str, residual: Value | None = None) -> list[Value]:
        added = residual.buffer if residual else None
        outs: list[Value] = []
        for _, group in groupby(map(self._weights.matrices.__getitem__, weights), _format_of):
            matrices = list(group)
            values = [self._value(matrix.outputs) for matrix in matrices]
            self._program.linear(x.buffer, matrices, added, [value.buffer for value in values])
            outs += values
        return outs

    def angles(self, frequencies: Sequence[float]) -> Value:
        out = self._value(2 * len(frequencies))
        self._program.angles(frequencies, out.buffer)
        return out

    def rotary(self, x: Value, angles: Value) -> Value:
        out = self._value(x.width)
        self._program.rotary(x.buffer, angles.buffer, out.buffer)
        return out

    def attention(self, q: Value, k: Value, v: Value, layer: int, scale: float) -> Value:
        out = self._value(q.width)
        self._program.attention(q.buffer, k.buffer, v.buffer, self._cache, layer, scale, out.buffer)
        return out

    def swiglu(self, gate: Value, up: Value) -> Value:
        out = self._value(gate.width)
        self._program.swiglu(gate.buffer, up.buffer, out.buffer)
        return out

    def keep_wanted(self, x: Value) -> Value:
        out = self._value(x.width)
        self._program.keep_wanted(x.buffer, out.buffer)
        return out

    def _value(self, width: int) -> Value:
        spare = self._spare[width]
        value = Value(spare.pop() if spare else self._program.add_buffer(width), width)
        weakref.finalize(value, spare.append, value.buffer)
        return value


def _format_of(matrix: _native.Matrix) -> _native.Format:
    return matrix.format
