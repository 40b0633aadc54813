"""GGUF files give what the checkpoints that they were made from give."""

import logging

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from support.checkpoints import BOS, VOCABULARY, edit_json, edit_tensors, ids, random_checkpoint
from support.engines import assert_accepted_and_rejected, essence, load_model
from support.families import RELEASED, SMALL, TOKENS, make
from support.gguf_files import convert, random_blocks, write
from support.kernels import read_out, relative_error
from support.passes import one_pass
from transformers import AutoModelForCausalLM

from foredraft import LLM, ForedraftError, SamplingParams
from foredraft._checkpoint.source import open_source
from foredraft._runtime.config import resolve_config
from foredraft._text.tokenizer import Tokenizer
from foredraft._types.options import EngineOptions, Speculation

HELLO = [{"role": "user", "content": "XYZ é😀"}]
PARAMS = SamplingParams(temperature=1, seed=0, max_tokens=40, logprobs=1)


@pytest.fixture(scope="module")
def blocky(tmp_path_factory):
    """Its rows are whole blocks of any type, and its table is longer than its vocabulary."""
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 256,
        "head_dim": 16,
        "vocab_size": VOCABULARY + 9,
    }
    return random_checkpoint(tmp_path_factory.mktemp("blocky"), **sizes)


@pytest.mark.parametrize("family", ["llama2", "llama3", "qwen3", "granite"])
def test_a_family_matches_transformers(families, tmp_path, family):
    folder, extra = families / family, {}
    if family == "llama3":
        scaled = AutoModelForCausalLM.from_pretrained(folder).model.rotary_emb.inv_freq.numpy()
        plain = SMALL[family]["rope_theta"] ** -(np.arange(len(scaled)) / len(scaled))
        extra = {"rope_freqs.weight": ((plain / scaled).astype(np.float32), Kind.F32)}
    model = load_model(convert(folder, tmp_path / "m.gguf", extra=extra))
    assert relative_error(one_pass(model, TOKENS), np.load(folder / "logits.npy")) < 0.003


def test_smollm3_has_no_rope_in_every_fourth_layer(tmp_path):
    folder = tmp_path / "model"
    expected = make(folder, RELEASED["smollm3"], TOKENS)
    model = load_model(convert(folder, tmp_path / "m.gguf"))
    assert relative_error(one_pass(model, TOKENS), expected) < 0.003
    edit_json(folder / "config.json", model_type="llama")
    as_llama = load_model(convert(folder, tmp_path / "llama.gguf"))
    assert relative_error(one_pass(as_llama, TOKENS), expected) > 0.05


@pytest.mark.parametrize(
    ("key", "value"),
    [("attention.scale", None), ("logit_scale", 0.0), ("rope.scaling.finetuned", False)],
)
def test_granite_needs_its_multipliers_and_its_rope(families, tmp_path, key, value):
    path = convert(families / "granite", tmp_path / "m.gguf", metadata={f"granite.{key}": value})
    with pytest.raises(ForedraftError, match=key):
        LLM(path)


@pytest.mark.parametrize(
    ("style", "start"), [("llama-bpe", [BOS]), ("smaug-bpe", []), ("refact", [])]
)
def test_the_pre_tokenizer_decides_on_bos_if_the_file_does_not(target, tmp_path, style, start):
    """SmolLM3's files say smaug-bpe and Granite 3's say refact."""
    metadata = {"tokenizer.ggml.pre": style, "tokenizer.ggml.add_bos_token": None}
    path = convert(target, tmp_path / "m.gguf", metadata=metadata)
    assert Tokenizer(open_source(str(path))).encode("XYZ 12") == start + ids("XYZ 12")


def test_qwen2_keeps_its_biases_and_its_yarn(tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    folder = random_checkpoint(tmp_path, model_type="qwen2", architectures=None, rope_scaling=yarn)
    keys = {"type": "yarn", "factor": 4.0, "original_context_length": 64}
    path = convert(
        folder,
        tmp_path / "m.gguf",
        metadata={f"qwen2.rope.scaling.{k}": v for k, v in keys.items()},
    )
    np.testing.assert_array_equal(
        one_pass(load_model(path), TOKENS), one_pass(load_model(folder), TOKENS)
    )


@pytest.mark.parametrize("kind", [Kind.F16, Kind.BF16, Kind.Q8_0, Kind.Q4_0, Kind.Q4_1], ids=str)
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_the_common_types_repack_without_loss(blocky, tmp_path, kind, quantize):
    model = load_model(convert(blocky, tmp_path / "m.gguf", kind), quantize)
    exact = read_out(model._device, load_model(blocky)._weights.matrices["1.key"])
    stored = gguf.dequantize(gguf.quantize(np.ascontiguousarray(exact), kind), kind)
    is_rounded_again = quantize and kind in (Kind.F16, Kind.BF16)
    kept = read_out(model._device, model._weights.matrices["1.key"])
    assert np.array_equal(kept, stored) != bool(is_rounded_again)
    assert relative_error(kept, stored) < 0.01


@pytest.mark.parametrize("quantize", ["int4", "int8"])
def test_quantizing_leaves_types_of_four_bits_or_fewer_alone(blocky, tmp_path, quantize):
    narrow = [Kind.MXFP4, Kind.IQ4_NL, Kind.IQ4_XS, Kind.Q2_K, Kind.Q3_K, Kind.IQ2_XXS]
    names = [(layer, module) for layer in (0, 1) for module in ("up", "gate", "down")]
    rng = np.random.default_rng(0)
    extra = {
        f"blk.{layer}.ffn_{module}.weight": (random_blocks(rng, kind, (256, 256)), kind)
        for (layer, module), kind in zip(names, narrow, strict=True)
    }
    wider = {"blk.0.attn_q.weight": (random_blocks(rng, Kind.Q5_0, (96, 256)), Kind.Q5_0)}
    path = convert(blocky, tmp_path / "m.gguf", extra=extra | wider)
    model, plain = load_model(path, quantize), load_model(path)
    for (layer, module), stored in zip(names, extra.values(), strict=True):
        kept, unquantized = (
            read_out(each._device, each._weights.matrices[f"{layer}.{module}"])
            for each in (model, plain)
        )
        np.testing.assert_array_equal(kept, unquantized)
        np.testing.assert_array_equal(kept, gguf.dequantize(*stored))
    assert model._weights.matrices["0.query"].format.name == {"int8": "q5_0"}.get(quantize, "int4")


def test_the_list_of_template_names_is_not_a_template(target, tmp_path):
    named = {"tokenizer.chat_template.tool_use": "tools", "tokenizer.chat_templates": ["tool_use"]}
    ours = Tokenizer(open_source(str(convert(target, tmp_path / "m.gguf", metadata=named))))
    theirs = Tokenizer(open_source(str(target)))
    assert ours.template.render(HELLO, None) == theirs.template.render(HELLO, None)


def test_a_mixture_of_types_runs_and_says_which_it_converts(blocky, tmp_path, caplog):
    caplog.set_level(logging.INFO, "foredraft")
    rng, kinds = np.random.default_rng(0), {"up": Kind.Q4_K, "down": Kind.Q6_K, "gate": Kind.NVFP4}
    blocks = {name: random_blocks(rng, kind, (256, 256)) for name, kind in kinds.items()}
    extra = {f"blk.0.ffn_{name}.weight": (blocks[name], kind) for name, kind in kinds.items()}
    model = load_model(convert(blocky, tmp_path / "m.gguf", extra=extra))
    assert caplog.text.rstrip().endswith("that are NVFP4 as int8")
    assert [model._weights.matrices[f"0.{name}"].format.name for name in kinds] == [
        "q4_k",
        "q6_k",
        "int8",
    ]

    plain = random_checkpoint(
        tmp_path / "plain",
        hidden_size=256,
        intermediate_size=256,
        head_dim=16,
        vocab_size=VOCABULARY + 9,
    )
    values = {
        f"model.layers.0.mlp.{name}_proj.weight": gguf.dequantize(blocks[name], kind)
        for name, kind in kinds.items()
    }
    edit_tensors(plain, lambda tensors: tensors.update(values))
    assert relative_error(one_pass(model, TOKENS), one_pass(load_model(plain), TOKENS)) < 0.03


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.usefixtures("simulated_clock")
def test_a_file_chats_as_its_checkpoint_does_with_either_as_the_draft(
    target, draft, tmp_path, parts
):
    with LLM(target, speculation="off") as llm:
        [expected] = llm.chat(HELLO, PARAMS)
    file = convert(target, tmp_path / "target.gguf", Kind.BF16, parts=parts)
    small = convert(draft, tmp_path / "draft.gguf", Kind.F16, parts=parts)
    for pair in ((file, draft, "tree"), (target, small, "ssd")):
        with LLM(pair[0], draft=pair[1], speculation=pair[2]) as llm:
            [answer] = llm.chat(HELLO, PARAMS)
        assert (essence(answer), answer.prompt_token_ids) == (
            essence(expected),
            expected.prompt_token_ids,
        )
        assert_accepted_and_rejected([answer])


def test_linear_scaling_is_read_by_its_old_name_too(target, tmp_path):
    old = convert(target, tmp_path / "m.gguf", Kind.BF16, metadata={"llama.rope.scale_linear": 4.0})
    scaled = random_checkpoint(tmp_path, dtype="bf16", rope_scaling={"type": "linear", "factor": 4})
    np.testing.assert_array_equal(
        one_pass(load_model(old), TOKENS), one_pass(load_model(scaled), TOKENS)
    )
    unscaled = one_pass(load_model(target), TOKENS)
    assert relative_error(one_pass(load_model(old), TOKENS), unscaled) > 0.05


def test_a_padded_list_of_tokens_is_the_same_tokenizer(blocky, tmp_path):
    ours, theirs = (
        Tokenizer(open_source(str(each))) for each in (convert(blocky, tmp_path / "m.gguf"), blocky)
    )
    assert (ours.fingerprint, ours.encode("XYZ<end>")) == (
        theirs.fingerprint,
        theirs.encode("XYZ<end>"),
    )


def test_any_part_opens_a_split_file_and_a_missing_one_is_named(target, tmp_path):
    first = convert(target, tmp_path / "m.gguf", parts=3)
    second = tmp_path / "m-00002-of-00003.gguf"
    assert open_source(str(second)).tensors == open_source(str(first)).tensors
    second.unlink()
    with pytest.raises(ForedraftError, match=second.name):
        LLM(first)
    with pytest.raises(ForedraftError, match="one of 3 parts"):
        LLM(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.expert_count", 8),
        ("llama.rope.scaling.yarn_attn_factor", 0.9),
        ("llama.attention.sliding_window", 64),
        ("llama.rope.dimension_count", 6),
        ("tokenizer.ggml.pre", "unheard-of"),
        ("tokenizer.ggml.token_type", [1]),
        ("tokenizer.ggml.tokens", None),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(target, tmp_path, key, value):
    with pytest.raises(ForedraftError, match=key.partition(".")[2]):
        LLM(convert(target, tmp_path / "m.gguf", metadata={key: value}))


def test_another_architecture_or_another_kind_of_file_is_refused(target, tmp_path):
    with pytest.raises(ForedraftError, match="mamba"):
        LLM(write(tmp_path / "m.gguf", "mamba", {}))
    with pytest.raises(ForedraftError, match="give its folder"):
        LLM(target / "model.safetensors")


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(tmp_path):
    scores = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -2.0, "bc": -1.0, "▁a": -3.0}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *scores]
    metadata = {
        "model": "llama",
        "tokens": tokens,
        "scores": [0.0] * 259 + list(scores.values()),
        "token_type": [2, 3, 3] + [6] * 256 + [1] * len(scores),
        "bos_token_id": 1,
    }
    path = write(
        tmp_path / "m.gguf", "llama", {f"tokenizer.ggml.{k}": v for k, v in metadata.items()}
    )
    tokenizer = Tokenizer(open_source(str(path)))
    encoded = tokenizer.encode("abc abé")
    assert [tokens[each] for each in encoded] == ["<s>", "▁a", "bc", "▁", "ab", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(encoded) == "abc abé"


def test_a_header_of_many_strings_is_read_across_its_reads_ahead(tmp_path):
    texts = [f"é{at}" * (at % 7) for at in range(1, 30_000) if at % 7] + ["x" * 300_000, "end"]
    path = write(tmp_path / "m.gguf", "llama", {"texts": texts, "after": 5})
    metadata = open_source(str(path)).metadata
    assert (metadata["texts"], metadata["after"]) == (texts, 5)
    path.write_bytes(path.read_bytes()[:200_001])
    with pytest.raises(ForedraftError, match="truncated or damaged"):
        open_source(str(path))


def test_a_header_may_hold_a_whole_tokenizer_json(tmp_path):
    key, text = gguf.Keys.Tokenizer.HF_JSON, " " * 9_000_000
    path = write(tmp_path / "model.gguf", "llama", {key: text})
    assert open_source(str(path)).metadata[key] == text


def test_a_draft_shares_the_targets_tokenizer_only_if_its_metadata_is_the_same(tmp_path):
    folder = random_checkpoint(tmp_path / "model")
    target = convert(folder, tmp_path / "target.gguf")
    tokens = list(open_source(str(target)).tokens)
    tokens[10], tokens[11] = tokens[11], tokens[10]
    for metadata, is_shared, is_cross_tokenizer in (
        ({"tokenizer.chat_template": "{{ 1 }}"}, True, False),
        ({"tokenizer.ggml.pre": "smollm"}, False, False),
        ({"tokenizer.ggml.tokens": tokens}, False, True),
    ):
        draft = convert(folder, tmp_path / "draft.gguf", metadata=metadata)
        config = resolve_config(str(target), Speculation("tree"), EngineOptions(draft=str(draft)))
        assert (config.draft.tokenizer is config.tokenizer) == is_shared
        assert config.draft.is_cross_tokenizer == is_cross_tokenizer
