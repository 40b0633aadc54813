"""Matrices and weights for the torch back end's kernels."""

from dataclasses import replace

import gguf
import numpy as np
import torch

from foredraft._backends.placement import Placement
from foredraft._backends.torch.formats import KEPT_FORMATS
from foredraft._backends.torch.matrix import DeviceMatrix
from foredraft._backends.torch.shard import Shard
from foredraft._backends.torch.weights import TorchWeights
from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.source import open_source
from foredraft._checkpoint.tensors import StoredTensor
from foredraft._checkpoint.weight_files import LocalFile
from support.gguf_files import random_blocks


def normal(device, dtype, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def stored_rows(stored, outputs, inputs):
    """Returns random blocks of a GGUF type, and the gguf package's values for them."""
    kind = gguf.GGMLQuantizationType[stored.upper()]
    rows = random_blocks(np.random.default_rng(outputs), kind, (outputs, inputs))
    return rows, torch.from_numpy(gguf.dequantize(rows, kind))


def random_matrix(device, stored, dtype, outputs, inputs):
    """Returns a matrix and its values. `inputs` is a range, and `stored` a GGUF type or None."""
    if stored is None:
        values = normal(device, dtype, outputs, len(inputs)) / 10
        return DeviceMatrix.plain(values), values
    rows, values = stored_rows(stored, outputs, inputs.stop + -inputs.stop % 256)
    matrix = DeviceMatrix.empty(KEPT_FORMATS[stored], outputs, inputs, dtype, device)
    matrix.fill(stored, rows)
    return matrix, values[:, inputs.start : inputs.stop].to(device, dtype)


def checkpoint_of(path):
    return read_checkpoint(open_source(str(path)))


def with_types(checkpoint, folder, types):
    """Replaces the named tensors with random blocks of the given GGUF types."""
    tensors = dict(checkpoint.tensors)
    for name, stored in types.items():
        shape = checkpoint.config.tensors[name].shape
        stored_rows(stored, np.prod(shape[:-1]), shape[-1])[0].tofile(folder / name)
        tensors[name] = StoredTensor(LocalFile.at(folder / name), 0, stored, shape)
    return replace(checkpoint, tensors=tensors)


def kernel_weights(checkpoint, device, rank=0, ranks=1, **options):
    placement = Placement("torch", (str(device),) * ranks, triton=True, **options)
    return TorchWeights(checkpoint, Shard(checkpoint.config, rank, ranks), placement)
