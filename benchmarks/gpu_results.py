"""The results of `make test-gpu`. Each is written at once, so a run that is cut off keeps it."""

import json
from pathlib import Path


class ResultFolder:
    """Several processes add to it in turn."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.text, self.records = path / "results.txt", path / "results.jsonl"

    def clear(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self.text.write_text("")
        self.records.write_text("")

    def add(self, kind: str, line: str, **figures: object) -> None:
        """Writes the line for people, and the figures for programs."""
        print(line, flush=True)
        for path, entry in (
            (self.text, line),
            (self.records, json.dumps({"kind": kind} | figures)),
        ):
            with path.open("a") as file:
                file.write(f"{entry}\n")
