"""The sampler's kernels. tests/backends/test_sampling.py runs its cases on them too."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.sampling import COMMITTED, PATH, distribution, noise, query

from foredraft import _native
from foredraft._backends.native.logits import NativeLogits
from foredraft._backends.torch.kernels import sampler, sampler_selection
from foredraft._backends.torch.kernels.sampler import TritonSampler
from foredraft._backends.torch.logits import TorchLogits
from foredraft._backends.torch.sampler import Sampler

SIZE = 2501  # Two blocks, with an odd end.
PENALTIES = {"repetition_penalty": 1.5, "presence_penalty": -2.0, "frequency_penalty": -0.5}


def random_rows(count, size=SIZE, dtype=torch.bfloat16):
    return (2 * torch.randn(count, size, generator=torch.Generator().manual_seed(0))).to(dtype)


def mixed_requests():
    long_history = [*range(SIZE + 50), *COMMITTED]  # More than a block, and past the vocabulary.
    bias = ((0, 5.0), (7, -np.inf), (SIZE - 1, 6.0), (SIZE + 9000, 1.0))
    allowed = np.random.default_rng(0).integers(256, size=301, dtype=np.uint8)
    requests = [
        query(SIZE, 6, long_history, PATH, top_k=3, bias=bias, **PENALTIES),
        query(1999, seed=2**64 - 1, temperature=0.7),
        query(SIZE, seed=1, temperature=1.0, top_p=0.9)._replace(allowed=allowed),
        query(SIZE, seed=2, temperature=2.0, top_k=20, top_p=0.8),
        query(SIZE, seed=3, temperature=1.0, top_k=300, min_p=0.05),
    ]
    return [request._replace(row=row) for row, request in enumerate(reversed(requests))]


def assert_matches_native(rows, requests, count, device, noisy=True):
    logits = TorchLogits(rows.to(device), torch.inference_mode, TritonSampler)
    native = NativeLogits(_native.Device("portable", 1), rows.float().numpy())
    results = logits.top_k(requests, count, noisy=noisy), native.top_k(requests, count, noisy=noisy)
    for result, expected in zip(*results, strict=True):
        assert (result.tokens, result.eligible) == (expected.tokens, expected.eligible)
        assert result.scores == pytest.approx(expected.scores, abs=1e-4)


@pytest.mark.parametrize(
    ("dtype", "count", "noisy"), [(torch.bfloat16, 32, True), (torch.float16, 128, False)], ids=str
)
def test_a_mixed_batch_gets_the_native_samplers_tokens(device, dtype, count, noisy):
    assert_matches_native(random_rows(5, dtype=dtype), mixed_requests(), count, device, noisy)


def test_a_rows_bits_depend_on_neither_the_batch_nor_the_count(device):
    rows, requests = random_rows(5).to(device), mixed_requests()
    together = TritonSampler(rows, requests)
    (tokens, scores, _), probabilities = together.top_k(4, noisy=True), together.probabilities()
    expected = Sampler(rows, requests).probabilities()
    torch.testing.assert_close(probabilities, expected, rtol=1e-4, atol=1e-12)
    for index, request in enumerate(requests):
        alone = TritonSampler(rows, [request])
        token, score, _ = alone.top_k(1, noisy=True)
        assert (token.item(), score.item()) == (tokens[index, 0].item(), scores[index, 0].item())
        [own] = alone.probabilities()
        assert torch.equal(own, probabilities[index, : len(own)])


def test_ties_at_a_cutoff_go_to_the_lowest_ids(device):
    """The ties are more than a block, so the search for the cutoff reads them in parts."""
    rows = torch.zeros(1, SIZE)
    rows[0, ::2] = -0.0
    rows[0, -1] = 1.0
    settings = [{"top_k": 50}, {"top_p": 0.9}, {"top_k": 2400, "top_p": 0.5}]
    requests = [query(SIZE, temperature=1.0, **each) for each in settings]
    probabilities = TritonSampler(rows.to(device), requests).probabilities().cpu()
    for row, request in zip(probabilities, requests, strict=True):
        np.testing.assert_allclose(row, distribution(rows[0].numpy(), request, []), rtol=1e-5)


def test_a_trimmed_row_with_fewer_tokens_than_top_k_keeps_them_all(device):
    rows = torch.full((1, SIZE), -torch.inf)
    rows[0, [3, 700, 2047, 2048, 2500]] = torch.tensor([1.0, -400.0, 1.0, 2.0, 0.5])
    assert_matches_native(rows, [query(SIZE, temperature=1.0, top_k=20)], 8, device)


def test_the_best_tokens_may_all_be_neighbours(device):
    rows = torch.arange(9000.0)[None] / 64
    assert_matches_native(rows, [query(9000, temperature=1.0, top_k=10)], 32, device)


def test_the_noise_is_precise_where_it_is_large(device):
    size = 262_144 if device.type == "cuda" else 20_000
    asked = query(size, 77, seed=5, temperature=1.0)
    rows = torch.zeros(1, size, device=device)
    [tokens], [scores], _ = TritonSampler(rows, [asked]).top_k(128, noisy=True)
    expected = noise(5, 77, size)
    assert tokens.tolist() == np.argsort(-expected)[:128].tolist()
    np.testing.assert_allclose(scores.cpu(), expected[tokens.cpu()], rtol=0, atol=3e-6)


def test_an_unusable_row_still_names_tokens_that_exist(device):
    rows = torch.tensor([[-torch.nan] * 3, [-torch.inf] * 3, [0, torch.inf, 1]], device=device)
    requests = [query(3, temperature=1.0, top_k=2)._replace(row=row) for row in range(3)]
    tokens, _, _ = TritonSampler(rows, requests).top_k(8, noisy=True)
    assert tokens.sort().values.tolist() == [[0, 1, 2]] * 3


def test_a_row_that_the_logits_lack_is_refused(device):
    with pytest.raises(IndexError, match="not among the 1 rows"):
        TritonSampler(torch.zeros(1, 4, device=device), [query(4)._replace(row=1)])


def test_the_rows_of_a_sequence_upload_their_history_once(device, monkeypatch):
    sizes, upload = [], sampler.upload
    monkeypatch.setattr(sampler, "upload", lambda a, to: sizes.append(a.nbytes) or upload(a, to))
    monkeypatch.setattr(sampler, "process", lambda *_: None)  # 32 rows are slow to interpret.
    root = query(8000, 8000, range(8000), **PENALTIES)
    requests = [root._replace(history=root.history._replace(path=[n] * 5)) for n in range(32)]
    TritonSampler(torch.zeros(1, 8000, device=device), requests)
    [size] = sizes
    assert size < 1.15 * 8000 * (4 + 4)


def test_the_check_at_load_passes_and_notices_a_wrong_token(device, monkeypatch):
    def weights(vocabulary):
        shard = SimpleNamespace(model=SimpleNamespace(vocabulary=vocabulary))
        return SimpleNamespace(shard=shard, dtype=torch.bfloat16, device=device)

    def wrong_top_k(*arguments, noisy):
        tokens, *rest = top_k(*arguments, noisy=noisy)
        return tokens // 2, *rest

    sampler.check(weights(128_256))
    top_k = sampler_selection.top_k
    monkeypatch.setattr(sampler_selection, "top_k", wrong_top_k)
    with pytest.raises(AssertionError, match="not close"):
        sampler.check(weights(261))
