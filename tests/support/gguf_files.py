"""Writes checkpoints as GGUF files, with the gguf package, in the way of llama.cpp's converter."""

import json
import re

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from safetensors.numpy import load_file

from support.gguf_conversion import architecture_of, gguf_keys, gguf_tensors

# The offset of a block's float16 fields, and values for them that give weights of about 0.1.
_FLOAT16_FIELDS = {
    Kind.Q8_0: (0, [1e-3]),
    Kind.Q4_0: (0, [2e-2]),
    Kind.Q4_1: (0, [2e-2, -0.15]),
    Kind.Q5_0: (0, [1e-2]),
    Kind.Q5_1: (0, [1e-2, -0.15]),
    Kind.Q4_K: (0, [4e-4, 3e-3]),
    Kind.Q5_K: (0, [2e-4, 3e-3]),
    Kind.Q6_K: (208, [5e-5]),
    Kind.Q2_K: (80, [1e-2, 1e-2]),
    Kind.Q3_K: (108, [2e-3]),
    Kind.IQ4_NL: (0, [1e-3]),
    Kind.IQ4_XS: (0, [1e-4]),
    Kind.IQ3_XXS: (0, [1e-3]),
    Kind.IQ3_S: (0, [1e-3]),
    Kind.IQ2_XXS: (0, [2e-3]),
    Kind.IQ2_XS: (0, [2e-3]),
    Kind.IQ2_S: (0, [2e-3]),
    Kind.IQ1_S: (0, [1e-2]),
    Kind.IQ1_M: (48, [1e-2]),
    Kind.TQ1_0: (52, [0.1]),
    Kind.TQ2_0: (64, [0.1]),
}
_ALWAYS_FLOAT = r"ffn_gate_inp|conv1d|shortconv\.conv|\.bias$"


def random_blocks(rng, kind, shape):
    if kind == Kind.NVFP4:  # Four scales of about 0.03, then 64 nibbles.
        blocks = rng.integers(0, 256, (shape[0], shape[1] // 64, 36), np.uint8)
        blocks[..., :4] = rng.integers(16, 24, (*blocks.shape[:2], 4))
        return blocks.reshape(shape[0], -1)
    if kind not in _FLOAT16_FIELDS:
        return gguf.quantize(rng.normal(0, 0.1, shape).astype(np.float32), kind)
    numbers, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (shape[0], shape[1] // numbers, size), np.uint8)
    start, sizes = _FLOAT16_FIELDS[kind]
    halves = (sizes * rng.uniform(0.5, 1.5, (*blocks.shape[:2], 1))).astype(np.float16)
    if kind == Kind.IQ1_M:  # Its scale is spread over the top nibbles of four 16-bit fields.
        nibbles = (halves.view(np.uint16) >> np.uint16([0, 4, 8, 12]) & 15).astype(np.uint8)
        blocks[..., start + 1 :: 2] = blocks[..., start + 1 :: 2] & 15 | nibbles << 4
    else:
        blocks[..., start : start + 2 * len(sizes)] = halves.view(np.uint8)
    return blocks.reshape(shape[0], -1)


def tokenizer_metadata(folder, style="gpt-2", size=0):
    content = json.loads((folder / "tokenizer.json").read_text())
    config = json.loads((folder / "tokenizer_config.json").read_text())
    vocabulary, added = content["model"]["vocab"], content["added_tokens"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    kinds = {each["id"]: 3 if each["special"] else 4 for each in added}
    padding = range(len(tokens), size)
    merges = content["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": style,
        "tokenizer.ggml.tokens": tokens + [f"[PAD{at}]" for at in padding],
        "tokenizer.ggml.token_type": [kinds.get(at, 1) for at in range(len(tokens))]
        + [5] * len(padding),
        "tokenizer.ggml.merges": [m if isinstance(m, str) else " ".join(m) for m in merges],
        "tokenizer.ggml.bos_token_id": vocabulary[config["bos_token"]],
        "tokenizer.ggml.eos_token_id": vocabulary[config["eos_token"]],
        "tokenizer.ggml.add_bos_token": content["post_processor"] is not None,
        "tokenizer.chat_template": config["chat_template"],
    }


def write(path, architecture, metadata, tensors=None, parts=1):
    """`tensors` maps names to (data, type). Returns the first part's path."""
    tensors = tensors or {}
    writer = gguf.GGUFWriter(
        path, architecture, split_max_tensors=-(-len(tensors) // parts) * (parts > 1)
    )
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path if parts == 1 else path.with_name(f"{path.stem}-00001-of-{parts:05}.gguf")


def convert(folder, path, kind=Kind.F32, *, parts=1, metadata=None, extra=None):
    """`metadata` and `extra` replace keys and tensors. None removes one."""
    config = json.loads((folder / "config.json").read_text())
    architecture = architecture_of(config)
    tensors = {}
    for name, values in gguf_tensors(config, load_file(folder / "model.safetensors")).items():
        is_matrix = values.ndim > 1 and not re.search(_ALWAYS_FLOAT, name)
        own = kind if is_matrix else Kind.F32
        tensors[name] = gguf.quantize(np.ascontiguousarray(values, np.float32), own), own
    fields = {f"{architecture}.{key}": value for key, value in gguf_keys(config).items()}
    fields |= tokenizer_metadata(folder, size=config["vocab_size"]) | (metadata or {})
    tensors = {name: tensor for name, tensor in (tensors | (extra or {})).items() if tensor}
    return write(path, architecture, fields, tensors, parts)
