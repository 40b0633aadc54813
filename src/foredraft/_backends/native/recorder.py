"""Records the transformer's operations as a native program, which then runs without Python."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from foredraft import _native
from foredraft._backends.native.cache import NativeCache
from foredraft._backends.native.weights import NativeWeights
from foredraft._checkpoint.disk_table import DiskTable
from foredraft._models.cache_shapes import ConvolutionShape, DeltaShape
from foredraft._models.config import ModelConfig
from foredraft._models.draft_ops import Clusters
from foredraft._models.ops import Activation, ExpertWeights


@dataclass(frozen=True, eq=False)
class Value:
    """Stands for activations that will be in one of the program's buffers when it runs."""

    buffer: int
    width: int


class TrimmedTable(NamedTuple):
    whole: _native.Matrix
    copied: _native.SparseOutput

    def swap(self, device: _native.Device, places: Sequence[int], tokens: Sequence[int]) -> None:
        self.copied.assign(device, self.whole, places, tokens)


class Recorder:
    """Implements DraftOps by appending each operation to a program, without computing anything."""

    def __init__(
        self,
        program: _native.Program,
        device: _native.Device,
        config: ModelConfig,
        weights: NativeWeights,
        cache: NativeCache,
    ) -> None:
        self._program = program
        self._device = device
        self._weights = weights
        self._cache = cache
        self._free_buffers: defaultdict[int, list[int]] = defaultdict(list)
        self._config = config
        self.disk_table: DiskTable | None = None  # Each run must be given its tokens' rows of this.
        self.trimmed: list[TrimmedTable] = []

    def given_rows(self, width: int) -> Value:
        """Stands for the array that each run is given. A program has only one."""
        out = self._new_value(width)
        self._program.given_rows(out.buffer)
        return out

    def embed(self, table: str, *, by_position: bool = False) -> Value:
        if disk_table := self._weights.disk_tables.get(table):
            assert self.disk_table is None, "a run is given only one table's rows"
            self.disk_table = disk_table
            return self.given_rows(self._config.tensors[table].shape[1])
        matrix = self._weights.matrices[table]
        out = self._new_value(matrix.inputs)
        self._program.embed(matrix, by_position, out.buffer)
        return out

    def norm(self, x: Value, weight: str, epsilon: float, *, layer_norm: bool) -> Value:
        out = self._new_value(x.width)
        self._program.norm(x.buffer, self._floats(weight), epsilon, layer_norm, out.buffer)
        return out

    def fixed_norm(self, x: Value, size: int, epsilon: float, gain: float) -> Value:
        out = self._new_value(x.width)
        self._program.norm(x.buffer, [gain] * size, epsilon, False, out.buffer)
        return out

    def scale(self, x: Value, factor: float) -> Value:
        out = self._new_value(x.width)
        self._program.affine(x.buffer, factor, [0.0] * x.width, out.buffer)
        return out

    def scale_by(self, x: Value, weight: str) -> Value:
        return self.scale(x, *self._floats(weight))

    def add_bias(self, x: Value, bias: str) -> Value:
        out = self._new_value(x.width)
        self._program.affine(x.buffer, 1, self._floats(bias), out.buffer)
        return out

    def add(self, x: Value, other: Value) -> Value:
        out = self._new_value(x.width)
        self._program.add(x.buffer, other.buffer, out.buffer)
        return out

    def multiply(self, x: Value, other: Value) -> Value:
        out = self._new_value(x.width)
        self._program.multiply(x.buffer, other.buffer, out.buffer)
        return out

    def soft_cap(self, x: Value, cap: float) -> Value:
        out = self._new_value(x.width)
        self._program.soft_cap(x.buffer, cap, out.buffer)
        return out

    def columns(self, x: Value, span: range) -> Value:
        out = self._new_value(len(span))
        self._program.columns(x.buffer, span.start, out.buffer)
        return out

    def linear(self, x: Value, *weights: str, residual: Value | None = None) -> list[Value]:
        residual_buffer = residual.buffer if residual else None
        outs: list[Value] = []
        all_matrices = [self._weights.matrices[name] for name in weights]
        # Matrices of one format share an operation, which converts x for all of them at once.
        for _, group in groupby(all_matrices, lambda matrix: matrix.format):
            matrices = list(group)
            values = [self._new_value(matrix.outputs) for matrix in matrices]
            self._program.linear(
                x.buffer, matrices, residual_buffer, [value.buffer for value in values]
            )
            outs += values
        return outs

    def position_factors(self, slope: float, period: int) -> Value:
        out = self._new_value(1)
        self._program.position_factors(slope, period, out.buffer)
        return out

    def rope_cos_sin(self, frequencies: Sequence[float], offset: int = 0) -> Value:
        out = self._new_value(2 * len(frequencies))
        self._program.rope_cos_sin(frequencies, offset, out.buffer)
        return out

    def rotary(self, x: Value, angles: Value, head_dim: int) -> Value:
        out = self._new_value(x.width)
        self._program.rotary(x.buffer, angles.buffer, head_dim, out.buffer)
        return out

    def write_kv(self, k: Value, v: Value, layer: int) -> None:
        self._program.write_kv(k.buffer, v.buffer, *self._cache.kv_layers[layer])

    def attention(
        self,
        q: Value,
        layer: int,
        scale: float,
        sinks: str | None = None,
        *,
        logit_rows_only: bool = False,
    ) -> Value:
        out, (cache, index) = self._new_value(q.width), self._cache.kv_layers[layer]
        self._program.attention(
            q.buffer, cache, index, scale, self._floats(sinks), logit_rows_only, True, out.buffer
        )
        return out

    def convolve(self, x: Value, weight: str) -> Value:
        out, shape = self._new_value(x.width), self._config.recurrences[weight]
        assert isinstance(shape, ConvolutionShape)
        offset = self._cache.state_offsets[weight]
        self._program.convolve(
            x.buffer, _native.ConvolutionShape(*shape), self._floats(weight), offset, out.buffer
        )
        return out

    def delta_rule(
        self, q: Value, k: Value, v: Value, decay: Value, beta: Value, rate: str
    ) -> Value:
        out, shape = self._new_value(v.width), self._config.recurrences[rate]
        assert isinstance(shape, DeltaShape)
        inputs = q.buffer, k.buffer, v.buffer, decay.buffer, beta.buffer
        offset = self._cache.state_offsets[rate]
        self._program.delta_rule(
            *inputs, _native.DeltaShape(*shape), self._floats(rate), offset, out.buffer
        )
        return out

    def experts(
        self,
        x: Value,
        router_logits: Value,
        weights: ExpertWeights,
        activation: Activation,
        top_k: int,
        *,
        renormalize: bool,
    ) -> Value:
        gate, up, down = (self._weights.matrices[name] for name in weights[:3])
        gate_bias, up_bias, down_bias = map(self._floats, weights.biases or (None, None, None))
        packed = _native.ExpertWeights(
            gate, up, down, gate_bias, up_bias, down_bias, self._floats(weights.scales)
        )
        out, kind = self._new_value(x.width), _native.Activation[activation]
        self._program.experts(
            x.buffer, router_logits.buffer, packed, kind, top_k, renormalize, out.buffer
        )
        return out

    def activate(self, kind: Activation, x: Value, up: Value | None = None) -> Value:
        out = self._new_value(x.width)
        up_buffer = up.buffer if up else None
        self._program.activate(_native.Activation[kind], x.buffer, up_buffer, out.buffer)
        return out

    def keep_logit_rows(self, x: Value) -> Value:
        out = self._new_value(x.width)
        self._program.keep_logit_rows(x.buffer, out.buffer)
        return out

    def concat(self, parts: Sequence[Value]) -> Value:
        out = self._new_value(sum(part.width for part in parts))
        self._program.concat([part.buffer for part in parts], out.buffer)
        return out

    def block_attention(self, q: Value, layer: int, scale: float) -> Value:
        out, (cache, index) = self._new_value(q.width), self._cache.kv_layers[layer]
        self._program.attention(q.buffer, cache, index, scale, [], False, False, out.buffer)
        return out

    def block_convolve(self, x: Value, weight: str, deltas: Value) -> Value:
        out = self._new_value(x.width)
        self._program.block_convolve(x.buffer, self._floats(weight), deltas.buffer, out.buffer)
        return out

    def mapped_logits(
        self,
        x: Value,
        table: str,
        tokens: str,
        vocabulary: int,
        clusters: Clusters | None,
        cap: float | None,
    ) -> Value:
        ids = self._weights.vectors[tokens].astype(int).tolist()
        sparse = _native.SparseOutput(self._weights.matrices[table], ids, vocabulary)
        scores, top_k = None, 1
        if clusters:
            [scores], top_k = self.linear(x, clusters.centroids), clusters.top_k
        out, scores_buffer = self._new_value(vocabulary), scores.buffer if scores else None
        self._program.sparse_linear(x.buffer, sparse, scores_buffer, top_k, cap, out.buffer)
        return out

    def trimmed_logits(self, x: Value, table: str, size: int, cap: float | None) -> Value:
        whole, ids = self._weights.matrices[table], list(range(size))
        rows = _native.Matrix(whole.format, size, whole.inputs)
        trimmed = TrimmedTable(whole, _native.SparseOutput(rows, ids, whole.outputs))
        trimmed.swap(self._device, ids, ids)
        self.trimmed.append(trimmed)
        out = self._new_value(whole.outputs)
        self._program.sparse_linear(x.buffer, trimmed.copied, None, 1, cap, out.buffer)
        return out

    def _floats(self, name: str | None) -> list[float]:
        return self._weights.vectors[name].tolist() if name else []

    def _new_value(self, width: int) -> Value:
        """Allocates an operation's output.

        Once a Value has been garbage collected, no later operation can read it. Its buffer is then
        reused, so all layers share a few buffers.
        """
        free = self._free_buffers[width]
        value = Value(free.pop() if free else self._program.add_buffer(width), width)
        weakref.finalize(value, free.append, value.buffer)
        return value
