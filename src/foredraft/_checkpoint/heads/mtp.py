"""Reads Qwen3.5's MTP head, from the target's own files or as speculators saves it."""

from dataclasses import replace

from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._checkpoint.family import Family
from foredraft._checkpoint.files import CheckpointFiles
from foredraft._checkpoint.heads import hf_files
from foredraft._checkpoint.heads.stored import StoredHead
from foredraft._checkpoint.hf_config import family_of, parse_family, text_config
from foredraft._checkpoint.hf_settings import ConfigDict, HfSettings
from foredraft._checkpoint.publishers import qwen
from foredraft._checkpoint.tensors import PlusOne, StoredTensors
from foredraft._models.config import ModelConfig
from foredraft._models.heads.mtp import MtpConfig
from foredraft._types.errors import ForedraftError

_BUILT_IN_FAMILIES = (qwen.QWEN3_5, qwen.QWEN3_5_MOE)
_MODULES = {
    "fc": "fc",
    "embedding_norm": "pre_fc_norm_embedding",
    "feature_norm": "pre_fc_norm_hidden",
}
_SPECULATORS_NAMES = {
    "mtp_layers.0.input_proj.": "fc.",
    "mtp_layers.0.token_layernorm.": "pre_fc_norm_embedding.",
    "mtp_layers.0.hidden_layernorm.": "pre_fc_norm_hidden.",
    "mtp_layers.0.final_layernorm.": "norm.",
    "mtp_layers.": "layers.",
}
_SUPPORTED: ConfigDict = {"mtp_num_hidden_layers": [0, 1], "num_nextn_predict_layers": [0, 1]}


def read(source: CheckpointFiles, target: Checkpoint) -> Checkpoint:
    settings = hf_files.read_settings(source)
    settings.refuse_others(_SUPPORTED)
    values = settings.get("transformer_layer_config", ConfigDict)
    family = family_of(values, settings.origin)
    if family not in (*_BUILT_IN_FAMILIES, qwen.QWEN3):
        raise settings.error("the MTP head's layer is not Qwen3's or Qwen3.5's")
    tensors = hf_files.renamed(hf_files.read_tensors(source, settings), _SPECULATORS_NAMES)
    # speculators never trains these copies of the target's tables.
    copies = ("embed_tokens.", "lm_head.", "verifier_")
    tensors = {name: each for name, each in tensors.items() if not name.startswith(copies)}
    own = _parse_layer(family, text_config(values, settings.origin), settings.origin)
    return _read(source.name, tensors, family, own, target)


def read_built_in(source: CheckpointFiles, target: Checkpoint) -> Checkpoint | None:
    settings = hf_files.read_settings(source)
    if (family := family_of(settings.values, settings.origin)) not in _BUILT_IN_FAMILIES:
        return None
    # The tensors decide, because transformers keeps the head's setting but does not save the head.
    tensors = {
        name.removeprefix("mtp."): tensor
        for name, tensor in hf_files.read_tensors(source, settings).items()
        if name.startswith("mtp.")
    }
    if not tensors:
        return None
    values = text_config(settings.values, settings.origin)
    HfSettings(values, {}, settings.origin).refuse_others(_SUPPORTED)
    own = last_attention_layer(target.config)
    return _read(source.name, tensors, family, own, target)


def last_attention_layer(model: ModelConfig) -> ModelConfig:
    """The head's one layer is like the model's layers of full attention."""
    return replace(model, layer_configs=(model.layer_configs[max(model.kv_shapes)],))


def build(head: StoredHead, own: ModelConfig) -> Checkpoint:
    fields = head.common_fields(own, own.hidden_size) | head.table_fields(own.hidden_size)
    return head.checkpoint(MtpConfig(**fields))


def _parse_layer(family: Family, values: ConfigDict, origin: str) -> ModelConfig:
    one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "architectures": None}
    return parse_family(family, values | one_layer, origin)


def _read(
    name: str, tensors: StoredTensors, family: Family, own: ModelConfig, target: Checkpoint
) -> Checkpoint:
    try:
        tensors = family.layout.prepare(tensors)
    except ValueError as error:
        raise ForedraftError(f"in the MTP head of {name}, {error}") from None
    if family in _BUILT_IN_FAMILIES:
        for key in tensors.keys() & {
            f"{each}.weight" for each in _MODULES.values() if each != "fc"
        }:
            tensors[key] = tensors[key].view_as(PlusOne)
    layout = hf_files.head_layout(_MODULES, {}, family.layout)
    return build(StoredHead(name, tensors, layout, target), own)
