"""Medusa (Cai et al., 2024)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from foredraft._models.draft_ops import DraftOps
from foredraft._models.heads.base import HeadConfig, HeadOutput
from foredraft._models.layer_ops import LayerOps
from foredraft._models.ops import TensorT
from foredraft._models.tensor_spec import Replicated, TensorSpec, linear_specs


@dataclass(frozen=True, kw_only=True)
class MedusaConfig(HeadConfig):
    """From the final state h at t, branch k predicts token t + k + 2. It sees no later token.

    Each block of a branch is h = h + silu(linear(h)), and then its own table gives the logits.
    Its tensors have k as their layer.
    """

    title = "Medusa head"
    kind = "direct"

    branches: int
    blocks: int = 1

    def forward(
        self, ops: DraftOps[TensorT], target: DraftOps[TensorT], features: TensorT | None
    ) -> HeadOutput[TensorT]:
        assert features is not None
        logits = []
        for branch in range(self.branches):
            layer, x = LayerOps(self._new_pass(ops), branch), features
            for block in range(self.blocks):
                x = ops.add(x, ops.activate("silu", *layer.linear(x, f"linear_{block}")))
            logits.append(self._logits(ops, target, x, layer.name("output")))
        return HeadOutput(logits)

    def _declare_tensors(self) -> Iterator[TensorSpec]:
        size = self.hidden_size
        for branch in range(self.branches):
            for block in range(self.blocks):
                for spec in linear_specs(
                    f"linear_{block}", size, size, Replicated(), has_bias=True
                ):
                    yield replace(spec, layer=branch)
            yield from (replace(spec, layer=branch) for spec in self._output_tensors())
