"""How checkpoints name and store the tensors that a model declares."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from foredraft._checkpoint import encodings
from foredraft._checkpoint.tensors import Joined, StoredTensor, StoredTensors, TensorView
from foredraft._models.attention import AttentionConfig
from foredraft._models.config import ModelConfig
from foredraft._models.tensor_spec import TensorSpec, tensor_name
from foredraft._types.errors import ForedraftError

# The parts of a checkpoint that read images or audio, and Qwen's multi-token prediction head.
_OTHER_TOWER = re.compile(
    r"(model\.)?(vision_tower|vision_embedder|visual|audio_tower|embed_vision|embed_audio"
    r"|multi_modal_projector|mtp)\."
)
MEDUSA_PREFIX = "medusa_head."  # Of the tensors of a Medusa head that is saved with its target.
_ONE_EXPERT = re.compile(r"(.+\.experts)\.\d+\.(gate|up|down)_proj\.weight")


@dataclass(frozen=True)
class TensorLayout:
    """Modules that have the same name are stored as one tensor, fused along their outputs.

    They are fused in the order in which the model declares them.
    """

    layer_prefix: str  # The layer's index replaces {}.
    modules: Mapping[str, str]  # The file's name for each TensorSpec.module.
    # Undoes the format's quirks: it drops unused tensors, renames others, and wraps some in views.
    # It raises ValueError if the tensors do not fit together.
    prepare: Callable[[StoredTensors], StoredTensors] = dict
    # The names to which neither .weight nor .bias is added. A bias's key is its module plus _bias.
    bare_names: Mapping[str, str] = field(default_factory=dict)
    # How many turns fused modules take, given the first. With 1, each is stored in one piece.
    turns: Callable[[TensorSpec], int] = lambda spec: 1

    def name(self, module: str, layer: int | None = None, *, is_bias: bool = False) -> str:
        prefix = "" if layer is None else self.layer_prefix.format(layer)
        if bare_name := self.bare_names.get(tensor_name(module, is_bias=is_bias)):
            return prefix + bare_name
        return prefix + self.modules[module] + (".bias" if is_bias else ".weight")

    def name_of(self, spec: TensorSpec) -> str:
        return self.name(spec.module, spec.layer, is_bias=spec.is_bias)

    def match(self, config: ModelConfig, stored: StoredTensors, model: str) -> StoredTensors:
        """Finds each declared tensor. A missing, misshapen or extra one is an error."""
        fused = defaultdict(list)
        for spec in config.tensors.values():
            fused[self.name_of(spec)].append(spec)
        matched: StoredTensors = {}
        for name, specs in fused.items():
            if name not in stored:
                raise ForedraftError(f"{model} lacks the tensor {name}")
            _check(stored[name], specs, f"{name} of {model}")
            matched |= self._split(stored[name], specs)
        if unused := stored.keys() - fused.keys() - self._leftovers(config):
            raise ForedraftError(
                f"{model} has the tensor {min(unused)!r:.80}, which its settings do not use"
            )
        return {name: matched[name] for name in config.tensors}

    def _split(self, tensor: StoredTensor, specs: list[TensorSpec]) -> StoredTensors:
        if len(specs) == 1:
            return {specs[0].name: tensor}
        axis, turns, first, parts = _output_axis(specs[0]), self.turns(specs[0]), 0, {}
        for spec in specs:
            span = range(first, first + spec.shape[axis] // turns)
            parts[spec.name], first = tensor.part(axis, span, turns), span.stop
        return parts

    def _leftovers(self, config: ModelConfig) -> set[str]:
        """Some files keep key and value weights for the layers that read another's KV cache."""
        return {
            self.name(module, index, is_bias=is_bias)
            for index, layer in enumerate(config.layer_configs)
            if isinstance(layer.mixer, AttentionConfig) and layer.mixer.kv_source is not None
            for module in ("key", "value", "key_norm")
            for is_bias in (False, True)
        }


def _output_axis(spec: TensorSpec) -> int:
    return -1 if spec.is_bias or len(spec.shape) == 1 else -2


def _check(tensor: StoredTensor, specs: list[TensorSpec], where: str) -> None:
    spec, axis = specs[0], _output_axis(specs[0])
    shape = list(spec.shape)
    shape[axis] = sum(each.shape[axis] for each in specs)
    if list(tensor.shape) != shape:
        raise ForedraftError(
            f"{where} has the shape {tensor.shape}, but its settings imply {tuple(shape)}"
        )
    is_readable = tensor.dtype in encodings.PLAIN_BYTES or (
        not spec.is_elementwise and encodings.can_dequantize(tensor.dtype)
    )
    if spec.on_disk and isinstance(tensor, TensorView):  # Its rows are read straight from the file.
        tensor, is_readable = tensor.whole, False
    if not is_readable:
        raise ForedraftError(f"{where} is stored as {tensor.dtype}, which is not supported")


def text_model_only(stored: StoredTensors) -> StoredTensors:
    """Drops a checkpoint's other towers, and names the rest as a plain text model would."""
    return {
        name.replace("language_model.", ""): tensor
        for name, tensor in stored.items()
        if not _OTHER_TOWER.match(name)
    }


def join_experts(stored: StoredTensors) -> StoredTensors:
    """Joins experts that are stored one by one into the tensors gate_up_proj and down_proj."""
    tensors = dict(stored)
    for prefix in {match[1] for match in map(_ONE_EXPERT.fullmatch, stored) if match}:
        count = 1
        while f"{prefix}.{count}.down_proj.weight" in stored:
            count += 1
        for joined, modules in (("gate_up", ["gate", "up"]), ("down", ["down"])):
            names = [f"{prefix}.{i}.{each}_proj.weight" for i in range(count) for each in modules]
            if missing := [name for name in names if name not in stored]:
                raise ValueError(f"the tensor {missing[0]!r:.80} is missing")
            parts = [tensors.pop(name) for name in names]
            if len({(each.dtype, each.shape) for each in parts}) > 1 or len(parts[0].shape) != 2:
                raise ValueError(f"the experts of {prefix!r:.80} differ in shape or type")
            rows, columns = parts[0].shape
            shape = count, len(modules) * rows, columns
            tensors[f"{prefix}.{joined}_proj"] = Joined.of(parts, shape)
    return tensors


def flatten_convolution(tensor: StoredTensor) -> StoredTensor:
    """Turns PyTorch's [channels, 1, taps] into [channels, taps]."""
    is_depthwise = len(tensor.shape) == 3 and tensor.shape[1] == 1
    return replace(tensor, shape=tensor.shape[::2]) if is_depthwise else tensor


def _prepare_llama(stored: StoredTensors) -> StoredTensors:
    """Drops the rope frequencies that old checkpoints store, because the config implies them."""
    return {name: tensor for name, tensor in stored.items() if not name.endswith(".inv_freq")}


LLAMA_LAYOUT = TensorLayout(
    "model.layers.{}.",
    {
        "embedding": "model.embed_tokens",
        "mixer_norm": "input_layernorm",
        "query": "self_attn.q_proj",
        "key": "self_attn.k_proj",
        "value": "self_attn.v_proj",
        "query_norm": "self_attn.q_norm",
        "key_norm": "self_attn.k_norm",
        "attention_out": "self_attn.o_proj",
        "feed_forward_norm": "post_attention_layernorm",
        "gate": "mlp.gate_proj",
        "up": "mlp.up_proj",
        "down": "mlp.down_proj",
        "final_norm": "model.norm",
        "output": "lm_head",
    },
    _prepare_llama,
)


def fused_experts(prefix: str) -> dict[str, str]:
    """The bare names under which transformers keeps a layer's experts."""
    gate_up, down = f"{prefix}.gate_up_proj", f"{prefix}.down_proj"
    return {"expert_gate": gate_up, "expert_up": gate_up, "expert_down": down}
