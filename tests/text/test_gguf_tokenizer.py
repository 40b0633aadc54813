"""The tokenizers that GGUF files describe, on vocabularies small enough to check by eye."""

import pytest
from support.gguf_files import write
from tokenizers import pre_tokenizers

from foredraft import ForedraftError
from foredraft._checkpoint.source import open_source
from foredraft._text.stream import Detokenizer
from foredraft._text.token_bytes import TokenBytes
from foredraft._text.tokenizer import Tokenizer

NORMAL, CONTROL, USER_DEFINED, BYTE = 1, 3, 4, 6
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
ACCENT = "\N{COMBINING ACUTE ACCENT}"


def tokenizer_of(folder, **keys):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return Tokenizer(open_source(str(write(folder / "m.gguf", "llama", metadata))))


def gemma(folder, **keys):
    """Returns the tokenizer and its tokens."""
    words = ["▁", "a", "b", "c", "\n", "bc", "ab", "▁a", "\n\n"]
    tokens = ["<bos>", "<|turn>", "<|channel>", *BYTES, *words]
    kinds = [CONTROL, CONTROL, USER_DEFINED] + [BYTE] * 256 + [NORMAL] * len(words)
    return tokenizer_of(folder, tokens=tokens, token_type=kinds, bos_token_id=0, **keys), tokens


@pytest.mark.parametrize(
    "keys",
    [
        {"model": "gemma4", "merges": ["b c", "a b", "▁ a", "\n \n"], "scores": [-1000.0] * 268},
        {"model": "llama", "add_space_prefix": False, "scores": [-1.0 * i for i in range(268)]},
    ],
    ids=["gemma4", "gemma3"],
)
def test_gemma_merges_characters_and_adds_no_space(tmp_path, keys):
    tokenizer, tokens = gemma(tmp_path, **keys)
    encoded = tokenizer.encode("<|turn>abc a\n\n<|channel> é")
    assert [tokens[each] for each in encoded] == [
        *("<bos>", "<|turn>", "a", "bc", "▁a", "\n\n"),
        *("<|channel>", "▁", "<0xC3>", "<0xA9>"),
    ]
    stream = Detokenizer(tokenizer.decode, encoded[:2])
    pieces = [stream.push(token) for token in encoded[2:]]
    assert pieces == ["a", "bc", " a", "\n\n", "<|channel>", " ", "", "é"]
    assert tokenizer.decode(tokenizer.encode(" a")) == " a"
    table = TokenBytes(tokenizer, len(tokens))
    assert table.decode([*encoded[:6], encoded[8]]) == b"abc a\n\n\xc3"
    assert table.encode(b"abc a") == encoded[2:5]


def test_a_merge_of_unknown_tokens_is_refused(tmp_path):
    with pytest.raises(ForedraftError, match="merge for 'ca'"):
        gemma(tmp_path, model="gemma4", merges=["c a"])


@pytest.mark.parametrize(
    ("pre", "pieces", "adds_bos"),
    [
        (
            "qwen35",
            [f"ne{ACCENT}e", " it", "'s", " iPad", " ", "1", "2", "3", "4", ".\n", "/"],
            False,
        ),
        ("gpt-4o", [f"ne{ACCENT}e", " it's", " i", "Pad", " ", "123", "4", ".\n/"], False),
        (
            "tekken",
            [f"ne{ACCENT}e", " it", "'s", " i", "Pad", " ", "1", "2", "3", "4", ".\n/"],
            True,
        ),
        ("lfm2", ["ne", f"{ACCENT}e", " it", "'s", " iPad", " ", "123", "4", ".\n", "/"], True),
        ("dbrx", ["ne", f"{ACCENT}e", " it", "'s", " iPad", " ", "123", "4", ".\n", "/"], False),
    ],
)
def test_a_pre_tokenizer_cuts_text_in_its_own_places(tmp_path, pre, pieces, adds_bos):
    """Every part of the text is a token and any two can merge, so only the cuts separate them."""
    text = f"ne{ACCENT}e it's iPad 1234.\n/"
    [(raw, _)] = pre_tokenizers.ByteLevel(False, use_regex=False).pre_tokenize_str(text)
    parts = sorted({raw[start:end] for end in range(len(raw) + 1) for start in range(end)})
    tokenizer = tokenizer_of(
        tmp_path,
        model="gpt2",
        pre=pre,
        tokens=["<s>", *parts],
        token_type=[CONTROL] + [NORMAL] * len(parts),
        merges=[f"{each[:cut]} {each[cut:]}" for each in parts for cut in range(1, len(each))],
        bos_token_id=0,
    )
    assert [tokenizer.decode([each]) for each in tokenizer.encode(text)] == [""] * adds_bos + pieces
