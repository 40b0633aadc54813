"""A job's folder: the trained checkpoint, and the state from which the job can resume.

distill.json           the job's settings, the time that it has used, and finally its report
work/answers/N         the target's answer to the Nth prompt, with its top logprobs
work/trainer           the weights and the optimizer, as of the last evaluation
model.safetensors ...  the best draft so far
"""

import fcntl
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from foredraft._system.atomic import UNFINISHED, write_atomically, writing
from foredraft._types.errors import ForedraftError, OptionError

FORMAT = 1

_MANIFEST = "distill.json"
_Notes = TypeVar("_Notes")


class Recipe(Struct, frozen=True, omit_defaults=True):
    """The settings that the stored work depends on. A job resumes only if they are the same."""

    target: str
    draft: str
    prompts: str  # A digest of the prompts.
    quantize: str | None
    max_tokens: int
    raw: bool
    seed: int
    dtype: str = "auto"


class DistillReport(Struct, frozen=True):
    """The job's result. Each pair is before and after training, on the held-out prompts."""

    answers: int
    held_out: int
    steps: int
    acceptance: tuple[float, float]
    tokens_per_second: tuple[float, float] | None  # None if there was no time to measure it.


class Manifest(Struct):
    format: int
    recipe: Recipe
    stage: Literal["answer", "train", "measure"] = "answer"
    minutes: float = 0.0  # The time limit of the latest run.
    seconds: float = 0.0
    # The time to load the target. Training leaves this much for the measuring stage.
    load_seconds: float = 0.0
    report: DistillReport | None = None


class JobFolder:
    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self.manifest = manifest
        self.answers = path / "work" / "answers"
        self.trainer = path / "work" / "trainer"
        self.model = path / "model.safetensors"

    @classmethod
    @contextmanager
    def open(cls, path: Path, recipe: Recipe) -> Iterator["JobFolder"]:
        """Starts a job in an empty folder, or resumes the same job."""
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_RDONLY)
        try:
            _lock(descriptor, path)
            folder = cls(path, _read_manifest(path, recipe))
            folder.save_manifest()
            yield folder
        finally:
            os.close(descriptor)

    def save_manifest(self) -> None:
        text = msgspec.json.format(msgspec.json.encode(self.manifest))
        write_atomically(self.path / _MANIFEST, lambda path: path.write_bytes(text))

    def reopen(self) -> None:
        """Discards the training and keeps the answers, so that the job can run again."""
        self.trainer.unlink(missing_ok=True)
        self.model.unlink(missing_ok=True)
        self.manifest.stage, self.manifest.report = "answer", None
        self.save_manifest()

    def require_room(self, needed: int) -> None:
        held = sum(path.stat().st_size for path in (self.trainer, self.model) if path.exists())
        if (free := shutil.disk_usage(self.path).free) < needed - held:
            raise ForedraftError(
                f"the disk of {self.path} has {free / 1e9:.1f} GB free, and training needs "
                f"{(needed - held) / 1e9:.1f} GB; make room, or choose another --out"
            )


def save_tensors(path: Path, tensors: Mapping[str, Tensor], notes: object = None) -> None:
    # transformers needs "format" to be "pt", so our version goes under "distill".
    metadata = {
        "format": "pt",
        "distill": str(FORMAT),
        "notes": msgspec.json.encode(notes).decode(),
    }

    def write(unfinished: Path) -> None:
        unfinished.parent.mkdir(parents=True, exist_ok=True)
        try:
            save_file(dict(tensors), unfinished, metadata)
        except SafetensorError as error:  # safetensors reports a full disk in this way too.
            raise OSError(str(error)) from None

    write_atomically(path, write)


@contextmanager
def stored_tensors(path: Path, notes: type[_Notes]) -> Iterator[tuple[Any, _Notes]]:
    """Opens a file that `save_tensors` wrote, and yields it with its decoded notes."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_format(metadata.get("distill"), path)
            yield file, msgspec.json.decode(metadata.get("notes", ""), type=notes)
    except (OSError, SafetensorError, msgspec.DecodeError) as error:
        raise ForedraftError(
            f"{path} cannot be read ({error}); restore it, or start again with another --out"
        ) from None


def _read_manifest(folder: Path, recipe: Recipe) -> Manifest:
    path = folder / _MANIFEST
    if all(each.name == _MANIFEST + UNFINISHED for each in folder.iterdir()):
        return Manifest(FORMAT, recipe)
    try:
        fields = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
        _check_format(fields["format"], path)
        manifest = msgspec.convert(fields, Manifest)
    except (OSError, KeyError, msgspec.DecodeError):
        raise OptionError(
            f"{folder} holds something other than a distillation; choose a new or empty --out"
        ) from None
    for name in Recipe.__struct_fields__:
        if (stored := getattr(manifest.recipe, name)) != getattr(recipe, name):
            other = "other prompts" if name == "prompts" else f"{name} set to {stored!r}"
            raise OptionError(
                f"{folder} holds a distillation with {other}; repeat its command to resume it, "
                "or choose another --out"
            )
    return manifest


def _check_format(version: object, path: Path) -> None:
    if str(version) != str(FORMAT):
        raise ForedraftError(
            f"{path} has the format {version!r:.20}, and this foredraft reads {FORMAT}; "
            "upgrade it, or choose another --out"
        )


def _lock(descriptor: int, path: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ForedraftError(f"another distillation is running in {path}") from None
