"""Writes a trained draft as an ordinary checkpoint: the original's files, with new matrices."""

import math
import shutil
from collections.abc import Mapping
from functools import partial

import torch
from msgspec import Struct
from safetensors.torch import load_file
from torch import Tensor

from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._checkpoint.encodings import PLAIN_BYTES
from foredraft._checkpoint.files import CheckpointFiles
from foredraft._checkpoint.safetensors_files import list_tensors
from foredraft._checkpoint.tensors import Joined, StoredTensor, Strided, Transposed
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
        if checkpoint.config.tensors[name].trainable and stored.dtype not in PLAIN_BYTES:
            raise OptionError(
                f"the draft {checkpoint.name} has {stored.dtype.upper()} weights, which cannot be "
                "trained; name a checkpoint with 16-bit or 32-bit floats with --draft"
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
        for name, weight in trained.items():
            self._store(weight.cpu(), self._checkpoint.tensors[name], tensors)
        save_tensors(self._folder.model, tensors, scores)

    def _store(self, values: Tensor, stored: StoredTensor, tensors: Mapping[str, Tensor]) -> None:
        """Writes the values into the file's tensors, at the places that `stored` reads."""
        if isinstance(stored, Joined):
            for part, some in zip(stored.parts, values.view(len(stored.parts), -1), strict=True):
                self._store(some, part, tensors)
        else:
            whole = tensors[self._names[stored.path, stored.offset]]
            whole.view(-1)[_flat_indices(stored)] = values.flatten().to(whole.dtype)


def _flat_indices(stored: StoredTensor) -> Tensor:
    """For each value of a view, its index in the file's tensor."""
    match stored:
        case Strided(whole=whole, first=first, run=run, period=period):
            size = PLAIN_BYTES[stored.dtype]
            periods = _flat_indices(whole).view(-1, period // size)
            return periods[:, first // size : (first + run) // size].flatten()
        case Transposed(whole=whole, first=first):
            matrices = _flat_indices(whole).view(whole.shape)
            return matrices[..., first : first + stored.shape[-2]].mT.flatten()
    assert type(stored) is StoredTensor, f"a {type(stored).__name__} cannot be written back"
    return torch.arange(math.prod(stored.shape))
