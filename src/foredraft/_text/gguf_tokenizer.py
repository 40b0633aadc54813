"""Rebuilds a model's tokenizer from the metadata of a GGUF file."""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from foredraft._checkpoint.gguf_file import GgufFile
from foredraft._types.errors import ForedraftError
from foredraft._types.options import Count

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"

# A GGUF file stores only the name of its pre-tokenizer. These are the regular expressions from the
# models' own tokenizer.json files.
_WORD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = "|".join(rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}{a}{_LOWER}{b}" for a, b in ("*+", "+*"))
_PUNCTUATION, _WHITESPACE = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_PATTERNS = {
    "llama-bpe": rf"{_WORD}|\p{{N}}{{1,3}}|{_PUNCTUATION}[\r\n]*|{_WHITESPACE}",
    "qwen2": rf"{_WORD}|\p{{N}}|{_PUNCTUATION}[\r\n]*|{_WHITESPACE}",
    "tekken": rf"{_CASED_WORD}|\p{{N}}|{_PUNCTUATION}[\r\n/]*|{_WHITESPACE}",
}
_ALIASES = {
    **dict.fromkeys(("llama3", "llama-v3", "smaug-bpe", "falcon3", "pixtral"), "llama-bpe"),
    "deepseek-r1-qwen": "qwen2",
    "refact": "smollm",  # Granite 3.
}
_PRE_TOKENIZERS = (*_PATTERNS, "smollm", "gpt-2")


def read_tokenizer(file: GgufFile) -> tuple[Tokenizer, dict[str, Any]]:
    """Returns the tokenizer, and the settings that tokenizer_config.json would hold."""
    tokens = list(file.tokens)
    kinds = _for_each_token(file, "token_type", int, len(tokens), _NORMAL)
    # Unused tokens only pad the list to the embedding's size.
    while kinds and kinds[-1] == _UNUSED:
        del tokens[-1], kinds[-1]
    vocabulary = {text: token for token, text in enumerate(tokens)}
    ids = {
        role: file.setting(f"tokenizer.ggml.{key}_token_id", Count | None)
        for role, key in _ROLES.items()
    }
    config = {role: tokens[at] for role, at in ids.items() if at is not None and at < len(tokens)}

    model = file.setting("tokenizer.ggml.model", str)
    if model == "llama":
        tokenizer, adds_bos = _sentencepiece(file, vocabulary, config.get("unk_token")), True
    elif model == "gpt2":
        tokenizer, adds_bos = _byte_pairs(file, vocabulary)
    else:
        raise ForedraftError(f"{file.name} has the tokenizer {model!r:.60}, which is not supported")
    tokenizer.add_tokens(
        [
            AddedToken(text, special=kind != _USER_DEFINED, normalized=False)
            for text, kind in zip(tokens, kinds, strict=True)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED)
        ]
    )
    adds_bos = file.setting("tokenizer.ggml.add_bos_token", bool, adds_bos)
    if adds_bos and "bos_token" in config:
        tokenizer.post_processor = processors.TemplateProcessing(
            "first $A", special_tokens=[{"id": "first", "ids": [ids["bos_token"]], "tokens": [""]}]
        )
    templates = {
        key.partition("template.")[2] or "default": text
        for key, text in file.metadata.items()
        if f"{key}.".startswith("tokenizer.chat_template.")
    }
    return tokenizer, {**config, "chat_template": templates}


def _for_each_token(file: GgufFile, key: str, kind: type, count: int, default: object) -> list[Any]:
    key = f"tokenizer.ggml.{key}"
    values: list[Any] = file.setting(key, list[kind], [default] * count)  # type: ignore[valid-type]
    if len(values) != count:
        raise ForedraftError(f"{key} in {file.name} has {len(values)} entries for {count} tokens")
    return values


def _byte_pairs(file: GgufFile, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    """Returns a byte-level BPE tokenizer, and whether it adds BOS by default."""
    named = file.setting("tokenizer.ggml.pre", str, "unnamed")
    if (pre_tokenizer := _ALIASES.get(named, named)) not in _PRE_TOKENIZERS:
        raise ForedraftError(
            f"tokenizer.ggml.pre in {file.name} is {pre_tokenizer!r:.60}; "
            f"the supported ones are {', '.join(_PRE_TOKENIZERS)}"
        )
    merges = [each.partition(" ")[::2] for each in file.setting("tokenizer.ggml.merges", list[str])]
    if missing := next((a + b for a, b in merges if not vocabulary.keys() >= {a, b, a + b}), None):
        raise ForedraftError(f"{file.name} has a merge for {missing!r:.60}, and lacks its tokens")
    is_like_llama = pre_tokenizer in ("llama-bpe", "tekken")
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=is_like_llama))
    steps: list[Any] = [
        splitters.ByteLevel(add_prefix_space=False, use_regex=pre_tokenizer not in _PATTERNS)
    ]
    if pre_tokenizer in _PATTERNS:
        steps.insert(0, splitters.Split(Regex(_PATTERNS[pre_tokenizer]), "isolated"))
    if pre_tokenizer == "smollm":
        steps.insert(0, splitters.Digits(individual_digits=True))
    if pre_tokenizer == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer, tokenizer.decoder = splitters.Sequence(steps), decoders.ByteLevel()
    # SmolLM3's files say smaug-bpe, which splits text as Llama 3 does but adds no BOS.
    return tokenizer, is_like_llama and named != "smaug-bpe"


def _sentencepiece(file: GgufFile, vocabulary: dict[str, int], unknown: str | None) -> Tokenizer:
    """Builds SentencePiece as BPE.

    Any two pieces that join into a third can merge. Merges are ordered by the third's score.
    """
    scores = _for_each_token(file, "scores", float, len(file.tokens), 0.0)
    merges = [
        (text[:cut], text[cut:])
        for text in sorted(vocabulary, key=lambda text: -scores[vocabulary[text]])
        for cut in range(1, min(len(text), 256))
        if text[:cut] in vocabulary and text[cut:] in vocabulary
    ]
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    encoding_steps: list[Any] = [normalizers.Replace(" ", _SPACE)]
    decoding_steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if file.setting("tokenizer.ggml.add_space_prefix", bool, True):
        encoding_steps.insert(0, normalizers.Prepend(_SPACE))
        decoding_steps.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(encoding_steps)
    tokenizer.decoder = decoders.Sequence(decoding_steps)
    return tokenizer
