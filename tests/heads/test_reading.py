"""Reading heads: the formats' variants, and what is refused. test_logits.py checks the values."""

import json
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import torch as torch_files
from support.checkpoints import VOCABULARY, edit_json, edit_tensors, random_checkpoint, write_json
from support.gguf_heads import differences, open_head
from support.heads import FULL, HEADS, LLAMA_LAYERS, SLIDING

from foredraft import ForedraftError
from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.heads import is_head, read_head
from foredraft._checkpoint.source import open_source
from foredraft._models.transformer import FINAL_STATE

TAPS = "eagle_aux_hidden_state_layer_ids"
SEPARATE = [name for name in HEADS if not name.startswith("mtp")]


@pytest.fixture
def edited(tiny_head, tmp_path):
    """Copies a head, with changes to its settings. A dictionary adds to the one that is there."""

    def copy(name, **changes):
        folder = shutil.copytree(tiny_head(name), tmp_path / name)
        config = json.loads((folder / "config.json").read_text())
        for key, value in changes.items():
            config[key] = config.get(key, {}) | value if isinstance(value, dict) else value
        write_json(folder / "config.json", config)
        return folder

    return copy


def rename_tensors(folder, rename):
    """`rename` returns None for a tensor to drop."""

    def edit(tensors):
        renamed = {rename(name): tensors.pop(name) for name in list(tensors)}
        tensors |= {name: values for name, values in renamed.items() if name}

    edit_tensors(folder, edit)


def test_a_model_is_no_head_and_has_none(target, tiny_target):
    source = open_source(str(target))
    assert not is_head(source)
    assert read_head(source, read_checkpoint(source)) is None
    assert open_head(target, target) is None
    without_tensors = tiny_target("qwen3_5")
    assert open_head(without_tensors, without_tensors) is None


@pytest.mark.parametrize("name", SEPARATE)
def test_a_head_is_refused_as_a_model(tiny_head, name):
    source = open_source(str(tiny_head(name)))
    assert is_head(source)
    with pytest.raises(ForedraftError, match=r"draft head.*`draft`.*hidden states.*SSD worker"):
        read_checkpoint(source)


@pytest.mark.parametrize(
    ("changes", "taps"),
    [
        ({}, (2, 4, 5)),
        ({TAPS: [1, 3, 6]}, (1, 3, 6)),
        ({"eagle_config": {TAPS: [1, 3, 6]}}, (2, 4, 7)),
        ({"eagle_config": {TAPS: []}}, (2, 4, 5)),
        ({"target_layer_ids": [1, 3, 6]}, (2, 4, 7)),
        # These two can only be meant as the layers that the states enter.
        ({"eagle_config": {TAPS: [2, 4, 5]}}, (2, 4, 5)),
        ({"eagle_config": {TAPS: [4, 6, 8]}}, (4, 6, 8)),
    ],
)
def test_eagle_taps_follow_each_formats_convention(edited, tiny_target, changes, taps):
    assert open_head(edited("eagle3", **changes), tiny_target("llama")).config.tapped_layers == taps


def test_dflash_reads_the_last_layers_output_after_the_final_norm(edited, tiny_target):
    folder = edited("dflash", dflash_config={"target_layer_ids": [0, 3, LLAMA_LAYERS - 1]})
    assert open_head(folder, tiny_target("llama")).config.tapped_layers == (1, 4, FINAL_STATE)


def test_settings_copied_from_the_target_give_eagle_no_window(edited, tiny_head, tiny_target):
    folder = edited("eagle3_specforge", model_type="qwen2", sliding_window=4)
    heads = (open_head(f, tiny_target("llama")) for f in (folder, tiny_head("eagle3_specforge")))
    assert differences(*heads) == []


def test_token_ids_are_absolute_in_any_part_that_is_read(tiny_head, tiny_target):
    ids = open_head(tiny_head("eagle3"), tiny_target("llama")).tensors["output_tokens"]
    tokens = list(HEADS["eagle3"].draft_tokens)
    assert ids.read_floats().tolist() == tokens
    assert ids.part(0, range(7, 20)).read_floats().tolist() == tokens[7:20]


def test_each_centroids_rows_are_together(tiny_head, tiny_target):
    head = HEADS["assistant_centroids"]
    table = open_head(tiny_head("assistant_centroids"), tiny_target("gemma4")).tensors["output"]
    weights = head.weights()
    expected = weights["model.embed_tokens.weight"][weights["masked_embedding.token_ordering"]]
    assert table.shape == (head.centroids, VOCABULARY // head.centroids, head.hidden)
    np.testing.assert_array_equal(table.read_floats(), expected.ravel())
    np.testing.assert_array_equal(table.rows(range(5, 31)).read_floats(), expected[5:31].ravel())


def test_the_unified_assistant_is_the_same_head(edited, tiny_head, tiny_target):
    text = {"model_type": "gemma4_unified_text", "num_kv_shared_layers": 0}
    folder = edited("assistant", model_type="gemma4_unified_assistant", text_config=text)
    heads = (open_head(each, tiny_target("gemma4")) for each in (folder, tiny_head("assistant")))
    assert differences(*heads) == []


def test_dflash_is_read_under_the_names_that_transformers_gives_it(edited, tiny_head, tiny_target):
    original = open_head(tiny_head("dflash"), tiny_target("llama"))
    folder = edited(
        "dflash",
        model_type="muse_glimmer_assistant",
        architectures=["MuseGlimmerAssistantModel"],
        dflash_config=None,
        vocab_size=None,
        **HEADS["dflash"].config()["dflash_config"],
    )
    names = {
        "fc.weight": "encoder.fc.weight",
        "hidden_norm.weight": "encoder.output_norm_enc.weight",
    }
    rename_tensors(folder, lambda name: names.get(name, name))
    assert differences(open_head(folder, tiny_target("llama")), original) == []
    # Unlike z-lab's, its sliding layers see the whole block.
    edit_json(folder / "config.json", layer_types=[SLIDING, FULL])
    config = open_head(folder, tiny_target("llama")).config
    assert (config.window, config.causal_layers) == (2048, frozenset())


def test_deepspecs_dflash_is_a_dspark_with_no_markov_head(edited, tiny_target):
    flat = HEADS["dflash"].config()["dflash_config"] | {"markov_rank": 0, "dflash_config": None}
    folder = edited("dflash", architectures=["Qwen3DSparkModel"], **flat)
    config = open_head(folder, tiny_target("llama")).config
    assert (config.tapped_layers, config.predicts_next, config.pair_scores) == (
        (1, 4, 7),
        True,
        None,
    )


def test_a_rope_that_turns_adjacent_dimensions_is_reordered(edited, tiny_head, tiny_target):
    def interleave(tensors):
        for name, values in tensors.items():
            if ".q_" in name or ".k_" in name:
                halves = values.reshape(-1, 2, 8, *values.shape[1:])
                tensors[name] = halves.swapaxes(1, 2).reshape(values.shape).copy()

    folder = edited("dflash", rope_is_neox_style=False)
    edit_tensors(folder, interleave)
    heads = (open_head(each, tiny_target("llama")) for each in (folder, tiny_head("dflash")))
    assert differences(*heads) == []


@pytest.mark.parametrize("name", ["mtp", "mtp_moe_fused"])
def test_speculators_mtp_is_the_built_in_head(edited, tiny_head, tiny_target, name):
    def rename(key):
        modules = {
            "mtp.fc": "input_proj",
            "mtp.norm": "final_layernorm",
            "mtp.pre_fc_norm_hidden": "hidden_layernorm",
            "mtp.pre_fc_norm_embedding": "token_layernorm",
        }
        if module := modules.get(key.removesuffix(".weight")):
            return f"mtp_layers.0.{module}.weight"
        return key.replace("mtp.layers", "mtp_layers") if key.startswith("mtp.") else None

    folder = edited(name)
    config = json.loads((folder / "config.json").read_text())
    layer = config.get("text_config", config)
    nested = {"speculators_model_type": "mtp", "transformer_layer_config": layer}
    write_json(folder / "config.json", nested)
    rename_tensors(folder, rename)
    head = open_head(folder, tiny_target(HEADS[name].target))
    assert differences(head, open_head(tiny_head(name), tiny_head(name))) == []


def test_an_mtp_head_in_fp8_is_scaled(edited):
    folder = edited("mtp_moe", quantization_config={"quant_method": "fp8"})
    tensors = {n: t.clone() for n, t in torch_files.load_file(folder / "model.safetensors").items()}
    for name in [name for name in tensors if name.startswith("mtp.") and "_proj." in name]:
        tensors[name] = torch.ones_like(tensors[name]).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.full((2 if "q_proj" in name else 1, 1), 0.25)
    torch_files.save_file(tensors, folder / "model.safetensors")
    head = open_head(folder, folder)
    for name in ("0.query", "0.attention_gate", "0.expert_up", "0.down"):
        assert set(head.tensors[name].read_floats()) == {0.25}


def test_medusa_can_be_saved_with_its_target(tiny_head, tiny_target, tmp_path):
    head, target = HEADS["medusa"], tiny_target("llama")
    whole, original = (
        shutil.copytree(target, tmp_path / "all"),
        open_head(tiny_head("medusa"), target),
    )
    edit_json(whole / "config.json", **head.config())
    assert open_head(whole, whole) is None
    prefixed = {f"medusa_head.{name}": values for name, values in head.weights().items()}
    edit_tensors(whole, lambda tensors: tensors.update(prefixed))
    assert differences(open_head(whole, whole), original) == []
    assert differences(open_head(whole, target), original) == []


def test_medusa_uses_only_the_branches_that_its_config_counts(edited, tiny_target):
    head = open_head(edited("medusa", medusa_num_heads=2), tiny_target("llama"))
    assert [name for name in head.tensors if "output" in name] == ["0.output", "1.output"]


def pickled(folder, filename="pytorch_model.bin", change=dict, **options):
    [file] = folder.glob("*.safetensors")
    tensors = {name: each.clone() for name, each in torch_files.load_file(file).items()}
    torch.save(change(tensors), folder / filename, **options)
    file.unlink()
    return folder


def as_state_dict(tensors):
    """Trainers save dictionaries with metadata, parameters, and parts of larger storages."""
    state = torch.nn.Module().state_dict()
    for name, tensor in tensors.items():
        state[name] = torch.stack([tensor, tensor])[1]
    last = max(name for name in state if name.endswith("weight"))
    state[last] = torch.nn.Parameter(state[last])
    return state


@pytest.mark.parametrize(
    ("name", "filename"), [("eagle3", "pytorch_model.bin"), ("medusa", "medusa_lm_head.pt")]
)
def test_a_pickled_head_is_the_same_head(edited, tiny_head, tiny_target, name, filename):
    folder = pickled(edited(name), filename, as_state_dict)
    heads = (open_head(each, tiny_target("llama")) for each in (folder, tiny_head(name)))
    assert differences(*heads) == []


def test_a_pickle_is_never_run(edited, tiny_target, tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return Path.touch, (tmp_path / "made",)

    folder = pickled(edited("eagle3"), change=lambda tensors: tensors | {"extra": MakesAFile()})
    with pytest.raises(ForedraftError, match=r"never run.*save_file"):
        open_head(folder, tiny_target("llama"))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "options",
    [
        {"_use_new_zipfile_serialization": False},
        {"change": lambda tensors: {"state_dict": tensors}},
        {"change": lambda tensors: tensors | {"fc.weight": tensors["fc.weight"].T.contiguous().T}},
    ],
)
def test_a_pickle_that_cannot_be_read_in_place_names_the_remedy(edited, tiny_target, options):
    with pytest.raises(ForedraftError, match="save_file"):
        open_head(pickled(edited("eagle3"), **options), tiny_target("llama"))


def test_a_damaged_pickle_raises_nothing_but_our_error(edited, tiny_target):
    folder, rng = pickled(edited("eagle3")), np.random.default_rng(0)
    path, target = (
        folder / "pytorch_model.bin",
        read_checkpoint(open_source(str(tiny_target("llama")))),
    )
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    [pickle] = [name for name in entries if name.endswith("data.pkl")]
    for _ in range(100):
        data = bytearray(entries[pickle])
        data[rng.integers(len(data))] = rng.integers(256)
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in (entries | {pickle: data}).items():
                archive.writestr(name, content)
        with suppress(ForedraftError):
            read_head(open_source(str(folder)), target)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("eagle3", {TAPS: [2, 4, 9]}, "does not fit .* after 9 layers, and the target has 8"),
        ("eagle3", {TAPS: [-1, 4, 5]}, "after -1 layers"),
        ("eagle3", {TAPS: [2, 4]}, r"fc.weight .* has the shape"),
        ("eagle3", {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ("eagle3", {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ("eagle3", {"hidden_act": "gelu"}, "hidden_act"),
        ("eagle3", {"hidden_size": 56, "target_hidden_size": 72}, "no embedding table"),
        ("eagle3", {"fc_norm": True}, "lacks the tensor fc_norm.0.weight"),
        ("eagle3", {"architectures": ["EagleLlamaForCausalLM"]}, "of the kind 'eagle'"),
        ("eagle3_speculators", {"speculators_model_type": "peagle"}, "of the kind 'peagle'"),
        ("dflash", {"dflash_config": {"mask_token_id": VOCABULARY}}, "its mask token is 261"),
        ("dflash", {"dflash_config": {"mask_token_id": None}}, "mask_token_id"),
        ("dflash", {"num_target_layers": 36}, "a target of 36 layers, and this one has 8"),
        ("dflash", {"dflash_config": {"projector_type": "domino"}}, "projector_type to 'domino'"),
        ("dflash", {"dflash_config": {"attention_value_scale": 0.7}}, "attention_value_scale"),
        ("dflash", {"block_size": 1}, "block_size"),
        ("dspark", {"markov_head_type": "gated"}, "markov_head_type to 'gated'"),
        ("dspark_specforge", {"dflash_config": {"markov_head_type": "rnn"}}, "to 'rnn'"),
        ("dflash2", {"dflash_config": {"conv_group_size": 7}}, "does not divide"),
        ("assistant", {"text_config": {"head_dim": 24}}, "sliding layers read .* heads of 24"),
        ("assistant", {"text_config": {"num_kv_shared_layers": 1}}, "num_kv_shared_layers"),
        ("assistant", {"backbone_hidden_size": 64}, "hidden size of 64, and the target's is 72"),
        ("assistant", {"use_ordered_embeddings": True}, "lacks the tensor masked_embedding"),
        ("assistant_centroids", {"num_centroids": 8}, "does not divide"),
        ("assistant_centroids", {"centroid_intermediate_top_k": 30}, "top_k"),
        ("medusa", {"medusa_num_heads": 5}, "lacks the tensor 4.0.linear.weight"),
        ("mtp_moe", {"mtp_num_hidden_layers": 2}, "mtp_num_hidden_layers"),
    ],
)
def test_a_setting_that_does_not_fit_is_named(edited, tiny_target, name, changes, message):
    folder = edited(name, **changes)
    with pytest.raises(ForedraftError, match=message):
        open_head(folder, folder if name.startswith("mtp") else tiny_target(HEADS[name].target))


@pytest.mark.parametrize("name", ["eagle3", "dflash", "dspark", "medusa"])
@pytest.mark.parametrize(
    ("settings", "message"),
    [({"hidden_size": 48}, "hidden size of 72"), ({"vocab_size": 300}, "vocabulary of 261")],
)
def test_another_models_head_is_refused(tiny_head, tmp_path, name, settings, message):
    other = random_checkpoint(tmp_path, num_hidden_layers=LLAMA_LAYERS, **settings)
    with pytest.raises(ForedraftError, match=f"does not fit .*{message}"):
        open_head(tiny_head(name), other)


def test_an_assistant_needs_gemma_4(tiny_head, tiny_target):
    with pytest.raises(ForedraftError, match="Gemma 4 model, and the target is not one"):
        open_head(tiny_head("assistant"), tiny_target("llama"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d2t: d2t + VOCABULARY, "names the token .*, but the target has 261 tokens"),
        (lambda d2t: d2t - VOCABULARY, "names the token -"),
        (lambda d2t: -np.arange(len(d2t)), "names the token 0 more than once"),
        (lambda d2t: d2t.astype(np.float16), "is stored as f16"),
        (lambda d2t: d2t[:-1], "lm_head.weight .* has the shape"),
    ],
)
def test_a_wrong_map_of_tokens_is_refused(edited, tiny_target, change, message):
    folder = edited("eagle3")
    edit_tensors(folder, lambda tensors: tensors.update(d2t=change(tensors["d2t"])))
    with pytest.raises(ForedraftError, match=message):
        open_head(folder, tiny_target("llama"))
