"""Writes a target and a draft with random weights, in the shapes of Llama 3.1 8B and 3.2 1B.

Every pass costs what the real models' would. How often the two agree is made up. Each token has a
large random code in the first columns of both tables, so the logits depend mostly on the last
token, and the draft's output table is the target's plus some noise. The layers add a few percent,
which is enough for a difference in their rounding to change a text.
"""

import argparse
import json
import math
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, models, pre_tokenizers

from foredraft._checkpoint.hf_config import family_of, parse_config
from foredraft._runtime.trimming import TRIMMED_TOKENS

LLAMA = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
SHAPES = {
    "target": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "draft": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
}
TINY = {
    "vocab_size": 1024,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
}
CODE_WIDTH, CODE_SPREAD, LOGIT_SPREAD, WEIGHT_SPREAD = 256, 100.0, 5.0, 0.015
# Drawing 9 billion numbers would take minutes. So each chunk of a matrix is a slice of one pool of
# numbers, from a random place.
CHUNK_SIZE = 1 << 21


def config_of(role: str, *, tiny: bool) -> dict[str, Any]:
    return LLAMA | (TINY if tiny else SHAPES[role])


def write_model(folder: Path, config: dict[str, Any], noise: float) -> None:
    specs, layout = parse_config(config, "").tensors, family_of(config, "").layout
    header, size = {}, 0
    for spec in specs.values():
        offsets = size, size + 2 * math.prod(spec.shape)
        entry = {"dtype": "BF16", "shape": spec.shape, "data_offsets": offsets}
        header[layout.name_of(spec)], size = entry, offsets[1]
    folder.mkdir(parents=True)
    if size > (free := shutil.disk_usage(folder).free):
        sys.exit(
            f"the weights in {folder} need {size / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free; "
            "set TMPDIR to a folder with more room"
        )

    code_shape = config["vocab_size"], CODE_WIDTH
    unit, output = LOGIT_SPREAD / math.sqrt(config["hidden_size"]), normal(1, code_shape)
    # As in real text, the lowest ids are the common ones. A trimmed vocabulary relies on that.
    output[TRIMMED_TOKENS:] /= 2
    codes = {
        "embedding": to_bf16(CODE_SPREAD * normal(0, code_shape)),
        "output": to_bf16(unit * (output + noise * normal(2, code_shape) if noise else output)),
    }
    pool, places = to_bf16(WEIGHT_SPREAD * normal(3, (2 * CHUNK_SIZE,))), np.random.default_rng(4)

    def chunks(name: str, rows: int, columns: int) -> Iterator[NDArray[np.uint16]]:
        for first in range(0, rows, step := CHUNK_SIZE // columns):
            count = min(step, rows - first)
            chunk = pool[places.integers(CHUNK_SIZE) :][: count * columns].reshape(count, columns)
            if name in codes:
                chunk = np.hstack((codes[name][first : first + count], chunk[:, CODE_WIDTH:]))
            yield chunk

    # The safetensors package would hold the whole model in memory before it wrote any of it.
    with (folder / "model.safetensors").open("wb") as file:
        encoded = json.dumps(header).encode()
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for name, spec in specs.items():
            is_norm = len(spec.shape) == 1
            for chunk in [to_bf16(np.ones(spec.shape))] if is_norm else chunks(name, *spec.shape):
                file.write(chunk.data)
    words = {str(token): token for token in range(config["vocab_size"])}
    tokenizer = Tokenizer(models.WordLevel(words, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))


def normal(seed: int, shape: tuple[int, ...]) -> NDArray[np.float32]:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def to_bf16(values: NDArray[np.floating[Any]]) -> NDArray[np.uint16]:
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--noise", type=float, required=True, help="More makes a worse draft.")
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args(argv)
    for role, noise in (("target", 0.0), ("draft", args.noise)):
        write_model(args.folder / role, config_of(role, tiny=args.tiny), noise)


if __name__ == "__main__":
    main()
