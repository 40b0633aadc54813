"""Gemma 4's assistant."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from foredraft._models.draft_ops import Clusters, DraftOps
from foredraft._models.heads.base import HeadConfig, HeadOutput, matrix_specs
from foredraft._models.layer_ops import ForwardPass, LayerOps
from foredraft._models.ops import Ops, TensorT
from foredraft._models.tensor_spec import TensorSpec
from foredraft._models.transformer import run_layer


@dataclass(frozen=True, kw_only=True)
class AssistantConfig(HeadConfig):
    """With e as the target's embedding of the newest token, and h as the state before it:

        y = final_norm(layers(pre_projection [e, h]))

    y gives the logits, and post_projection y is the next h. Each layer's `kv_source` is a layer of
    the target. A row stands at the target's last entry, so it sees just what that entry saw. Its
    position is one later, whatever its depth in the draft.
    """

    title = "assistant"
    kind = "shared"

    # With centroids, the output table is [centroid, token, hidden_size], and `mapped_vocabulary`
    # is the whole vocabulary. A row scores only the tokens of its best centroids.
    centroids: int = 0
    centroid_top_k: int = 0

    def forward(
        self, ops: DraftOps[TensorT], target: DraftOps[TensorT], features: TensorT | None
    ) -> HeadOutput[TensorT]:
        assert features is not None
        outer, forward_pass = self._outer(ops), self._new_pass(ops, rope_offset=1)
        [x] = outer.linear(ops.concat([self._embed(ops, target), features]), "pre_projection")
        for index, config in enumerate(self.layer_configs):
            layer = _SharedCacheLayer(forward_pass, index, target)
            x = run_layer(layer, config, x)
            if config.output_scale:
                x = ops.scale_by(x, layer.name("output_scale"))
        x = outer.norm(x, "final_norm", self.final_norm)
        clusters = Clusters("centroids", self.centroid_top_k) if self.centroids else None
        logits = self._logits(ops, target, x, clusters=clusters)
        return HeadOutput([logits], *outer.linear(x, "post_projection"))

    def _declare_tensors(self) -> Iterator[TensorSpec]:
        size, count = self.hidden_size, self.centroids
        yield from matrix_specs("pre_projection", size, 2 * self.target_hidden_size)
        yield from self._layer_tensors()
        yield from matrix_specs("post_projection", self.target_hidden_size, size)
        if count:
            yield from matrix_specs("centroids", count, size)
        for spec in self._output_tensors():
            if count and spec.module == "output":
                spec = replace(spec, shape=(count, self.vocabulary // count, size))
            yield spec


class _SharedCacheLayer(LayerOps[TensorT]):
    def __init__(
        self, forward_pass: ForwardPass[TensorT], layer: int, target: Ops[TensorT]
    ) -> None:
        super().__init__(forward_pass, layer)
        self._target: Ops[TensorT] = target

    def attention(self, q: TensorT, source: int | None, scale: float, sinks: str | None) -> TensorT:
        assert source is not None
        return self._target.attention(q, source, scale)
