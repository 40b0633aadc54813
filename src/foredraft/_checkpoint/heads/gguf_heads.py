"""Reads heads from GGUF files, by translating their keys into the settings of a config.json."""

from dataclasses import replace

from foredraft._checkpoint import gguf_model
from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._checkpoint.gguf_families import GGUF_FAMILIES, sliding_layers
from foredraft._checkpoint.gguf_file import GgufFile
from foredraft._checkpoint.gguf_layouts import GEMMA_LAYOUT, GGUF_LAYOUT, with_modules
from foredraft._checkpoint.gguf_settings import GgufSettings
from foredraft._checkpoint.heads import assistant, dflash, eagle, hf_files, mtp
from foredraft._checkpoint.heads.stored import LayerIds, StoredHead
from foredraft._checkpoint.hf_settings import ConfigDict, HfSettings
from foredraft._models.config import ModelConfig
from foredraft._types.errors import ForedraftError
from foredraft._types.options import Count, Size

_ASSISTANT_LAYOUT = with_modules(
    GEMMA_LAYOUT, pre_projection="nextn.pre_projection", post_projection="nextn.post_projection"
)
_EAGLE_LAYOUT = with_modules(
    replace(GGUF_LAYOUT, bare_names={"output_tokens": "d2t"}),
    fc="fc",
    feature_norm="attn_norm_2",
    joined_norm="enc.output_norm",
)
_DFLASH_LAYOUT = with_modules(
    replace(
        GGUF_LAYOUT,
        bare_names={
            "output_tokens": "d2t",
            **dflash.both_sides("kernel", "attn_conv_base", "ffn_conv_base"),
        },
    ),
    fc="fc",
    feature_norm="enc.output_norm",
    predecessors="markov_w1",
    successors="markov_w2",
    pair_gate="selector_hidden",
    **dflash.both_sides("deltas", "attn_conv_proj", "ffn_conv_proj"),
)
_MTP_MODULES = {
    "fc": "eh_proj",
    "embedding_norm": "enorm",
    "feature_norm": "hnorm",
    "final_norm": "shared_head_norm",
    "embedding": "embed_tokens",
    "output": "shared_head_head",
}
# These tables map GGUF's keys to the names that config.json uses.
_EAGLE_SETTINGS = {
    key: key for key in ("target_hidden_size", "norm_before_residual", "norm_before_fc")
}
_DFLASH_SETTINGS = {
    "attention.causal": "is_causal",
    "embedding_scale": "input_embedding_scale",
    "logit_scale": "output_multiplier",
    **{key: key for key in ("block_size", "sample_from_anchor", "final_logit_softcapping")},
    **{key: key for key in ("conv_kernel_size", "conv_group_size")},
    **{key: key for key in ("selector_rank", "selector_top_k")},
}


def read_mtp(file: GgufFile, target: Checkpoint) -> Checkpoint:
    """Reads a file that holds the head alone. It has all of its model's keys."""
    own = gguf_model.read_model(file)[0]
    own = replace(own, vocabulary=_vocabulary(file, GgufSettings(file, _architecture(file))))
    return _read_mtp_block(file, own, target)


def read_built_in_mtp(file: GgufFile, target: Checkpoint) -> Checkpoint | None:
    if not any(".nextn.eh_proj." in name for name in file.tensors):
        return None
    return _read_mtp_block(file, target.config, target)


def read_assistant(file: GgufFile, target: Checkpoint) -> Checkpoint:
    settings = GgufSettings(file, _architecture(file))
    values = gguf_model.common_config(settings)
    values |= GGUF_FAMILIES["gemma4"].translate(settings, values)
    # With no shared layers in its config, the translation cannot tell that no MLP is doubled.
    if not values["num_kv_shared_layers"]:
        values["use_double_wide_mlp"] = False
    own = assistant.parse_layers(values, file.name)
    target_hidden_size = settings.get("embedding_length_out", Size)
    settings.expect("nextn_predict_layers", own.layers)
    settings.expect("attention.causal", True)
    gguf_model.refuse_other_keys(settings, own)
    head = StoredHead(file.name, settings.tensors, _ASSISTANT_LAYOUT, target, is_gguf=True)
    head.drop("masked_embd")  # llama.cpp also ignores the centroids in a file that has them.
    return head.checkpoint(assistant.build(head, own, target_hidden_size))


def read_eagle(file: GgufFile, target: Checkpoint) -> Checkpoint:
    settings = GgufSettings(file, _architecture(file))
    translated = _translate(file, settings, _EAGLE_SETTINGS)
    own = hf_files.parse_layers(translated, qk_norm=False)
    head_dim = own.kv_shapes[0].head_dim
    if scaling := gguf_model.listed_scaling(settings, translated.values, head_dim):
        own = hf_files.parse_layers(translated, qk_norm=False, rope_scaling=scaling)
    taps = settings.get("target_layers", LayerIds)
    settings.expect("attention.causal", True)
    gguf_model.refuse_other_keys(settings, own)
    family = replace(GGUF_FAMILIES["llama"], layout=_EAGLE_LAYOUT)
    tensors, layout = gguf_model.undo_conversion(family, settings.tensors, own)
    head = StoredHead(file.name, tensors, layout, target, is_gguf=True)
    return eagle.build(head, own, translated, taps)


def read_dflash(file: GgufFile, target: Checkpoint) -> Checkpoint:
    settings = GgufSettings(file, _architecture(file))
    values: ConfigDict = {"mask_token_id": file.setting("tokenizer.ggml.mask_token_id", Count)}
    if settings.get("attention.sliding_window"):
        values |= sliding_layers(settings, None)
    translated = _translate(file, settings, _DFLASH_SETTINGS).overridden(values)
    own = hf_files.parse_layers(translated, qk_norm=True)
    layout = _DFLASH_LAYOUT
    if layout.name("pair_gate") in settings.tensors:
        layout = with_modules(
            layout, predecessors="selector_predecessor", successors="selector_successor"
        )
    head = StoredHead(file.name, settings.tensors, layout, target, is_gguf=True)
    head.drop("conf_proj.")
    taps = settings.get("target_layers", LayerIds)
    settings.get("has_confidence_head")
    # The first three share the frequencies among time, height and width, which are equal for text.
    if any(settings.get(key := "rope.dimension_sections", list[Count], [])[3:]):
        raise settings.unsupported(key)
    gguf_model.refuse_other_keys(settings, own)
    head.expect_target(own.vocabulary, own.hidden_size)
    return dflash.build(head, own, translated, head.taps(taps))


def _architecture(file: GgufFile) -> str:
    return str(file.setting("general.architecture", str))


def _vocabulary(file: GgufFile, settings: GgufSettings) -> int:
    if table := file.tensors.get(GGUF_LAYOUT.name("embedding")):
        return table.shape[0]
    return settings.get("vocab_size", Size | None) or len(file.tokens)


def _translate(file: GgufFile, settings: GgufSettings, names: dict[str, str]) -> HfSettings:
    values = gguf_model.common_config(settings) | {"vocab_size": _vocabulary(file, settings)}
    values |= {name: settings.get(key) for key, name in names.items()}
    translated = HfSettings(values, {}, file.name)
    head_dim = translated.head_dim
    rotated = settings.get("rope.dimension_count", Size, head_dim)
    # The half keeps the product of this fraction and head_dim from rounding down too far.
    return translated.overridden({"partial_rotary_factor": min((rotated + 0.5) / head_dim, 1)})


def _read_mtp_block(file: GgufFile, model: ModelConfig, target: Checkpoint) -> Checkpoint:
    """The head is the block after the model's last layer. It leaves the file's tables unread."""
    architecture = _architecture(file)
    if architecture not in ("qwen35", "qwen35moe"):
        raise ForedraftError(f"{file.name} has an MTP head that is not Qwen3.5's")
    GgufSettings(file, architecture).expect("nextn_predict_layers", 1)
    own, prefix = mtp.last_attention_layer(model), GGUF_LAYOUT.layer_prefix.format(model.layers)
    block = {name: tensor for name, tensor in file.tensors.items() if name.startswith(prefix)}
    tensors, layout = gguf_model.undo_conversion(GGUF_FAMILIES[architecture], block, own)
    modules = {module: f"{prefix}nextn.{name}" for module, name in _MTP_MODULES.items()}
    layout = with_modules(replace(layout, layer_prefix=prefix), **modules)
    if norm := file.tensors.get(GGUF_LAYOUT.name("final_norm")):
        tensors.setdefault(layout.name("final_norm"), norm)  # As in llama.cpp.
    return mtp.build(StoredHead(file.name, tensors, layout, target, is_gguf=True), own)
