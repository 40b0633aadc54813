"""Qwen's multi-token prediction (MTP) head."""

from collections.abc import Iterator
from dataclasses import dataclass

from foredraft._models.draft_ops import DraftOps
from foredraft._models.heads.base import HeadConfig, HeadOutput, matrix_specs
from foredraft._models.layer_ops import LayerOps
from foredraft._models.ops import TensorT
from foredraft._models.tensor_spec import TensorSpec
from foredraft._models.transformer import run_layer


@dataclass(frozen=True, kw_only=True)
class MtpConfig(HeadConfig):
    """A row pairs the final state h at t with the embedding e of token t + 1, and predicts t + 2:

    h' = final_norm(layer(fc [embedding_norm(e), feature_norm(h)]))
    """

    title = "MTP head"
    kind = "cached"

    def forward(
        self, ops: DraftOps[TensorT], target: DraftOps[TensorT], features: TensorT | None
    ) -> HeadOutput[TensorT]:
        assert features is not None
        outer, [config] = self._outer(ops), self.layer_configs
        embedded = outer.norm(self._embed(ops, target), "embedding_norm", self.final_norm)
        joined = ops.concat([embedded, outer.norm(features, "feature_norm", self.final_norm)])
        [x] = outer.linear(joined, "fc")
        x = run_layer(LayerOps(self._new_pass(ops), 0), config, x, drops_rows=True)
        x = outer.norm(x, "final_norm", self.final_norm)
        return HeadOutput([self._logits(ops, target, x)], x)

    def _declare_tensors(self) -> Iterator[TensorSpec]:
        yield from self._embedding_tensors()
        yield from self.final_norm.tensors("embedding_norm", self.hidden_size)
        yield from self.final_norm.tensors("feature_norm", self.hidden_size)
        yield from matrix_specs("fc", self.hidden_size, 2 * self.hidden_size)
        yield from self._layer_tensors()
        yield from self._output_tensors()
