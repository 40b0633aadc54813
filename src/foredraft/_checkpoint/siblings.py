"""The drafts that draft="auto" tries for a target."""

import logging
import math
import re
from collections.abc import Iterator
from itertools import chain

from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._checkpoint.gguf_file import GgufFile
from foredraft._checkpoint.hub import HubName, Repository
from foredraft._checkpoint.local_drafts import LocalDrafts
from foredraft._checkpoint.source import CheckpointSource, is_on_disk

_log = logging.getLogger("foredraft")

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
    # For each token, E2B reads over half as many weights as E4B or 26B-A4B, so it is no draft
    # for those.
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
# The last resort, which drafts for any target through text.
_GENERAL_MODEL, _GENERAL_MODEL_WEIGHTS = "HuggingFaceTB/SmolLM2-135M", 135_000_000
_OWNER = "([a-z-]+_)?"  # Some conversions begin with the model's owner.
_TUNED = re.compile(r"[-_](instruct|chat|it|reasoning)(?![a-z])")


def automatic_drafts(source: CheckpointSource, target: Checkpoint) -> Iterator[str]:
    """Lazily yields the names of drafts for open_source, best first.

    A head in the target's own files is better than any of them, and is not among them.
    """
    on_disk = is_on_disk(target.name)
    yield from (_drafts_on_disk if on_disk else _drafts_on_the_hub)(source, target)


def small_sibling(model: str) -> str | None:
    if is_on_disk(model):  # Nothing is downloaded for a model on disk.
        return None
    return _sibling(_bare_name(model))


def accessible_copy(sibling: str) -> str:
    """Returns the draft's name, or its ungated mirror's if the user cannot get the original.

    A copy that is cached wins, so that later starts need no network.
    """
    if len(copies := _copies(sibling)) > 1:
        for download in (False, True):
            for copy in copies:
                if Repository(copy).find("config.json", download=download):
                    return copy
    return sibling


def _drafts_on_the_hub(source: CheckpointSource, target: Checkpoint) -> Iterator[str]:
    name = _bare_name(target.name)
    if assistant := _assistant(name):
        yield accessible_copy(assistant)
    if head := _mtp_file(source):
        yield head
    for draft in dict.fromkeys([_sibling(name), _general_model(source, name)]):
        if draft:
            yield accessible_copy(draft)


def _drafts_on_disk(source: CheckpointSource, target: Checkpoint) -> Iterator[str]:
    local, found = LocalDrafts(source, target), set()
    names = [name.lower() for name in local.target_names]
    published = [find(name) for find in (_assistant, _sibling) for name in names]
    weights = sum(math.prod(tensor.shape) for tensor in target.tensors.values())
    if weights > 2 * _GENERAL_MODEL_WEIGHTS:  # A smaller target should not be told to pass it.
        published.append(_general_model(source, " ".join(names)))
    drafts = [draft for draft in dict.fromkeys(published) if draft]
    for path in chain(local.heads(), (local.copy_of(_copies(draft)) for draft in drafts)):
        if path and path not in found:
            found.add(path)
            yield path
    if drafts and not found:
        _log.info(
            "No draft is downloaded for a model on disk; to use one, pass --draft %s", drafts[0]
        )


def _bare_name(model: str) -> str:
    return HubName.of(model).repository.rpartition("/")[2].lower()


def _copies(draft: str) -> list[str]:
    owner, _, name = draft.partition("/")
    return [draft, f"{_MIRROR_OWNERS[owner]}/{name}"] if owner in _MIRROR_OWNERS else [draft]


def _assistant(name: str) -> str | None:
    """Google publishes one for each chat model of Gemma 4."""
    match = re.match(rf"{_OWNER}gemma-4-(?P<size>e2b|e4b|12b|26b-a4b|31b)-it(?![a-z])", name)
    return f"google/gemma-4-{match['size'].upper()}-it-assistant" if match else None


def _mtp_file(source: CheckpointSource) -> str | None:
    """A GGUF repository may keep its model's head in a file of its own."""
    if not isinstance(source, GgufFile):
        return None
    if source.metadata.get("general.architecture") not in ("qwen35", "qwen35moe", "gemma4"):
        return None
    repository, revision, _ = HubName.of(source.name)
    name = f"{repository}@{revision}" if revision else repository
    filename = Repository(name).mtp_file()
    return f"{name}:{filename}" if filename else None


def _sibling(name: str) -> str | None:
    for pattern, sibling, base, tuned in _SIBLINGS:
        if re.match(rf"{_OWNER}({pattern})", name):
            return sibling.format(tuned if _TUNED.search(name) else base)
    return None


def _general_model(source: CheckpointSource, name: str) -> str | None:
    if "smollm2-135m" in name:
        return None
    return _GENERAL_MODEL + ("-Instruct" if _is_chat_model(source, name) else "")


def _is_chat_model(source: CheckpointSource, name: str) -> bool:
    """The name decides first, because some base models have a chat template too."""
    if _TUNED.search(name):
        return True
    if re.search(r"[-_](base|pt)(?![a-z])", name):
        return False
    if isinstance(source, GgufFile):
        return "tokenizer.chat_template" in source.metadata
    has_template = source.read_json("tokenizer_config.json").get("chat_template")
    return bool(has_template) or source.has("chat_template.jinja")
