"""The forward pass, written once for every family and every back end."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from foredraft._models.config import LayerConfig, ModelConfig
from foredraft._models.layer_ops import ForwardPass, LayerOps
from foredraft._models.ops import Ops, TensorT

FINAL_STATE = -1  # As a tap, the state after the final norm.


class Taps(NamedTuple):
    """The hidden states that a head reads. The tap j is the residual stream entering layer j."""

    layers: tuple[int, ...] = ()
    every_row: bool = False  # If false, it reads FINAL_STATE alone, and only in the logit rows.


def forward(ops: Ops[TensorT], model: ModelConfig) -> TensorT:
    """Returns the logits that the batch asks for, as [logit rows, vocabulary]."""
    final, _ = hidden_states(ops, model, Taps())
    return output_logits(ops, model, final, model.output_table)


def hidden_states(
    ops: Ops[TensorT], model: ModelConfig, taps: Taps
) -> tuple[TensorT, list[TensorT]]:
    """Returns the logit rows' states after the final norm, and the state at each tap."""
    forward_pass = ForwardPass(ops, model.tensors, model.ropes)
    outer = LayerOps(forward_pass, None)
    x = outer.scale(ops.embed("embedding"), model.embedding_scale)  # [rows, hidden_size]
    if model.learned_positions:
        x = ops.add(x, ops.embed("positions", by_position=True))
    if inputs := model.layer_inputs:
        forward_pass.layer_inputs = inputs.embed(outer, x, model.hidden_size)
    # After this layer's mixer, every row is in the cache and has passed the taps.
    last_whole_layer = model.last_cached_layer
    for tap in taps.layers if taps.every_row else ():
        last_whole_layer = max(last_whole_layer, model.layers if tap == FINAL_STATE else tap)
    tapped = {}
    for index, config in enumerate(model.layer_configs):
        if index in taps.layers:
            tapped[index] = x
        layer = LayerOps(forward_pass, index)
        x = run_layer(layer, config, x, drops_rows=index == last_whole_layer)
        if inputs:
            x = inputs.add_to(layer, x)
        if config.output_scale:
            x = ops.scale_by(x, layer.name("output_scale"))
    tapped[model.layers] = x
    final = tapped[FINAL_STATE] = outer.norm(x, "final_norm", model.final_norm)
    if last_whole_layer == model.layers:
        final = ops.keep_logit_rows(final)
    return final, [tapped[tap] for tap in taps.layers]


def output_logits(ops: Ops[TensorT], model: ModelConfig, x: TensorT, table: str) -> TensorT:
    [logits] = ops.linear(output_input(ops, model, x), table)
    return ops.soft_cap(logits, model.logit_cap) if model.logit_cap else logits


def output_input(ops: Ops[TensorT], model: ModelConfig, x: TensorT) -> TensorT:
    """The output matrix has no bias, so scaling its input scales the logits, and costs less."""
    return x if model.logit_scale == 1 else ops.scale(x, model.logit_scale)


def run_layer(
    layer: LayerOps[TensorT],
    config: LayerConfig,
    x: TensorT,
    mixer_input: TensorT | None = None,
    *,
    drops_rows: bool = False,
) -> TensorT:
    """With `drops_rows`, only the rows that give logits go on once the mixer has seen them all."""
    if mixer_input is None:
        mixer_input = layer.norm(x, "mixer_norm", config.norm)
    mixed = config.mixer.mix(layer, mixer_input)
    if drops_rows:
        x, mixed = layer.ops.keep_logit_rows(x), layer.ops.keep_logit_rows(mixed)
        layer.keep_logit_rows()
    project = partial(config.mixer.project, layer, mixed)
    x = _add_to_stream(layer, config, x, project, "mixer_post_norm")

    normed = layer.norm(x, "feed_forward_norm", config.norm)
    feed_forward = partial(config.feed_forward.forward, layer, normed, x)
    return _add_to_stream(layer, config, x, feed_forward, "feed_forward_post_norm")


def _add_to_stream(
    layer: LayerOps[TensorT],
    config: LayerConfig,
    stream: TensorT,
    run_part: Callable[[TensorT | None], TensorT],
    post_norm: str,
) -> TensorT:
    """Adds a part's output to the residual stream. `run_part` takes the residual to add, if any."""
    if not config.post_norms and config.residual_scale == 1:
        return run_part(stream)  # The part's last matmul does the sum, which saves an operation.
    output = run_part(None)
    if config.post_norms:
        output = layer.norm(output, post_norm, config.norm)
    return layer.ops.add(stream, layer.scale(output, config.residual_scale))
