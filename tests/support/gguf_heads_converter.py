"""Converts tiny heads with llama.cpp, and compares what is read with what the originals give.

    PYTHONPATH=tests python -m support.gguf_heads_converter LLAMA_CPP_CHECKOUT

Only the converter's step for the vocabulary is replaced.
"""

import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from support.checkpoints import VOCABULARY, edit_json, write_tokenizer
from support.gguf_heads import differences, open_head
from support.heads import HEADS, Mtp, make_head, make_target

_CONVERT = f"""
import json, logging, sys
import convert_hf_to_gguf
from conversion.base import TextModel

def set_vocab(self):
    self.gguf_writer.add_token_list([str(token) for token in range({VOCABULARY})])
    if (mask := self.hparams.get("dflash_config", {{}}).get("mask_token_id")) is not None:
        self.gguf_writer.add_mask_token_id(mask)

def init(self, *arguments, original=TextModel.__init__, **options):
    original(self, *arguments, **options)
    self.set_vocab = lambda: set_vocab(self)

TextModel.__init__ = init
logging.disable(logging.WARNING)
for sys.argv[1:] in json.load(sys.stdin):
    convert_hf_to_gguf.main()
"""
_NAMES = "mtp mtp_moe mtp_moe_fused assistant assistant_moe eagle3 eagle3_speculators dflash dspark"
_HEADS = {name: HEADS[name] for name in [*_NAMES.split(), "dspark_specforge", "dflash2"]} | {
    "mtp_alone": HEADS["mtp"],
    "mtp_moe_alone": HEADS["mtp_moe"],
    "eagle3_llama3_rope": HEADS["eagle3"],
    "dflash_sliding": replace(HEADS["dflash_sliding"], states_taps=True),
    "dflash_adjacent_rope": HEADS["dflash"],
}
_LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0}
_LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
_CHANGES = {
    "eagle3_llama3_rope": {"rope_scaling": _LLAMA3_ROPE},
    "dflash_adjacent_rope": {"rope_is_neox_style": False},
}


def main(checkout, root):
    families = {head.target for head in _HEADS.values()}
    targets, jobs = {each: make_target(root / f"target_{each}", each) for each in families}, []
    for name, head in _HEADS.items():
        folder = make_head(root / name, head, targets[head.target])
        edit_json(folder / "config.json", **_CHANGES.get(name, {}))
        write_tokenizer(folder)  # Gemma's converter reads it apart from the vocabulary step.
        jobs.append([f"{folder}", "--outtype=f32", f"--outfile={folder}.gguf"])
        jobs[-1] += [f"--target-model-dir={targets[head.target]}"] + ["--mtp"] * ("alone" in name)
    jobs.sort(key=lambda job: "--mtp" in job)  # The converter never forgets that flag.
    command = [sys.executable, "-c", _CONVERT]
    subprocess.run(command, input=json.dumps(jobs), text=True, cwd=checkout, check=True)

    passed = True
    for name, head in _HEADS.items():
        folder, path, target = root / name, root / f"{name}.gguf", targets[head.target]
        is_mtp = isinstance(head, Mtp)
        original = open_head(folder, folder if is_mtp else target)
        converted = open_head(path, path if is_mtp and "alone" not in name else target)
        found = differences(converted, original)
        print(f"{name:24}{', '.join(found) or 'the same'}")
        passed &= not found
    return passed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not main(sys.argv[1], Path(folder)))
