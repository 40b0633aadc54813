"""Reads DFlash, DSpark and DFlash2, as z-lab, SpecForge, speculators and transformers save them."""

import re
from dataclasses import replace
from typing import Annotated

from msgspec import Meta

from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._checkpoint.files import CheckpointFiles
from foredraft._checkpoint.heads import hf_files
from foredraft._checkpoint.heads.stored import LayerIds, StoredHead
from foredraft._checkpoint.hf_settings import ConfigDict, HfSettings
from foredraft._checkpoint.tensors import Interleaved, TensorView
from foredraft._models.config import ModelConfig
from foredraft._models.heads.dflash import BlockConvolution, DFlashConfig, PairScores
from foredraft._models.transformer import FINAL_STATE
from foredraft._types.errors import ForedraftError
from foredraft._types.options import Count

# A Markov head could rescore every token, but one outside a row's best 256 almost never wins.
_MARKOV_CANDIDATES = 256
_BlockSize = Annotated[int, Meta(ge=2, le=256)]


def both_sides(suffix: str, mixer: str, feed_forward: str) -> dict[str, str]:
    """Files keep a convolution of a part's input, and that of its output, in one tensor."""
    names = {"mixer": mixer, "feed_forward": feed_forward}
    sides = ("input", "output")
    return {f"{part}_{side}_{suffix}": name for part, name in names.items() for side in sides}


_LAYOUT = hf_files.head_layout(
    {
        "fc": "fc",
        "feature_norm": "hidden_norm",
        "predecessors": "markov_head.markov_w1",
        "successors": "markov_head.markov_w2",
        "pair_gate": "candidate_selector.hidden_projection",
        **both_sides("deltas", "attention_conv.kernel_projection", "mlp_conv.kernel_projection"),
    },
    {
        "output_tokens": "d2t",
        **both_sides("kernel", "attention_conv.base_kernel", "mlp_conv.base_kernel"),
    },
)
_CODEBOOKS = {
    "predecessors": "candidate_selector.predecessor_codebook",
    "successors": "candidate_selector.successor_codebook",
}
_TRANSFORMERS_NAMES = {"encoder.fc.": "fc.", "encoder.output_norm_enc.": "hidden_norm."}
_SUPPORTED: ConfigDict = {
    "markov_head_type": ["vanilla"],
    "projector_type": ["dspark"],
    "attention_mode": ["gqa"],
    "attention_value_scale": [1],
    "attention_sink_bias": [False],
    "shift_label": [False],
}
# What the classes that read each format assume.
_MUSE_DEFAULTS: ConfigDict = {
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "sliding_window": 2048,
    "is_causal": False,
}
_SPECULATORS_DEFAULTS: ConfigDict = {"block_size": 8, "sample_from_anchor": False}


def read(source: CheckpointFiles, target: Checkpoint) -> Checkpoint:
    settings = _flatten(hf_files.read_settings(source), target.config)
    settings.refuse_others(_SUPPORTED)
    if source.has("mask_embedding.pt"):
        raise ForedraftError(
            f"{source.name} keeps its mask token's embedding in mask_embedding.pt, which is not "
            "supported; llama.cpp's converter writes it into a GGUF file that is"
        )
    tensors = hf_files.renamed(hf_files.read_tensors(source, settings), _TRANSFORMERS_NAMES)
    head = StoredHead(source.name, tensors, _LAYOUT, target)
    head.drop("verifier_", "confidence_head.")  # The planner has its own estimate of acceptance.
    if head.has("pair_gate"):
        is_bare = _CODEBOOKS["predecessors"] in head.tensors
        names = {
            module: name + ("" if is_bare else ".weight") for module, name in _CODEBOOKS.items()
        }
        head.layout = replace(_LAYOUT, bare_names={**_LAYOUT.bare_names, **names})
    own = hf_files.parse_layers(settings, qk_norm=True)
    if not settings.flag("rope_is_neox_style", True):
        _pair_halves(head, own.kv_shapes[0].head_dim)
    head.expect_target(own.vocabulary, settings.dimension("target_hidden_size", own.hidden_size))
    return build(head, own, settings, _taps(head, settings))


def build(
    head: StoredHead, own: ModelConfig, settings: HfSettings, taps: tuple[int, ...]
) -> Checkpoint:
    fields = head.common_fields(own, settings.dimension("target_hidden_size", own.hidden_size))
    fields |= head.table_fields(own.hidden_size)
    if (mask_token := settings.get("mask_token_id", Count)) >= own.vocabulary:
        raise head.misfit(f"its mask token is {mask_token}, of only {own.vocabulary} tokens")
    pairs = _pair_scores(head, settings, fields["mapped_vocabulary"] or own.vocabulary)
    is_dspark = pairs is not None and not pairs.is_gated
    has_cap = settings.values.get("final_logit_softcapping")
    config = DFlashConfig(
        **fields,
        tapped_layers=taps,
        embedding_scale=settings.factor("input_embedding_scale", 1),
        logit_scale=settings.factor("output_multiplier", 1),
        logit_cap=settings.factor("final_logit_softcapping") if has_cap else None,
        block_size=settings.get("block_size", _BlockSize, 16),
        mask_token=mask_token,
        predicts_next=settings.flag("sample_from_anchor", is_dspark),
        causal_layers=_causal_layers(own, settings),
        convolution=_convolution(head, settings, own),
        pair_scores=pairs,
    )
    return head.checkpoint(config)


def _flatten(settings: HfSettings, target: ModelConfig) -> HfSettings:
    """Gives every format's settings z-lab's names, with those of dflash_config at the top."""
    defaults: ConfigDict = {}
    if settings.values.get("model_type") == "muse_glimmer_assistant":
        slides = ["sliding_attention"] * settings.layers
        defaults = _MUSE_DEFAULTS | {"vocab_size": target.vocabulary, "layer_types": slides}
    elif kind := settings.values.get("speculators_model_type"):
        defaults = _SPECULATORS_DEFAULTS | {"sliding_window_non_causal": kind == "dflash2"}
    elif "DSpark" in str(settings.values.get("architectures")):
        defaults = {"sample_from_anchor": True}
    given = settings.values | settings.get("dflash_config", ConfigDict, {})
    values = defaults | {name: value for name, value in given.items() if value is not None}
    settings = replace(settings, values=values, aliases={})
    if settings.flag("use_swa"):
        settings = settings.overridden({"layer_types": ["sliding_attention"] * settings.layers})
    if window := settings.values.get("swa_window_size"):
        settings = settings.overridden({"sliding_window": window})
    return settings


def _taps(head: StoredHead, settings: HfSettings) -> tuple[int, ...]:
    if (
        "transformer_layer_config" in settings.values
        or "aux_hidden_state_layer_ids" in settings.values
    ):
        return head.taps(settings.get("aux_hidden_state_layer_ids", LayerIds))
    count, own = head.target.config.layers, settings.layers
    if (wanted := settings.dimension("num_target_layers", count)) != count:
        raise head.misfit(f"it is for a target of {wanted} layers, and this one has {count}")
    spread = [round(1 + i * (count - 4) / (own - 1)) for i in range(own)] if own > 1 else None
    left = settings.get("target_layer_ids", LayerIds, spread or [count // 2])
    # These index transformers' hidden_states, whose last entry is after the final norm.
    taps = head.taps([layer + 1 for layer in left])
    return tuple(FINAL_STATE if tap == count else tap for tap in taps)


def _causal_layers(own: ModelConfig, settings: HfSettings) -> frozenset[int]:
    """Unless a setting says otherwise, just the layers that slide are causal within a block."""
    is_causal = settings.get("is_causal", bool | None, settings.values.get("causal"))
    if is_causal is None and not settings.flag("sliding_window_non_causal"):
        return frozenset(layer for layer, shape in own.kv_shapes.items() if shape.window)
    return frozenset(range(own.layers) if is_causal else ())


def _convolution(
    head: StoredHead, settings: HfSettings, own: ModelConfig
) -> BlockConvolution | None:
    if not (head.has("mixer_input_kernel", 0) or settings.values.get("conv_kernel_size")):
        return None
    taps = settings.get("conv_kernel_size", Annotated[int, Meta(ge=1, le=16)], 2)
    if own.hidden_size % (group_size := settings.dimension("conv_group_size", 16)):
        raise settings.error(f"conv_group_size ({group_size}) does not divide the hidden size")
    for layer in range(own.layers):
        for module in ("mixer_input_kernel", "feed_forward_input_kernel"):
            kernel = head.tensors.get(name := head.layout.name(module, layer))
            if kernel and kernel.shape[:-1] == (2, taps):
                head.tensors[name] = replace(kernel, shape=(2 * taps, kernel.shape[-1]))
    return BlockConvolution(taps, group_size)


def _pair_scores(head: StoredHead, settings: HfSettings, rows: int) -> PairScores | None:
    if head.has("pair_gate") or settings.values.get("selector_rank"):
        top_k = min(settings.dimension("selector_top_k", 16), rows)
        return PairScores(settings.dimension("selector_rank", 256), top_k, is_gated=True)
    table = head.tensors.get(head.layout.name("predecessors"))
    stored_rank = table.shape[-1] if table and table.shape else 0
    if rank := settings.get("markov_rank", Count, stored_rank):
        return PairScores(rank, min(_MARKOV_CANDIDATES, rows), is_gated=False)
    return None


def _pair_halves(head: StoredHead, head_dim: int) -> None:
    """Reorders a head whose rope turns adjacent dimensions, since ours pairs the two halves."""
    for name, tensor in head.tensors.items():
        if re.search(r"\.[qk]_(proj|norm)\.", name) and tensor.shape:
            if isinstance(tensor, TensorView):
                raise ForedraftError(
                    f"{head.name} is quantized and sets rope_is_neox_style to false, "
                    "which are not supported together"
                )
            head.tensors[name] = tensor.view_as(Interleaved, head_dim=head_dim)
