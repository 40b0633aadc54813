"""Rebuilds a model's tokenizer from the metadata of a GGUF file."""

from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from foredraft._checkpoint.gguf_file import GgufFile
from foredraft._types.errors import ForedraftError
from foredraft._types.options import Count

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
# These are special tokens in the checkpoints, while GGUF files may mark them as ordinary ones.
_SPECIAL_BY_ARCHITECTURE = {
    "gemma3": ("<start_of_turn>", "<end_of_turn>"),
    "gemma4": (
        *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
        *("<|tool_response>", "<tool_response|>"),
    ),
    "gpt-oss": ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
}

_Merges = list[tuple[str, str]]

# A GGUF file stores only the name of its pre-tokenizer. These are the parts of the regular
# expressions in the models' own tokenizer.json files.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # One space or symbol may begin a word.
_WORD = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_WORD_WITH_MARKS = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_PUNCTUATION, _WHITESPACE = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"


class _PreTokenizer(NamedTuple):
    """What the name in tokenizer.ggml.pre implies for a byte-level BPE tokenizer."""

    pattern: str | None = None  # Matches the pieces that are encoded apart. None means GPT-2's.
    splits_digits: bool = False  # Each digit is cut off before the pattern applies.
    normalizes: bool = False  # The text is brought to Unicode's NFC form.
    ignore_merges: bool = False  # A piece that is in the vocabulary becomes one token.
    adds_bos: bool = False  # The file's add_bos_token overrides this.


_LLAMA3 = _PreTokenizer(
    rf"{_WORD}|{_DIGITS}|{_PUNCTUATION}[\r\n]*|{_WHITESPACE}", ignore_merges=True, adds_bos=True
)
_QWEN2 = _PreTokenizer(rf"{_WORD}|{_DIGIT}|{_PUNCTUATION}[\r\n]*|{_WHITESPACE}", normalizes=True)
_PRE_TOKENIZERS = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "falcon3", "pixtral", "lfm2"), _LLAMA3),
    "smaug-bpe": _LLAMA3._replace(adds_bos=False),  # SmolLM3.
    "dbrx": _PreTokenizer(_LLAMA3.pattern),  # Granite 4.
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN2),
    # Qwen3.5's tokenizer.json also normalizes. llama.cpp's test vectors require that this does not.
    "qwen35": _PreTokenizer(
        rf"{_WORD_WITH_MARKS}|{_DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_WHITESPACE}"
    ),
    "tekken": _PreTokenizer(
        rf"{_CASED_WORD}|{_DIGIT}|{_PUNCTUATION}[\r\n/]*|{_WHITESPACE}",
        ignore_merges=True,
        adds_bos=True,
    ),
    "gpt-4o": _PreTokenizer(  # gpt-oss.
        rf"(?:{_CASED_WORD}){_CONTRACTION}?|{_DIGITS}|{_PUNCTUATION}[\r\n/]*|{_WHITESPACE}",
        ignore_merges=True,
    ),
    # Granite 3's files say refact.
    **dict.fromkeys(("smollm", "refact"), _PreTokenizer(splits_digits=True)),
    "gpt-2": _PreTokenizer(),
}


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

    architecture = file.setting("general.architecture", str, "")
    is_gemma = architecture in ("gemma3", "gemma4")
    for text in vocabulary.keys() & _SPECIAL_BY_ARCHITECTURE.get(architecture, ()):
        kinds[vocabulary[text]] = _CONTROL

    model, adds_bos = file.setting("tokenizer.ggml.model", str), True
    if model == "llama":
        merges = _merges_by_score(file, vocabulary)
        tokenizer = _sentencepiece(file, vocabulary, merges, config, adds_space=not is_gemma)
    elif model == "gemma4":
        merges = _listed_merges(file, vocabulary)
        tokenizer = _sentencepiece(file, vocabulary, merges, config, adds_space=False)
    elif model == "gpt2":
        pre_tokenizer = _pre_tokenizer(file)
        tokenizer = _byte_level(vocabulary, _listed_merges(file, vocabulary), pre_tokenizer)
        adds_bos = pre_tokenizer.adds_bos
    else:
        raise ForedraftError(f"{file.name} has the tokenizer {model!r:.60}, which is not supported")
    tokenizer.add_tokens(
        [
            AddedToken(text, special=kind != _USER_DEFINED, normalized=False)
            for text, kind in zip(tokens, kinds, strict=True)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED)
        ]
    )
    # Gemma needs BOS, although the first files of Gemma 4 say that it does not.
    adds_bos = file.setting("tokenizer.ggml.add_bos_token", bool, adds_bos) or is_gemma
    if adds_bos and "bos_token" in config:
        tokenizer.post_processor = processors.TemplateProcessing(
            "first $A", special_tokens=[{"id": "first", "ids": [ids["bos_token"]], "tokens": [""]}]
        )
    templates = _templates(file)
    if is_gemma and (bos := config.get("bos_token")):
        # Unsloth's exporter removes BOS from a template, because llama.cpp adds it.
        templates = {
            name: text if "bos_token" in text or bos in text else "{{ bos_token }}" + text
            for name, text in templates.items()
        }
    return tokenizer, {**config, "chat_template": templates}


def have_same_tokenizer(file: GgufFile, other: GgufFile) -> bool:
    """Whether `read_tokenizer` would read the same from both, but for their chat templates."""
    keys = {key for key in (*file.metadata, *other.metadata) if key.startswith("tokenizer.ggml.")}
    keys.add("general.architecture")
    return all(file.metadata.get(key) == other.metadata.get(key) for key in keys)


def _templates(file: GgufFile) -> dict[str, str]:
    """Skips the bare name of a template that is built into llama.cpp, such as mistral-v7-tekken."""
    return {
        key.partition("template.")[2] or "default": text
        for key, text in file.metadata.items()
        if f"{key}.".startswith("tokenizer.chat_template.")
        and isinstance(text, str)
        and "{" in text
    }


def _for_each_token(file: GgufFile, key: str, kind: type, count: int, default: object) -> list[Any]:
    key = f"tokenizer.ggml.{key}"
    values: list[Any] = file.setting(key, list[kind], [default] * count)  # type: ignore[valid-type]
    if len(values) != count:
        raise ForedraftError(f"{key} in {file.name} has {len(values)} entries for {count} tokens")
    return values


def _listed_merges(file: GgufFile, vocabulary: dict[str, int]) -> _Merges:
    merges = [each.partition(" ")[::2] for each in file.setting("tokenizer.ggml.merges", list[str])]
    for left, right in merges:
        if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
            raise ForedraftError(
                f"{file.name} has a merge for {left + right!r:.60}, and lacks its tokens"
            )
    return merges


def _merges_by_score(file: GgufFile, vocabulary: dict[str, int]) -> _Merges:
    """In SentencePiece, any two pieces that join into a third merge, in the order of its score."""
    scores = _for_each_token(file, "scores", float, len(file.tokens), 0.0)
    return [
        (text[:cut], text[cut:])
        for text in sorted(vocabulary, key=lambda text: -scores[vocabulary[text]])
        for cut in range(1, min(len(text), 256))
        if text[:cut] in vocabulary and text[cut:] in vocabulary
    ]


def _pre_tokenizer(file: GgufFile) -> _PreTokenizer:
    if (name := file.setting("tokenizer.ggml.pre", str, "unnamed")) not in _PRE_TOKENIZERS:
        raise ForedraftError(
            f"tokenizer.ggml.pre in {file.name} is {name!r:.60}; "
            f"the supported ones are {', '.join(_PRE_TOKENIZERS)}"
        )
    return _PRE_TOKENIZERS[name]


def _byte_level(vocabulary: dict[str, int], merges: _Merges, pre: _PreTokenizer) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=pre.ignore_merges))
    steps: list[Any] = [splitters.Digits(individual_digits=True)] if pre.splits_digits else []
    if pre.pattern:
        steps.append(splitters.Split(Regex(pre.pattern), "isolated"))
    steps.append(splitters.ByteLevel(add_prefix_space=False, use_regex=not pre.pattern))
    if pre.normalizes:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer, tokenizer.decoder = splitters.Sequence(steps), decoders.ByteLevel()
    return tokenizer


def _sentencepiece(
    file: GgufFile,
    vocabulary: dict[str, int],
    merges: _Merges,
    config: dict[str, str],
    *,
    adds_space: bool,
) -> Tokenizer:
    """Builds BPE over the whole text's characters. Those that have no token become bytes."""
    unknown = config.get("unk_token")
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    encoding_steps: list[Any] = [normalizers.Replace(" ", _SPACE)]
    decoding_steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if file.setting("tokenizer.ggml.add_space_prefix", bool, adds_space):
        encoding_steps.insert(0, normalizers.Prepend(_SPACE))
        decoding_steps.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(encoding_steps)
    tokenizer.decoder = decoders.Sequence(decoding_steps)
    return tokenizer
