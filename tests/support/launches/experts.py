from types import SimpleNamespace

import torch

from foredraft._backends.torch.kernels.experts import experts
from foredraft._models.ops import ExpertWeights
from support.launches import meta
from support.launches.matmul import meta_matrix


def _launch(stored, count, top_k, width, hidden_size, activation, biases=None, scales=None):
    names = ExpertWeights("gate", "up", "down", biases, scales)
    stacks = {
        ("gate", "up"): [meta_matrix(stored, count * 2 * width, hidden_size)],
        ("down",): [meta_matrix(stored, count * hidden_size, width)],
    }
    spans = range(count), range(width), range(hidden_size)
    weights = SimpleNamespace(
        shard=SimpleNamespace(rank=0, ranks=1, spans=lambda name: spans),
        stacks=stacks.get,
        tensor=lambda name: meta(count),
    )
    for rows in (16, 2 * count * 16 // top_k, 4096):  # One for each tile.
        experts(
            meta(rows, hidden_size),
            meta(rows, count, dtype=torch.float32),
            weights,
            names,
            activation,
            top_k,
            renormalize=True,
            live_rows=meta(1, dtype=torch.int32),
            sum_ranks=lambda term: term,
        )


def launch():
    _launch("bf16", 512, 10, 512, 2048, "silu", scales="scales")
    _launch("mxfp4", 32, 4, 2880, 2880, "clamped_swiglu", biases=("gate", "up", "down"))
