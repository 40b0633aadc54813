"""Writes a trained draft as an ordinary checkpoint: the original's files, with new matrices."""

import shutil
from collections.abc import Mapping
from functools import partial

import torch
from msgspec import Struct
from safetensors.torch import load_file
from torch import Tensor

from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._checkpoint.files import CheckpointFiles
from foredraft._checkpoint.safetensors_files import list_tensors
from foredraft._checkpoint.tensors import Transposed
from foredraft._distill.folder import JobFolder, save_tensors, stored_tensors
from foredraft._system.atomic import write_atomically, writing
from foredraft._text.tokenizer import TEMPLATE_FILES

_COPIED_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.json",
    *TEMPLATE_FILES.values(),
)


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
        for name, weight in trained.items():
            stored = self._checkpoint.tensors[name]
            place = tensors[self._names[stored.path, stored.offset]]
            if isinstance(stored, Transposed):
                place = place[:, stored.first : stored.first + len(weight)].T
            place.copy_(weight)
        save_tensors(self._folder.model, tensors, scores)
