"""The forward pass, written once for every family and every back end."""

from collections.abc import Callable
from functools import partial

from foredraft._models.config import LayerConfig, ModelConfig
from foredraft._models.layer_ops import ForwardPass, LayerOps
from foredraft._models.ops import Ops, TensorT


def forward(ops: Ops[TensorT], model: ModelConfig) -> TensorT:
    """Returns the logits that the batch asks for, as [logit rows, vocabulary]."""
    forward_pass = ForwardPass(ops, model.tensors, model.ropes)
    outer = LayerOps(forward_pass, None)
    x = outer.scale(ops.embed("embedding"), model.embedding_scale)  # [rows, hidden_size]
    if model.learned_positions:
        x = ops.add(x, ops.embed("positions", by_position=True))
    if inputs := model.layer_inputs:
        forward_pass.layer_inputs = inputs.embed(outer, x, model.hidden_size)
    for index, config in enumerate(model.layer_configs):
        layer = LayerOps(forward_pass, index)
        mixed = config.mixer.mix(layer, layer.norm(x, "mixer_norm", config.norm))
        if index == model.last_cached_layer:
            # Every row is now in the cache, so only the rows that give logits go on.
            x, mixed = ops.keep_logit_rows(x), ops.keep_logit_rows(mixed)
            forward_pass.keep_logit_rows()
        x = _finish_layer(layer, config, x, mixed)
        if inputs:
            x = inputs.add_to(layer, x)
        if config.output_scale:
            x = ops.scale_by(x, layer.name("output_scale"))
    # The output matrix has no bias, so scaling its input scales the logits, and costs less.
    x = outer.scale(outer.norm(x, "final_norm", model.final_norm), model.logit_scale)
    [logits] = ops.linear(x, "embedding" if model.tied_output else "output")
    return ops.soft_cap(logits, model.logit_cap) if model.logit_cap else logits


def _finish_layer(
    layer: LayerOps[TensorT], config: LayerConfig, x: TensorT, mixed: TensorT
) -> TensorT:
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
