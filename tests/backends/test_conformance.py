"""The behaviour that the engine needs from every back end, checked for every family."""

import random
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.backends import (
    DYNAMIC_FAMILIES,
    PLACES,
    assert_close,
    assert_trees_see_their_ancestors_alone,
    logprob_rows,
    logprobs_alone,
    running,
    ways,
)
from support.batches import BAD_SEGMENTS
from support.cases import long_except
from support.checkpoints import VOCABULARY, edit_tensors, random_checkpoint
from support.engines import METHODS, assert_accepted_and_rejected, load_model, lockstep_llm
from support.families import SMALL, TOKENS, keeping_large_drafts, make
from support.gguf_families import CONVERTIBLE
from support.gguf_files import convert
from support.passes import end_pass, new_cache, next_segment
from transformers import LlamaForCausalLM

from foredraft import LLM, ForedraftError, SamplingParams
from foredraft._backends.torch.padded_batch import FIRST_PAGE_SLOT
from foredraft._core.cache import CachePools
from foredraft._core.records import NO_PAGE, Segment, StatePlan

every_family = pytest.mark.parametrize("family", SMALL)


@pytest.fixture(params=ways("native", "torch", "padded", "cuda", "cuda-reference"))
def way(request):
    family = request.node.callspec.params.get("family")
    if request.param == "padded" and family in DYNAMIC_FAMILIES:
        pytest.skip("its passes are never padded, so the way 'torch' covers it")
    return request.param


@pytest.fixture
def options(way):
    with running(way) as options:
        yield options


@pytest.fixture
def load(way, options):
    def load(folder):
        model = load_model(folder, place=PLACES[way])
        if way != "native":
            fill_with_nan(model)
        return model

    return load


@torch.inference_mode()
def fill_with_nan(model):
    """Makes a read of anything unwritten in a torch model's cache show, even under a mask."""
    for entries in model._kv_cache.layers.values():
        entries[FIRST_PAGE_SLOT:] = torch.nan
    for states in (*model._state_cache.slots.values(), *model._state_cache.logs.values()):
        states.fill_(torch.nan)


def alone(model, tokens):
    """Runs the tokens in one pass, on the last pages, which no other sequence here uses."""
    pages = list(range(model.page_count - 8, model.page_count))
    return logprob_rows(model, [Segment(pages, 0, tokens, num_logits=len(tokens))])


@every_family
def test_logits_match_transformers(load, families, family, way):
    expected = np.load(families / family / "logits.npy")
    # The native cache holds 16-bit floats whatever the weights are.
    rows = logprobs_alone(load(families / family), TOKENS)
    assert_close(rows, expected, 3e-3 if way == "native" else 1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f16", 0.01), ("bf16", 0.05)])
def test_sixteen_bit_weights_match_float32_transformers(load, tmp_path, dtype, tolerance):
    folder = random_checkpoint(tmp_path, dtype=dtype, head_dim=64)
    reference = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = reference(torch.tensor([TOKENS])).logits[0].detach().numpy()
    assert_close(alone(load(folder), TOKENS), expected, tolerance)


@pytest.mark.parametrize("family", [*sorted(DYNAMIC_FAMILIES), "ministral3"])
def test_operations_in_float32_fit_into_a_sixteen_bit_model(load, families, family, tmp_path):
    path = shutil.copytree(families / family, tmp_path / family) / "model.safetensors"
    save_file({name: each.half() for name, each in load_file(path).items()}, path)
    rows = logprobs_alone(load(path.parent), TOKENS)
    assert_close(rows, np.load(families / family / "logits.npy"), 0.01)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4"])
def test_a_gguf_file_matches_transformers(load, way, family, tmp_path):
    """The first has its delta net's heads in another order, and the second a table on disk."""
    expected = make(tmp_path / family, CONVERTIBLE[family], TOKENS)
    model = load(convert(tmp_path / family, tmp_path / "model.gguf"))
    assert_close(logprobs_alone(model, TOKENS), expected, 3e-3 if way == "native" else 1e-4)


@every_family
def test_chunks_batches_and_pages_change_nothing(load, families, family):
    rng, model = random.Random(family), load(families / family)
    texts = [rng.choices(range(VOCABULARY), k=rng.randint(1, 140)) for _ in range(4)]
    pools = CachePools(model)
    expected = [logprobs_alone(model, text, pools=pools) for text in texts]
    caches, rows, wanted = [new_cache(model, pools) for _ in texts], [], []
    while unfinished := [i for i, text in enumerate(texts) if caches[i].length < len(text)]:
        batch = {}
        for i in rng.sample(unfinished, rng.randint(1, len(unfinished))):
            chunk = texts[i][caches[i].length :][: rng.choice([1, 2, 3, 5, 13, 70])]
            num_logits = rng.choice([0, 1, len(chunk), len(chunk)])
            batch[i], end = (
                next_segment(caches[i], chunk, num_logits),
                caches[i].length + len(chunk),
            )
            wanted.extend(expected[i][end - num_logits : end])
        rows.extend(logprob_rows(model, list(batch.values())))
        for i, segment in batch.items():
            end_pass(caches[i], segment)
    assert_close(rows, wanted)


@every_family
def test_a_trees_nodes_see_their_ancestors_alone(load, families, family):
    assert_trees_see_their_ancestors_alone(load(families / family), random.Random(family))


def test_moves_apply_in_turn(load, target):
    model, rows = load(target), []
    for moves in ([(5, 3), (3, 1)], [(5, 3), (5, 1)], [(5, 3)]):
        model.run([Segment([0], 0, TOKENS[:6], num_logits=0)])
        model.move([0], moves)
        rows.append(logprob_rows(model, [Segment([0], 6, [7])]))
    np.testing.assert_array_equal(rows[0], rows[1])
    assert not np.array_equal(rows[0], rows[2])


def test_a_sequence_that_overflowed_spoils_no_other(load, copy):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][9] = np.inf

    edit_tensors(copy, spoil)
    model = load(copy)
    model.run([Segment([0, 1], 0, [9] * 64, num_logits=0)])
    batch = [Segment([1], 0, [5, 6, 7], num_logits=3), Segment([2], 0, [9] * 20, num_logits=0)]
    assert_close(logprob_rows(model, batch), alone(model, [5, 6, 7]), 0.02)


@pytest.mark.parametrize("expert", [0, -1])
def test_a_damaged_router_gives_an_error(options, families, tmp_path, expert):
    def spoil(tensors):
        tensors["model.layers.0.block_sparse_moe.router.layer.weight"][expert] = np.nan

    folder = shutil.copytree(families / "granitemoe", tmp_path / "model")
    edit_tensors(folder, spoil)
    with LLM(folder, **options) as llm, pytest.raises(ForedraftError, match="not finite"):
        llm.generate([[5, 6, 7]], SamplingParams(max_tokens=1))


def test_a_bad_batch_or_move_raises_and_leaves_the_model_usable(load, target):
    model = load(target)
    before = alone(model, [5, 6])
    for segment, problem in BAD_SEGMENTS:
        with pytest.raises(ValueError, match=problem):
            model.run([segment])
    with pytest.raises(ValueError, match="within its sequence"):
        model.move([0], [(32, 0)])
    np.testing.assert_array_equal(alone(model, [5, 6]), before)
    model.halt()
    with pytest.raises(RuntimeError, match="halted"):
        alone(model, [5])


BAD_WINDOWS = [
    (0, {}, "runs past its"),
    (0, {"window_pages": [10**6]}, "page out of range"),
    (40, {"window_pages": [NO_PAGE, 0]}, "page"),
]
BAD_STATES = [
    (2, {}, "log row"),
    (2, {"state": StatePlan(NO_PAGE, 2)}, "state slot out of range"),
    (2, {"state": StatePlan(10**6, 2)}, "state slot out of range"),
    (2, {"state": StatePlan(0, 3)}, "must come before"),
    (2, {"state": StatePlan(0, 1, [10**6])}, "log row out of range"),
    (2, {"state": StatePlan(0, 2, [], [(3, 0)])}, "slot"),
    (2, {"state": StatePlan(0, 2, [], [(3, -1)])}, "state slot out of range"),
    (2, {"state": StatePlan(0, 2, [], [(4, 1)])}, "order"),
    (2, {"state": StatePlan(0, 2, [0]), "parents": [0]}, "a tree"),
]


@pytest.mark.parametrize(("family", "cases"), [("gemma4", BAD_WINDOWS), ("qwen3_5", BAD_STATES)])
def test_bad_window_pages_and_state_plans_raise(load, families, family, cases):
    model = load(families / family)
    for start, fields, problem in cases:
        with pytest.raises(ValueError, match=problem):
            model.run([Segment([0, 1], start, [1], **fields)])


@pytest.mark.parametrize("family", long_except(SMALL, "llama3", "qwen3_5_moe", "gemma4"))
@pytest.mark.usefixtures("simulated_clock")
@keeping_large_drafts()
def test_every_method_gives_the_tokens_of_plain_decoding(options, families, family):
    prompts = [TOKENS[:length] for length in (2, 35, 70)]
    # With a tied table and no penalty, a random model only repeats its last token.
    common = {"max_tokens": 24, "ignore_eos": True, "presence_penalty": 9, "seed": 1}
    params = [SamplingParams(temperature=t, **common) for t in (0, 0.8, 0)]
    tokens = {}
    for method in METHODS:
        target, draft = families / family, families / "drafts" / family
        with lockstep_llm(
            target, draft=draft, speculation=method, kv_cache_tokens=512, **options
        ) as llm:
            answers = llm.generate(prompts, params)
        tokens[method] = [answer.token_ids for answer in answers]
        assert tokens[method] == tokens["off"]
        if method not in ("off", "lookup"):
            assert_accepted_and_rejected(answers)
