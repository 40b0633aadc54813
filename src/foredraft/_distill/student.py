"""The draft model in training: the engine's forward pass, over operations with gradients."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from foredraft._backends.torch.arithmetic import Arithmetic
from foredraft._backends.torch.recurrences import Recurrence
from foredraft._backends.torch.shard import stays_float32
from foredraft._backends.torch.weights import read
from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._checkpoint.disk_table import DiskTable
from foredraft._models.cache_shapes import KvShape
from foredraft._models.transformer import forward

# Batches are padded to a multiple of this many rows. On a CPU, PyTorch compiles and keeps a kernel
# for each new shape, which costs time and memory.
_ROW_MULTIPLE = 32


class Student:
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.config = checkpoint.config
        self.device = device
        self.tables: dict[str, DiskTable] = {}
        self.weights: dict[str, Tensor] = {}
        for name, spec in self.config.tensors.items():
            if spec.on_disk:
                self.tables[name] = DiskTable(checkpoint.tensors[name])
            else:
                weight = read(checkpoint, name, tuple(map(range, spec.shape)), torch.float32)
                self.weights[name] = weight.to(device).requires_grad_(spec.trainable)
        self.trained = {name: each for name, each in self.weights.items() if each.requires_grad}

    def logits(self, texts: Sequence[Tensor], num_logits: Sequence[int]) -> Tensor:
        """Returns the logits of the last `num_logits` rows of each text, concatenated."""
        # One more text pads both the rows and the logit rows to a multiple.
        logit_rows = sum(num_logits)
        extra_logit_rows = -logit_rows % _ROW_MULTIPLE
        rows = sum(map(len, texts)) + extra_logit_rows
        if extra_rows := extra_logit_rows + -rows % _ROW_MULTIPLE:
            texts = [*texts, texts[0].new_zeros(extra_rows)]
            num_logits = [*num_logits, extra_logit_rows]
        ops = _TrainingOps(self, texts, num_logits)
        with self._autocast():
            return forward(ops, self.config)[:logit_rows]

    def _autocast(self) -> AbstractContextManager[None]:
        """Runs matmuls in bf16 if the hardware has instructions for that."""
        if self.device.type == "cuda":
            is_fast = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            is_fast = self.device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
        return torch.autocast(self.device.type, torch.bfloat16, enabled=is_fast)


class _TrainingOps(Arithmetic):
    """Implements Ops for whole texts, concatenated into one batch, with no KV cache."""

    def __init__(
        self, student: Student, texts: Sequence[Tensor], num_logits: Sequence[int]
    ) -> None:
        self._student = student
        self._weights = student.weights
        self._device = student.device
        self._lengths = [len(text) for text in texts]
        self._num_logits = list(num_logits)
        self._keys_and_values: dict[int, tuple[Tensor, Tensor]] = {}
        self._experts: dict[str, Sequence[Tensor]] = {}
        self._tokens = torch.cat(list(texts)).to(self._device)
        spans = zip(accumulate(self._lengths), num_logits, strict=True)
        self._logit_rows = torch.cat([self._range(end - count, end) for end, count in spans])
        positions = torch.cat([self._range(0, length) for length in self._lengths])
        super().__init__(positions, torch.float32, student.config.recurrences)

    def vector(self, name: str) -> Tensor:
        return self._weights[name]

    def constant(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values, device=self._device)

    def embed(self, table: str, *, by_position: bool = False) -> Tensor:
        if table in self._student.tables:
            values = self._student.tables[table].read(self._tokens.tolist())
            return torch.from_numpy(values).to(self._device)
        return self._weights[table][self._positions if by_position else self._tokens]

    def norm(self, x: Tensor, weight: str, epsilon: float, *, layer_norm: bool) -> Tensor:
        # A matmul's result may be bf16, and the fused kernel needs x in the type of its weight.
        return super().norm(x.float(), weight, epsilon, layer_norm=layer_norm)

    def linear(self, x: Tensor, *weights: str, residual: Tensor | None = None) -> list[Tensor]:
        if stays_float32(self._student.config, weights[0]):
            with torch.autocast(self._device.type, enabled=False):
                return self._linear(x.float(), weights, residual)
        if torch.is_autocast_enabled(self._device.type):
            x = x.bfloat16()  # Autocast would convert x again for each weight.
        return self._linear(x, weights, residual)

    def expert_linear(self, x: Tensor, expert: int, *weights: str) -> Sequence[Tensor]:
        for name in weights:
            # Indexing would make a gradient as large as all the experts for each one of them.
            if name not in self._experts:
                self._experts[name] = self._weights[name].unbind()
        return [functional.linear(x, self._experts[name][expert]) for name in weights]

    def write_kv(self, k: Tensor, v: Tensor, layer: int) -> None:
        self._keys_and_values[layer] = k, v

    def attention(
        self,
        q: Tensor,
        layer: int,
        scale: float,
        sinks: str | None = None,
        *,
        logit_rows_only: bool = False,
    ) -> Tensor:
        k, v = self._keys_and_values[layer]
        if self._device.type == "cpu":  # On a CPU, bf16 takes twice as long.
            q, k, v = q.float(), k.float(), v.float()
        queries = q.split(self._num_logits if logit_rows_only else self._lengths)
        texts = zip(queries, k.split(self._lengths), v.split(self._lengths), strict=True)
        shape, logits = self._student.config.kv_shapes[layer], self.vector(sinks) if sinks else None
        with torch.autocast("cpu", enabled=False):
            return torch.cat(
                [_attend(*text, shape, scale, logits) for text in texts if len(text[0])]
            )

    def recur(self, name: str, recurrence: Recurrence, inputs: Tensor) -> Tensor:
        with torch.autocast(self._device.type, enabled=False):
            texts = inputs.split(self._lengths)
            return torch.cat([recurrence.chain(recurrence.zero_state(), text)[0] for text in texts])

    def keep_logit_rows(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._logit_rows)

    def _linear(self, x: Tensor, weights: Sequence[str], residual: Tensor | None) -> list[Tensor]:
        outs = [functional.linear(x, self._weights[name]) for name in weights]
        return outs if residual is None else [residual + out for out in outs]

    def _range(self, start: int, end: int) -> Tensor:
        return torch.arange(start, end, device=self._device)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, shape: KvShape, scale: float, sinks: Tensor | None
) -> Tensor:
    """Attention within one text, whose last rows are those of q."""
    queries, keys = len(q), len(k)
    window, mask = shape.window or keys, None
    if queries < keys or window < keys or sinks is not None:
        mask = q.new_ones(queries, keys, dtype=torch.bool)
        mask = mask.tril(keys - queries).triu(keys - queries + 1 - window)
        if sinks is not None:  # A sink is one more key and value, both zero, with its own bias.
            k, v = (functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
            bias = torch.where(mask, 0.0, -torch.inf).expand(len(sinks), -1, -1)
            mask = torch.cat((bias, sinks[:, None, None].expand(-1, queries, 1)), 2)
    query, key, value = (x.view(1, len(x), -1, shape.head_dim).transpose(1, 2) for x in (q, k, v))
    out = functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True
    )
    return out.transpose(1, 2).reshape(queries, -1)
