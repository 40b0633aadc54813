"""The ways in which a model can run, for the tests that every one must pass."""

import os
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import pytest

from foredraft._backends.backend import Placement
from foredraft._core.cache import CachePools
from foredraft._core.limits import CPU_LIMITS, GPU_LIMITS
from support.families import TOKENS
from support.kernels import relative_error
from support.passes import end_pass, new_cache, next_segment

PLACES = {
    "native": Placement(),
    "torch": Placement("torch"),
    "padded": Placement("torch"),  # On the CPU, with the shapes of a GPU.
    "cuda": Placement("torch", ("cuda:0",), triton=True),
    "cuda-reference": Placement("torch", ("cuda:0",)),
    "cuda-eager": Placement("torch", ("cuda:0",), cuda_graphs=False, triton=True),
    "interpreted": Placement("torch", triton=True),  # The kernels, padded as on a GPU.
}
# In the reference, a padded batch does not decide their launches, so they have no CUDA graphs.
DYNAMIC_FAMILIES = {
    "granitemoe",
    "qwen3_moe",
    "qwen3_5",
    "qwen3_5_moe",
    "gemma4",
    "gemma4_moe",
    "gpt_oss",
    "lfm2",
}


def ways(*names):
    return [pytest.param(name, marks=[pytest.mark.gpu] * ("cuda" in name)) for name in names]


@contextmanager
def running(way):
    """Yields the options that put a target and its draft there."""
    from foredraft._backends.torch import devices, model, passes

    place = PLACES[way]
    options = {"backend": place.backend, "device": place.devices[0]}
    options |= {f"draft_{name}": value for name, value in options.items()}
    options |= {"threads": 1} if place.is_cpu else {"cuda_graphs": place.cuda_graphs}
    if place.triton:
        options["draft_quantize"] = None
    with ExitStack() as stack:
        patch = stack.enter_context
        patch(mock.patch.object(devices, "has_kernels", return_value=place.triton))
        patch(mock.patch.object(model, "_gains_from_padding", return_value=way != "torch"))
        if way == "interpreted":
            use_interpreter()
            patch(mock.patch.object(Placement, "limits", property(_limits_as_on_a_gpu)))
            # Each further bucket would take seconds there, and gain nothing.
            patch(mock.patch.object(passes, "_WARM_UP_RAGGED_ROWS", (1,)))
        yield options


def _limits_as_on_a_gpu(place):
    return GPU_LIMITS if place.triton else CPU_LIMITS


def use_interpreter():
    if not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("one process either interprets kernels or compiles them")
    pytest.importorskip("triton")
    from support import interpreter

    interpreter.prepare()


def logprob_rows(model, batch):
    """A pass's wanted rows, read through the Model and Logits interfaces alone."""
    picks = [(row, 0) for row in range(sum(segment.num_logits for segment in batch))]
    scored = model.run(batch).logprobs(picks, model.vocabulary)
    return np.array([[each.top[token] for token in range(model.vocabulary)] for each in scored])


def logprobs_alone(model, tokens, num_logits=None, pools=None):
    """The logprobs after each of the tokens, from one pass with a cache of its own."""
    cache = new_cache(model, pools)
    rows = logprob_rows(model, [next_segment(cache, tokens, num_logits)])
    cache.clear()
    return rows


def centred(rows):
    """Logits and logprobs differ by a constant in each row."""
    return rows - rows.mean(axis=-1, keepdims=True)


def assert_close(rows, expected, tolerance=1e-4):
    assert relative_error(centred(np.array(rows)), centred(np.array(expected))) < tolerance


def assert_trees_see_their_ancestors_alone(model, rng):
    """Grows a tree over two passes, keeps its longest branch, and goes on from there."""
    pools = CachePools(model)
    cache, trunk = new_cache(model, pools), TOKENS[:92]
    segment = next_segment(cache, trunk[:-1], 0)
    model.run([segment])
    end_pass(cache, segment)
    texts, parents = {91: trunk}, []
    for start, end in ((91, 101), (101, 110)):  # The first pass also has the tree's root.
        for entry in range(max(start, 92), end):
            parents.append(rng.choice(list(texts)))
            texts[entry] = [*texts[parents[-1]], rng.randrange(model.vocabulary)]
        fresh = [texts[entry] for entry in range(start, end)]
        cache.reserve(92, len(parents))
        segment = cache.segment(start, [text[-1] for text in fresh], parents, len(fresh))
        rows = logprob_rows(model, [segment])
        end_pass(cache, segment)
        assert_close(rows, [logprobs_alone(model, text, 1, pools)[0] for text in fresh])

    branch = [max(texts, key=lambda entry: len(texts[entry]))]
    while (parent := parents[branch[0] - 92]) > 91:
        branch.insert(0, parent)
    cache.keep(model, [entry - 92 for entry in branch], len(branch))
    rows = logprob_rows(model, [next_segment(cache, [7])])
    assert_close(rows, logprobs_alone(model, [*texts[branch[-1]], 7], 1, pools))
