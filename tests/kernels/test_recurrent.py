"""The convolution and the delta rule, against the reference and against themselves."""

from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from foredraft._backends.torch.arithmetic import Arithmetic
from foredraft._backends.torch.kernels import recurrent
from foredraft._backends.torch.state_plans import encode_states
from foredraft._backends.torch.states import BatchStates, StateCache
from foredraft._core.cache_groups import CacheGroups
from foredraft._core.records import Segment, StatePlan
from foredraft._models.cache_shapes import ConvolutionShape, DeltaShape

CONVOLUTION, DELTA = ConvolutionShape(131, 4), DeltaShape(3, 6, 5, 3)
WIDE_DELTA = DeltaShape(1, 2, 100, 9)  # Each head's state is split over programs.
both_kinds = pytest.mark.parametrize("shape", [CONVOLUTION, DELTA], ids=str)


def segment(start, rows, parents=(), *plan):
    return Segment([], start, [0] * rows, parents, state=StatePlan(*plan))


class Layer(Arithmetic):
    """One recurrence with random inputs, and a cache in which all that is unwritten is NaN."""

    constant = expert_linear = None

    def __init__(self, shape, device, dtype=torch.float32):
        super().__init__(None, dtype, {"": shape})
        self.shape, self.device = shape, device
        groups = CacheGroups(state_slots=8, log_rows=16)
        self.cache = StateCache(SimpleNamespace(recurrences={"": shape}), groups, device)
        self.slots = self.cache.slots[""].fill_(torch.nan)
        self.log = self.cache.logs[""].fill_(torch.nan)
        generator = torch.Generator().manual_seed(0)

        def random(*size):
            return torch.randn(size, generator=generator).to(device)

        if isinstance(shape, ConvolutionShape):
            self.weight, self.inputs = random(*shape), [random(40, shape.channels).to(dtype)]
            return
        keys = functional.normalize(random(2, 40, shape.key_heads, shape.key_dim), dim=3)
        v = random(40, shape.value_heads * shape.value_dim)
        decay, beta = random(2, 40, shape.value_heads)
        self.weight = -0.2 * random(shape.value_heads).abs()
        self.inputs = [*keys.flatten(2).to(dtype), v.to(dtype), 3 * decay, beta.to(dtype)]

    def vector(self, name):
        return self.weight

    def recur(self, name, recurrence, inputs):
        return BatchStates(self.cache, self.batch, self.device).run(name, recurrence, inputs)

    def reference(self, batch, tokens):
        self.batch, inputs = batch, [each[tokens] for each in self.inputs]
        return (self.convolve if len(inputs) == 1 else self.delta_rule)(*inputs, "")

    def kernel(self, batch, tokens, padding=0):
        """The inputs are columns of wider tensors, with NaN around them and in the padding."""
        edges = 1, 2, 0, padding
        inputs = [functional.pad(x[tokens], edges, value=torch.nan)[:, 1:-2] for x in self.inputs]
        plans = functional.pad(torch.from_numpy(encode_states(batch)), (0, padding))
        cache = self.slots, self.log, plans.to(self.device)
        if len(inputs) == 1:
            return recurrent.convolve(*inputs, self.weight, *cache)
        return recurrent.delta_rule(*inputs, self.weight, self.shape, *cache)


def assert_follows(layer, batches):
    """The outputs, the slots and the log match the reference's after every batch."""
    reference, first = deepcopy(layer), 0
    for batch in batches:
        rows = sum(len(each.tokens) for each in batch)
        tokens, first = [*range(first, first + rows)], first + rows
        expected = functional.pad(reference.reference(batch, tokens), (0, 0, 0, 2))
        torch.testing.assert_close(layer.kernel(batch, tokens, padding=2), expected)
        torch.testing.assert_close(layer.slots, reference.slots, equal_nan=True)
        torch.testing.assert_close(layer.log, reference.log, equal_nan=True)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        (CONVOLUTION, torch.float32),
        (ConvolutionShape(7, 3), torch.bfloat16),
        (ConvolutionShape(7, 2), torch.float16),
        (DELTA, torch.float32),
        (DELTA._replace(cyclic_heads=True), torch.bfloat16),
    ],
    ids=str,
)
def test_ragged_batches_follow_their_plans(device, shape, dtype):
    tree = [1, 2, 1, 2, 3, 4, 1]
    batches = [
        # A prompt with a snapshot, and one that ends in a tree.
        [
            segment(0, 5, (), -1, 0, (), [(1, 3), (5, 0)]),
            segment(0, 6, tree[:4], -1, 0, [9, 4, 7, 1], [(2, 1)]),
        ],
        # The tree grows, two sequences share the snapshot, and one has a tree but saves nothing.
        [
            segment(6, 3, tree, 1, 2, [9, 4, 7, 1, 0, 2, 3]),
            segment(1, 1, (), 3, 1, (), [(2, 2)]),
            segment(1, 3, [1, 1], 3, 1, [5, 6]),
            segment(5, 1, (), 0, 5, (), [(6, 4)]),
        ],
        # Three nodes were accepted, and the only state that is saved lies among them.
        [segment(5, 3, [5, 5], 1, 2, [9, 4, 0, 10, 11], [(4, 5)])],
        # A tree grows while an accepted node is still in the log.
        [segment(4, 1, [2, 3], 1, 2, [9, 10, 12]), segment(4, 1, (), 5, 4, (), [(5, 6)])],
    ]
    assert_follows(Layer(shape, device, dtype), batches)


def test_a_state_is_split_over_programs(device):
    first = segment(0, 2, [0], -1, 0, [3], [(1, 2)])
    second = segment(2, 1, (), 2, 1, [3], [(3, 0)])
    assert_follows(Layer(WIDE_DELTA, device, torch.float16), [[first], [second]])


@both_kinds
def test_a_program_takes_several_paths_or_steps(device, shape, monkeypatch):
    monkeypatch.setattr(recurrent, "_DELTA_PROGRAMS", 2)
    prompts = [segment(0, 1, (), -1, 0, (), [(1, slot)]) for slot in range(1, 3)]
    chain = segment(0, 7, range(6), -1, 0, range(6), [(1, 0)])
    leaves = segment(7, 3, [*range(6), 6, 6, 5], 0, 1, range(9))
    assert_follows(Layer(shape, device), [[*prompts, chain], [leaves]])


def test_extreme_decays_keep_their_precision(device):
    layer = Layer(DELTA, device)
    layer.inputs[3][:2] = torch.tensor([-80, -20, -12, 0, 25, 200])
    reference, batch = deepcopy(layer), [segment(0, 2, [0], -1, 0, [0])]
    torch.testing.assert_close(layer.kernel(batch, [0, 1]), reference.reference(batch, [0, 1]))
    torch.testing.assert_close(layer.log[0], reference.log[0], rtol=2e-5, atol=0)


@both_kinds
def test_a_tokens_bits_do_not_depend_on_how_it_is_reached(device, shape):
    layer = Layer(shape, device)
    whole = layer.kernel([segment(0, 6, (), -1, 0, (), [(6, 7)])], [*range(6)])

    # In chunks, of which one is a single token, and one is beside another sequence.
    first = layer.kernel([segment(0, 2, (), -1, 0, (), [(2, 0)])], [0, 1])
    second = layer.kernel([segment(2, 1, (), 0, 2, (), [(3, 1)])], [2], padding=3)[:1]
    batch = [segment(0, 2), segment(3, 3, (), 1, 3, (), [(6, 2)])]
    third = layer.kernel(batch, [20, 21, 3, 4, 5])[2:]
    assert torch.equal(torch.cat((first, second, third)), whole)
    assert torch.equal(layer.slots[2], layer.slots[7])

    # As nodes of a tree that grows over two passes, and then after the accepted nodes' replay.
    parents = [1, 1, 3, 3, 4]
    tree = layer.kernel([segment(2, 4, parents[:4], 0, 2, range(4))], [22, 2, 3, 23])
    assert torch.equal(tree[1:3], whole[2:4])
    grown = layer.kernel([segment(6, 1, parents, 0, 2, range(5))], [4])
    after = layer.kernel([segment(5, 1, (), 0, 2, [1, 2, 4], [(6, 3)])], [5])
    assert torch.equal(torch.cat((grown, after)), whole[4:])
    assert torch.equal(layer.slots[3], layer.slots[7])


def weights_of(device, *shapes):
    shard = SimpleNamespace(recurrences=dict(enumerate(shapes)))
    return SimpleNamespace(shard=shard, dtype=torch.bfloat16, device=device)


@pytest.mark.parametrize(("name", "shape"), [("convolve", CONVOLUTION), ("delta_rule", DELTA)])
def test_the_check_at_load_notices_a_wrong_kernel(device, monkeypatch, name, shape):
    recurrent.check(weights_of(device, shape))
    launch = getattr(recurrent, name)
    monkeypatch.setattr(recurrent, name, lambda *operands: 1.1 * launch(*operands))
    recurrent.check(weights_of(device))
    with pytest.raises(AssertionError, match="not close"):
        recurrent.check(weights_of(device, shape))
