"""Routing, grouping and the experts' kernels, against the reference."""

from dataclasses import replace

import pytest
import torch
from support.checkpoints import CONFIG
from support.matrices import checkpoint_of, kernel_weights, normal, with_types

from foredraft._backends.torch.kernels import experts, matmul, routing
from foredraft._checkpoint.hf_config import parse_config
from foredraft._models.ops import ExpertWeights

F32 = torch.float32
NAMES = ExpertWeights("0.expert_gate", "0.expert_up", "0.expert_down")
BIASES = "0.expert_gate_bias", "0.expert_up_bias", "0.expert_down_bias"


def run(x, logits, weights, names=NAMES, activation="silu", *, renormalize=True, live_rows=None):
    return experts.experts(
        x,
        logits,
        weights,
        names,
        activation,
        2,
        renormalize=renormalize,
        live_rows=live_rows,
        sum_ranks=lambda term: term,
    )


def reference(x, logits, weights, names=NAMES, activation="silu", *, renormalize=True):
    ops = experts.ReferenceExperts(weights)
    return ops.experts(x, logits, names, activation, 2, renormalize=renormalize)


def inputs_for(weights, rows):
    count, _, hidden_size = weights.shard.model.tensors[NAMES.gate].shape
    x = normal(weights.device, weights.dtype, rows, hidden_size + 2)[:, 2:]
    return x, normal(weights.device, F32, rows, count)


@pytest.mark.parametrize("renormalize", [False, True])
def test_routing_gives_ties_to_the_lowest_id(device, renormalize):
    logits = normal(device, F32, 4, 500).round()
    logits[1, 3:], logits[2, 7], logits[3] = -torch.inf, torch.nan, torch.nan
    chosen, shares = routing.route(logits, 5, None, renormalize=renormalize)
    ranked, ranking = logits.cpu().sort(dim=1, descending=True, stable=True)
    assert chosen.tolist() == ranking[:, :5].tolist()
    expected = (ranked[:, :5] if renormalize else ranked).softmax(1)[:, :5]
    torch.testing.assert_close(shares.cpu(), expected, equal_nan=True)


@pytest.mark.parametrize(
    "sizes", [[0, 0, 1, 0], [1, 1, 1, 0], [17, 17, 17, 0], [16, 0, 2200, 1, 15, 33, 70], [0, 0, 5]]
)
def test_each_pair_is_in_one_group_of_its_expert(device, sizes):
    """The last size is the padding's."""
    count, chosen = len(sizes) - 1, torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    chosen = chosen[torch.randperm(len(chosen), generator=torch.Generator().manual_seed(0))]
    order, table = routing.group_pairs(chosen.to(device, torch.int32), count, 16)
    groups = [
        (e, order[start : start + size].tolist()) for e, start, size in table.tolist() if size
    ]
    assert groups == [
        (expert, group.tolist())
        for expert in range(count)
        for group in (chosen == expert).nonzero().flatten().split(16)
        if len(group)
    ]


@pytest.mark.parametrize(
    ("family", "names", "activation", "options"),
    [
        ("gpt_oss", NAMES._replace(biases=BIASES), "clamped_swiglu", {"quantize": "int4"}),
        ("gemma4_moe", NAMES._replace(scales="0.expert_scales"), "gelu", {}),
    ],
)
def test_biases_and_scales_match_the_reference(
    device, families, family, names, activation, options
):
    weights = kernel_weights(checkpoint_of(families / family), device, **options)
    arguments = *inputs_for(weights, 3), weights, names, activation
    actual = run(*arguments, renormalize=False)
    torch.testing.assert_close(actual, reference(*arguments, renormalize=False))


def test_two_ranks_terms_sum_to_the_whole(device, families):
    """Their slices of the hidden units cut blocks, and only one may add the last bias."""
    checkpoint, names = checkpoint_of(families / "gpt_oss"), NAMES._replace(biases=BIASES)
    whole = kernel_weights(checkpoint, device, quantize="int4")
    x, logits = inputs_for(whole, 1)
    shards = [kernel_weights(checkpoint, device, rank, 2, quantize="int4") for rank in range(2)]
    total = sum(run(x, logits, shard, names) for shard in shards)
    torch.testing.assert_close(total, reference(x, logits, whole, names))


@pytest.fixture(scope="module")
def mixed(device, target, tmp_path_factory):
    """Three experts in bf16, whose three matrices each have another format."""
    settings = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    config = parse_config(CONFIG | settings | {"model_type": "qwen3_moe", "hidden_size": 64}, "")
    checkpoint = replace(checkpoint_of(target), config=config, tensors={})
    types = {NAMES.gate: "mxfp4", NAMES.up: "q5_0", NAMES.down: "q8_0"}
    checkpoint = with_types(checkpoint, tmp_path_factory.mktemp("experts"), types)
    return kernel_weights(checkpoint, device, dtype="bf16")


def test_a_rows_bits_do_not_depend_on_its_group(mixed):
    x, logits = inputs_for(mixed, 20)
    logits[1:, 0] += 9  # One expert has nearly every row.
    whole = run(x, logits, mixed)
    matmul.check_near(whole, reference(x, logits, mixed), "the experts")
    assert torch.equal(run(x[19:], logits[19:], mixed), whole[19:])
    chosen, shares = routing.route(logits[:3], 2, None, renormalize=True)
    with_largest_tile = experts._run(x[:3], chosen, shares, mixed, NAMES, "silu", 2048)
    assert torch.equal(with_largest_tile, whole[:3])


def test_padding_gives_zeros_whatever_it_holds(mixed):
    x, logits = inputs_for(mixed, 4)
    x[2:], logits[3] = torch.nan, torch.nan
    live_rows = torch.tensor([2], dtype=torch.int32, device=x.device)
    padded = run(x, logits, mixed, live_rows=live_rows)
    assert torch.equal(padded[:2], run(x[:2], logits[:2], mixed))
    assert not padded[2:].any()
    chosen, _ = routing.route(logits, 2, live_rows, renormalize=True)
    assert routing.group_pairs(chosen, 3, 16).table[:, 2].sum() == 4


def test_the_check_notices_a_wrong_kernel(device, families, monkeypatch):
    weights = kernel_weights(checkpoint_of(families / "gpt_oss"), device, 1, 2, dtype="bf16")
    experts.check(weights)
    monkeypatch.setattr(experts, "_multiply_groups", lambda *arguments: arguments[-1].fill_(1))
    with pytest.raises(ArithmeticError, match="differs from the reference"):
        experts.check(weights)
