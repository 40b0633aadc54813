"""The torch back end's sampler, against the definitions and against the native one."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from scipy.special import log_softmax
from support.backends import PLACES, ways
from support.sampling import COMMITTED, PATH, SETTINGS, distribution, noise, query

from foredraft import _native
from foredraft._backends.native.logits import NativeLogits
from foredraft._backends.torch.logits import TorchLogits
from foredraft._backends.torch.noise import gumbel, noise_key


@pytest.fixture(scope="module", params=ways("torch", "cuda"))
def device(request):
    return PLACES[request.param].devices[0]


def logits_of(device, rows):
    return TorchLogits(
        torch.tensor(np.array(rows, np.float32), device=device), torch.inference_mode
    )


@pytest.mark.parametrize("seed", [0, 12345, 2**64 - 1])
def test_the_noise_is_the_native_back_ends(device, seed):
    key = torch.tensor(noise_key(seed, 77), device=device)
    drawn = gumbel(key, torch.arange(200_000, device=device)).cpu().numpy()
    expected = noise(seed, 77, 200_000)
    np.testing.assert_allclose(drawn[expected > -1], expected[expected > -1], atol=1e-5)
    np.testing.assert_allclose(drawn, expected, atol=0.01)


@settings(max_examples=60)
@given(st.sampled_from([5, 37, 3000]), st.lists(SETTINGS, min_size=1, max_size=4), st.booleans())
def test_rows_with_different_settings_each_get_their_own_sample(device, size, chosen, masks):
    rng = np.random.default_rng(chosen[0]["seed"])
    values = (rng.normal(size=(len(chosen), size)) * 2).astype(np.float32)
    requests = [query(size, 6, COMMITTED, PATH, **c)._replace(row=r) for r, c in enumerate(chosen)]
    logits = logits_of(device, values)
    for row, p, asked in zip(values, logits.probabilities(requests), requests, strict=True):
        np.testing.assert_allclose(
            p, distribution(row, asked, COMMITTED + PATH), rtol=1e-4, atol=1e-12
        )

    requests.append(requests[0]._replace(sampling=replace(requests[0].sampling, temperature=0.0)))
    if masks:
        requests[0] = requests[0]._replace(allowed=rng.integers(256, size=3, dtype=np.uint8))
    native = NativeLogits(_native.Device("portable", 1), values)
    for noisy in (True, False):
        results = logits.top_k(requests, 4, noisy=noisy), native.top_k(requests, 4, noisy=noisy)
        for result, expected in zip(*results, strict=True):
            assert (result.tokens, result.eligible) == (expected.tokens, expected.eligible)
            assert np.diff(result.scores) == pytest.approx(np.diff(expected.scores), abs=1e-4)


def test_more_rows_than_are_taken_at_a_time_keep_their_order(device):
    requests = [query(150)._replace(row=row) for row in range(150)]
    results = logits_of(device, np.eye(150)).top_k(requests, 1)
    assert [result.tokens for result in results] == [[row] for row in range(150)]


def test_a_tie_goes_to_the_lowest_id(device):
    assert logits_of(device, [[0, 1, 0, 1]]).top_k([query(4)], 1)[0].tokens == [1]


@pytest.mark.parametrize("temperature", [5e-324, 1e-38, 1e-6])
@pytest.mark.parametrize("top_p", [1.0, 0.9])
def test_a_tiny_temperature_is_greedy(device, temperature, top_p):
    logits = logits_of(device, [[1, 30, 29.9, -5]])
    asked = [query(4, temperature=temperature, top_p=top_p)]
    assert logits.top_k(asked, 1)[0].tokens == [1]
    assert list(logits.probabilities(asked)[0]) == [0, 1, 0, 0]


def test_ids_beyond_the_targets_vocabulary_are_never_returned(device):
    results = logits_of(device, [[1, 2, 9, 9]]).top_k([query(2), query(3)], 4)
    assert [result.tokens for result in results] == [[1, 0], [2, 1, 0]]


@pytest.mark.parametrize("top_p", [1.0, 0.9])
def test_logits_that_are_not_finite_give_no_tokens(device, top_p):
    for values in ([np.nan] * 40, [0, np.inf], [0, np.nan], [-np.inf] * 2):
        logits, asked = logits_of(device, [values]), [query(40, temperature=1.0, top_p=top_p)]
        assert logits.top_k(asked, 2)[0].tokens == []
        assert not logits.probabilities(asked)[0].any()


@pytest.mark.parametrize("count", [0, 3])
def test_logprobs_match_log_softmax(device, count):
    values = np.random.default_rng(0).normal(size=1001) * 5
    expected = log_softmax(values)
    [scored] = logits_of(device, [values]).logprobs([(0, 17)], count)
    assert scored.logprob == pytest.approx(expected[17], abs=1e-5)
    assert scored.top == pytest.approx(
        {t: expected[t] for t in np.argsort(-values)[:count]}, abs=1e-5
    )
