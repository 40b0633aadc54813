"""A head's GGUF file must give the settings and tensors that its safetensors give."""

from dataclasses import replace

import pytest
from support.gguf_files import convert
from support.gguf_heads import convert_head, convert_with_mtp, differences, open_head
from support.heads import HEADS

from foredraft import ForedraftError
from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.heads import is_head
from foredraft._checkpoint.source import open_source

NAMES = (
    "mtp mtp_moe assistant assistant_moe eagle3 eagle3_speculators dflash dflash_sliding dspark "
    "dspark_specforge dflash2"
)


@pytest.mark.parametrize("name", NAMES.split())
def test_a_converted_head_is_the_same_head(tiny_head, tiny_target, tmp_path, name):
    folder, target = tiny_head(name), tiny_target(HEADS[name].target)
    path = convert_head(HEADS[name], target, tmp_path / "head.gguf")
    original = open_head(folder, folder if name.startswith("mtp") else target)
    assert differences(open_head(path, target), original) == []
    with pytest.raises(ForedraftError, match="is a draft head"):
        read_checkpoint(open_source(str(path)))


def test_the_comparison_sees_a_tap_or_a_tensor_that_differs(tiny_head, tiny_target, tmp_path):
    target = tiny_target("llama")
    original = open_head(tiny_head("eagle3"), target)
    keys = {"target_layers": [1, 4, 5]}
    path = convert_head(HEADS["eagle3"], target, tmp_path / "head.gguf", metadata=keys)
    assert differences(open_head(path, target), original) == ["tapped_layers"]
    tensors = original.tensors | {"0.key": original.tensors["0.value"]}
    assert differences(replace(original, tensors=tensors), original) == ["0.key"]


def test_a_model_keeps_loading_with_its_mtp_head_inside(tiny_head, tiny_target, tmp_path):
    folder, target = tiny_head("mtp_moe"), tiny_target("qwen3_5_moe")
    path = convert_with_mtp(HEADS["mtp_moe"], target, tmp_path / "with.gguf")
    plain = convert(target, tmp_path / "without.gguf")
    assert differences(open_head(path, path), open_head(folder, folder)) == []
    assert differences(*(read_checkpoint(open_source(str(each))) for each in (path, plain))) == []
    assert not is_head(open_source(str(path)))
    assert open_head(plain, plain) is None


def test_an_assistant_has_no_centroids(tiny_target, tmp_path):
    target = tiny_target("gemma4")
    path = convert_head(HEADS["assistant_centroids"], target, tmp_path / "head.gguf")
    config = open_head(path, target).config
    assert (config.centroids, config.mapped_vocabulary) == (0, None)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("eagle3", {"target_layers": [2, 4, 9]}, "after 9 layers, and the target has 8"),
        ("eagle3", {"target_layers": None}, "target_layers"),
        ("eagle3", {"target_hidden_size": 64}, "hidden size of 64"),
        ("eagle3", {"vocab_size": 300}, "vocabulary of 300"),
        ("eagle3", {"attention.causal": False}, "sets attention.causal"),
        ("dflash", {"attention.value_scale": 0.5}, "sets attention.value_scale"),
        ("dflash", {"hidden_activation": "gelu"}, "sets hidden_activation"),
        ("dflash", {"hyper_connection.count": 4}, "sets hyper_connection.count"),
        ("dflash2", {"conv_group_size": 7}, "conv_group_size"),
        ("assistant", {"attention.sliding_window": 5}, "a window of 5"),
        ("mtp", {"embedding_length": 64}, "hidden size of 64"),
    ],
)
def test_a_key_that_does_not_fit_is_named(tiny_target, tmp_path, name, keys, message):
    target = tiny_target(HEADS[name].target)
    path = convert_head(HEADS[name], target, tmp_path / "head.gguf", metadata=keys)
    with pytest.raises(ForedraftError, match=message):
        open_head(path, target)
