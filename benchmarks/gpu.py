"""Tests and times foredraft on a GPU, offline and within 8 minutes. `make test-gpu` runs this.

The stages run one at a time, most valuable first. One that fails or runs out of time is reported,
and the rest still run. The benchmark's random weights take 19 GB in the temporary folder (TMPDIR).

python benchmarks/gpu.py
python benchmarks/gpu.py --stages int4 methods   # These share the whole time.
python benchmarks/gpu.py --device cpu --tiny     # This only tries out the benchmark.
"""

import argparse
import os
import platform
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from gpu_results import ResultFolder
from gpu_stages import Stage, run_stages

ROOT = Path(__file__).resolve().parent.parent
SECONDS = 465  # What is left of 8 minutes is for starting, and for deleting the weights.
# The seconds that are kept for each stage. `models` writes the weights that others read.
STAGES = {
    "kernels": 130,
    "models": 25,
    "bf16": 55,
    "methods": 70,
    "int4": 40,
    "int8": 35,
    "backend": 55,
    "transformers": 20,
    "reference": 30,
}
TESTS = {
    "kernels": ["kernels"],
    "backend": ["backends", "distill", "heads", "engine/test_distribution.py"],
}
CPU_STAGES = ("models", "methods", "transformers", "reference")  # These need no kernels.
STAGES_WITH_WEIGHTS = ("bf16", "methods", "int4", "int8", "reference")
TEST_PACKAGES = ("pytest", "hypothesis", "ml_dtypes")  # Without these, no test can run.
TEST_PROCESSES = 12  # Each compiles on one core, and its CUDA context takes some GPU memory.


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--results", type=Path, default=ROOT / "build/gpu", help="A folder.")
    parser.add_argument("--stages", nargs="+", choices=STAGES, help="Run only these.")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="For all the stages.")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--tiny", action="store_true", help="Use tiny models and short answers.")
    parser.add_argument("--noise", type=float, default=0.12, help="More makes a worse draft.")
    args = parser.parse_args(argv)
    possible = CPU_STAGES if args.device == "cpu" else STAGES
    wanted = set(args.stages or possible)
    if impossible := wanted.difference(possible):
        parser.error(f"the stage {min(impossible)} needs a GPU")
    if wanted.intersection(STAGES_WITH_WEIGHTS):
        wanted.add("models")
    args.stages = [name for name in STAGES if name in wanted]
    return args


def check_machine(args: argparse.Namespace, results: ResultFolder) -> None:
    """Exits with a message if the run cannot work here."""
    packages = ["torch", *(["triton"] if args.device == "cuda" else [])]
    needed = ["foredraft", *packages, *(TEST_PACKAGES if TESTS.keys() & args.stages else ())]
    if missing := [name for name in needed if not find_spec(name)]:
        sys.exit(
            f"{sys.executable} lacks {', '.join(missing)}, and this command installs nothing; "
            'run `pip install ".[dev]"` first, or name another Python with PYTHON='
        )
    facts = {"Python": platform.python_version()} | {name: version(name) for name in packages}
    if args.device == "cuda":
        import torch

        if not torch.cuda.is_available():
            sys.exit(f"PyTorch {torch.__version__} finds no CUDA device here")
        facts["GPUs"] = str(torch.cuda.device_count())
    line = ", ".join(f"{name} {value}" for name, value in facts.items())
    results.add("machine", line, **facts)


def command_for(name: str, args: argparse.Namespace, models: str) -> list[str | Path]:
    tiny = ["--tiny"] if args.tiny else []
    if name in TESTS:
        options = ["--gpu", "-m", "gpu", "-v", "--tb=short", "--continue-on-collection-errors"]
        if find_spec("xdist"):
            options += ["--numprocesses=auto", f"--maxprocesses={TEST_PROCESSES}"]
        paths = [ROOT / "tests" / path for path in TESTS[name]]
        return [sys.executable, "-m", "pytest", *options, *paths]
    if name == "models":
        script = ROOT / "benchmarks/gpu_models.py"
        return [sys.executable, script, models, f"--noise={args.noise}", *tiny]
    script = ROOT / "benchmarks/gpu_measure.py"
    return [sys.executable, script, name, models, args.results, f"--device={args.device}", *tiny]


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)
    deadline, results = time.monotonic() + args.seconds, ResultFolder(args.results)
    results.clear()
    check_machine(args, results)
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    environment.pop("TRITON_INTERPRET", None)
    with tempfile.TemporaryDirectory(prefix="foredraft-gpu-") as models:
        stages = [Stage(n, STAGES[n], command_for(n, args, models)) for n in args.stages]
        all_passed = run_stages(stages, deadline, results, environment)
    print(f"\n{results.text}:\n{results.text.read_text()}", end="")
    return 0 if all_passed else 1


if __name__ == "__main__":
    # As an exception, the signal ends the running stage and deletes the weights.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
