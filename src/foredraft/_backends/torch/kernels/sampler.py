"""The sampler as kernels. A call makes one upload and two launches, or four with top-k or top-p.

Every setting is read at run time, so only the logits' dtype leads to another compilation.
"""

import numpy as np
import torch
from torch import Tensor

from foredraft._backends.torch.kernels import sampler_selection
from foredraft._backends.torch.kernels.sampler_inputs import SamplerInputs
from foredraft._backends.torch.kernels.sampler_keys import BLOCK
from foredraft._backends.torch.kernels.sampler_processing import process
from foredraft._backends.torch.kernels.sampler_truncation import find_cutoffs
from foredraft._backends.torch.sampler import Sampler
from foredraft._backends.torch.transfers import upload
from foredraft._backends.torch.weights import TorchWeights
from foredraft._core.history import TokenCounter
from foredraft._core.records import SampleRequest, Sampling

_CHECKED_TOKENS = 3 * BLOCK.value - 5


class TritonSampler(Sampler):
    """A row's tokens and scores do not depend on the other requests, to the last bit."""

    def top_k(self, count: int, *, noisy: bool) -> tuple[Tensor, Tensor, Tensor]:
        count = min(count, self._vocab_size)
        return sampler_selection.top_k(
            self._logits, self.max_logits, self._inputs, count, noisy=noisy
        )

    def probabilities(self) -> Tensor:
        return sampler_selection.probabilities(
            self._logits, self.max_logits, self._inputs, self._vocab_size
        )

    def _process(self, logits: Tensor) -> Tensor:
        rows, width = logits.shape
        if not all(0 <= request.row < rows for request in self._requests):
            raise IndexError(
                f"a request asks for a row that is not among the {rows} rows of logits"
            )
        inputs = SamplerInputs(self._requests, width)
        self._inputs = upload(inputs.packed, self._device)
        padded_size = self._vocab_size + -self._vocab_size % BLOCK.value
        self._logits = logits.new_empty(len(self._requests), padded_size, dtype=torch.float32)
        maxima = self._logits.new_empty(len(self._requests), 1)
        process(logits, self._inputs, self._drafted, self._logits, maxima)
        if inputs.needs_cutoffs:
            find_cutoffs(self._logits, maxima, self._inputs)
        return maxima


def check(weights: TorchWeights) -> None:
    """Raises if the kernels differ from the reference. It compiles all that a request can need."""
    size = min(weights.shard.model.vocabulary, _CHECKED_TOKENS)
    requests = _checked_requests(size)
    logits = 3 * torch.randn(len(requests), size, generator=torch.Generator().manual_seed(0))
    drafted = torch.tensor([[1, size - 1, -1]] * len(requests))
    for dtype in {weights.dtype, torch.float32}:
        rows = logits.to(dtype)
        reference = Sampler(rows, requests, drafted)
        sampler = TritonSampler(rows.to(weights.device), requests, drafted.to(weights.device))
        torch.testing.assert_close(
            sampler.probabilities().cpu(), reference.probabilities(), rtol=1e-3, atol=1e-9
        )
        # Rounding may swap two tokens with close scores, so each token's score is compared.
        all_tokens, all_scores, _ = reference.top_k(size, noisy=True)
        by_token = torch.empty_like(all_scores).scatter_(1, all_tokens, all_scores)
        for count in (1, 8):
            _, expected, expected_eligible = reference.top_k(count, noisy=True)
            tokens, scores, eligible = (each.cpu() for each in sampler.top_k(count, noisy=True))
            torch.testing.assert_close(eligible, expected_eligible)
            torch.testing.assert_close(scores, expected, rtol=0, atol=1e-3)
            torch.testing.assert_close(by_token.gather(1, tokens), expected, rtol=0, atol=1e-3)


def _checked_requests(size: int) -> list[SampleRequest]:
    """Between them, these take every branch that a setting decides."""
    top_p = Sampling(vocabulary=size, prompt_length=0, seed=1, temperature=1.5, top_p=0.6)
    the_rest = Sampling(
        vocabulary=size,
        prompt_length=2,
        seed=2,
        temperature=2.0,
        top_k=40,
        top_p=0.9,
        min_p=0.01,
        repetition_penalty=1.3,
        presence_penalty=-4.0,
        frequency_penalty=-2.0,
        bias=((0, 8.0), (2, 20.0)),
        withheld=(2,),
        withheld_until=9,
    )
    history = TokenCounter(2).history([0, 1, 3, 3, size // 2], [3, 4])
    allowed = np.full((size + 7) // 8, 0b11011111, np.uint8)
    return [SampleRequest(1, top_p, 5), SampleRequest(0, the_rest, 6, history, allowed)]
