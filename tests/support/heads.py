"""Tiny draft heads, saved as their authors publish them, and the tiny targets that they fit.

    target = make_target(tmp_path / "target", HEADS["dflash"].target)
    head = make_head(tmp_path / "head", HEADS["dflash"], target)

Names, shapes and settings follow each head's own code, and none comes from foredraft's readers.
"""

import json
import shutil
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from support import families
from support.checkpoints import VOCABULARY, random_checkpoint, write_json

TARGET_HIDDEN = 72
LLAMA_LAYERS = 8  # With fewer, EAGLE-3's default taps would coincide.
MASK_TOKEN = 2
SLIDING, FULL = "sliding_attention", "full_attention"

# Every head's layers differ from its target's in these, so a reader cannot confuse the two.
HEAD_DIM, QUERY_HEADS, KV_HEADS, INTERMEDIATE = 16, 4, 2, 84
ROPE_THETA, NORM_EPS = 300.0, 1e-6

GEMMA_WINDOW = 9
_TARGETS = {
    # transformers' MtpModel needs the last layer to be one of full attention, as it is in Qwen's.
    "qwen3_5": families.with_towers(families.SMALL["qwen3_5"] | {"num_hidden_layers": 4}),
    "qwen3_5_moe": families.SMALL["qwen3_5_moe"],
    "gemma4": families.SMALL["gemma4"] | {"sliding_window": GEMMA_WINDOW},
    "gemma4_moe": families.SMALL["gemma4_moe"] | {"sliding_window": GEMMA_WINDOW},
}
# Heads are fitted to these two. With tied tables, a random target mostly repeats one token. With
# the released ropes, too few of a tiny head's dimensions turn from one position to the next.
_QWEN_ROPE = {"rope_theta": 20.0, "partial_rotary_factor": 0.75, "mrope_section": [5, 5, 5]}
_TARGETS["qwen3_5_varied"] = families.SMALL["qwen3_5"] | {
    "num_hidden_layers": 4,
    "tie_word_embeddings": False,
    "rope_parameters": families.SMALL["qwen3_5"]["rope_parameters"] | _QWEN_ROPE,
}
_TARGETS["gemma4_varied"] = _TARGETS["gemma4"] | {
    "tie_word_embeddings": False,
    "rope_parameters": {
        name: rope | {"rope_theta": 20.0}
        for name, rope in _TARGETS["gemma4"]["rope_parameters"].items()
    },
}


def make_target(folder, family):
    if family == "llama":
        return random_checkpoint(folder, num_hidden_layers=LLAMA_LAYERS)
    families.make(folder, _TARGETS[family], families.TOKENS)
    return folder


def make_head(folder, head, target, weights=None):
    """Returns the folder. For an MTP head, that is a copy of the target with the head inside."""
    weights = weights or head.weights()
    if isinstance(head, Mtp):
        shutil.copytree(target, folder)
        config = json.loads((folder / "config.json").read_text())
        config.get("text_config", config).update(head.config())
        weights = load_file(folder / "model.safetensors") | weights
    else:
        Path(folder).mkdir(parents=True)
        config = head.config()
    write_json(folder / "config.json", config)
    save_file(weights, folder / head.file, metadata={"format": "pt"})
    return folder


def normal(name, shape):
    """Seeded by the name, so a tensor's values do not depend on which others exist."""
    return np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)


@dataclass(frozen=True, kw_only=True)
class Head:
    target: str = "llama"  # The family to give make_target.
    # The target's ids of the rows of a reduced output table.
    draft_tokens: tuple[int, ...] | None = field(default=None, repr=False)

    file = "model.safetensors"

    def config(self):
        raise NotImplementedError

    def shapes(self):
        raise NotImplementedError

    def weights(self):
        weights = {name: self._random(name, shape) for name, shape in self.shapes().items()}
        if self.draft_tokens:
            tokens = np.array(self.draft_tokens)
            weights["d2t"] = tokens - np.arange(len(tokens))
            weights["t2d"] = np.isin(np.arange(VOCABULARY), tokens)
        return weights

    @property
    def draft_vocabulary(self):
        return len(self.draft_tokens) if self.draft_tokens else VOCABULARY

    def _random(self, name, shape):
        values = normal(name, shape)
        if name.endswith("bias"):
            return values / 5
        if len(shape) == 1:
            return 1 + values / 5
        # Sharp attention makes positions matter.
        gain = 2 if name.endswith(("q_proj.weight", "k_proj.weight", "lm_head.weight")) else 1
        return values * (gain / shape[-1] ** 0.5)


@dataclass(frozen=True, kw_only=True)
class Mtp(Head):
    target: str = "qwen3_5"
    fuses_experts: bool = False

    def config(self):
        return {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}

    def shapes(self):
        size, config = TARGET_HIDDEN, _TARGETS[self.target]
        text = config.get("text_config", config)
        dim = text["head_dim"]
        queries, keys = text["num_attention_heads"] * dim, text["num_key_value_heads"] * dim
        layer = {
            "input_layernorm.weight": (size,),
            "post_attention_layernorm.weight": (size,),
            "self_attn.q_proj.weight": (2 * queries, size),  # Half of it is the output's gate.
            "self_attn.k_proj.weight": (keys, size),
            "self_attn.v_proj.weight": (keys, size),
            "self_attn.o_proj.weight": (size, queries),
            "self_attn.q_norm.weight": (dim,),
            "self_attn.k_norm.weight": (dim,),
        }
        norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        return (
            {"mtp.fc.weight": (size, 2 * size)}
            | {f"mtp.{norm}.weight": (size,) for norm in norms}
            | _under("mtp.layers.0", layer | _under("mlp", self._mlp_shapes(text)))
        )

    def _mlp_shapes(self, text):
        size = TARGET_HIDDEN
        if "num_experts" not in text:
            return _mlp(size, text["intermediate_size"])
        count, width = text["num_experts"], text["moe_intermediate_size"]
        shapes = {"gate.weight": (count, size), "shared_expert_gate.weight": (1, size)}
        shapes |= _under("shared_expert", _mlp(size, text["shared_expert_intermediate_size"]))
        if self.fuses_experts:
            shapes["experts.gate_up_proj"] = (count, 2 * width, size)
            shapes["experts.down_proj"] = (count, size, width)
        else:
            for expert in range(count):
                shapes |= _under(f"experts.{expert}", _mlp(size, width))
        return shapes

    def _random(self, name, shape):
        # These norms multiply by 1 + weight.
        return super()._random(name, shape) - np.float32(len(shape) == 1)


@dataclass(frozen=True, kw_only=True)
class Assistant(Head):
    target: str = "gemma4"
    has_centroids: bool = False

    hidden, centroids, best_centroids = 40, 29, 8
    layer_types = (SLIDING, SLIDING, FULL)

    def config(self):
        text = _TARGETS[self.target] | {
            "hidden_size": self.hidden,
            "intermediate_size": INTERMEDIATE,
            "num_attention_heads": QUERY_HEADS,
            "num_hidden_layers": len(self.layer_types),
            "num_kv_shared_layers": len(self.layer_types),
            "layer_types": list(self.layer_types),
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": 0,
            "use_double_wide_mlp": False,
            "use_bidirectional_attention": None,
            "enable_moe_block": False,
            "final_logit_softcapping": None,
        }
        return {
            "model_type": "gemma4_assistant",
            "architectures": ["Gemma4AssistantForCausalLM"],
            "backbone_hidden_size": TARGET_HIDDEN,
            "use_ordered_embeddings": self.has_centroids,
            "num_centroids": self.centroids,
            "centroid_intermediate_top_k": self.best_centroids,
            "tie_word_embeddings": True,
            "text_config": text,
        }

    def shapes(self):
        size, text = self.hidden, _TARGETS[self.target]
        shapes = {
            "pre_projection.weight": (size, 2 * TARGET_HIDDEN),
            "post_projection.weight": (TARGET_HIDDEN, size),
            "model.embed_tokens.weight": (VOCABULARY, size),
            "model.norm.weight": (size,),
        }
        norms = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        for index, layer_type in enumerate(self.layer_types):
            dim = text["global_head_dim" if layer_type == FULL else "head_dim"]
            layer = {
                "self_attn.q_proj.weight": (QUERY_HEADS * dim, size),
                "self_attn.q_norm.weight": (dim,),
                "self_attn.o_proj.weight": (size, QUERY_HEADS * dim),
                "layer_scalar": (1,),
            }
            layer |= {f"{norm}_layernorm.weight": (size,) for norm in norms}
            layer |= _under("mlp", _mlp(size, INTERMEDIATE))
            shapes |= _under(f"model.layers.{index}", layer)
        if self.has_centroids:
            shapes["masked_embedding.centroids.weight"] = (self.centroids, size)
        return shapes

    def weights(self):
        weights = super().weights()
        if self.has_centroids:
            weights["masked_embedding.token_ordering"] = normal("order", VOCABULARY).argsort()
        return weights

    def _random(self, name, shape):
        # Gemma 4 leaves the scale of attention to the norms of queries and keys.
        return super()._random(name, shape) * (0.6 if name.endswith("q_norm.weight") else 1)


@dataclass(frozen=True, kw_only=True)
class Eagle3(Head):
    format: str  # "original", "specforge" or "speculators"
    # Indices into transformers' hidden_states. The original format can have only these three.
    taps: tuple[int, ...] = (2, LLAMA_LAYERS // 2, LLAMA_LAYERS - 3)
    hidden: int = TARGET_HIDDEN
    layers: int = 1
    layer_family: str = "llama"
    has_embedding: bool = False
    flags: tuple[str, ...] = ()  # The settings that are true.

    def config(self):
        layer = _layer_config(self.layer_family, self.hidden, self.layers)
        config = {"draft_vocab_size": self.draft_vocabulary} | dict.fromkeys(self.flags, True)
        if self.hidden != TARGET_HIDDEN:
            config["target_hidden_size"] = TARGET_HIDDEN
        if self.format == "original":
            return layer | config | {"architectures": ["LlamaForCausalLM"]}
        if self.format == "specforge":
            config["architectures"] = ["LlamaForCausalLMEagle3"]
            outputs = [tap - 1 for tap in self.taps]
            return layer | config | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": outputs}}
        config["eagle_aux_hidden_state_layer_ids"] = list(self.taps)
        return _speculators_config("eagle3", "Eagle3DraftModel", layer) | config

    def layer_name(self, index):
        return f"layers.{index}" if self.format == "speculators" else "midlayer"

    def shapes(self):
        size, joined = self.hidden, len(self.taps) * TARGET_HIDDEN
        shapes = {
            "fc.weight": (size, joined),
            "norm.weight": (size,),
            "lm_head.weight": (self.draft_vocabulary, size),
            f"{self.layer_name(0)}.hidden_norm.weight": (size,),
        }
        for index in range(self.layers):
            inputs = size if index else 2 * size
            shapes |= _under(self.layer_name(index), _layer(self.layer_family, size, inputs))
        if self.has_embedding:
            shapes["embed_tokens.weight"] = (VOCABULARY, size)
        if "norm_before_fc" in self.flags:
            shapes["input_norm.weight"] = (joined,)
        if "fc_norm" in self.flags:
            shapes |= {f"fc_norm.{i}.weight": (TARGET_HIDDEN,) for i in range(len(self.taps))}
        return shapes


@dataclass(frozen=True, kw_only=True)
class DFlash(Head):
    format: str  # "z-lab", "specforge" or "speculators"
    variant: str = "dflash"  # Or "dspark" or "dflash2".
    taps: tuple[int, ...] = (1, 4, 7)  # Indices into transformers' hidden_states.
    states_taps: bool = True  # If false, they are left to the format's default.
    layer_types: tuple[str, ...] = (FULL, FULL)
    window: int | None = None
    is_sliding_causal: bool = True
    sample_from_anchor: bool = False
    input_embedding_scale: float | None = None
    output_multiplier: float | None = None
    final_logit_softcapping: float | None = None

    block_size, rank, selector_top_k, conv_taps, conv_group = 5, 10, 6, 2, 12

    def config(self):
        layer = _layer_config("qwen3", TARGET_HIDDEN, len(self.layer_types))
        layer |= {"layer_types": list(self.layer_types), "sliding_window": self.window}
        layer["use_sliding_window"] = self.window is not None
        settings = {"mask_token_id": MASK_TOKEN} | self._variant_settings()
        name = {"dflash": "DFlash", "dspark": "DSpark", "dflash2": "DFlash2"}[self.variant]
        if self.format == "speculators":
            settings |= {
                "block_size": self.block_size,
                "draft_vocab_size": self.draft_vocabulary,
                "aux_hidden_state_layer_ids": list(self.taps),
                "sliding_window_non_causal": not self.is_sliding_causal,
                "sample_from_anchor": self.sample_from_anchor,
            }
            return _speculators_config(self.variant, f"{name}DraftModel", layer) | settings
        if self.states_taps:
            settings["target_layer_ids"] = [tap - 1 for tap in self.taps]
        for key in ("input_embedding_scale", "output_multiplier", "final_logit_softcapping"):
            if getattr(self, key):
                settings[key] = getattr(self, key)
        if not self.is_sliding_causal:
            layer["is_causal"] = False
        # DFlash2's checkpoints moved the block's size into dflash_config.
        (settings if self.variant == "dflash2" else layer)["block_size"] = self.block_size
        return layer | {
            "architectures": [f"{name}DraftModel"],
            "num_target_layers": LLAMA_LAYERS,
            "dflash_config": settings,
        }

    def _variant_settings(self):
        if self.variant == "dspark":
            return {
                "markov_rank": self.rank,
                "markov_head_type": "vanilla",
                "enable_confidence_head": True,
                "confidence_head_with_markov": True,
            }
        if self.variant == "dflash2":
            return {
                "conv_kernel_size": self.conv_taps,
                "conv_group_size": self.conv_group,
                "selector_rank": self.rank,
                "selector_top_k": self.selector_top_k,
            }
        return {}

    def shapes(self):
        size, layer = TARGET_HIDDEN, _layer("qwen3", TARGET_HIDDEN, TARGET_HIDDEN)
        shapes = {
            "fc.weight": (size, len(self.taps) * size),
            "hidden_norm.weight": (size,),
            "norm.weight": (size,),
        }
        if self.draft_tokens:
            shapes["lm_head.weight"] = (self.draft_vocabulary, size)
        if self.variant == "dspark":
            shapes |= {
                "markov_head.markov_w1.weight": (VOCABULARY, self.rank),
                "markov_head.markov_w2.weight": (self.draft_vocabulary, self.rank),
                "confidence_head.proj.weight": (1, size + self.rank),
                "confidence_head.proj.bias": (1,),
            }
        if self.variant == "dflash2":
            convolution = {
                "base_kernel": (2, self.conv_taps, size),
                "kernel_projection.weight": (2 * self.conv_taps * size // self.conv_group, size),
            }
            layer |= _under("attention_conv", convolution) | _under("mlp_conv", convolution)
            shapes |= {
                "candidate_selector.predecessor_codebook": (VOCABULARY, self.rank),
                "candidate_selector.successor_codebook": (VOCABULARY, self.rank),
                "candidate_selector.hidden_projection.weight": (self.rank, size),
            }
        for index in range(len(self.layer_types)):
            shapes |= _under(f"layers.{index}", layer)
        return shapes

    def _random(self, name, shape):
        values = super()._random(name, shape)
        if name.endswith("base_kernel"):
            return values * 2 + np.float32([[1], [0]])  # A row mostly keeps its own values.
        if name.endswith("kernel_projection.weight"):
            return values / 4
        if name.endswith("q_norm.weight"):  # The norms undo the projections' gain.
            return values * 2
        return values * 2 if "codebook" in name or "markov" in name else values


@dataclass(frozen=True, kw_only=True)
class Medusa(Head):
    layers: int = 1

    heads = 4
    file = "medusa_lm_head.safetensors"

    def config(self):
        return {
            "base_model_name_or_path": "tiny/target",
            "medusa_num_heads": self.heads,
            "medusa_num_layers": self.layers,
        }

    def shapes(self):
        size, shapes = TARGET_HIDDEN, {}
        for head in range(self.heads):
            for layer in range(self.layers):
                shapes |= _under(
                    f"{head}.{layer}.linear", {"weight": (size, size), "bias": (size,)}
                )
            shapes[f"{head}.{self.layers}.weight"] = (VOCABULARY, size)
        return shapes


def _under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _mlp(size, width):
    return {
        "gate_proj.weight": (width, size),
        "up_proj.weight": (width, size),
        "down_proj.weight": (size, width),
    }


def _layer(family, size, attention_inputs):
    shapes = _under("mlp", _mlp(size, INTERMEDIATE)) | {
        "input_layernorm.weight": (size,),
        "post_attention_layernorm.weight": (size,),
        "self_attn.q_proj.weight": (QUERY_HEADS * HEAD_DIM, attention_inputs),
        "self_attn.k_proj.weight": (KV_HEADS * HEAD_DIM, attention_inputs),
        "self_attn.v_proj.weight": (KV_HEADS * HEAD_DIM, attention_inputs),
        "self_attn.o_proj.weight": (size, QUERY_HEADS * HEAD_DIM),
    }
    if family == "qwen3":
        shapes |= {"self_attn.q_norm.weight": (HEAD_DIM,), "self_attn.k_norm.weight": (HEAD_DIM,)}
    return shapes


def _layer_config(family, size, layers):
    return {
        "model_type": family,
        "vocab_size": VOCABULARY,
        "hidden_size": size,
        "intermediate_size": INTERMEDIATE,
        "num_hidden_layers": layers,
        "num_attention_heads": QUERY_HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_DIM,
        "hidden_act": "silu",
        "max_position_embeddings": 1024,
        "rms_norm_eps": NORM_EPS,
        "rope_theta": ROPE_THETA,
        "tie_word_embeddings": False,
    }


def _speculators_config(algorithm, architecture, layer):
    layer = dict(layer)
    layer["rope_parameters"] = {"rope_type": "default", "rope_theta": layer.pop("rope_theta")}
    return {
        "architectures": [architecture],
        "speculators_model_type": algorithm,
        "speculators_config": {
            "algorithm": algorithm,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {"name_or_path": "tiny/target", "architectures": ["LlamaForCausalLM"]},
        },
        "transformer_layer_config": layer,
    }


# The gaps are irregular, so a row's index, its offset and its token all differ.
_REDUCED = tuple(np.flatnonzero(normal("reduced", VOCABULARY) > -0.8).tolist())

HEADS = {
    "mtp": Mtp(),
    "mtp_moe": Mtp(target="qwen3_5_moe"),
    "mtp_moe_fused": Mtp(target="qwen3_5_moe", fuses_experts=True),
    "assistant": Assistant(),
    "assistant_centroids": Assistant(has_centroids=True),
    "assistant_moe": Assistant(target="gemma4_moe"),
    "eagle3": Eagle3(format="original", draft_tokens=_REDUCED),
    "eagle3_specforge": Eagle3(
        format="specforge",
        taps=(1, 3, 6),
        hidden=56,
        has_embedding=True,
        flags=("fc_norm",),
        draft_tokens=_REDUCED,
    ),
    "eagle3_speculators": Eagle3(
        format="speculators",
        taps=(1, 3, 6),
        has_embedding=True,
        flags=("norm_before_residual", "norm_before_fc"),
        draft_tokens=_REDUCED,
    ),
    "eagle3_two_layers": Eagle3(
        format="speculators",
        taps=(0, 2, 3, 5, 7),
        layers=2,
        layer_family="qwen3",
        flags=("fc_norm", "norm_output"),
    ),
    "dflash": DFlash(format="z-lab"),
    "dflash_sliding": DFlash(
        format="z-lab",
        taps=(2, 6),
        states_taps=False,
        layer_types=(SLIDING, FULL),
        window=9,
        input_embedding_scale=3.0,
        output_multiplier=0.7,
        final_logit_softcapping=5.0,
    ),
    # speculators counts a window from the block's first row, and z-lab from each row. The windows
    # of heads in its format are longer than any test's text, so they only set what a block sees.
    "dflash_speculators": DFlash(
        format="speculators", layer_types=(FULL, SLIDING), window=512, draft_tokens=_REDUCED
    ),
    "dflash_from_anchor": DFlash(format="speculators", sample_from_anchor=True),
    "dspark": DFlash(
        format="speculators", variant="dspark", sample_from_anchor=True, draft_tokens=_REDUCED
    ),
    "dspark_specforge": DFlash(format="specforge", variant="dspark", sample_from_anchor=True),
    "dflash2": DFlash(
        format="z-lab",
        variant="dflash2",
        layer_types=(SLIDING, SLIDING),
        window=9,
        is_sliding_causal=False,
    ),
    "dflash2_speculators": DFlash(
        format="speculators",
        variant="dflash2",
        layer_types=(SLIDING, FULL),
        window=512,
        is_sliding_causal=False,
    ),
    "medusa": Medusa(),
    "medusa_two_layers": Medusa(layers=2),
}
