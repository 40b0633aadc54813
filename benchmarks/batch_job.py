"""A batch job's peak memory and its time to the first answer, by the number of its prompts."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from string import ascii_lowercase
from time import perf_counter, sleep


def write_prompts(path: Path, count: int) -> None:
    """Each has new words, so that every cache of prompts, words or answers keeps filling."""
    chance = random.Random(0)
    with path.open("w") as file:
        for number in range(count):
            names = ["".join(chance.choices(ascii_lowercase, k=5)) for _ in range(5)]
            record = {"id": f"q{number}", "prompt": f"Which is the best name: {' '.join(names)}?"}
            print(json.dumps(record | {"seed": number}), file=file)


def measure(folder: Path, count: int, arguments: list[str]) -> str:
    prompts, output = folder / f"{count}.jsonl", folder / f"{count}-answers.jsonl"
    write_prompts(prompts, count)
    command = [sys.executable, "-m", "foredraft", "generate", *arguments]
    began = perf_counter()
    process = subprocess.Popen([*command, "--prompts", prompts, "--output", output])
    while not (output.exists() and output.stat().st_size):
        if process.poll():
            sys.exit(process.returncode)
        sleep(0.01)
    first = perf_counter() - began
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The job failed.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{count} prompts: at most {peak / 1e6:.0f} MB, the first answer after {first:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--counts", default="1000,10000")
    args, for_generate = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        for count in map(int, args.counts.split(",")):
            print(measure(Path(folder), count, for_generate), flush=True)


if __name__ == "__main__":
    main()
