"""What all heads have in common.

In each pass of the target, the head turns the tapped hidden states into one vector for each token,
called its *feature*. The back end keeps features in the target's pages, beside the keys and values.
So they are shared by prefix hits, moved when a branch is accepted, and there to be read by a head
that has sat out.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Generic, Literal

from foredraft._models.config import ModelConfig
from foredraft._models.draft_ops import Clusters, DraftOps, table_logits
from foredraft._models.layer_ops import ForwardPass, LayerOps
from foredraft._models.ops import TensorT
from foredraft._models.tensor_spec import Replicated, TensorSpec, float_spec, linear_specs
from foredraft._models.transformer import FINAL_STATE, Taps, output_input

# How a head drafts:
#   cached   One pass for each level of a tree, with a KV cache of its own.
#   shared   One pass for each level, attending to the target's KV cache.
#   block    One pass for all levels, with a KV cache of its own.
#   direct   One pass for all levels, from the last feature alone.
HeadKind = Literal["cached", "shared", "block", "direct"]


@dataclass(frozen=True)
class HeadOutput(Generic[TensorT]):
    logits: list[TensorT]  # Each is [logit rows, the target's vocabulary].
    # For each logit row: the feature that its children read, or a block's gate for pair scores.
    states: TensorT | None = None


@dataclass(frozen=True, kw_only=True)
class HeadConfig(ModelConfig, ABC):
    """`vocabulary` and `max_context` are the target's. The other inherited fields are its own."""

    title: ClassVar[str]
    kind: ClassVar[HeadKind]

    target_hidden_size: int
    tapped_layers: tuple[int, ...] = (FINAL_STATE,)
    has_embedding: bool = False  # If false, it reads the target's table.
    target_output: str | None = None  # The target's table that gives its logits, if it has none.
    # If set, its own table has this many rows, and the tensor output_tokens has their token ids.
    mapped_vocabulary: int | None = None

    @property
    def taps(self) -> Taps:
        return Taps(self.tapped_layers, every_row=self.kind in ("cached", "block"))

    @property
    def feature_size(self) -> int:
        return self.target_hidden_size

    def features(self, ops: DraftOps[TensorT], tapped: Sequence[TensorT]) -> TensorT:
        """Runs in the target's pass."""
        [final_state] = tapped
        return final_state

    @abstractmethod
    def forward(
        self, ops: DraftOps[TensorT], target: DraftOps[TensorT], features: TensorT | None
    ) -> HeadOutput[TensorT]:
        """`target` applies the target's weights to the same batch. A block is given no features."""

    def write_context(self, ops: DraftOps[TensorT], features: TensorT) -> None:
        """Writes the KV cache entries of committed tokens. Only a block head has this step."""
        raise NotImplementedError

    def _new_pass(self, ops: DraftOps[TensorT], rope_offset: int = 0) -> ForwardPass[TensorT]:
        return ForwardPass(ops, self.tensors, self.ropes, rope_offset)

    def _outer(self, ops: DraftOps[TensorT]) -> LayerOps[TensorT]:
        """For the modules outside the layers."""
        return LayerOps(ForwardPass(ops, self.tensors, ()), None)

    def _embed(self, ops: DraftOps[TensorT], target: DraftOps[TensorT]) -> TensorT:
        embedded = (ops if self.has_embedding else target).embed("embedding")
        return self._outer(ops).scale(embedded, self.embedding_scale)

    def _logits(
        self,
        ops: DraftOps[TensorT],
        target: DraftOps[TensorT],
        x: TensorT,
        table: str = "output",
        clusters: Clusters | None = None,
    ) -> TensorT:
        if self.mapped_vocabulary:
            x, cap = output_input(ops, self, x), self.logit_cap
            return ops.mapped_logits(x, table, "output_tokens", self.vocabulary, clusters, cap)
        if self.target_output:
            return table_logits(target, self, x, self.target_output)
        return table_logits(ops, self, x, table)

    def _embedding_tensors(self) -> Iterator[TensorSpec]:
        if self.has_embedding:
            yield self.table_spec("embedding", self.vocabulary, Replicated())

    def _layer_tensors(self) -> Iterator[TensorSpec]:
        for index, layer in enumerate(self.layer_configs):
            for spec in layer.tensors(self.hidden_size):
                yield replace(spec, layer=index)
        yield from self.final_norm.tensors("final_norm", self.hidden_size)

    def _output_tensors(self) -> Iterator[TensorSpec]:
        if not self.target_output:
            yield self.table_spec("output", self.mapped_vocabulary or self.vocabulary, Replicated())
        if self.mapped_vocabulary:
            yield replace(float_spec("output_tokens", (self.mapped_vocabulary,)), holds_ids=True)


def matrix_specs(module: str, outputs: int, inputs: int) -> Iterator[TensorSpec]:
    return linear_specs(module, outputs, inputs, Replicated(), has_bias=False)
