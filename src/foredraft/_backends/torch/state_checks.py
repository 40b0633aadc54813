"""Compares the recurrent kernels with their reference, on one small batch."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from foredraft._backends.torch.kernel_choice import seeded_normal
from foredraft._backends.torch.recurrences import Convolution, DeltaRule, Recurrence
from foredraft._backends.torch.shard import log_width, state_shape
from foredraft._backends.torch.state_plans import encode_states
from foredraft._backends.torch.states import SegmentStates
from foredraft._backends.torch.transfers import upload
from foredraft._backends.torch.weights import TorchWeights
from foredraft._core.records import Segment, StatePlan
from foredraft._models.cache_shapes import ConvolutionShape, RecurrentShape

Launch = Callable[..., Tensor]

# A row and a tree of three nodes. Then the first node is accepted, and a row and a node follow it.
_ROUNDS = (
    Segment([], 0, [0] * 4, [0, 0, 1], state=StatePlan(log=[2, 0, 1], saves=[(1, 1)])),
    Segment([], 2, [0] * 2, [2], state=StatePlan(1, 1, [2, 0], [(3, 0)])),
)
_SLOTS, _LOG_ROWS = 2, 3
# As a share of the largest number. It allows for rounding to bf16, and for a reference in TF32.
_TOLERANCE = 0.02


def check_recurrences(weights: TorchWeights, convolve: Launch, delta_rule: Launch) -> None:
    for shape in dict.fromkeys(weights.shard.recurrences.values()):
        launch = convolve if isinstance(shape, ConvolutionShape) else delta_rule
        _check_shape(shape, launch, weights.dtype, weights.device)


def _check_shape(
    shape: RecurrentShape, launch: Launch, dtype: torch.dtype, device: torch.device
) -> None:
    random = seeded_normal(device, torch.float32)
    cache = random(_SLOTS, *state_shape(shape)), random(_LOG_ROWS, log_width(shape))
    expected_cache = [each.clone() for each in cache]
    weight = (
        random(*shape) if isinstance(shape, ConvolutionShape) else -random(shape.value_heads).abs()
    )
    recurrence: Recurrence
    for segment in _ROUNDS:
        rows, plans = len(segment.tokens), upload(encode_states([segment]), device)
        if isinstance(shape, ConvolutionShape):
            x = random(rows, shape.channels).to(dtype)
            actual = launch(x, weight, *cache, plans)
            recurrence, inputs = Convolution(weight), x.float()
        else:
            keys = random(2, rows, shape.key_heads, shape.key_dim)
            q, k = (each.flatten(1).to(dtype) for each in functional.normalize(keys, dim=3))
            v = random(rows, shape.value_heads * shape.value_dim).to(dtype)
            # The decay has had a float32 bias added to it.
            decay, beta = random(rows, shape.value_heads), random(rows, shape.value_heads).to(dtype)
            actual = launch(q, k, v, decay, beta, weight, shape, *cache, plans)
            recurrence = DeltaRule(shape, device)
            inputs = DeltaRule.inputs(q, k, v, decay, beta, weight)
        expected = SegmentStates(segment, device).run(recurrence, inputs, *expected_cache)
        for own, other in zip((actual, *cache), (expected, *expected_cache), strict=True):
            if other.numel():  # A convolution of one tap has no state.
                bound = _TOLERANCE * other.abs().max().item()
                torch.testing.assert_close(own.float(), other, rtol=0, atol=bound)
