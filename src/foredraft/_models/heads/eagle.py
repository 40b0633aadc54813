"""EAGLE-3 (Li et al., 2025)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from foredraft._models.draft_ops import DraftOps
from foredraft._models.heads.base import HeadConfig, HeadOutput, matrix_specs
from foredraft._models.layer_ops import LayerOps
from foredraft._models.ops import TensorT
from foredraft._models.tensor_spec import TensorSpec
from foredraft._models.transformer import run_layer


@dataclass(frozen=True, kw_only=True)
class EagleConfig(HeadConfig):
    """A row pairs the feature f = fc [taps] at t with the embedding e of token t + 1.

    The first layer attends with [mixer_norm(e), feature_norm(f)], and adds the result to f. The
    last layer's output g predicts token t + 2, and is the feature that the row's children read.
    """

    title = "EAGLE-3 head"
    kind = "cached"

    norm_before_residual: bool = False  # The first layer adds to feature_norm(f) instead.
    joined_norm: bool = False  # One norm covers the joined taps.
    tap_norms: bool = False  # Each tap has a norm of its own.
    norm_output: bool = False  # Children read final_norm(g) instead.

    @property
    def feature_size(self) -> int:
        return self.hidden_size

    def features(self, ops: DraftOps[TensorT], tapped: Sequence[TensorT]) -> TensorT:
        outer = self._outer(ops)
        if self.tap_norms:
            tapped = [outer.norm(x, f"tap_norm_{i}", self.final_norm) for i, x in enumerate(tapped)]
        joined = ops.concat(tapped)
        if self.joined_norm:
            joined = outer.norm(joined, "joined_norm", self.final_norm)
        return outer.linear(joined, "fc")[0]

    def forward(
        self, ops: DraftOps[TensorT], target: DraftOps[TensorT], features: TensorT | None
    ) -> HeadOutput[TensorT]:
        assert features is not None
        forward_pass = self._new_pass(ops)
        first, norm = LayerOps(forward_pass, 0), self.layer_configs[0].norm
        normed = first.norm(features, "feature_norm", norm)
        joined = ops.concat([first.norm(self._embed(ops, target), "mixer_norm", norm), normed])
        x = normed if self.norm_before_residual else features
        for index, config in enumerate(self.layer_configs):
            layer, is_last = LayerOps(forward_pass, index), index == self.layers - 1
            x = run_layer(layer, config, x, None if index else joined, drops_rows=is_last)
        final = self._outer(ops).norm(x, "final_norm", self.final_norm)
        return HeadOutput([self._logits(ops, target, final)], final if self.norm_output else x)

    def _declare_tensors(self) -> Iterator[TensorSpec]:
        norm, size, taps = self.final_norm, self.hidden_size, len(self.tapped_layers)
        for tap in range(taps if self.tap_norms else 0):
            yield from norm.tensors(f"tap_norm_{tap}", self.target_hidden_size)
        if self.joined_norm:
            yield from norm.tensors("joined_norm", taps * self.target_hidden_size)
        yield from matrix_specs("fc", size, taps * self.target_hidden_size)
        yield from self._embedding_tensors()
        yield from (replace(spec, layer=0) for spec in norm.tensors("feature_norm", size))
        for spec in self._layer_tensors():
            is_wide = spec.layer == 0 and spec.module in ("query", "key", "value")
            is_wide = is_wide and not spec.is_bias
            yield replace(spec, shape=(spec.shape[0], 2 * size)) if is_wide else spec
        yield from self._output_tensors()
