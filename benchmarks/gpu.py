"""Speed on a GPU, with random weights in the shapes of Llama 3.1 8B and Llama 3.2 1B.

Nothing is downloaded, and the pair takes 19 GB of temporary files. Every pass costs what the real
models' would. How often the two agree is made up: each model's logits depend on the last token
alone, through a random table, and the draft's table is the target's plus some noise.

python benchmarks/gpu.py
"""

import argparse
import json
import math
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from foredraft import LLM, SamplingParams, Speculation
from foredraft._api.prompt_record import PromptRecord
from foredraft._backends.backend import Placement, open_backend
from foredraft._bench.clients import LocalClient
from foredraft._bench.compare import compare, spread_of
from foredraft._bench.passes import PassTimer
from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.hf_config import family_of, parse_config
from foredraft._checkpoint.source import open_source
from foredraft._core.interfaces import Model

VOCABULARY = 128256
LLAMA = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
TARGET = LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
DRAFT = LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
CODE_WIDTH, LOGIT_SPREAD = 256, 5.0
CONTEXT, ROWS = 512, (1, 8, 16, 32, 64)


def write_model(folder: Path, config: dict[str, Any], noise: float) -> Path:
    def random(shape: tuple[int, ...], seed: int) -> torch.Tensor:
        return torch.randn(
            shape, device="cuda", generator=torch.Generator("cuda").manual_seed(seed)
        )

    layout, tensors, codes = family_of(config, "").layout, {}, (VOCABULARY, CODE_WIDTH)
    for index, (name, spec) in enumerate(parse_config(config, "").tensors.items()):
        shape = spec.shape
        # Each token has a large random code in the first CODE_WIDTH columns of both tables. The
        # other weights are tiny, so the layers take their full time but barely change the logits.
        values = random(shape, 3 + index) * 1e-3 if len(shape) == 2 else torch.ones(shape)
        if name == "embedding":
            values[:, :CODE_WIDTH] = 100 * random(codes, 0)
        if name == "output":
            unit = LOGIT_SPREAD / math.sqrt(shape[1])
            values[:, :CODE_WIDTH] = unit * (random(codes, 1) + noise * random(codes, 2))
        tensors[layout.name_of(spec)] = values.bfloat16().cpu()
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def load(folder: Path, *, cuda_graphs: bool) -> Model:
    backend = open_backend(Placement("torch", ("cuda:0",), cuda_graphs=cuda_graphs), 1)
    return backend.load(read_checkpoint(open_source(str(folder))), 2 * CONTEXT)


def time_passes(model: Model) -> str:
    costs = PassTimer(model, CONTEXT).costs(ROWS, repeats=30)
    return " ".join(f"{seconds * 1000:7.2f}" for seconds in costs.values())


def compare_methods(target: Path, draft: Path, prompts: int) -> None:
    settings: dict[str, dict[str, Any]] = {
        "off": {"speculation": "off"},
        "off, no graphs": {"speculation": "off", "cuda_graphs": False},
        "chain of 4": {"speculation": Speculation("chain", draft_tokens=4), "draft_device": "cuda"},
        "auto, one GPU": {"draft_device": "cuda"},
        "auto, CPU drafter": {"draft_device": "cpu"},
    }
    if torch.cuda.device_count() > 1:
        settings["auto, two GPUs"] = {"draft_device": "cuda:1"}
    texts = [" ".join(map(str, range(at * 200, at * 200 + 200))) for at in range(prompts)]
    params = SamplingParams(temperature=1, max_tokens=256, ignore_eos=True)
    with ExitStack() as stack:
        clients = {}
        for name, options in settings.items():
            options |= {"draft": None if name.startswith("off") else draft, "device": "cuda"}
            llm = stack.enter_context(
                LLM(target, kv_cache_tokens=4096, prefix_cache_tokens=0, **options)
            )
            clients[name] = LocalClient(llm, raw=True)
        *_, summaries = compare(clients, [PromptRecord("", text) for text in texts], params)
    for each in summaries:
        slowest, fastest = spread_of(each.answers) or (0, 0)
        print(
            f"{each.name:18} {each.tokens_per_second:6.1f} tokens/s "
            f"({slowest:.0f} to {fastest:.0f}) {each.speed_up:5.2f}x, "
            f"{each.tokens_per_round:5.2f} a round, {each.acceptance_rate or 0:.0%} accepted, "
            f"first token after {each.first_token_seconds * 1000:.0f} ms"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--noise", type=float, default=0.12, help="More makes a worse draft.")
    parser.add_argument("--prompts", type=int, default=5)
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    with tempfile.TemporaryDirectory() as root:
        target = write_model(Path(root, "target"), TARGET, 0)
        draft = write_model(Path(root, "draft"), DRAFT, args.noise)
        # While these stay loaded, every engine shares their weights and reads no file again.
        loaded = {
            f"{folder.name}, {launch}": load(folder, cuda_graphs=launch == "graphs")
            for folder in (target, draft)
            for launch in ("graphs", "eager")
        }
        print(f"Milliseconds for a pass of {ROWS} rows after {CONTEXT} tokens")
        for name, model in loaded.items():
            print(f"{name:18} {time_passes(model)}")
        compare_methods(target, draft, args.prompts)


if __name__ == "__main__":
    main()
