"""The draft model that draft="auto" picks for each well-known target."""

import re
from collections.abc import Iterator

from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._checkpoint.hub import HubName, Repository
from foredraft._checkpoint.source import CheckpointSource, is_on_disk

# Each row has a pattern for the start of the target's name, the draft's name, and what fills the {}
# in it for a base model and for a chat model. The first match wins. The owner is ignored, so that
# mirrors and conversions match too.
_SIBLINGS = (
    ("smollm2-(360m|1.7b)", "HuggingFaceTB/SmolLM2-135M{}", "", "-Instruct"),
    # SmolLM3 has no small release, so its draft has another tokenizer. It is a chat model unless
    # its name says otherwise.
    ("smollm3-3b-base", "HuggingFaceTB/SmolLM2-135M", "", ""),
    ("smollm3-3b", "HuggingFaceTB/SmolLM2-135M-Instruct", "", ""),
    (r"(meta-)?llama-3(\.[123])?-(3|8|70|405)b", "meta-llama/Llama-3.2-1B{}", "", "-Instruct"),
    ("llama-2-(7|13|70)b", "TinyLlama/TinyLlama-1.1B-Chat-v1.0", "", ""),
    ("qwen2-(1.5|7|72)b", "Qwen/Qwen2-0.5B{}", "", "-Instruct"),
    ("qwen2.5-(1.5|3|7|14|32|72)b", "Qwen/Qwen2.5-0.5B{}", "", "-Instruct"),
    ("qwen2.5-coder-(1.5|3|7|14|32)b", "Qwen/Qwen2.5-Coder-0.5B{}", "", "-Instruct"),
    ("qwen3-(1.7b|4b|8b|14b|32b|30b-a3b)-base", "Qwen/Qwen3-0.6B-Base", "", ""),
    ("qwen3-(coder-)?(1.7|4|8|14|30|32|235|480)b", "Qwen/Qwen3-0.6B", "", ""),
    (r"qwen3\.5-(2b|4b|9b|35b-a3b)-base", "Qwen/Qwen3.5-0.8B-Base", "", ""),
    (r"qwen3\.[568]-(2|4|9|27|35|122|397)b", "Qwen/Qwen3.5-0.8B", "", ""),
    ("gemma-3-(1|4|12|27)b", "google/gemma-3-270m{}", "", "-it"),
    # For each token, E2B reads over half as many weights as E4B or 26B-A4B, so those have no draft.
    ("gemma-4-(12|31)b", "google/gemma-4-E2B{}", "", "-it"),
    (r"granite-3\.[0-3]-(2|8)b", "ibm-granite/granite-3.1-1b-a400m{}", "-base", "-instruct"),
    (r"lfm2-(1\.2|2\.6)b", "LiquidAI/LFM2-350M", "", ""),
    (r"lfm2\.5-1\.2b", "LiquidAI/LFM2.5-350M", "", ""),
    (
        r"ministral-3-14b|mistral-small-(3\.[12]-)?24b",
        "mistralai/Ministral-3-3B{}",
        "-Base-2512",
        "-Instruct-2512-BF16",  # The repository without this ending has FP8 weights.
    ),
    ("gpt2(-medium|-large|-xl)?$", "distilbert/distilgpt2", "", ""),
)
# These owners' drafts are gated. Unsloth publishes ungated copies of them under the same names.
_MIRROR_OWNERS = {"meta-llama": "unsloth", "google": "unsloth"}


def automatic_drafts(source: CheckpointSource, target: Checkpoint) -> Iterator[str]:
    """Yields the names of drafts for the target, best first."""
    if sibling := small_sibling(target.name):
        yield accessible_copy(sibling)


def small_sibling(model: str) -> str | None:
    if is_on_disk(model):  # Nothing is downloaded for a model on disk.
        return None
    name = HubName.of(model).repository.rpartition("/")[2].lower()
    is_tuned = re.search(r"[-_](instruct|chat|it|reasoning)(?![a-z])", name)
    for pattern, sibling, base, tuned in _SIBLINGS:
        if re.match(rf"([a-z-]+_)?({pattern})", name):  # Some conversions begin with the owner.
            return sibling.format(tuned if is_tuned else base)
    return None


def accessible_copy(sibling: str) -> str:
    """Returns the draft's name, or its ungated mirror's if the user cannot get the original.

    A copy that is cached wins, so that later starts need no network.
    """
    owner, _, name = sibling.partition("/")
    if owner in _MIRROR_OWNERS:
        for download in (False, True):
            for copy in (sibling, f"{_MIRROR_OWNERS[owner]}/{name}"):
                if Repository(copy).find("config.json", download=download):
                    return copy
    return sibling
