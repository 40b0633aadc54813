"""The settings and tensors of a head in Hugging Face's layout."""

from collections.abc import Mapping
from dataclasses import replace

from foredraft._checkpoint.family import Family
from foredraft._checkpoint.files import CheckpointFiles
from foredraft._checkpoint.hf_config import parse_family, quantization_of
from foredraft._checkpoint.hf_settings import ConfigDict, HfSettings
from foredraft._checkpoint.layouts import LLAMA_LAYOUT, TensorLayout
from foredraft._checkpoint.pickle_files import list_pickled_tensors
from foredraft._checkpoint.publishers import qwen
from foredraft._checkpoint.quantized import attach_scales
from foredraft._checkpoint.safetensors_files import has_safetensors, list_tensors, read_safetensors
from foredraft._checkpoint.tensors import StoredTensors
from foredraft._models.config import ModelConfig
from foredraft._models.rope import RopeScaling
from foredraft._types.errors import ForedraftError
from foredraft._types.options import Size

_PICKLE = "pytorch_model.bin"

# The layers of EAGLE-3 and DFlash are Llama's or Qwen3's, whatever model_type says. Their configs
# are often copies of the target's, so a layer slides only if layer_types says so.
_LAYERS = Family(
    ("LlamaForCausalLM",),
    slides=lambda settings, layer: False,
    window=lambda settings: settings.get("sliding_window", Size | None),
    supported={"hidden_activation": ["silu"], "attention_k_eq_v": [False]},
    partial_rope=True,
    other_rope_keys=qwen.QWEN3_5.other_rope_keys,
)


def read_settings(source: CheckpointFiles) -> HfSettings:
    return HfSettings(source.read_json("config.json"), {}, f"config.json of {source.name}")


def parse_layers(
    settings: HfSettings, *, qk_norm: bool, rope_scaling: RopeScaling | None = None
) -> ModelConfig:
    """Reads Llama's or Qwen3's layers, whose settings speculators' format nests."""
    values = settings.get("transformer_layer_config", ConfigDict, settings.values)
    defaults = {"head_dim": 128} if values.get("model_type") == "qwen3" else {}
    family = replace(_LAYERS, qk_norm=qk_norm, defaults=defaults)
    return parse_family(family, values | {"architectures": None}, settings.origin, rope_scaling)


def head_layout(
    modules: Mapping[str, str], bare_names: Mapping[str, str], base: TensorLayout = LLAMA_LAYOUT
) -> TensorLayout:
    """Adds to a family's names, which lose their first part as in `read_tensors`."""
    inherited = {module: name.removeprefix("model.") for module, name in base.modules.items()}
    return replace(
        base,
        layer_prefix="layers.{}.",
        modules={**inherited, **modules},
        bare_names={**base.bare_names, **bare_names},
    )


def read_tensors(source: CheckpointFiles, settings: HfSettings, *filenames: str) -> StoredTensors:
    """Reads the first of these files that exists, or else the usual ones.

    Trainers disagree on whether names begin with "model.", so that part is removed.
    """
    stored = _list_any(source, filenames)
    if quantization := quantization_of(settings.values, settings.origin):
        try:
            stored = attach_scales(stored, quantization)
        except ValueError as error:
            raise ForedraftError(f"in {source.name}, {error}") from None
    return {
        name.removeprefix("model."): tensor
        for name, tensor in stored.items()
        if not name.endswith(".inv_freq")
    }


def renamed(tensors: StoredTensors, prefixes: Mapping[str, str]) -> StoredTensors:
    """Replaces the first of the prefixes that each name has."""

    def rename(name: str) -> str:
        old = next((each for each in prefixes if name.startswith(each)), None)
        return name if old is None else prefixes[old] + name.removeprefix(old)

    return {rename(name): tensor for name, tensor in tensors.items()}


def _list_any(source: CheckpointFiles, filenames: tuple[str, ...]) -> StoredTensors:
    for filename in filenames:
        if source.has(filename):
            read = read_safetensors if filename.endswith(".safetensors") else list_pickled_tensors
            return read(source.weight_file(filename))
    if not has_safetensors(source) and source.has(_PICKLE):
        return list_pickled_tensors(source.weight_file(_PICKLE))
    return list_tensors(source)
