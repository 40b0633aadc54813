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


def tokenizer_of(folder, architecture="llama", template=None, **keys):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    metadata["tokenizer.chat_template"] = template
    return Tokenizer(open_source(str(write(folder / "m.gguf", architecture, metadata))))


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


def test_googles_own_gemma3_file_has_turns_and_adds_no_space(tmp_path):
    tokens = ["<bos>", "<start_of_turn>", "<end_of_turn>", "▁", "a", "▁a"]
    kinds = [CONTROL] + [NORMAL] * 5
    tokenizer = tokenizer_of(
        tmp_path, "gemma3", model="llama", tokens=tokens, token_type=kinds, bos_token_id=0
    )
    assert tokenizer.encode("<start_of_turn>a a<end_of_turn>") == [0, 1, 4, 5, 2]


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<bos>"])
def test_gemma_begins_with_one_bos_whatever_its_file_says(tmp_path, start):
    keys = {"model": "gemma4", "merges": ["a b"], "add_bos_token": False}
    template = start + "{{ messages[0].content }}"
    tokenizer, tokens = gemma(tmp_path, architecture="gemma4", template=template, **keys)
    chat = tokenizer.template.render([{"role": "user", "content": "a"}], None)
    assert tokenizer.encode("a") == tokenizer.encode_rendered(chat) == [0, tokens.index("a")]


def test_the_name_of_a_template_is_not_taken_for_the_prompt(tmp_path):
    tokenizer, _ = gemma(tmp_path, model="llama", template="mistral-v7-tekken")
    with pytest.raises(ForedraftError, match="has no chat template"):
        tokenizer.template.render([{"role": "user", "content": "a"}], None)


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
