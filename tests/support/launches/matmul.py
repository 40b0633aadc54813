import torch

from foredraft._backends.torch.formats import KEPT_FORMATS
from foredraft._backends.torch.kernels import matmul
from foredraft._backends.torch.matrix import DeviceMatrix
from foredraft._backends.torch.weights import FusedLinear
from support.launches import meta


def meta_matrix(stored, outputs, inputs, dtype=torch.bfloat16):
    packed = KEPT_FORMATS.get(stored)
    return DeviceMatrix.empty(packed, outputs, range(inputs), dtype, torch.device("meta"))


def _multiply(rows, matrix):
    fused = FusedLinear.for_kernels([matrix], [matrix.outputs])
    matmul.linear(meta(rows, len(matrix.inputs)), fused)


def launch():
    for rows in (16, 64, 2048):
        for stored in ("bf16", "q4_0", "q4_k"):
            _multiply(rows, meta_matrix(stored, 4096, 14336))
        _multiply(rows, meta_matrix("f32", 128, 4096, torch.float32))  # A router.
    # Between them, these have every other trait. The largest tile needs the most of everything.
    for stored in ("q8_0", "q5_1", "q5_k", "q6_k", "iq4_xs", "mxfp4"):
        _multiply(2048, meta_matrix(stored, 4096, 14336))
