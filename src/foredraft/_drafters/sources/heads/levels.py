"""One level of a block head's draft, and the pair scores that adapt it to each parent."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from foredraft._checkpoint import encodings
from foredraft._checkpoint.tensors import StoredTensor
from foredraft._core.records import TopK
from foredraft._models.heads.dflash import DFlashConfig


class PairTables:
    """The tables that `PairScores` describes. A round reads few rows, so they stay on the host."""

    def __init__(self, config: DFlashConfig, tensors: Mapping[str, StoredTensor]) -> None:
        assert config.pair_scores
        self.top_k = config.pair_scores.top_k
        self.predecessors = _read_halves(tensors["predecessors"])
        self._successors = _read_halves(tensors["successors"])
        self._rows = np.arange(config.vocabulary)  # Each token's row of the successors.
        if config.mapped_vocabulary:
            tokens = tensors["output_tokens"].read_floats().astype(int)
            self._rows[tokens] = np.arange(len(tokens))

    def successors(self, tokens: list[int]) -> NDArray[np.float32]:
        return self._successors[self._rows[tokens]].astype(np.float32)


class Level:
    def __init__(
        self, top_k: TopK, pairs: PairTables | None, gate: NDArray[np.float32] | None
    ) -> None:
        self._top_k = top_k
        self._pairs = pairs
        self._gate = gate

    def after(self, parent: int) -> TopK:
        tokens, scores, _ = self._top_k
        if not (self._pairs and tokens):
            return self._top_k
        adjusted = np.array(scores) + self._successors @ self._pairs.predecessors[parent]
        if not np.isfinite(adjusted).all():
            return TopK([], [], 0)
        order = np.argsort(-adjusted, kind="stable")
        return TopK(np.array(tokens)[order].tolist(), adjusted[order].tolist(), len(tokens))

    @cached_property
    def _successors(self) -> NDArray[np.float32]:
        assert self._pairs
        rows = self._pairs.successors(self._top_k.tokens)
        return rows if self._gate is None else rows * self._gate


def _read_halves(table: StoredTensor) -> NDArray[np.float16]:
    chunks = (encodings.to_floats(table.dtype, chunk) for chunk in table.chunks())
    return np.concatenate([chunk.astype(np.float16) for chunk in chunks]).reshape(table.shape)
