"""Names that differ by a character can belong to families with different tokenizers."""

import pytest

from foredraft._checkpoint.siblings import small_sibling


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
