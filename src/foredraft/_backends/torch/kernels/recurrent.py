"""The causal convolution and the gated delta rule, for a whole batch, in float32.

`plans` is a result of `state_plans.encode_states`, and the slots and logs are `StateCache`'s. Rows
after the batch's own are padding, and their outputs are zeros.

Every entry goes through the same instructions, whether it is in a prompt, a tree or the log. Slots
and log rows hold float32, so nothing is rounded between passes either.
"""

import triton
import triton.language as tl
from torch import Tensor

from foredraft._backends.torch.kernels.elementwise import row_stride
from foredraft._backends.torch.state_checks import check_recurrences
from foredraft._backends.torch.weights import TorchWeights
from foredraft._models.cache_shapes import DeltaShape

_CONVOLUTION_STEPS, _CONVOLUTION_CHANNELS = 8, 128  # For each program.
# A program of the delta rule is one warp, so its sums need no barrier. It keeps this many of a
# state's numbers in registers.
_DELTA_TILE = 1024
_DELTA_PROGRAMS = 2048  # About as many as a large GPU runs at once.

# The layout that state_plans.py describes.
_HEADER, _PATH_FIELDS = tl.constexpr(5), tl.constexpr(3)


@triton.jit
def _load_step(plans: tl.tensor, step: tl.tensor, exists: tl.tensor) -> tl.tuple:
    """Returns the fields of `state_plans._Steps`. They are all -1 if the step does not exist."""
    count = tl.load(plans + 1)
    fields = plans + _HEADER + _PATH_FIELDS * tl.load(plans + 4) + step
    return (
        tl.load(fields, exists, -1).to(tl.int64),
        tl.load(fields + count, exists, -1).to(tl.int64),
        tl.load(fields + 2 * count, exists, -1).to(tl.int64),
        tl.load(fields + 3 * count, exists, -1).to(tl.int64),
        tl.load(fields + 4 * count, exists, -1).to(tl.int64),
        tl.load(fields + 5 * count, exists, -1).to(tl.int64),
    )


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["plans"])
def _convolve_kernel(
    x: tl.tensor,
    x_stride: int,
    weight: tl.tensor,
    slots: tl.tensor,
    log: tl.tensor,
    plans: tl.tensor,
    out: tl.tensor,
    rows: int,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_STEPS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """The state is only earlier inputs, so no step waits for another."""
    own = tl.program_id(0) * BLOCK_STEPS + tl.arange(0, BLOCK_STEPS)[:, None].to(tl.int64)
    channel = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    inside = channel < CHANNELS
    is_padding = (own >= tl.load(plans)) & (own < rows)
    tl.store(out + own * CHANNELS + channel, 0.0, is_padding & inside)
    steps = tl.load(plans + 1)
    for skipped in range(0, steps, tl.num_programs(0) * BLOCK_STEPS):
        step = skipped + own
        row, log_row, out_row, out_log_row, out_slot, previous = _load_step(
            plans, step, step < steps
        )
        wanted = ((out_row >= 0) | (out_slot >= 0)) & inside
        total = tl.zeros([BLOCK_STEPS, BLOCK_CHANNELS], tl.float32)
        state_row = tl.full([BLOCK_STEPS, 1], TAPS - 1, tl.int32)
        for back in tl.static_range(TAPS):
            # A `step` below -1 is -2 - slot, and -1 is a state of zeros. The earlier inputs then
            # come from that slot, newest first.
            state_row -= (step < 0).to(tl.int32)
            source = slots + ((-2 - step) * (TAPS - 1) + state_row) * CHANNELS
            held = tl.load(source + channel, wanted & (step < -1), 0.0)
            old = tl.load(log + log_row * CHANNELS + channel, wanted & (log_row >= 0), 0.0)
            new = tl.load(x + row * x_stride + channel, wanted & (row >= 0), 0.0)
            value = tl.where(row >= 0, new.to(tl.float32), tl.where(step < 0, held, old))
            tap = tl.load(weight + channel * TAPS + (TAPS - 1 - back), inside, 0.0)
            total = tl.fma(value, tl.broadcast_to(tap, total.shape), total)
            if back == 0:
                tl.store(log + out_log_row * CHANNELS + channel, value, inside & (out_log_row >= 0))
            if back < TAPS - 1:
                saved = slots + (out_slot * (TAPS - 1) + (TAPS - 2 - back)) * CHANNELS
                tl.store(saved + channel, value, inside & (out_slot >= 0))
                step = tl.where(step < 0, step, previous)
                row, log_row, _, _, _, previous = _load_step(plans, step, step >= 0)
        tl.store(out + out_row * CHANNELS + channel, total, inside & (out_row >= 0))


def convolve(x: Tensor, weight: Tensor, slots: Tensor, log: Tensor, plans: Tensor) -> Tensor:
    """As `Ops.convolve`. The weight is float32."""
    (channels, taps), out = weight.shape, x.new_empty(x.shape)
    # A tree has about twice as many steps as rows. If there are more, each program takes several.
    grid = triton.cdiv(2 * len(x), _CONVOLUTION_STEPS), triton.cdiv(channels, _CONVOLUTION_CHANNELS)
    _convolve_kernel[grid](
        x,
        row_stride(x),
        weight.contiguous(),
        slots,
        log,
        plans,
        out,
        len(x),
        channels,
        taps,
        _CONVOLUTION_STEPS,
        _CONVOLUTION_CHANNELS,
        enable_fp_fusion=False,
    )
    return out


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + e) alone would lose a small e. The quotient undoes the rounding of 1 + e."""
    e = tl.exp(-tl.abs(x))
    rounded = 1.0 + e
    return tl.maximum(x, 0.0) + tl.where(rounded == 1.0, e, tl.log(rounded) * (e / (rounded - 1.0)))


@triton.jit
def _load_row(
    columns: tl.tuple,
    strides: tl.tuple,
    masks: tl.tuple,
    row: tl.tensor,
) -> tl.tuple:
    """Returns a program's part of a row of q, k, v, decay and beta, or zeros if `row` is -1."""
    exists = row >= 0
    return (
        tl.load(columns[0] + row * strides[0], masks[0] & exists, 0.0),
        tl.load(columns[1] + row * strides[1], masks[0] & exists, 0.0),
        tl.load(columns[2] + row * strides[2], masks[1] & exists, 0.0),
        tl.load(columns[3] + row * strides[3], masks[2] & exists, 0.0),
        tl.load(columns[4] + row * strides[4], masks[2] & exists, 0.0),
    )


@triton.jit(
    do_not_specialize=["decay_stride", "beta_stride", "rows", "phase"],
    do_not_specialize_on_alignment=["decay", "beta", "plans"],
)
def _delta_rule_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    decay: tl.tensor,
    beta: tl.tensor,
    q_stride: int,
    k_stride: int,
    v_stride: int,
    decay_stride: int,
    beta_stride: int,
    rate: tl.tensor,
    slots: tl.tensor,
    log: tl.tensor,
    plans: tl.tensor,
    out: tl.tensor,
    rows: int,
    phase: int,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    IS_CYCLIC: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
) -> None:
    """Follows the trunks' paths in phase 0, and the leaves' paths in phase 1.

    A state's columns do not affect each other, so a program holds a few: [head, key, value].
    """
    value = tl.program_id(0) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)[None, None, :]
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None, None]
    key = tl.arange(0, BLOCK_KEYS)[None, :, None]
    if IS_CYCLIC:
        key_head, is_first_reader = head % KEY_HEADS, head < KEY_HEADS
    else:
        key_head, is_first_reader = head // (HEADS // KEY_HEADS), head % (HEADS // KEY_HEADS) == 0
    has_head = head < HEADS
    has_key, has_value = has_head & (key < KEY_DIM), has_head & (value < VALUE_DIM)
    keys, values = key_head * KEY_DIM + key, head * VALUE_DIM + value
    tile = slots + (head * KEY_DIM + key) * VALUE_DIM + value

    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = HEADS * VALUE_DIM
    LOG_WIDTH: tl.constexpr = 2 * KEYS + VALUES + 2 * HEADS
    masks = has_key, has_value, has_head
    inputs = q + keys, k + keys, v + values, decay + head, beta + head
    strides = q_stride, k_stride, v_stride, decay_stride, beta_stride
    gates = log + 2 * KEYS + VALUES + head
    logged = log + keys, log + KEYS + keys, log + 2 * KEYS + values, gates, gates + HEADS
    log_strides = LOG_WIDTH, LOG_WIDTH, LOG_WIDTH, LOG_WIDTH, LOG_WIDTH
    rates = tl.load(rate + head, has_head, 0.0)

    if phase == 0:
        for row in range(tl.load(plans) + tl.program_id(2), rows, tl.num_programs(2)):
            tl.store(out + tl.cast(row, tl.int64) * VALUES + values, 0.0, has_value)

    first_path, end_path = tl.load(plans + 2 + phase), tl.load(plans + 3 + phase)
    for index in range(first_path + tl.program_id(2), end_path, tl.num_programs(2)):
        path = plans + _HEADER + _PATH_FIELDS * index
        source, first, end = tl.load(path).to(tl.int64), tl.load(path + 1), tl.load(path + 2)
        state = tl.load(tile + source * KEY_DIM * VALUES, has_key & has_value & (source >= 0), 0.0)
        # A load takes longer than a step's arithmetic. So a step's inputs are loaded one step
        # early, and its fields, which say where the inputs are, two steps early.
        fields = _load_step(plans, first, first < end)
        next_fields = _load_step(plans, first + 1, first + 1 < end)
        new = _load_row(inputs, strides, masks, fields[0])
        old = _load_row(logged, log_strides, masks, fields[1])
        for step in range(first, end):
            later_fields = _load_step(plans, step + 2, step + 2 < end)
            next_new = _load_row(inputs, strides, masks, next_fields[0])
            next_old = _load_row(logged, log_strides, masks, next_fields[1])
            is_new, out_row, out_log_row, out_slot = fields[0] >= 0, fields[2], fields[3], fields[4]

            q_t = new[0].to(tl.float32)  # A logged entry has no output, so it needs no query.
            k_t = tl.where(is_new, new[1].to(tl.float32), old[1])
            v_t = tl.where(is_new, new[2].to(tl.float32), old[2])
            log_decay = tl.where(is_new, rates * _softplus(new[3].to(tl.float32)), old[3])
            beta_t = tl.where(is_new, tl.sigmoid(new[4].to(tl.float32)), old[4])
            state *= tl.exp(log_decay)
            u = beta_t * (v_t - tl.sum(state * k_t, 1, keep_dims=True))
            state = tl.fma(tl.broadcast_to(k_t, tile.shape), tl.broadcast_to(u, tile.shape), state)
            output = tl.sum(state * q_t, 1, keep_dims=True)

            tl.store(out + out_row * VALUES + values, output, has_value & (out_row >= 0))
            if out_slot >= 0:
                tl.store(tile + out_slot * KEY_DIM * VALUES, state, has_key & has_value)
            if out_log_row >= 0:
                offset, leads = out_log_row * LOG_WIDTH, tl.program_id(0) == 0
                tl.store(logged[0] + offset, q_t, has_key & is_first_reader & leads)
                tl.store(logged[1] + offset, k_t, has_key & is_first_reader & leads)
                tl.store(logged[2] + offset, v_t, has_value)
                tl.store(logged[3] + offset, log_decay, has_head & leads)
                tl.store(logged[4] + offset, beta_t, has_head & leads)
            fields, next_fields, new, old = next_fields, later_fields, next_new, next_old


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    beta: Tensor,
    rate: Tensor,
    shape: DeltaShape,
    slots: Tensor,
    log: Tensor,
    plans: Tensor,
) -> Tensor:
    """As `Ops.delta_rule`. The rate is float32."""
    inputs, out = (q, k, v, decay, beta), v.new_empty(v.shape)
    block_keys = triton.next_power_of_2(shape.key_dim)
    columns = max(1, _DELTA_TILE // block_keys)
    block_values = min(triton.next_power_of_2(shape.value_dim), columns)
    block_heads = min(triton.next_power_of_2(shape.value_heads), columns // block_values)
    tiles = triton.cdiv(shape.value_dim, block_values), triton.cdiv(shape.value_heads, block_heads)
    paths_at_once = min(len(v), triton.cdiv(_DELTA_PROGRAMS, tiles[0] * tiles[1]))
    for phase in range(2):  # The leaves' paths read the slots that the trunks' paths write.
        _delta_rule_kernel[*tiles, paths_at_once](
            *inputs,
            *map(row_stride, inputs),
            rate,
            slots,
            log,
            plans,
            out,
            len(v),
            phase,
            *shape,
            block_heads,
            block_keys,
            block_values,
            num_warps=1,
            # The compiler may copy the loop's body, and could then fuse each copy differently.
            enable_fp_fusion=False,
        )
    return out


def check(weights: TorchWeights) -> None:
    """Raises if a kernel differs from the reference at one of the model's shapes."""
    check_recurrences(weights, convolve, delta_rule)
