"""Whole passes match transformers, and give the same bits however their rows are arranged."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.batches import BAD_SEGMENTS
from support.checkpoints import VOCABULARY, random_checkpoint
from support.engines import load_model, pools_in
from support.families import SMALL, TOKENS
from support.kernels import relative_error
from support.passes import end_pass, extend, new_cache, next_segment, one_pass

from foredraft import _native
from foredraft._backends.placement import Placement
from foredraft._core.cache import CachePools


@pytest.mark.parametrize("family", SMALL)
def test_each_family_matches_transformers(families, isa, family):
    expected = np.load(families / family / "logits.npy")
    assert relative_error(one_pass(load_model(families / family), TOKENS), expected) < 0.003


@pytest.mark.parametrize("family", ["mistral", "gemma4", "gpt_oss"])
def test_the_int8_cache_stays_close_to_transformers(families, isa, family):
    expected = np.load(families / family / "logits.npy")
    model = load_model(families / family, place=Placement(kv_quantize="int8"))
    # The median leaves out the odd row for which rounding makes a router choose another expert.
    errors = list(map(relative_error, one_pass(model, TOKENS), expected))
    assert 0.003 < np.median(errors) < 0.05


@pytest.mark.parametrize("head_dim", [64, 96, 128, 256])
def test_the_int8_cache_takes_17_bytes_for_every_32(head_dim):
    narrow, wide = (
        _native.KvCache.page_bytes([_native.KvShape(2, head_dim, None, is_int8)])
        for is_int8 in (True, False)
    )
    assert (narrow, wide) == (2 * 2 * 32 * head_dim * 17 // 16, 2 * 2 * 32 * head_dim * 2)


@pytest.fixture(
    scope="module",
    params=[
        *["f32", "f16", "bf16", "int8", "int4", "gemma3", "mistral", "gpt2"],
        *["qwen3_5_moe int8", "gemma4", "gpt_oss", "lfm2"],
        *["bf16 kv", "gemma4 kv"],
    ],
)
def models(request, isa, families, tmp_path_factory):
    """One model on one thread, and the same on three. "kv" asks for the int8 KV cache."""
    name, *options = request.param.split()
    quantize = next((word for word in (name, *options) if word.startswith("int")), None)
    place = Placement(quantize=quantize, kv_quantize="int8" if "kv" in options else None)
    if name in SMALL:
        folder = families / name
    else:
        dtype = "bf16" if quantize else name
        folder = random_checkpoint(tmp_path_factory.mktemp("model"), dtype=dtype, head_dim=40)
    plain = load_model(folder, place=place)
    # Logits that were NaN, or that ignored the context, would pass every test of equality.
    first, second = one_pass(plain, [5, 5, 6, 5])[[1, 3]]
    assert np.abs(first - second).max() > 0
    return plain, load_model(folder, threads=3, place=place)


def token_by_token(model, tokens):
    return extend(model, new_cache(model), tokens, chunk=1)


def shuffled_pools(model, rng):
    pools = CachePools(model)
    for pool in pools_in(pools):
        rng.shuffle(pool._blank)
    return pools


@settings(max_examples=8)
@given(st.integers(0, 2**32))
def test_chunks_batches_pages_and_threads_change_no_bit(models, seed):
    rng = random.Random(seed)
    plain, model = models
    texts = [
        rng.choices(range(VOCABULARY), k=rng.randint(1, 140)) for _ in range(rng.randint(1, 4))
    ]
    pools = shuffled_pools(model, rng)
    caches, rows = [new_cache(model, pools) for _ in texts], [{} for _ in texts]
    while unfinished := [i for i, text in enumerate(texts) if caches[i].length < len(text)]:
        batch = {}
        for i in rng.sample(unfinished, rng.randint(1, len(unfinished))):
            chunk = texts[i][caches[i].length :][: rng.choice([1, 2, 3, 5, 13, 70])]
            num_logits = rng.choice([len(chunk), len(chunk), rng.randint(0, len(chunk))])
            batch[i] = next_segment(caches[i], chunk, num_logits)
        if rng.random() < 0.2:  # As if this pass had failed, and the next one retried it.
            model.run(list(batch.values()))
        logits = iter(model.run(list(batch.values())).rows)
        for i, segment in batch.items():
            end_pass(caches[i], segment)
            end = caches[i].length
            rows[i] |= {at: next(logits) for at in range(end - segment.num_logits, end)}
    for text, batched in zip(texts, rows, strict=True):
        expected = token_by_token(plain, text)
        for position, row in batched.items():
            np.testing.assert_array_equal(row, expected[position])


@settings(max_examples=8)
@given(st.integers(0, 2**32))
def test_a_trees_nodes_get_the_bits_of_plain_decoding(models, seed):
    rng = random.Random(seed)
    plain, model = models
    cache = new_cache(model, shuffled_pools(model, rng))
    prefix = rng.choices(range(VOCABULARY), k=rng.randint(1, 110))
    extend(model, cache, prefix)

    paths, parents = {len(prefix) - 1: []}, []  # From each entry to the entries of its branch.
    tokens = dict(enumerate(prefix))
    for _ in range(rng.randint(1, 3)):  # The tree grows over several passes.
        fresh = range(len(tokens), len(tokens) + rng.randint(1, 14))
        for entry in fresh:
            parents.append(rng.choice(list(paths)))
            paths[entry], tokens[entry] = [*paths[parents[-1]], entry], rng.randrange(VOCABULARY)
        cache.reserve(len(prefix), len(parents))
        segment = cache.segment(fresh[0], [tokens[entry] for entry in fresh], parents, len(fresh))
        for entry, row in zip(fresh, model.run([segment]).rows, strict=True):
            text = prefix + [tokens[step] for step in paths[entry]]
            np.testing.assert_array_equal(row, last_row(plain, text))
        end_pass(cache, segment)

    branch = rng.choice(list(paths.values()))
    cache.keep(model, [entry - len(prefix) for entry in branch], len(branch))
    text = [*prefix, *(tokens[step] for step in branch), 7]
    np.testing.assert_array_equal(extend(model, cache, [7])[0], last_row(plain, text))


def last_row(model, text):
    return model.run([next_segment(new_cache(model), text, 1)]).rows[0]


@pytest.mark.parametrize(("segment", "problem"), BAD_SEGMENTS)
def test_a_bad_batch_raises_and_leaves_the_model_usable(target, segment, problem):
    model = load_model(target, threads=2)
    before = one_pass(model, [5, 6])
    with pytest.raises(ValueError, match=problem):
        model.run([segment])
    np.testing.assert_array_equal(one_pass(model, [5, 6]), before)


def test_a_move_outside_the_pages_is_refused(target):
    with pytest.raises(ValueError, match="within its sequence"):
        load_model(target).move([0], [(32, 0)])


def test_a_halted_model_raises(target):
    model = load_model(target)
    model.halt()
    with pytest.raises(RuntimeError, match="halted"):
        one_pass(model, [5])
