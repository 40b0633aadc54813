"""What each draft head should compute, in differentiable torch that shares nothing with foredraft.

A reference drafts after every position of a text at once. For the row t, the target has read the
tokens up to t, and paths[text, t] holds the token that it then chose and the first two drafted
ones. The result is [text, t, depth, vocabulary]: the logits of the token after each of those three.

MTP and Gemma's assistant run transformers' layers. The other heads are written out here, and
test_references.py holds them to logits that their authors' code gave.
"""

import copy
import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn.functional import linear, pad, rms_norm, silu
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, Gemma4AssistantForCausalLM
from transformers.modeling_layers import MtpModel

from support import heads
from support.checkpoints import VOCABULARY
from support.heads import FULL, HEAD_DIM, KV_HEADS, MASK_TOKEN, QUERY_HEADS, SLIDING

DEPTH = 3


@dataclass(frozen=True)
class TargetRun:
    """All that a head may read of its target, for a batch of texts of one length."""

    # Each is [text, position, hidden]. They enter each layer, and the last is after the final norm.
    hidden_states: tuple[Tensor, ...]
    embedding: Tensor
    output: Tensor
    model: torch.nn.Module | None = None
    shared_kv: dict | None = None


@cache
def load_target(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if model.config.model_type.startswith("qwen3_5"):  # Qwen's configs spell these another way.
        model.config.num_mtp_layers, model.config.mtp_layer_types = 1, [FULL]
    return model.requires_grad_(False)


def run_target(folder, texts):
    model = load_target(folder)
    options = {"return_shared_kv_states": True} if "gemma" in model.config.model_type else {}
    result = model(torch.as_tensor(texts), output_hidden_states=True, use_cache=False, **options)
    tables = model.get_input_embeddings().weight, model.lm_head.weight
    return TargetRun(result.hidden_states, *tables, model, result.get("shared_kv_states"))


def true_paths(texts):
    """The paths of drafts that are always right. Past a text's end they hold the token 0."""
    return pad(torch.as_tensor(texts), (0, DEPTH))[:, 1:].unfold(1, DEPTH, 1)


def as_tensors(weights):
    return {name: torch.tensor(array) for name, array in weights.items()}


def head_logits(head, weights, run, paths, *, prunes=True):
    """Tokens that the head does not score get -inf.

    Without `prunes`, centroids and DFlash2's selector leave out none, so all have a gradient.
    """
    match head:
        case heads.Mtp():
            return _mtp(weights, run, paths)
        case heads.Assistant():
            return _assistant(head, weights, run, paths, prunes)
        case heads.Eagle3():
            return _to_target_ids(weights, _eagle3(head, weights, run, paths))
        case heads.DFlash():
            return _to_target_ids(weights, _dflash(head, weights, run, paths, prunes))
        case heads.Medusa():
            return _medusa(head, weights, run)


def _to_target_ids(weights, logits):
    if "d2t" not in weights:
        return logits
    tokens = weights["d2t"] + torch.arange(len(weights["d2t"]))
    return logits.new_full((*logits.shape[:-1], VOCABULARY), -math.inf).index_copy(
        3, tokens, logits
    )


def _within(weights, prefix):
    start = f"{prefix}."
    return {name.removeprefix(start): w for name, w in weights.items() if name.startswith(start)}


def _additive(visible):
    return torch.zeros(visible.shape).masked_fill(~visible, -math.inf)[None, None]


def _chain_mask(length, depth):
    """A row sees the committed rows up to its own, and its own row of each drafted level."""
    own = torch.eye(length, dtype=torch.bool)
    return torch.cat([torch.ones_like(own).tril(), *[own] * depth], dim=1)


# MTP and Gemma's assistant


@cache
def _mtp_model(target):
    # Making it would otherwise initialize the tables that it shares with the target.
    return MtpModel(copy.deepcopy(target), 1).eval()


def _mtp(weights, run, paths):
    weights = _within(weights, "mtp")
    renamed = {
        "eh_proj.weight": weights["fc.weight"],
        "enorm.weight": weights["pre_fc_norm_embedding.weight"],
        "hnorm.weight": weights["pre_fc_norm_hidden.weight"],
        "post_norm.weight": weights["norm.weight"],
    }
    layer = _with_fused_experts(_within(weights, "layers.0"))
    renamed |= {f"mtp_block.{name}": tensor for name, tensor in layer.items()}

    model, kv_cache = _mtp_model(run.model), DynamicCache()
    state, length, levels = run.hidden_states[-1], paths.shape[1], []
    for depth in range(DEPTH):
        positions = torch.arange(length)[None] + 1 + depth
        rope = model.rotary_emb(state, positions.expand(3, -1, -1))
        mask = _additive(_chain_mask(length, depth))
        inputs = run.embedding[paths[..., depth]], state, rope, mask, positions, kv_cache
        state = functional_call(model.layers[0], renamed, inputs, strict=True)
        levels.append(linear(state, run.output))
    return torch.stack(levels, dim=2)


def _with_fused_experts(layer):
    if "mlp.experts.0.up_proj.weight" not in layer:
        return layer
    count = len(layer["mlp.gate.weight"])
    gate, up, down = (
        torch.stack([layer.pop(f"mlp.experts.{i}.{part}_proj.weight") for i in range(count)])
        for part in ("gate", "up", "down")
    )
    fused = {"mlp.experts.gate_up_proj": torch.cat([gate, up], 1), "mlp.experts.down_proj": down}
    return layer | fused


@cache
def _assistant_model(head):
    return Gemma4AssistantForCausalLM(AutoConfig.for_model(**head.config())).eval()


def _assistant(head, weights, run, paths, prunes):
    rows = torch.arange(paths.shape[1])
    age = rows[:, None] - rows
    options = {
        "attention_mask": {
            FULL: _additive(age >= 0),
            SLIDING: _additive((age >= 0) & (age < heads.GEMMA_WINDOW)),
        },
        "position_ids": rows[None] + 1,
        "shared_kv_states": run.shared_kv,
        "use_cache": False,
    }
    layers, layer_weights = _assistant_model(head).model, _within(weights, "model")
    state, levels = run.hidden_states[-1], []
    for depth in range(DEPTH):
        joined = torch.cat([run.model.get_input_embeddings()(paths[..., depth]), state], dim=-1)
        options["inputs_embeds"] = linear(joined, weights["pre_projection.weight"])
        y = functional_call(layers, layer_weights, (), options).last_hidden_state
        state = linear(y, weights["post_projection.weight"])
        logits = linear(y, weights["model.embed_tokens.weight"])
        if head.has_centroids and prunes:
            scores = linear(y, weights["masked_embedding.centroids.weight"])
            members = weights["masked_embedding.token_ordering"].view(head.centroids, -1)
            logits = _keep_only(
                logits, members[scores.topk(head.best_centroids).indices].flatten(2)
            )
        levels.append(logits)
    return torch.stack(levels, dim=2)


def _keep_only(logits, tokens):
    return torch.full_like(logits, -math.inf).scatter(-1, tokens, logits.gather(-1, tokens))


# The parts of a Llama or Qwen3 layer


def _norm(weights, name, x):
    return rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], heads.NORM_EPS)


def _mlp(layer, x):
    gate, up = (linear(x, layer[f"mlp.{part}_proj.weight"]) for part in ("gate", "up"))
    return linear(silu(gate) * up, layer["mlp.down_proj.weight"])


def _project(layer, part, x, positions):
    """Returns queries, keys or values as [..., query head, head dim]."""
    y = linear(x, layer[f"self_attn.{part}_proj.weight"]).unflatten(-1, (-1, HEAD_DIM))
    if f"self_attn.{part}_norm.weight" in layer:
        y = _norm(layer, f"self_attn.{part}_norm", y)
    if part != "v":
        frequencies = heads.ROPE_THETA ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        angles = positions[..., None, None] * frequencies
        cos, sin, (a, b) = angles.cos(), angles.sin(), y.chunk(2, dim=-1)
        y = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)
    return y if part == "q" else y.repeat_interleave(QUERY_HEADS // KV_HEADS, dim=-2)


def _attend(layer, q, context, own, sees_context, sees_own):
    """Each draft's rows attend to the text's context, and to keys and values of that draft alone.

    The axes are b for the text, t for the draft, i and j for its rows and s for the context.
    """
    q = q / HEAD_DIM**0.5
    scores = [
        torch.einsum("btihd,bshd->bhtis", q, context[0]) + _additive(sees_context),
        torch.einsum("btihd,btjhd->bhtij", q, own[0]) + _additive(sees_own),
    ]
    shares = torch.cat(scores, dim=-1).softmax(-1).split([s.shape[-1] for s in scores], dim=-1)
    mixed = torch.einsum("bhtis,bshd->btihd", shares[0], context[1])
    mixed = mixed + torch.einsum("bhtij,btjhd->btihd", shares[1], own[1])
    return linear(mixed.flatten(-2), layer["self_attn.o_proj.weight"])


# EAGLE-3


def _eagle3(head, weights, run, paths):
    taps = [run.hidden_states[tap] for tap in head.taps]
    if "fc_norm" in head.flags:
        taps = [_norm(weights, f"fc_norm.{index}", tap) for index, tap in enumerate(taps)]
    joined = torch.cat(taps, dim=-1)
    if "norm_before_fc" in head.flags:
        joined = _norm(weights, "input_norm", joined)
    x = linear(joined, weights["fc.weight"])[:, :, None]

    table = weights.get("embed_tokens.weight", run.embedding)
    kv_caches, levels = [([], []) for _ in range(head.layers)], []
    for depth in range(DEPTH):
        for index, kv_cache in enumerate(kv_caches):
            layer = _within(weights, head.layer_name(index))
            if index == 0:
                embedded = _norm(layer, "input_layernorm", table[paths[..., depth, None]])
                feature = _norm(layer, "hidden_norm", x)
                normed = torch.cat([embedded, feature], dim=-1)
                x = feature if "norm_before_residual" in head.flags else x
            else:
                normed = _norm(layer, "input_layernorm", x)
            x = x + _attend_along_chain(layer, normed, kv_cache, depth)
            x = x + _mlp(layer, _norm(layer, "post_attention_layernorm", x))
        final = _norm(weights, "norm", x)
        levels.append(linear(final, weights["lm_head.weight"]))
        x = final if "norm_output" in head.flags else x
    return torch.cat(levels, dim=2)


def _attend_along_chain(layer, x, kv_cache, depth):
    """`kv_cache` has a list of keys and one of values, to which each level adds an entry."""
    rows = torch.arange(x.shape[1])[:, None]
    for part, entries in zip("kv", kv_cache, strict=True):
        entries.append(_project(layer, part, x, rows + depth))
    context = [entries[0][:, :, 0] for entries in kv_cache]
    own = [torch.cat(entries, dim=2) for entries in kv_cache]
    q, sees_own = _project(layer, "q", x, rows + depth), torch.ones(1, 1, 1, dtype=torch.bool)
    return _attend(layer, q, context, own, (rows > rows.T)[:, None], sees_own)


# DFlash, DSpark and DFlash2


def _dflash(head, weights, run, paths, prunes):
    joined = torch.cat([run.hidden_states[tap] for tap in head.taps], dim=-1)
    context = _norm(weights, "hidden_norm", linear(joined, weights["fc.weight"]))
    block = pad(paths[..., :1], (0, head.block_size - 1), value=MASK_TOKEN)
    x = run.embedding[block] * (head.input_embedding_scale or 1)
    for index, layer_type in enumerate(head.layer_types):
        layer = _within(weights, f"layers.{index}")
        normed = _norm(layer, "input_layernorm", x)
        before, after = _convolutions(head, _within(layer, "attention_conv"), normed)
        x = x + after(_attend_in_block(head, layer, layer_type, before(normed), context))
        normed = _norm(layer, "post_attention_layernorm", x)
        before, after = _convolutions(head, _within(layer, "mlp_conv"), normed)
        x = x + after(_mlp(layer, before(normed)))

    first = 0 if head.sample_from_anchor else 1
    x = _norm(weights, "norm", x[:, :, first : first + DEPTH])
    logits = linear(x, weights.get("lm_head.weight", run.output)) * (head.output_multiplier or 1)
    if cap := head.final_logit_softcapping:
        logits = cap * torch.tanh(logits / cap)

    if head.variant == "dspark":
        markov = _within(weights, "markov_head")
        return logits + linear(markov["markov_w1.weight"][paths], markov["markov_w2.weight"])
    if head.variant == "dflash2":
        selector = _within(weights, "candidate_selector")
        gate = linear(x, selector["hidden_projection.weight"])
        pairs = linear(
            selector["predecessor_codebook"][paths] * gate, selector["successor_codebook"]
        )
        candidates = logits.topk(head.selector_top_k).indices
        return _keep_only(logits + pairs, candidates) if prunes else logits + pairs
    return logits


def _attend_in_block(head, layer, layer_type, x, context):
    rows, offsets = torch.arange(x.shape[1]), torch.arange(head.block_size)
    positions = rows[:, None] + 1 + offsets
    sees_context = rows <= rows[:, None, None]
    sees_own = torch.ones(1, head.block_size, head.block_size, dtype=torch.bool)
    if layer_type == SLIDING:
        sees_context = sees_context & (positions[..., None] - rows < head.window)
        sees_own = sees_own.tril() if head.is_sliding_causal else sees_own
    context = [_project(layer, part, context, rows) for part in "kv"]
    q, *own = (_project(layer, part, x, positions) for part in "qkv")
    return _attend(layer, q, context, own, sees_context, sees_own)


def _convolutions(head, weights, normed):
    """Returns what DFlash2 does to a part's input and to its output. Other heads do nothing."""
    if not weights:
        return (lambda x: x), (lambda x: x)
    deltas = linear(normed, weights["kernel_projection.weight"])
    deltas = deltas.unflatten(-1, (2, head.conv_taps, -1)).repeat_interleave(head.conv_group, -1)
    kernels = weights["base_kernel"] + deltas  # [text, t, row, side, tap, hidden]

    def along_block(kernel):
        return lambda x: sum(
            factors * pad(x, (0, 0, tap, -tap)) for tap, factors in enumerate(kernel.unbind(3))
        )

    return tuple(map(along_block, kernels.unbind(3)))


# Medusa


def _medusa(head, weights, run):
    levels = []
    for depth in range(DEPTH):
        x = run.hidden_states[-1]
        for index in range(head.layers):
            block = _within(weights, f"{depth}.{index}.linear")
            x = x + silu(linear(x, block["weight"], block["bias"]))
        levels.append(linear(x, weights[f"{depth}.{head.layers}.weight"]))
    return torch.stack(levels, dim=2)
