"""Paged tree attention on PyTorch, against its definition in float64.

The families' tiny models are float32 with odd head dims, so they never reach the fused 16-bit
kernels that real models use on a GPU. These tests do.
"""

from unittest import mock

import pytest
import torch
from torch.nn import functional

from foredraft._backends.torch import attention
from foredraft._backends.torch.padded_batch import (
    BatchShape,
    PaddedBatch,
    pad_batch,
)
from foredraft._core.cache_groups import PAGE_SIZE
from foredraft._core.records import NO_PAGE, Segment
from foredraft._models.cache_shapes import KvShape
from foredraft._types.errors import OptionError

HEADS, KV_HEADS, PAGES = 8, 2, 16
# Each sequence's pages, its prompt's length, and the parents of the tree that follows the prompt.
SEQUENCES = [
    ([7, 2, 9], 62, [61, 61, 62, 63, 64, 64]),
    ([0], 1, [0]),
    ([15, 14, 13, 12, 11, 10, 8, 6, 5], 270, [269, 270, 270, 272]),
]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


def attend(cache, batch, q, k, v, sinks):
    """One padded pass. Its inputs and its result are on the host, without padding."""
    device, rows, window = cache.layers[0].device, len(q), cache.shapes[0].window
    shape, *arrays = pad_batch(batch, BatchShape.of(batch, window).bucket(), window)
    padded = PaddedBatch(shape, *(torch.from_numpy(array).to(device) for array in arrays))
    query, key, value = (
        functional.pad(x.flatten(1), (0, 0, 0, shape.rows - rows)).to(device) for x in (q, k, v)
    )
    layer = attention.PagedAttention(cache, padded)
    layer.write(key, value, 0)
    sinks = None if sinks is None else sinks.to(device)
    out = layer.attend(query, 0, q.shape[-1] ** -0.5, sinks, logit_rows_only=False)
    return out[:rows].cpu().double().view(q.shape)


def attend_by_definition(q, k, v, parents, window, sinks):
    """For one sequence. q is [entry, head, head_dim], and k and v [entry, kv_head, head_dim]."""
    k, v = (x.double().repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
    paths, mask = {-1: []}, torch.zeros(len(q), len(q), dtype=torch.bool)
    for entry, parent in enumerate([*range(-1, len(q) - len(parents) - 1), *parents]):
        paths[entry] = [*paths[parent], entry]
        mask[entry, paths[entry][-(window or len(q)) :]] = True
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * q.shape[-1] ** -0.5
    weights = scores.masked_fill(~mask, -torch.inf).exp()
    sink_weights = 0 if sinks is None else sinks.double().exp()[:, None, None]
    return torch.einsum("hqk,khd->qhd", weights / (weights.sum(-1, True) + sink_weights), v)


def largest_error(device, dtype, head_dim, window, has_sinks=False):
    """Prefills each prompt in a pass of its own, then runs all the trees in one batch."""
    shapes = {0: KvShape(KV_HEADS, head_dim, window)}
    cache = attention.PagedKvCache(shapes, PAGES, PAGES, dtype, device)
    cache.layers[0][-PAGES * PAGE_SIZE :] = torch.nan  # Reading an unwritten slot would show.
    sinks = torch.linspace(-2, 4, HEADS).to(dtype) if has_sinks else None
    generator = torch.Generator().manual_seed(0)
    actual, expected_prompts, expected_trees, trees, tree_inputs = [], [], [], [], []
    for pages, length, parents in SEQUENCES:
        qkv = [
            torch.randn(length + len(parents), heads, head_dim, generator=generator).to(dtype)
            for heads in (HEADS, KV_HEADS, KV_HEADS)
        ]
        window_pages = [PAGES - 1 - page for page in pages]
        prompt = Segment(pages, 0, [0] * length, window_pages=window_pages)
        actual.append(attend(cache, [prompt], *(x[:length] for x in qkv), sinks))
        for index in range((length + 1 - window) // PAGE_SIZE if window else 0):
            cache.layers[0][-PAGES * PAGE_SIZE :].split(PAGE_SIZE)[window_pages[index]][:] = (
                torch.nan
            )
            window_pages[index] = NO_PAGE
        expected = attend_by_definition(*qkv, parents, window, sinks)
        expected_prompts.append(expected[:length])
        expected_trees.append(expected[length:])
        trees.append(Segment(pages, length, [0] * len(parents), parents, 1, window_pages))
        tree_inputs.append([x[length:] for x in qkv])
    actual.append(attend(cache, trees, *map(torch.cat, zip(*tree_inputs, strict=True)), sinks))
    return (torch.cat(actual) - torch.cat(expected_prompts + expected_trees)).abs().max()


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("window", [None, 3, 40])
@pytest.mark.parametrize(
    ("dtype", "head_dim", "tolerance"),
    [(torch.float32, 64, 1e-5), (torch.float16, 256, 4e-3), (torch.bfloat16, 128, 3e-2)],
    ids=["f32", "f16", "bf16"],
)
def test_attention_matches_its_definition(device, dtype, head_dim, tolerance, window, has_sinks):
    assert largest_error(device, dtype, head_dim, window, has_sinks) < tolerance


@pytest.mark.parametrize(("window", "keys"), [(None, 512), (3, 256)])
def test_a_batch_split_into_chunks_gives_the_same(device, window, keys, monkeypatch):
    kernel = mock.Mock(wraps=functional.scaled_dot_product_attention)
    monkeypatch.setattr(functional, "scaled_dot_product_attention", kernel)
    monkeypatch.setattr(attention, "_MAX_GATHERED_KEYS", 2 * keys)
    assert largest_error(device, torch.float32, 64, window) < 1e-5
    assert [len(call.args[0]) for call in kernel.call_args_list] == [1, 1, 1, 2, 2]
    assert kernel.call_args.args[1].shape[2] == keys  # A window reads fewer than the 274 keys.


def test_no_tensor_of_the_cache_is_too_large_for_mps_to_index():
    layers, mps = list(range(32)), torch.device("mps")
    assert attention._stacks_of(layers, 1 << 27, torch.device("cuda")) == [layers]
    assert attention._stacks_of(layers, 1 << 27, mps) == [layers[:15], layers[15:30], layers[30:]]
    with pytest.raises(OptionError, match="lower kv_cache_tokens"):
        attention._stacks_of(layers, 1 << 31, mps)


def test_a_move_reaches_every_stack(device, monkeypatch):
    monkeypatch.setattr(attention, "_stacks_of", lambda layers, *_: [layers[:2], layers[2:]])
    shapes = dict.fromkeys(range(3), KvShape(1, 4))
    cache = attention.PagedKvCache(shapes, 1, 0, torch.float32, device)
    for layer, entries in cache.layers.items():
        entries[-PAGE_SIZE:] = 100 * layer + torch.arange(PAGE_SIZE).view(-1, 1, 1, 1)
    cache.move([0], [(5, 0)], [])
    assert [each[-PAGE_SIZE].max().item() for each in cache.layers.values()] == [5, 105, 205]
