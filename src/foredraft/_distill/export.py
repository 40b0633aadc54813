"""Writes a trained draft as an ordinary checkpoint: the original's files, with new matrices."""

import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from msgspec import Struct
from safetensors.torch import load_file
from torch import Tensor

from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._checkpoint.encodings import PLAIN_BYTES
from foredraft._checkpoint.files import CheckpointFiles
from foredraft._checkpoint.safetensors_files import list_tensors
from foredraft._checkpoint.tensors import Joined, StoredTensor, Strided, TensorView, Transposed
from foredraft._distill.folder import JobFolder, save_tensors, stored_tensors
from foredraft._system.atomic import write_atomically, writing
from foredraft._text.tokenizer import TEMPLATE_FILES
from foredraft._types.errors import OptionError

_COPIED_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.json",
    *TEMPLATE_FILES.values(),
)

_FileTensors = Mapping[tuple[Path, int], Tensor]  # Flat, by their file and their offset in it.


class Scores(Struct):
    """Acceptance on the held-out answers.

    It is stored in the metadata of the exported weights, so it always describes those weights.
    """

    before: float  # Before training.
    best: float
    steps: int  # How many steps the best weights were trained for.

    @classmethod
    def of(cls, folder: JobFolder) -> "Scores":
        with stored_tensors(folder.model, cls) as (_, scores):
            return scores


def check_exportable(checkpoint: Checkpoint) -> None:
    """Trained weights are written in their original type, and nothing here quantizes them."""
    for name, stored in checkpoint.tensors.items():
        if checkpoint.config.tensors[name].trainable and (encoding := _quantization_of(stored)):
            raise OptionError(
                f"the draft {checkpoint.name} has {encoding} weights, which cannot be trained; "
                "name a checkpoint with 16-bit or 32-bit floats with --draft"
            )


class Exporter:
    def __init__(self, source: CheckpointFiles, checkpoint: Checkpoint, folder: JobFolder) -> None:
        self._source, self._checkpoint, self._folder = source, checkpoint, folder
        self._names = {
            (each.path, each.offset): name for name, each in list_tensors(source).items()
        }

    @torch.no_grad()
    def write(self, trained: Mapping[str, Tensor], scores: Scores) -> None:
        for filename in _COPIED_FILES:
            if original := self._source.find(filename, download=False):
                with writing(copy := self._folder.path / filename):
                    copy.parent.mkdir(exist_ok=True)
                write_atomically(copy, partial(shutil.copyfile, original))
        files = map(load_file, {path for path, _ in self._names})
        tensors = {name: tensor.clone() for file in files for name, tensor in file.items()}
        by_place = {place: tensors[name].view(-1) for place, name in self._names.items()}
        for name, weight in trained.items():
            _store(weight.cpu().flatten(), self._checkpoint.tensors[name], by_place)
        save_tensors(self._folder.model, tensors, scores)


def _quantization_of(stored: StoredTensor) -> str | None:
    """A view of FP8 weights has a plain type, so the tensors under a view are examined too."""
    if stored.dtype not in PLAIN_BYTES:
        return stored.dtype.upper()
    if isinstance(stored, Joined):
        return next(filter(None, map(_quantization_of, stored.parts)), None)
    return _quantization_of(stored.whole) if isinstance(stored, TensorView) else None


def _store(values: Tensor, stored: StoredTensor, files: _FileTensors) -> None:
    """Writes flat values into the files' tensors, at the places that `stored` reads."""
    if isinstance(stored, Joined):
        for part, some in zip(stored.parts, values.view(len(stored.parts), -1), strict=True):
            _store(some, part, files)
    elif isinstance(stored, TensorView):
        whole = _load(stored.whole, files)
        place = _select(stored, whole)
        place.copy_(values.view(place.shape))
        _store(whole, stored.whole, files)
    else:
        files[stored.path, stored.offset].copy_(values)


def _load(stored: StoredTensor, files: _FileTensors) -> Tensor:
    if isinstance(stored, Joined):
        return torch.cat([_load(part, files) for part in stored.parts])
    if isinstance(stored, TensorView):
        return _select(stored, _load(stored.whole, files)).flatten()
    return files[stored.path, stored.offset]


def _select(view: TensorView, whole: Tensor) -> Tensor:
    """The part of the flat `whole` that the view reads. It shares the memory of `whole`."""
    if isinstance(view, Transposed):
        return whole.view(view.whole.shape).narrow(-1, view.first, view.shape[-2]).mT
    assert isinstance(view, Strided)
    first, run, period = (size // whole.itemsize for size in (view.first, view.run, view.period))
    return whole.view(-1, period).narrow(1, first, run)
