"""The torch back end's recurrences and experts, against their definitions in float64."""

import random
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from foredraft._backends.torch.arithmetic import Arithmetic
from foredraft._backends.torch.recurrences import Convolution, DeltaRule
from foredraft._backends.torch.shard import log_width
from foredraft._backends.torch.states import BatchStates, StateCache
from foredraft._core.cache_groups import CacheGroups
from foredraft._core.records import Segment, StatePlan
from foredraft._models.cache_shapes import ConvolutionShape, DeltaShape
from foredraft._models.ops import ExpertWeights

CPU = torch.device("cpu")
ENTRIES = 160
TAPS = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))


def convolution_by_definition(path):
    """The output of the last of the rows in `path`."""
    return (functional.pad(path, (0, 0, 3, 0))[-4:] * TAPS.T).sum(0)


def delta_rule_by_definition(shape, path):
    """The output of each of the rows in `path`, one step at a time."""
    key_heads, heads, key_dim, value_dim, is_cyclic = shape
    read = [j % key_heads if is_cyclic else j // (heads // key_heads) for j in range(heads)]
    state, outputs = torch.zeros(heads, key_dim, value_dim, dtype=torch.float64), []
    for row in path:
        q, k, v, log_decay, beta = row.split(
            [key_heads * key_dim] * 2 + [heads * value_dim] + [heads] * 2
        )
        q, k = (x.view(key_heads, key_dim, 1)[read] for x in (q, k))
        state = log_decay.exp().view(-1, 1, 1) * state
        state = state + k * beta.view(-1, 1, 1) * (v.view(heads, 1, -1) - k.mT @ state)
        outputs.append((q.mT @ state).flatten())
    return torch.stack(outputs)


def delta_inputs(shape, rows, key_spread=1.0):
    """A small `key_spread` makes the keys nearly equal, as a repeated token does."""
    generator = torch.Generator().manual_seed(0)
    keys = torch.randn(2, rows, shape.key_heads, shape.key_dim, generator=generator)
    q, k = functional.normalize(keys[:, :1] + key_spread * keys, dim=3).flatten(2)
    v = torch.randn(rows, shape.value_heads * shape.value_dim, generator=generator)
    decay, beta = torch.randn(2, rows, shape.value_heads, generator=generator)
    # The first head never forgets. The last forgets all at some rows, and little at the others.
    log_decay = -functional.softplus(10 * decay) * torch.tensor([0, 0.01, 0.1, 1e4])
    return torch.cat((q, k, v, log_decay, (3 * beta + 3).sigmoid()), 1)


@pytest.mark.parametrize("key_spread", [1.0, 1e-3])
@pytest.mark.parametrize("is_cyclic", [False, True])
def test_the_delta_rules_closed_form_matches_stepping(is_cyclic, key_spread):
    shape = DeltaShape(2, 4, 16, 8, is_cyclic)
    rule, inputs = DeltaRule(shape, CPU), delta_inputs(shape, 500, key_spread)
    outputs, _ = rule.chain(rule.zero_state(), inputs)
    expected = delta_rule_by_definition(shape, inputs.double())
    torch.testing.assert_close(outputs.double(), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("shape", [ConvolutionShape(6, 4), DeltaShape(2, 4, 5, 3)], ids=str)
def test_a_pass_follows_its_state_plan(shape):
    is_delta = isinstance(shape, DeltaShape)
    recurrence = DeltaRule(shape, CPU) if is_delta else Convolution(TAPS)
    inputs = delta_inputs(shape, ENTRIES) if is_delta else torch.randn(ENTRIES, log_width(shape))
    cache = StateCache(SimpleNamespace(recurrences={"": shape}), CacheGroups(None, 0, 5, 40), CPU)
    slots = cache.slots[""].fill_(torch.nan)
    cache.logs[""].fill_(torch.nan)

    def check(start, end, plan, parents=()):
        segment = Segment([], start, [0] * (end - start), parents, state=plan)
        source = slots[plan.source].clone()
        outputs = BatchStates(cache, [segment], CPU).run("", recurrence, inputs[start:end])
        torch.testing.assert_close(slots[plan.source], source, rtol=0, atol=0, equal_nan=True)
        paths = {-1: []}
        for entry, parent in enumerate([*range(-1, end - len(parents) - 1), *parents]):
            paths[entry] = [*paths[parent], entry]
        for entry in {start, *range(max(start, end - 6), end)}:
            path = inputs[paths[entry]].double()
            expected = (
                delta_rule_by_definition(shape, path)[-1]
                if is_delta
                else convolution_by_definition(path)
            )
            torch.testing.assert_close(outputs[entry - start].double(), expected, rtol=0, atol=1e-5)

    log = random.Random(0).sample(range(40), 40)
    check(0, 5, StatePlan())
    check(0, 70, StatePlan(saves=[(1, 3), (70, 0)]))
    check(1, 3, StatePlan(3, 1))
    # A row and a tree, which a second pass grows.
    parents = [70, 71, 72, 70, 71, 73, 74, 75, 76, 70]
    check(70, 76, StatePlan(0, 70, log[:5], [(71, 1)]), parents[:5])
    check(76, 81, StatePlan(1, 71, log[:10]), parents)
    # Three nodes were accepted. One state is saved among them, and one after the next row.
    check(74, 77, StatePlan(1, 71, [*log[:3], *log[20:22]], [(72, 2), (75, 0)]), [74, 75])
    check(72, 73, StatePlan(2, 72))
    check(75, 77, StatePlan(0, 75))


class Experts(Arithmetic):
    """Expert i multiplies by i + 1, and records the rows that it was given."""

    vector = constant = recur = None

    def __init__(self):
        super().__init__(None, torch.float32, {})
        self.reads = []

    def expert_linear(self, x, expert, *weights):
        if weights == ("gate", "up"):
            self.reads.append((expert, x[:, 0].tolist()))
            return torch.zeros_like(x), 2 * x  # sigmoid(0) * 2x is x.
        return [x * (expert + 1)]


@pytest.mark.parametrize(
    ("renormalize", "expected"), [(True, [1.5, 2 * 3.4, 3 * 3]), (False, [0.75, 2 * 17 / 7, 3 * 2])]
)
def test_each_expert_is_read_once_and_ties_go_to_the_lowest_id(renormalize, expected):
    ops, x = Experts(), torch.tensor([[1.0], [2.0], [3.0]])
    logits = torch.tensor([[1, 1, 1, 1], [1, 1, 3, 2], [1, 2, 1, 2]]).log()
    weights = ExpertWeights("gate", "up", "down")
    output = ops.experts(x, logits, weights, "sigmoid", 2, renormalize=renormalize)
    assert ops.reads == [(0, [1]), (1, [1, 3]), (2, [2]), (3, [2, 3])]
    assert output[:, 0].tolist() == pytest.approx(expected)
