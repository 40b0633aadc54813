"""The further operations that drafts and heads use, and the forward pass that the back ends run."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from foredraft._models.config import ModelConfig
from foredraft._models.ops import Ops, TensorT
from foredraft._models.transformer import Taps, hidden_states, output_input, output_logits


class Clusters(NamedTuple):
    """Says that a table's first axis is a cluster of tokens, and that only some are scored."""

    centroids: str  # The matrix that gives each cluster a score.
    top_k: int


class DraftOps(Ops[TensorT], Protocol[TensorT]):
    def concat(self, parts: Sequence[TensorT]) -> TensorT:
        """Joins each row's parts from left to right."""

    def block_attention(self, q: TensorT, layer: int, scale: float) -> TensorT:
        """Like `attention`, but each row also attends to the later rows of its segment."""

    def block_convolve(self, x: TensorT, weight: str, deltas: TensorT) -> TensorT:
        """Row i becomes the sum over taps t of (weight[t] + deltas[i, t]) * x[i - t].

        Rows before the segment's first are zeros. `weight` is [taps, channels]. A row of `deltas`
        is [taps, groups], and consecutive channels share a group.
        """

    def mapped_logits(
        self,
        x: TensorT,
        table: str,
        tokens: str,
        vocabulary: int,
        clusters: Clusters | None,
        cap: float | None,
    ) -> TensorT:
        """Row i of the table gives the logit of the token `tokens[i]`. Any other token gets -inf.

        The sampler's noise, masks and penalties go by token id, so they then apply as usual. `cap`
        is that of `soft_cap`, which must not touch the other tokens.
        """

    def trimmed_logits(self, x: TensorT, table: str, size: int, cap: float | None) -> TensorT:
        """Scores only `size` tokens, as `mapped_logits` does, from a copy of their rows.

        They are the lowest ids at first. `Model.swap_tokens` replaces them.
        """


def table_logits(ops: DraftOps[TensorT], model: ModelConfig, x: TensorT, table: str) -> TensorT:
    """Like `output_logits`, but only for the model's trimmed vocabulary if it has one."""
    if size := model.trimmed_vocabulary:
        return ops.trimmed_logits(output_input(ops, model, x), table, size, model.logit_cap)
    return output_logits(ops, model, x, table)


def forward_with_taps(
    ops: DraftOps[TensorT], model: ModelConfig, taps: Taps
) -> tuple[TensorT, list[TensorT]]:
    """Returns the logits, and the hidden state at each tap."""
    final, tapped = hidden_states(ops, model, taps)
    return table_logits(ops, model, final, model.output_table), tapped
