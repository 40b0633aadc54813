"""Converts a tiny checkpoint of each family with llama.cpp, and compares it with transformers.

    PYTHONPATH=tests python -m support.llama_cpp_converter LLAMA_CPP_CHECKOUT

The converter refuses a tokenizer whose hash it does not know, so its step for the vocabulary is
replaced. Its conversion of the settings and the weights is unchanged.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.checkpoints import edit_json, edit_tensors
from support.engines import load_model
from support.families import TOKENS, make, with_towers
from support.gguf_families import CONVERTIBLE, worst_weight_error
from support.kernels import relative_error
from support.passes import one_pass

# This runs in a process of its own, because the converter brings its own gguf package.
_CONVERT = """
import json, logging, sys
import convert_hf_to_gguf
from conversion.base import TextModel

def init(self, *arguments, original=TextModel.__init__, **options):
    original(self, *arguments, **options)
    self.set_vocab = lambda: self.gguf_writer.add_token_list(["unused"])

TextModel.__init__ = init
logging.disable(logging.WARNING)
for sys.argv[1:] in json.load(sys.stdin):
    convert_hf_to_gguf.main()
"""
_UNIFIED = {"model_type": "gemma4_unified_text", "enable_moe_block": False}
_CONFIGS = CONVERTIBLE | {
    "gemma4_unified": CONVERTIBLE["gemma4_moe"] | _UNIFIED,
    "mistral_small": CONVERTIBLE["qwen3"] | {"model_type": "mistral", "sliding_window": None},
    "gpt_oss_mxfp4": CONVERTIBLE["gpt_oss"],
}
_WITH_TOWERS = ("qwen3_5", "gemma4", "ministral3", "mistral_small")


def _add_prediction_head(tensors):
    """Published Qwen3.5 checkpoints have one, and transformers does not save it."""
    for name in [name for name in tensors if "language_model.layers.1." in name]:
        tensors["mtp.layers.0." + name.partition("layers.1.")[2]] = tensors[name].copy()


def _use_mxfp4(folder):
    """Gives gpt-oss random experts in its published format, and returns its new logits."""
    model, rng = AutoModelForCausalLM.from_pretrained(folder), np.random.default_rng(0)
    tensors = {}
    for name, weight in model.state_dict().items():
        if weight.dim() < 3:
            tensors[name] = weight.numpy()
            continue
        shape = len(weight), weight.shape[2], weight.shape[1] // 32
        blocks = tensors[f"{name}_blocks"] = rng.integers(0, 256, (*shape, 16), np.uint8)
        scales = tensors[f"{name}_scales"] = rng.integers(121, 124, shape, np.uint8)
        weight.copy_(convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales)))
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return model(torch.tensor([TOKENS])).logits[0].detach().numpy()


def main(checkout, root):
    expected, jobs = {}, []
    for name, config in _CONFIGS.items():
        published = with_towers(config) if name.startswith(_WITH_TOWERS) else config
        expected[name] = make(root / name, published, TOKENS)
        if name.startswith("qwen3_5"):
            edit_tensors(root / name, _add_prediction_head)
        if name.endswith("mxfp4"):
            expected[name] = _use_mxfp4(root / name)
        for kind in ("f32", "q8_0"):
            jobs.append([f"{root / name}", f"--outtype={kind}", f"--outfile={root / name}.{kind}"])
    command = [sys.executable, "-c", _CONVERT]
    subprocess.run(command, input=json.dumps(jobs), text=True, cwd=checkout, check=True)

    print(f"{'Relative errors':16}{'f32 logits':>12}{'q8_0 weights':>14}{'q8_0 logits':>13}")
    passed = True
    for name, logits in expected.items():
        exact, rounded = root / f"{name}.f32", root / f"{name}.q8_0"
        f32, q8_0 = (
            relative_error(one_pass(load_model(path), TOKENS), logits) for path in (exact, rounded)
        )
        weights = worst_weight_error(rounded, exact)
        # MXFP4's inputs are rounded to int8, which these random models magnify.
        passed &= f32 < (0.1 if name.endswith("mxfp4") else 0.003) and weights < 0.01
        print(f"{name:16}{f32:12.1e}{weights:14.1e}{q8_0:13.1e}")
    return passed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not main(sys.argv[1], Path(folder)))
