"""Each family's GGUF files give transformers' logits, and no key of theirs goes unheeded."""

from functools import cache

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from support.engines import load_model
from support.families import TOKENS, make
from support.gguf_families import CONVERTIBLE, worst_weight_error
from support.gguf_files import convert, write
from support.kernels import relative_error
from support.passes import one_pass

from foredraft import LLM, ForedraftError
from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.diagnosis import gguf_models
from foredraft._checkpoint.source import open_source

# test_gguf.py holds the families whose layers are all like Llama's.
NAMES = [
    n for n in CONVERTIBLE if n not in ("llama2", "llama3", "qwen2", "qwen3", "smollm3", "granite")
]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Returns a family's folder, and transformers' logits."""
    root = tmp_path_factory.mktemp("convertible")
    return cache(lambda name: (root / name, make(root / name, CONVERTIBLE[name], TOKENS)))


@pytest.fixture
def converted(made, tmp_path):
    def write_file(name, kind=Kind.F32, **changes):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"
        return convert(made(name)[0], path, kind, **changes)

    return write_file


def logits_of(path):
    return one_pass(load_model(path), TOKENS)


def read(path):
    return read_checkpoint(open_source(str(path)))


def stored_in(path):
    tensors = open_source(str(path)).tensors
    return {name: each.read_floats().reshape(each.shape) for name, each in tensors.items()}


@pytest.mark.parametrize("name", NAMES)
def test_a_family_matches_transformers(made, converted, name):
    exact, rounded, expected = converted(name), converted(name, Kind.Q8_0), made(name)[1]
    assert relative_error(logits_of(exact), expected) < 0.003
    assert 0.001 < worst_weight_error(rounded, exact) < 0.01
    # These random models magnify the rounding of eight bits. A misplaced tensor gives about 1.
    assert relative_error(logits_of(rounded), expected) < 0.2


def test_experts_in_mxfp4_run_as_their_values(converted):
    stored = stored_in(converted("gpt_oss"))
    experts = [name for name in stored if name.endswith("_exps.weight")]
    blocks = {name: (gguf.quantize(stored[name], Kind.MXFP4), Kind.MXFP4) for name in experts}
    floats = {name: (gguf.dequantize(*each), Kind.F32) for name, each in blocks.items()}
    packed, plain = (converted("gpt_oss", extra=each) for each in (blocks, floats))
    assert worst_weight_error(packed, plain) == 0
    # Their inputs are rounded to int8, which matters far less than their own four bits did.
    logits, unrounded = logits_of(packed), logits_of(converted("gpt_oss"))
    assert relative_error(logits, logits_of(plain)) < relative_error(logits, unrounded) / 2


def test_the_forms_that_other_tools_give_a_qwen35_file_change_nothing(converted):
    """It gains a prediction head, fused experts, and a vector as its shared expert's gate."""
    stored, extra = stored_in(path := converted("qwen3_5_moe")), {}
    for block in ("blk.0.", "blk.1."):
        halves = [f"{block}ffn_{each}_exps.weight" for each in ("gate", "up")]
        fused = np.concatenate([stored[name] for name in halves], 1)
        extra |= dict.fromkeys(halves) | {f"{block}ffn_gate_up_exps.weight": (fused, Kind.F32)}
        gate = f"{block}ffn_gate_inp_shexp.weight"
        extra[gate] = stored[gate][0], Kind.F32
    extra["blk.2.nextn.enorm.weight"] = stored["output_norm.weight"], Kind.F32
    keys = {
        "block_count": 3,
        "nextn_predict_layers": 1,
        "attention.recurrent_layers": None,  # The first published files have only the interval.
        "full_attention_interval": 2,
    }
    metadata = {f"qwen35moe.{key}": value for key, value in keys.items()}
    changed = converted("qwen3_5_moe", metadata=metadata, extra=extra)
    np.testing.assert_array_equal(logits_of(changed), logits_of(path))


def test_keys_that_describe_an_image_encoder_change_nothing(converted):
    metadata = {"gemma3.mm.tokens_per_image": 256, "gemma3.vision.block_count": 27}
    assert read(converted("gemma3", metadata=metadata)).config == read(converted("gemma3")).config


def test_the_largest_gemma3_has_an_attention_scale_of_its_own(converted):
    stored = stored_in(converted("gemma3"))
    block = {name[6:]: values for name, values in stored.items() if name.startswith("blk.0.")}
    extra = {f"blk.{i}.{name}": (block[name], Kind.F32) for i in range(6, 62) for name in block}
    large = converted("gemma3", metadata={"gemma3.block_count": 62}, extra=extra)
    scales = [
        read(each).config.layer_configs[0].mixer.scale for each in (converted("gemma3"), large)
    ]
    assert scales == [16**-0.5, (64 / 2) ** -0.5]


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("granitemoe", "granitemoe.expert_shared_feed_forward_length", 32),
        ("granitemoe", "granitemoe.expert_used_count", None),
        ("qwen3_moe", "qwen3moe.expert_gating_func", 2),
        ("qwen3_5", "qwen35.rope.dimension_sections", [2, 2, 1, 1]),
        ("qwen3_5", "qwen35.attention.recurrent_layers", [True]),
        ("qwen3_5", "qwen35.nextn_predict_layers", 3),
        ("qwen3_5", "qwen35.ssm.inner_size", 65),
        ("gemma3", "gemma3.final_logit_softcapping", 30.0),
        ("gemma4", "gemma4.feed_forward_length", [96, 96, 192, 192, 192]),
        ("gemma4", "gemma4.rope.dimension_count_swa", 8),
        ("gemma4", "gemma4.rope.scaling.factor", 8.0),
        ("gemma4", "gemma4.attention.sliding_window_pattern", None),
        ("gpt_oss", "gpt-oss.rope.freq_base_swa", 1e4),
        ("lfm2", "lfm2.attention.sliding_window", 64),
        ("lfm2", "lfm2.attention.head_count_kv", [2, 1, 0]),
        ("ministral3", "mistral3.expert_count", 8),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(converted, name, key, value):
    with pytest.raises(ForedraftError, match=key.partition(".")[2]):
        read(converted(name, metadata={key: value}))


@pytest.mark.parametrize("name", NAMES)
def test_a_key_with_any_value_is_read_or_refused_cleanly(converted, name):
    file, refused = open_source(str(converted(name))), 0
    intact = file.metadata
    for key in [key for key in intact if not key.startswith("tokenizer.")]:
        for value in (0, -1, 1, 2**40, 0.5, "text", [], [0]):
            file.metadata = intact | {key: value}
            try:
                read_checkpoint(file)
            except ForedraftError:
                refused += 1
    assert refused > 50


@pytest.mark.parametrize("divisors", [None, [1, 2] + [1e30] * 14, [1e30] * 16, [1] * 4])
def test_gemma4_needs_the_divisors_of_a_proportional_rope(converted, divisors):
    tensor = divisors and (np.array(divisors, np.float32), Kind.F32)
    with pytest.raises(ForedraftError, match="rope_freqs"):
        read(converted("gemma4", extra={"rope_freqs.weight": tensor}))


@pytest.mark.parametrize(
    ("name", "ends", "others"),
    [
        ("gpt_oss", ["<|return|>", "<|call|>", "<|endoftext|>"], ["<|end|>", "<eos>"]),
        ("gemma3", ["<eos>", "<end_of_turn>"], ["<start_of_turn>", "</s>"]),
        ("gemma4", ["<eos>", "<turn|>", "<|tool_response>"], ["<channel|>", "</s>"]),
    ],
)
def test_a_family_has_its_own_end_tokens(converted, name, ends, others):
    metadata = {"tokenizer.ggml.tokens": ends + others, "tokenizer.ggml.eos_token_id": None}
    assert read(converted(name, metadata=metadata)).end_tokens == set(range(len(ends)))


def test_the_files_that_come_with_a_model_are_not_taken_for_it(tmp_path):
    others = ["mmproj-m-Q8_0.gguf", "MTP/mtp-m-Q8_0.gguf", "imatrix_m.gguf"]
    models = ["m-Q8_0.gguf", "m-imatrix-Q4_0.gguf", "m-mtp-Q8_0.gguf"]
    assert gguf_models(others + models) == models
    with pytest.raises(ForedraftError, match="is an mmproj file"):
        LLM(write(tmp_path / "vision.gguf", "clip", {}))
