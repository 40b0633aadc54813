"""The torch back end's sampler, against the definitions and against the native one."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from scipy.special import log_softmax
from support.backends import PLACES, use_interpreter, ways
from support.sampling import COMMITTED, PATH, SETTINGS, distribution, noise, query

from foredraft import _native
from foredraft._backends.native.logits import NativeLogits
from foredraft._backends.torch.logits import TorchLogits
from foredraft._backends.torch.noise import gumbel, noise_key
from foredraft._backends.torch.sampler import Sampler


@pytest.fixture(scope="module", params=ways("torch", "interpreted", "cuda", "cuda-reference"))
def place(request):
    if request.param == "interpreted":
        use_interpreter()
    return PLACES[request.param]


def sampler_of(place):
    if not place.triton:
        return Sampler
    from foredraft._backends.torch.kernels.sampler import TritonSampler

    return TritonSampler


def logits_of(place, rows):
    rows = torch.tensor(np.array(rows, np.float32), device=place.devices[0])
    return TorchLogits(rows, torch.inference_mode, sampler_of(place))


@pytest.mark.parametrize("seed", [0, 12345, 2**64 - 1])
@pytest.mark.parametrize("way", ways("torch", "cuda"))
def test_the_noise_is_the_native_back_ends(way, seed):
    device = PLACES[way].devices[0]
    key = torch.tensor(noise_key(seed, 77), device=device)
    drawn = gumbel(key, torch.arange(200_000, device=device)).cpu().numpy()
    expected = noise(seed, 77, 200_000)
    np.testing.assert_allclose(drawn[expected > -1], expected[expected > -1], atol=1e-5)
    np.testing.assert_allclose(drawn, expected, atol=0.01)


def test_rows_with_different_settings_each_get_their_own_sample(place):
    is_interpreted = place.triton and place.is_cpu
    cases = given(
        st.just(place),
        st.sampled_from([5, 37, 3000]),
        st.lists(SETTINGS, min_size=1, max_size=4),
        st.booleans(),
    )
    # The interpreter is slow, and tests/kernels/test_sampler.py has chosen cases for it.
    settings(max_examples=3 if is_interpreted else 60)(cases(compare_with_the_definitions))()


def compare_with_the_definitions(place, size, chosen, masks):
    rng = np.random.default_rng(chosen[0]["seed"])
    values = (rng.normal(size=(len(chosen), size)) * 2).astype(np.float32)
    requests = [query(size, 6, COMMITTED, PATH, **c)._replace(row=r) for r, c in enumerate(chosen)]
    logits = logits_of(place, values)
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


@pytest.mark.parametrize("way", ways("torch", "cuda"))
def test_more_rows_than_are_taken_at_a_time_keep_their_order(way):
    requests = [query(150)._replace(row=row) for row in range(150)]
    results = logits_of(PLACES[way], np.eye(150)).top_k(requests, 1)
    assert [result.tokens for result in results] == [[row] for row in range(150)]


def test_a_tie_goes_to_the_lowest_id(place):
    assert logits_of(place, [[0, 1, 0, 1]]).top_k([query(4)], 1)[0].tokens == [1]


@pytest.mark.parametrize("temperature", [5e-324, 1e-38, 1e-6])
@pytest.mark.parametrize("top_p", [1.0, 0.9])
def test_a_tiny_temperature_is_greedy(place, temperature, top_p):
    logits = logits_of(place, [[1, 30, 29.9, -5]])
    asked = [query(4, temperature=temperature, top_p=top_p)]
    assert logits.top_k(asked, 1)[0].tokens == [1]
    assert list(logits.probabilities(asked)[0]) == [0, 1, 0, 0]


def test_ids_beyond_the_targets_vocabulary_are_never_returned(place):
    results = logits_of(place, [[1, 2, 9, 9]]).top_k([query(2), query(3)], 4)
    assert [result.tokens for result in results] == [[1, 0], [2, 1, 0]]


@pytest.mark.parametrize("top_p", [1.0, 0.9])
def test_logits_that_are_not_finite_give_no_tokens(place, top_p):
    for values in ([np.nan] * 40, [0, np.inf], [0, np.nan], [-np.inf] * 2):
        logits, asked = logits_of(place, [values]), [query(40, temperature=1.0, top_p=top_p)]
        assert logits.top_k(asked, 2)[0].tokens == []
        assert not logits.probabilities(asked)[0].any()


@pytest.mark.parametrize("change", [{"history": [1]}, {"bias": ((1, -100.0),)}])
def test_a_penalty_or_a_bias_does_not_hide_an_infinite_logit(place, change):
    asked = [query(2, repetition_penalty=1.1, **change)]
    assert logits_of(place, [[0, np.inf]]).top_k(asked, 2)[0].tokens == []


@pytest.mark.parametrize("count", [0, 3])
def test_logprobs_match_log_softmax(place, count):
    values = np.random.default_rng(0).normal(size=1001) * 5
    expected = log_softmax(values)
    [scored] = logits_of(place, [values]).logprobs([(0, 17)], count)
    assert scored.logprob == pytest.approx(expected[17], abs=1e-5)
    assert scored.top == pytest.approx(
        {t: expected[t] for t in np.argsort(-values)[:count]}, abs=1e-5
    )


def test_withheld_tokens_come_back_only_if_a_grammar_allows_no_other(place):
    asked = query(3000, withheld=(1, 2, 9000), withheld_until=4)
    masks = [np.isin(range(3000), tokens) for tokens in ([1, 2], [1, 2999])]
    requests = [asked._replace(allowed=np.packbits(mask, bitorder="little")) for mask in masks]
    results = logits_of(place, [-np.arange(3000)]).top_k(requests, 2)
    assert [result.tokens for result in results] == [[1, 2], [2999]]


def test_drafted_tokens_on_the_device_count_as_the_path_does(place):
    penalties = {"repetition_penalty": 1.5, "presence_penalty": 0.3, "frequency_penalty": 0.2}
    values = np.random.default_rng(0).normal(size=(1, 9))
    rows, path = logits_of(place, values).rows, [*PATH, 7, 7]
    known = query(9, 6, COMMITTED, path[:1], temperature=1.0, **penalties)
    drafted = torch.tensor([[3, 0, -1, 2, 7, 7, 50_000]] * 2, dtype=torch.int32, device=rows.device)
    requests = [known, known._replace(history=None)]
    with_history, without = sampler_of(place)(rows, requests, drafted).probabilities().cpu()
    expected = distribution(values[0], known, COMMITTED + path)
    np.testing.assert_allclose(with_history, expected, rtol=1e-5)
    np.testing.assert_allclose(without, distribution(values[0], known, []), rtol=1e-5)
