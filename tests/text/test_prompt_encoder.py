"""A prompt that is too long is refused cheaply, and one that fits is left as it is."""

import threading
from concurrent.futures import ThreadPoolExecutor
from random import Random
from unittest import mock

import pytest
from support.modern import CONTEXT

from foredraft import LLM, ForedraftError
from foredraft._system import machine
from foredraft._text import prompt_encoder
from foredraft._text.prompt_encoder import PromptEncoder
from foredraft._text.tokenizer import Tokenizer
from foredraft._types.errors import ContextError

HUGE = 4 << 20


@pytest.fixture(scope="module")
def llm(modern):
    with LLM(modern, speculation="off", threads=1) as opened:
        opened._service.encoder._max_characters = 2 * HUGE  # However much memory is free.
        yield opened


@pytest.fixture
def tokenizer(llm):
    return llm._service.tokenizer


@pytest.fixture
def lengths(monkeypatch):
    """The length of each text that is tokenized."""
    seen = []
    for name in ("encode", "encode_rendered"):

        def record(self, text, encode=getattr(Tokenizer, name)):  # noqa: B008
            seen.append(len(text))
            return encode(self, text)

        monkeypatch.setattr(Tokenizer, name, record)
    return seen


@pytest.mark.parametrize(("unit", "is_chat"), [("7", True), ("qzxj", False), ("😀", False)])
def test_little_more_than_a_context_of_an_oversized_prompt_is_read(llm, lengths, unit, is_chat):
    text = unit * (HUGE // len(unit))
    with pytest.raises(ContextError, match="no room"):
        llm.chat([{"role": "user", "content": text}]) if is_chat else llm.generate(text)
    assert max(lengths) <= 1 << 14
    assert sum(lengths) < 3 * CONTEXT


@pytest.mark.parametrize(
    "units",
    [
        ["7"],
        ["<tool_response>"],
        [" " * 127, "\n"],
        ["ab", "qz"],
        ["e\u0301", " river", "😀", "  "],
    ],
    ids=["digits", "tags", "spaces", "one word", "mixed"],
)
def test_a_prompt_that_just_fits_keeps_its_ids_however_it_is_cut(tokenizer, monkeypatch, units):
    monkeypatch.setattr(prompt_encoder, "_SLICE_CHARACTERS", 301)
    text = "".join(Random(0).choices(units, k=1000))
    ids = tokenizer.encode(text)
    assert PromptEncoder(tokenizer, len(ids) + 1, HUGE).encode(text) == ids
    with pytest.raises(ContextError, match=f"{len(ids)} tokens"):
        PromptEncoder(tokenizer, len(ids), HUGE).encode(text)


def test_a_text_of_few_tokens_is_refused_if_tokenizing_would_exceed_the_budget(modern, lengths):
    with (
        mock.patch.object(machine, "available_memory", return_value=900_000_000),
        LLM(modern, speculation="off", max_context=32_768) as llm,
        pytest.raises(ContextError, match="no room to tokenize"),
    ):
        llm.generate(" " * (HUGE - 100) + "7" * 20)
    assert lengths == []


def test_a_long_prompt_that_is_not_unicode_is_refused_at_its_character(llm):
    with pytest.raises(ForedraftError, match="character 200000"):
        llm.generate("7" * 200_000 + "\ud800")


def test_an_abandoned_prompt_is_not_tokenized(tokenizer, lengths):
    abandoned = threading.Event()
    abandoned.set()
    with pytest.raises(ForedraftError, match="abandoned"):
        PromptEncoder(tokenizer, CONTEXT, HUGE).encode(" " * HUGE, abandoned)
    assert lengths == []


def test_long_prompts_are_tokenized_one_at_a_time(tokenizer, monkeypatch):
    encoder, together = PromptEncoder(tokenizer, CONTEXT, HUGE), threading.Barrier(2)

    def encode(self, text):
        try:
            together.wait(0.3 if len(text) > 1 else 60)
        except threading.BrokenBarrierError:
            return [1]
        return [2]

    monkeypatch.setattr(Tokenizer, "encode", encode)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(encoder.encode, ["7"] * 2)) == [[2], [2]]
        assert list(pool.map(encoder.encode, ["7" * 100_000] * 2)) == [[1], [1]]
