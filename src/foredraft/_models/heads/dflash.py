"""DFlash (Chen et al., 2026), with the additions of DSpark and DFlash2."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from foredraft._models.attention import AttentionConfig
from foredraft._models.config import LayerConfig
from foredraft._models.draft_ops import DraftOps
from foredraft._models.heads.base import HeadConfig, HeadOutput, matrix_specs
from foredraft._models.layer_ops import ForwardPass, LayerOps
from foredraft._models.ops import TensorT
from foredraft._models.tensor_spec import Replicated, TensorSpec, float_spec


class BlockConvolution(NamedTuple):
    """DFlash2 convolves each part's normed input, and its output, along the block."""

    taps: int
    group_size: int


class PairScores(NamedTuple):
    """After the token p, the candidate c has this added to its logit:

        (predecessors[p] * gate) . successors[c]

    In DSpark's Markov head the gate is 1. In DFlash2's selector it is projected from the row's
    final state. `successors` has a row for each row of the output table.
    """

    rank: int
    top_k: int  # Only this many of a row's best tokens are candidates.
    is_gated: bool


@dataclass(frozen=True, kw_only=True)
class DFlashConfig(HeadConfig):
    """Drafts a block of tokens in one pass.

    A committed token's feature c = feature_norm(fc [taps]) never runs through the layers. Each of
    them only caches a key and a value of c. The block is the newest token and then mask tokens. Its
    row j predicts the token at its own position, or the next one if `predicts_next`.
    """

    title = "DFlash head"
    kind = "block"

    block_size: int
    mask_token: int
    predicts_next: bool = False
    causal_layers: frozenset[int] = frozenset()  # In the others, a row sees the whole block.
    convolution: BlockConvolution | None = None
    pair_scores: PairScores | None = None

    @property
    def feature_size(self) -> int:
        return self.hidden_size

    @property
    def levels(self) -> int:
        """How many tokens a block predicts. Its last rows give them."""
        return self.block_size if self.predicts_next else self.block_size - 1

    def features(self, ops: DraftOps[TensorT], tapped: Sequence[TensorT]) -> TensorT:
        outer = self._outer(ops)
        [projected] = outer.linear(ops.concat(tapped), "fc")
        return outer.norm(projected, "feature_norm", self.final_norm)

    def write_context(self, ops: DraftOps[TensorT], features: TensorT) -> None:
        forward_pass = self._new_pass(ops)
        for index, config in enumerate(self.layer_configs):
            assert isinstance(config.mixer, AttentionConfig)
            layer = LayerOps(forward_pass, index)
            config.mixer.write_kv(layer, *layer.linear(features, "key", "value"))

    def forward(
        self, ops: DraftOps[TensorT], target: DraftOps[TensorT], features: TensorT | None
    ) -> HeadOutput[TensorT]:
        forward_pass, x = self._new_pass(ops), self._embed(ops, target)
        for index, config in enumerate(self.layer_configs):
            layer: LayerOps[TensorT] = (
                LayerOps(forward_pass, index)
                if index in self.causal_layers
                else _BlockLayer(forward_pass, index, ops)
            )
            x = self._add_part(ops, layer, x, "mixer", partial(_attend, layer, config))
            mlp = partial(config.feed_forward.forward, layer, stream=x, residual=None)
            x = self._add_part(ops, layer, x, "feed_forward", mlp)
        outer = self._outer(ops)
        x = outer.norm(ops.keep_logit_rows(x), "final_norm", self.final_norm)
        is_gated = self.pair_scores and self.pair_scores.is_gated
        gate = outer.linear(x, "pair_gate")[0] if is_gated else None
        return HeadOutput([self._logits(ops, target, x)], gate)

    def _add_part(
        self,
        ops: DraftOps[TensorT],
        layer: LayerOps[TensorT],
        x: TensorT,
        part: str,
        run_part: Callable[[TensorT], TensorT],
    ) -> TensorT:
        normed = layer.norm(x, f"{part}_norm", self.final_norm)
        if not self.convolution:
            return ops.add(x, run_part(normed))
        before, after = layer.linear(normed, f"{part}_input_deltas", f"{part}_output_deltas")
        output = run_part(ops.block_convolve(normed, layer.name(f"{part}_input_kernel"), before))
        return ops.add(x, ops.block_convolve(output, layer.name(f"{part}_output_kernel"), after))

    def _declare_tensors(self) -> Iterator[TensorSpec]:
        size = self.hidden_size
        yield from matrix_specs("fc", size, len(self.tapped_layers) * self.target_hidden_size)
        yield from self.final_norm.tensors("feature_norm", size)
        yield from self._embedding_tensors()
        yield from self._layer_tensors()
        for index in range(self.layers):
            yield from (replace(spec, layer=index) for spec in self._convolution_tensors())
        yield from self._output_tensors()
        if pairs := self.pair_scores:
            # The drafter reads these two tables itself, so the back end does not load them.
            for module, rows in (
                ("predecessors", self.vocabulary),
                ("successors", self.mapped_vocabulary or self.vocabulary),
            ):
                yield TensorSpec(
                    module, (rows, pairs.rank), Replicated(), "float", False, on_disk=True
                )
            if pairs.is_gated:
                yield from matrix_specs("pair_gate", pairs.rank, size)

    def _convolution_tensors(self) -> Iterator[TensorSpec]:
        if self.convolution:
            size, (taps, group_size) = self.hidden_size, self.convolution
            for part in ("mixer", "feed_forward"):
                for side in ("input", "output"):
                    yield float_spec(f"{part}_{side}_kernel", (taps, size))
                    yield from matrix_specs(
                        f"{part}_{side}_deltas", taps * size // group_size, size
                    )


def _attend(layer: LayerOps[TensorT], config: LayerConfig, x: TensorT) -> TensorT:
    return config.mixer.project(layer, config.mixer.mix(layer, x), None)


class _BlockLayer(LayerOps[TensorT]):
    def __init__(
        self, forward_pass: ForwardPass[TensorT], layer: int, ops: DraftOps[TensorT]
    ) -> None:
        super().__init__(forward_pass, layer)
        self._draft_ops: DraftOps[TensorT] = ops

    def attention(self, q: TensorT, source: int | None, scale: float, sinks: str | None) -> TensorT:
        return self._draft_ops.block_attention(q, self._index, scale)
