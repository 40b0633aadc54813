"""Checkpoints that cannot be run get one clear message."""

import json

import numpy as np
import pytest
from support.checkpoints import CONFIG, edit_json, edit_tensors, random_checkpoint, write_json

from foredraft import LLM, ForedraftError, SamplingParams
from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.hf_config import parse_config
from foredraft._checkpoint.siblings import small_sibling
from foredraft._checkpoint.source import open_source


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("rope_scaling", {"rope_type": "llama3", "factor": 8.0}),
        ("rope_scaling", {"type": "dynamic", "factor": 2.0}),
        ("rope_parameters", {"rope_type": "yarn", "rope_theta": 1e4}),
        ("rope_parameters", {"rope_type": "default", "partial_rotary_factor": 0.5}),
        ("rope_scaling", {"factor": 4.0}),
        ("rope_parameters", {"full_attention": {"rope_type": "yarn"}}),
        ("sliding_window", 4096),
        ("rope_scaling", {"type": "yarn", "factor": 2.0, "mscale": "high"}),
        ("layer_types", ["full_attention", "linear_attention"]),
        ("layer_types", ["full_attention"]),
        ("hidden_act", "gelu"),
        ("quantization_config", {"quant_method": "gptq"}),
        ("partial_rotary_factor", 0.5),
        ("rope_interleaved", True),
        ("architectures", ["LlamaForSequenceClassification"]),
        ("architectures", ["FSDPLlamaForTokenClassification"]),
        ("architectures", ["LlamaForRewardModel"]),
        ("architectures", ["LlamaModel"]),
        ("architectures", ["LlamaBidirectionalModel"]),
        ("architectures", "LlamaForCausalLM"),
        ("hidden_size", None),
        ("hidden_size", -1),
        ("num_hidden_layers", "two"),
        ("num_key_value_heads", 4),
        ("rms_norm_eps", 0),
        ("eos_token_id", "end"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(copy, name, value):
    edit_json(copy / "config.json", **{name: value})
    with pytest.raises(ForedraftError, match=name):
        LLM(copy)


def test_another_architecture_is_refused_by_name(copy):
    edit_json(copy / "config.json", model_type="mamba")
    with pytest.raises(ForedraftError, match="mamba"):
        LLM(copy)


@pytest.mark.parametrize(
    "name", ["FSDPLlamaForCausalLM", "OptimizedModule", "PeftModelForCausalLM", "WrappedModel"]
)
def test_a_trainers_wrapper_class_is_the_model_that_it_wraps(name):
    assert parse_config(CONFIG | {"architectures": [name]}, "tiny") == parse_config(CONFIG, "tiny")


def test_a_wrapper_with_its_own_tensors_or_its_own_code_is_refused(copy):
    edit_json(copy / "config.json", architectures=["AutoModelForCausalLMWithValueHead"])
    edit_tensors(copy, lambda tensors: tensors.update({"v_head.weight": np.ones((1, 72), "f4")}))
    with pytest.raises(ForedraftError, match=r"v_head\.weight"):
        LLM(copy)
    own = {"architectures": ["Looped"], "auto_map": {"AutoModelForCausalLM": "modeling.Looped"}}
    with pytest.raises(ForedraftError, match="own code"):
        parse_config(CONFIG | own, "tiny")


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ("config.json model-00001-of-00002.safetensors", "shards, such as model-00001.*index"),
        ("adapter_config.json adapter_model.safetensors", "LoRA adapter.*merge_and_unload"),
        ("config.json adapter_model.bin", "LoRA adapter"),
        ("b.gguf a.gguf mmproj.gguf", r"GGUF files \(a.gguf, b.gguf\).* as in .*/model/a.gguf"),
        ("config.json Q8/m-00002-of-00002.gguf", "as in .*/model/Q8/m-00001-of-00002.gguf"),
        ("config.json pytorch_model.bin", "pickled weights.*save_pretrained"),
        ("checkpoint-500/config.json", r"in its folders \(checkpoint-500\)"),
        ("model.safetensors", "has no config.json; copy it"),
    ],
)
def test_a_folder_that_holds_no_checkpoint_says_what_it_holds(tmp_path, files, problem):
    for file in files.split():
        (path := tmp_path / "model" / file).parent.mkdir(parents=True, exist_ok=True)
        write_json(path, {"model_type": "llama"})
    with pytest.raises(ForedraftError, match=problem):
        LLM(tmp_path / "model")


def test_a_tokenizer_in_an_older_format_is_named(copy):
    (copy / "tokenizer.json").rename(copy / "tokenizer.model")
    with pytest.raises(ForedraftError, match=r"older format.*save_pretrained"):
        LLM(copy)


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("models/tiny-Q4KM.gguf", r"did you mean models/tiny-Q4_K_M.gguf\?"),
        ("zzzzzzzzzzzzzzzzzzzz.gguf", "check the path"),
        ("./modles/tiny-Q4_K_M.gguf", "check the path"),
    ],
)
def test_a_mistyped_gguf_path_is_a_missing_file(tmp_path, monkeypatch, name, remedy):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    (tmp_path / "models/tiny-Q4_K_M.gguf").touch()
    with pytest.raises(ForedraftError, match=f"^there is no file {name}; {remedy}"):
        LLM(name)


@pytest.mark.parametrize(
    ("change", "problem"),
    [({"dtype": "F32"}, "does not fit its shape"), ({"data_offsets": [0, 144]}, "does not start")],
)
def test_a_header_that_contradicts_itself_is_damage(copy, change, problem):
    data = (copy / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    text = json.dumps(header | {NORM: header[NORM] | change}).encode()
    (copy / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
    with pytest.raises(ForedraftError, match=f"damaged .*{problem}"):
        LLM(copy)


def test_rope_is_read_as_old_and_current_transformers_write_it():
    current = {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 5000}}
    assert parse_config(CONFIG | current, "tiny") == parse_config(CONFIG, "tiny")


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("share", [None, 0, 0.001, 0.5, 0.999])
def test_a_missing_or_truncated_file_is_named(copy, file, share):
    data = (copy / file).read_bytes()
    (copy / file).unlink()
    if share is not None:
        (copy / file).write_bytes(data[: int(len(data) * share)])
    # The message for a missing file goes on to list all the files that a checkpoint has.
    with pytest.raises(ForedraftError, match=f"has no {file}" if share is None else file):
        LLM(copy)


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda tensors: tensors.pop(NORM), f"lacks the tensor {NORM}"),
        (lambda tensors: tensors.update({NORM: np.ones(5)}), r"shape \(5,\)"),
        (lambda tensors: tensors.update({NORM: tensors[NORM].astype(float)}), "stored as f64"),
        (lambda tensors: tensors.update({"lm_head.bias": np.ones(5)}), "lm_head.bias"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_named(copy, edit, problem):
    edit_tensors(copy, edit)
    with pytest.raises(ForedraftError, match=problem):
        LLM(copy)


def test_a_missing_shard_or_one_outside_the_folder_is_named(tmp_path):
    folder = random_checkpoint(tmp_path, shards=2)
    (folder / "model-1.safetensors").unlink()
    with pytest.raises(ForedraftError, match=r"model-1\.safetensors"):
        LLM(folder)
    edit_json(folder / "model.safetensors.index.json", weight_map={NORM: "../other.safetensors"})
    with pytest.raises(ForedraftError, match="outside"):
        LLM(folder)


def test_tensors_may_differ_in_type(copy):
    def text():
        with LLM(copy, quantize=None) as llm:
            return llm.generate("hi", SamplingParams(max_tokens=1, logprobs=0))[0].logprobs[0]

    before, key = text(), "model.layers.0.self_attn.k_proj.weight"
    edit_tensors(copy, lambda tensors: tensors.update({key: tensors[key].astype("f4")}))
    assert text().logprob == pytest.approx(before.logprob, abs=0.05)


def test_a_rewritten_checkpoint_is_not_mistaken_for_the_loaded_one(tmp_path):
    params = SamplingParams(max_tokens=10, ignore_eos=True)
    with LLM(random_checkpoint(tmp_path)) as old, LLM(random_checkpoint(tmp_path, seed=1)) as new:
        assert old.generate("hi", params)[0].token_ids != new.generate("hi", params)[0].token_ids


@pytest.mark.parametrize(
    ("name", "sibling"),
    [
        ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("HuggingFaceTB/SmolLM2-360M@main", "HuggingFaceTB/SmolLM2-135M"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", None),
        ("HuggingFaceTB/SmolLM3-3B", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("HuggingFaceTB/SmolLM3-3B-Base", "HuggingFaceTB/SmolLM2-135M"),
        ("someone/Meta-Llama-3.1-8B-Instruct-GGUF:Q4_K_M", "meta-llama/Llama-3.2-1B-Instruct"),
        ("meta-llama/Llama-3.2-1B", None),
        ("meta-llama/Llama-2-7b-chat-hf", "TinyLlama/TinyLlama-1.1B-Chat-v1.0"),
        ("Qwen/Qwen2.5-Coder-7B-Instruct", "Qwen/Qwen2.5-Coder-0.5B-Instruct"),
        ("someone/Qwen_Qwen3-8B-GGUF:Q8_0", "Qwen/Qwen3-0.6B"),
        ("Qwen/Qwen3-4B-Base", "Qwen/Qwen3-0.6B-Base"),
        ("google/gemma-3-4b-it", "google/gemma-3-270m-it"),
        ("openai-community/gpt2", "distilbert/distilgpt2"),
        ("distilbert/distilgpt2", None),
    ],
)
def test_common_models_have_a_known_sibling(name, sibling):
    assert small_sibling(name) == sibling


def test_a_tied_table_may_be_stored_under_either_name(tmp_path):
    def tokens():
        with LLM(folder) as llm:
            return llm.generate("hi", SamplingParams(max_tokens=5))[0].token_ids

    folder = random_checkpoint(tmp_path, tie_word_embeddings=True)
    before = tokens()
    edit_tensors(folder, lambda t: t.update({"lm_head.weight": t.pop("model.embed_tokens.weight")}))
    assert tokens() == before


def test_suppressed_tokens_are_not_generated(tmp_path):
    def first_token(**params):
        with LLM(tmp_path, speculation="off", threads=1) as llm:
            [answer] = llm.generate([[5, 6]], SamplingParams(max_tokens=1, **params))
        return answer.token_ids[0]

    random_checkpoint(tmp_path)
    likeliest = first_token()
    write_json(tmp_path / "generation_config.json", {"suppress_tokens": [likeliest, 10**6]})
    assert first_token() != likeliest
    assert first_token(logit_bias={likeliest: 0}) == likeliest


def test_a_model_that_reads_images_can_name_its_end_token_in_either_config(tmp_path):
    def end_tokens(**outer):
        text = CONFIG | {"model_type": "mistral", "architectures": None, "eos_token_id": 7}
        write_json(
            tmp_path / "config.json", {"model_type": "mistral3", "text_config": text} | outer
        )
        return read_checkpoint(open_source(str(tmp_path))).end_tokens

    random_checkpoint(tmp_path)
    assert end_tokens() == {7}
    assert end_tokens(eos_token_id=[7, 9]) == {7, 9}
