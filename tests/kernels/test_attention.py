"""The attention kernels against the reference, and each row's bits against plain decoding's."""

import random
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pytest
import torch

from foredraft._backends.torch import ragged_batch
from foredraft._backends.torch.attention import PagedAttention, PagedKvCache
from foredraft._backends.torch.kernels.attention import RaggedAttention, TileSizes
from foredraft._backends.torch.launch import Launcher
from foredraft._backends.torch.padded_batch import (
    FIRST_PAGE_SLOT,
    BatchShape,
    first_in_window,
    pad_batch,
    slots_of,
)
from foredraft._backends.torch.ragged_batch import RaggedEncoder
from foredraft._core.cache_groups import PAGE_SIZE
from foredraft._core.records import NO_PAGE, Segment
from foredraft._models.cache_shapes import KvShape

PAGES = 128


class Layer(NamedTuple):
    heads: int
    shape: KvShape
    dtype: torch.dtype
    tolerance: float
    has_sinks: bool = False


LAYERS = {
    "8B": Layer(8, KvShape(2, 128), torch.bfloat16, 3e-2),
    "odd": Layer(3, KvShape(1, 44), torch.float32, 1e-5),
    "short window": Layer(2, KvShape(2, 20, 3), torch.float32, 1e-5, has_sinks=True),
    "long window": Layer(7, KvShape(1, 64, 300), torch.float16, 4e-3, has_sinks=True),
}


@pytest.fixture(params=LAYERS.values(), ids=LAYERS)
def layer(request):
    return request.param


class Rows(NamedTuple):
    """A sequence's entries, of which those from `start` on are the pass's rows."""

    qkv: torch.Tensor
    start: int
    parents: tuple = ()
    num_logits: int = 1


def random_rows(layer, seed, start, count, nodes=0, num_logits=1):
    """The last `nodes` entries form a random tree."""
    rng, end = random.Random(seed), start + count
    first = end - nodes
    parents = [rng.randint(max(first - 1, entry - 4), entry - 1) for entry in range(first, end)]
    width = (layer.heads + 2 * layer.shape.kv_heads) * layer.shape.head_dim
    qkv = torch.randn(end, width, generator=torch.Generator().manual_seed(seed))
    return Rows(qkv.to(layer.dtype), start, tuple(parents), num_logits)


def attend(device, layer, sequences, *, reference=False, pads=True, only=False, is_causal=True):
    """Runs one pass, on a cache that has NaN wherever no row may read."""
    kv_heads, head_dim, window = layer.shape
    widths = [layer.heads * head_dim, *[kv_heads * head_dim] * 2]
    cache = PagedKvCache({0: layer.shape}, PAGES, PAGES, layer.dtype, device)
    cache.layers[0][FIRST_PAGE_SLOT:] = torch.nan
    free, batch = random.Random(len(sequences)).sample(range(PAGES), PAGES), []
    for qkv, start, parents, num_logits in sequences:
        pages = [free.pop() for _ in range(0, len(qkv), PAGE_SIZE)]
        segment = Segment(pages, start, [0] * (len(qkv) - start), parents, num_logits)
        first = first_in_window(segment, window) if window else 0
        if window:
            freed = first // PAGE_SIZE
            pages = [NO_PAGE] * freed + [PAGES - 1 - page for page in pages[freed:]]
        batch.append(segment._replace(window_pages=pages))
        earlier = qkv[first:start, widths[0] :].unflatten(1, (2, kv_heads, head_dim))
        cache.layers[0][slots_of(pages, np.arange(first, start))] = earlier.to(device)

    if reference:
        encoded = pad_batch(batch, BatchShape.of(batch, window), window)
    else:
        group_size = layer.heads // kv_heads
        tile_rows = TileSizes.of(head_dim, group_size).queries // group_size
        options = {"has_window": bool(window), "has_states": False, "is_causal": is_causal}
        encoder = RaggedEncoder(batch, tile_rows, **options)
        encoded = encoder.encode(encoder.shape.bucket() if pads else encoder.shape)
    kind = PagedAttention if reference else RaggedAttention
    attention = kind(cache, Launcher(device).upload_batch(encoded))
    rows = torch.cat([each.qkv[each.start :] for each in sequences]).to(device)
    padding = rows.new_ones(encoded.shape.rows - len(rows), rows.shape[1])
    q, k, v = torch.cat((rows, padding)).split(widths, 1)
    attention.write(k, v, 0)
    sinks = torch.linspace(-2, 4, layer.heads).to(q) if layer.has_sinks else None
    q = q[attention.metadata.logit_rows] if only else q
    out = attention.attend(q, 0, head_dim**-0.5, sinks, logit_rows_only=only, is_causal=is_causal)
    assert out.isfinite().all()  # The padding too.
    return out[: sum(each.num_logits for each in sequences) if only else len(rows)].cpu()


def assert_matches_reference(device, layer, sequences, **options):
    actual = attend(device, layer, sequences, **options)
    expected = attend(device, layer, sequences, reference=True, **options)
    torch.testing.assert_close(actual, expected, rtol=0, atol=layer.tolerance)
    return actual


def ragged(layer):
    return [
        random_rows(layer, 0, 505, 12, nodes=11, num_logits=12),  # Its tree crosses a split's end.
        random_rows(layer, 1, 0, 1),
        random_rows(layer, 2, 240, 37, num_logits=0),
        random_rows(layer, 3, 70, 3, nodes=9, num_logits=3),  # Earlier passes began its tree.
        random_rows(layer, 4, 600, 1),
        random_rows(layer, 5, 0, 19, nodes=4, num_logits=5),
    ]


def decoded_alone(device, layer, sequence, entry):
    """What plain decoding gives for this entry, after its ancestors."""
    path, tree_start = [entry], len(sequence.qkv) - len(sequence.parents)
    while path[0] >= tree_start:
        path.insert(0, sequence.parents[path[0] - tree_start])
    qkv = sequence.qkv[[*range(path[0]), *path]]
    return attend(device, layer, [Rows(qkv, len(qkv) - 1)], pads=False)[0]


def test_a_ragged_batch_gives_the_references_values_and_plain_decodings_bits(device, layer):
    sequences = ragged(layer)
    out = assert_matches_reference(device, layer, sequences)
    ends = accumulate(len(each.qkv) - each.start for each in sequences)
    for sequence, end in zip(sequences, ends, strict=True):
        count = len(sequence.qkv) - sequence.start
        for back in {1, count // 2 + 1, count}:
            alone = decoded_alone(device, layer, sequence, len(sequence.qkv) - back)
            assert torch.equal(out[end - back], alone)


@pytest.mark.parametrize("limit", [("_MAX_PARTIALS", 16), ("_MAX_SPLIT_ROWS", 0)], ids=str)
def test_the_bits_do_not_depend_on_how_many_splits_an_item_covers(
    device, layer, limit, monkeypatch
):
    sequences = [random_rows(layer, 0, 1030, 5, nodes=4), random_rows(layer, 1, 766, 3)]
    expected = assert_matches_reference(device, layer, sequences)
    monkeypatch.setattr(ragged_batch, *limit)
    assert torch.equal(attend(device, layer, sequences), expected)


def test_summing_in_another_order_would_show(device):
    """The negative control: here two earlier keys change places, as entries do in a tree."""
    layer = LAYERS["odd"]
    sequence = random_rows(layer, 0, 40, 1)
    swapped = sequence._replace(qkv=sequence.qkv[[39, *range(1, 39), 0, 40]])
    first, second = (attend(device, layer, [each]) for each in (sequence, swapped))
    torch.testing.assert_close(first, second)
    assert not torch.equal(first, second)


def test_only_the_logit_rows(device, layer):
    assert_matches_reference(device, layer, ragged(layer)[::-1][:4], only=True)
    assert_matches_reference(device, layer, ragged(layer)[2:4], only=True)


def test_a_block_sees_its_later_rows(device, layer):
    sequences = [random_rows(layer, 0, 240, 35), random_rows(layer, 1, 3, 4)]
    assert_matches_reference(device, layer, sequences, is_causal=False)


def encoded_for_8b(batch, *, has_window=False):
    tile_rows = TileSizes.of(128, 4).queries // 4
    encoder = RaggedEncoder(
        batch, tile_rows, has_window=has_window, has_states=False, is_causal=True
    )
    return encoder.encode(encoder.shape.bucket())


@pytest.mark.parametrize("has_window", [False, True])
@pytest.mark.parametrize(("context", "nodes"), [(500, 0), (4000, 15), (32_000, 30)])
def test_33_streams_and_a_long_prompt_upload_under_a_megabyte(context, nodes, has_window):
    pages, rng = range(1100), random.Random(0)
    parents = [rng.randint(context, context + node) for node in range(nodes)]
    stream = Segment(pages, context, [0] * (nodes + 1), parents, nodes + 1, pages)
    prompt = Segment(pages, 32_000 - 2048, [0] * 2048, window_pages=pages)
    encoded = encoded_for_8b([*[stream] * 33, prompt], has_window=has_window)
    assert encoded.indices.nbytes < 1_000_000
    assert encoded.shape.partials <= 4096 + 3 * encoded.shape.rows


def test_one_requests_rounds_have_one_shape_for_each_bucket_of_rows():
    rng, shapes = random.Random(0), set()
    for _ in range(300):
        context, nodes = rng.randrange(32_000), rng.randint(0, 48)
        parents = [rng.randint(context, context + node) for node in range(nodes)]
        segment = Segment(range(1100), context, [0] * (nodes + 1), parents, nodes + 1)
        shapes.add(encoded_for_8b([segment]).shape)
    assert sorted(shape.rows for shape in shapes) == [1, 2, 4, 8, 16, 32, 48, 64]
