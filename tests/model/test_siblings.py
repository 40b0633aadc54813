"""What draft="auto" finds. Names that differ by a character can have different tokenizers."""

import logging
from dataclasses import replace

import pytest
from support.checkpoints import random_checkpoint
from support.gguf_files import convert
from support.gguf_heads import convert_head
from support.heads import HEADS, make_head, make_target

from foredraft._checkpoint import siblings
from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.hub import Repository
from foredraft._checkpoint.siblings import automatic_drafts, small_sibling
from foredraft._checkpoint.source import open_source


@pytest.mark.parametrize(
    ("name", "sibling"),
    [
        ("Qwen/Qwen3-30B-A3B-Instruct-2507", "Qwen/Qwen3-0.6B"),
        ("Qwen/Qwen3-30B-A3B-Base", "Qwen/Qwen3-0.6B-Base"),
        ("Qwen/Qwen3-Next-80B-A3B-Instruct", None),
        ("Qwen/Qwen3.5-4B", "Qwen/Qwen3.5-0.8B"),
        ("Qwen/Qwen3.5-35B-A3B-Base", "Qwen/Qwen3.5-0.8B-Base"),
        ("unsloth/Qwen3.6-35B-A3B-GGUF:Q4_K_M", "Qwen/Qwen3.5-0.8B"),
        ("Qwen/Qwen3.8-27B", "Qwen/Qwen3.5-0.8B"),
        ("Qwen/Qwen3.5-0.8B", None),
        ("someone/google_gemma-4-31B-it-GGUF:Q8_0", "google/gemma-4-E2B-it"),
        ("google/gemma-4-26B-A4B-it", None),
        ("google/gemma-3n-E4B-it", None),
        ("ibm-granite/granite-3.3-8b-base", "ibm-granite/granite-3.1-1b-a400m-base"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", None),
        ("LiquidAI/LFM2-1.2B", "LiquidAI/LFM2-350M"),
        ("LiquidAI/LFM2.5-1.2B-Instruct", "LiquidAI/LFM2.5-350M"),
        ("mistralai/Ministral-3-14B-Reasoning-2512", "mistralai/Ministral-3-3B-Instruct-2512-BF16"),
        ("mistralai/Mistral-Small-3.1-24B-Base-2503", "mistralai/Ministral-3-3B-Base-2512"),
        ("mistralai/Mistral-Small-Instruct-2409", None),
        ("openai/gpt-oss-20b", None),
    ],
)
def test_a_draft_comes_from_the_targets_own_family(name, sibling):
    assert small_sibling(name) == sibling


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache for the hub's client, which must not be asked for anything else."""
    import huggingface_hub

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Repository, "_metadata", lambda *_: pytest.fail("the hub was asked"))

    def snapshot(repository):
        root = tmp_path / "cache" / f"models--{repository.replace('/', '--')}"
        (root / "refs").mkdir(parents=True)
        (root / "refs" / "main").write_text("a" * 40)
        return root / "snapshots" / ("a" * 40)

    return snapshot


def drafts_for(path):
    source = open_source(str(path))
    return list(automatic_drafts(source, read_checkpoint(source)))


GENERAL = "HuggingFaceTB/SmolLM2-135M"


@pytest.mark.parametrize(
    ("name", "drafts"),
    [
        ("google/gemma-4-E2B-it", ["google/gemma-4-E2B-it-assistant", f"{GENERAL}-Instruct"]),
        (
            "someone/google_gemma-4-26B-A4B-it-GGUF",
            ["google/gemma-4-26B-A4B-it-assistant", f"{GENERAL}-Instruct"],
        ),
        (
            "google/gemma-4-31B-it",
            ["google/gemma-4-31B-it-assistant", "google/gemma-4-E2B-it", f"{GENERAL}-Instruct"],
        ),
        ("HuggingFaceTB/SmolLM3-3B", [f"{GENERAL}-Instruct"]),
        ("someone/unknown", [f"{GENERAL}-Instruct"]),  # It has a chat template.
        ("someone/unknown-base", [GENERAL]),
        ("someone/SmolLM2-135M-Instruct", []),
    ],
)
def test_a_hub_models_drafts_come_best_first(target, monkeypatch, name, drafts):
    monkeypatch.setattr(siblings, "accessible_copy", str)
    source = open_source(str(target))
    assert list(automatic_drafts(source, replace(read_checkpoint(source), name=name))) == drafts


def test_a_model_on_disk_takes_a_whole_cached_draft_or_says_what_to_pass(cache, tmp_path, caplog):
    caplog.set_level(logging.INFO, "foredraft")
    target = random_checkpoint(tmp_path / "Llama-3.1-8B-Instruct")
    cached = random_checkpoint(cache("unsloth/Llama-3.2-1B-Instruct"), shards=2)
    assert drafts_for(target) == [str(cached)]
    assert drafts_for(random_checkpoint(cache("me/Llama-3.2-3B-Instruct"))) == [str(cached)]
    assert not caplog.messages
    (cached / "model-1.safetensors").unlink()
    assert drafts_for(target) == []
    [message] = caplog.messages
    assert message.endswith("pass --draft meta-llama/Llama-3.2-1B-Instruct")


def test_only_a_large_model_on_disk_takes_the_general_draft(cache, target, monkeypatch):
    cached = random_checkpoint(cache(f"{GENERAL}-Instruct"))
    assert drafts_for(target) == []
    monkeypatch.setattr(siblings, "_GENERAL_MODEL_WEIGHTS", 1000)
    assert drafts_for(target) == [str(cached)]


def test_heads_and_siblings_are_found_beside_a_model_on_disk(cache, tmp_path):
    folder, models = make_target(tmp_path / "source", "llama"), tmp_path / "models"
    (models / "MTP").mkdir(parents=True)
    target = convert(folder, models / "Qwen_Qwen3-8B-Q4_K_M.gguf", parts=2)
    expected = [
        convert_head(HEADS["dflash"], folder, models / "MTP" / "dflash-Qwen3-8B-BF16.gguf"),
        make_head(models / "Qwen3-8B_eagle3", HEADS["eagle3"], folder),
        convert(folder, models / "Qwen3-0.6B-UD-Q8_K_XL.gguf"),
    ]
    # These are for another model, do not fit this one, or are broken.
    make_head(models / "Qwen3-14B_eagle3", HEADS["eagle3"], folder)
    make_head(models / "Qwen3-8B-assistant", HEADS["assistant"], folder)
    convert(folder, models / "Qwen3-0.6B-Base.gguf")
    (models / "mtp-Qwen3-8B.gguf").write_text("The download failed.")
    (models / "Qwen3-8B-medusa").symlink_to("nowhere")
    assert drafts_for(target) == list(map(str, expected))


def test_a_renamed_model_is_known_by_the_name_in_its_file(cache, target, tmp_path):
    path = convert(target, tmp_path / "model.gguf", metadata={"general.name": "Qwen3 8B"})
    assert drafts_for(path) == []
    sibling = random_checkpoint(tmp_path / "Qwen3-0.6B")
    assert drafts_for(path) == [str(sibling)]
