"""Launches kernels at real models' shapes, on tensors that have no memory.

Each module here has a function `launch`, which `support.cross_compile` calls.
"""

import torch


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")
