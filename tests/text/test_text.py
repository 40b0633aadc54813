"""Tokenizers, templates and streamed text."""

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from support.checkpoints import BOS, VOCABULARY, edit_json, ids, make_tokenizer, write_json
from transformers import AutoTokenizer

from foredraft import ForedraftError
from foredraft._checkpoint.source import open_source
from foredraft._text.chat.renderer import ChatOptions, ChatRenderer
from foredraft._text.chat.tools import ToolSet
from foredraft._text.stream import Detokenizer, StopMatcher
from foredraft._text.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "hello"}]
BYTE_LEVEL = make_tokenizer()


def load(folder):
    return Tokenizer(open_source(str(folder)))


def streamed(decode, prompt, tokens):
    detokenizer = Detokenizer(decode, prompt)
    return "".join(map(detokenizer.push, tokens)) + detokenizer.flush()


def encode_chat(tokenizer, messages):
    return tokenizer.encode_rendered(ChatRenderer(tokenizer).render(messages, ChatOptions()).text)


def test_the_first_token_appears_exactly_once(target):
    tokenizer = load(target)
    assert tokenizer.encode("hi") == tokenizer.encode("<s>hi") == [BOS, *ids("hi")]
    assert encode_chat(tokenizer, HELLO).count(BOS) == 1


def test_truncation_saved_with_a_tokenizer_is_turned_off(copy):
    saved = make_tokenizer()
    saved.enable_truncation(3)
    saved.save(str(copy / "tokenizer.json"))
    assert len(load(copy).encode("abcdefgh")) == 9


def test_a_users_text_is_not_a_template(target):
    prompt = encode_chat(load(target), [{"role": "user", "content": "{{ 7 * 7 }}"}])
    assert prompt == [BOS, *ids("user: {{ 7 * 7 }}\n>")]


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{{ {'a': '<é>'} | tojson }}", '{"a": "<é>"}'),
        ("{% generation %}{{ messages[0].content }}{% endgeneration %}", "hello"),
        ([{"name": "tools", "template": "b"}, {"name": "default", "template": "a"}], "a"),
        ({"tools": "b", "default": "a"}, "a"),
    ],
)
def test_templates_speak_the_dialect_of_transformers(copy, template, text):
    edit_json(copy / "tokenizer_config.json", chat_template=template)
    assert encode_chat(load(copy), HELLO) == ids(text)


def test_a_template_file_takes_precedence(copy):
    (copy / "chat_template.jinja").write_text("{{ messages[0].role }}")
    assert encode_chat(load(copy), HELLO) == ids("user")


TOOLS = [{"type": "function", "function": {"name": "f", "description": "d", "parameters": {}}}]
TOOL_USE = (
    "{{ tools | tojson }}{% for message in messages %}{{ message.role }}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}{% endfor %}{# It knows the developer role. #}"
)


@pytest.mark.parametrize("as_files", [True, False])
def test_named_templates_are_chosen_as_transformers_chooses_them(copy, as_files):
    saved = AutoTokenizer.from_pretrained(copy)
    saved.chat_template = {"default": "plain", "tool_use": TOOL_USE, "rag": "unused"}
    saved.save_pretrained(copy, save_jinja_files=as_files)
    assert (copy / "additional_chat_templates/tool_use.jinja").exists() == as_files
    if as_files:
        edit_json(copy / "tokenizer_config.json", chat_template="outdated")
    write_json(copy / "chat_template.json", {"chat_template": "a processor's"})
    ours, theirs = ChatRenderer(load(copy)), AutoTokenizer.from_pretrained(copy)
    messages = [{"role": "developer", "content": "Be brief."}, *HELLO]
    for tools in (None, TOOLS):
        expected = theirs.apply_chat_template(messages, tools, tokenize=False)
        assert (
            ours.render(messages, ChatOptions(tool_set=ToolSet.of(tools, "auto"))).text == expected
        )


def test_a_processors_template_is_used_if_there_is_no_other(copy):
    edit_json(copy / "tokenizer_config.json", chat_template=None)
    write_json(copy / "chat_template.json", {"chat_template": "{{ messages[0].role }}"})
    assert encode_chat(load(copy), HELLO) == ids("user")


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        (None, "no chat template"),
        ("{% if %}", "failed"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_that_cannot_run_says_why(copy, template, problem):
    edit_json(copy / "tokenizer_config.json", chat_template=template)
    with pytest.raises(ForedraftError, match=problem):
        encode_chat(load(copy), HELLO)


@settings(max_examples=300)
@given(st.text(max_size=4), st.lists(st.integers(0, VOCABULARY + 2)) | st.text().map(ids))
def test_streamed_text_is_the_decoded_text(prompt, tokens):
    assert streamed(BYTE_LEVEL.decode, ids(prompt), tokens) == BYTE_LEVEL.decode(tokens)


# Stray bytes, unfinished characters, and tokens that begin and end inside a character.
FRAGMENTS = [
    b"",
    b"a",
    b"\x80",
    b"\xe2",
    b"\x82",
    b"\xf0\x9f",
    b"\x98\x80\xf0\x9f",
    b"\xef\xbf\xbd",
]


@settings(max_examples=200)
@given(st.lists(st.tuples(st.lists(st.integers(0, 7), max_size=3), st.integers(1, 50)), max_size=5))
def test_the_window_stays_short_in_any_run_of_tokens(runs):
    def decode(tokens):
        sizes.append(len(tokens))
        return b"".join(FRAGMENTS[token] for token in tokens).decode(errors="replace")

    tokens, sizes = [token for pattern, times in runs for token in pattern * times], []
    text = streamed(decode, [1], tokens)
    assert max(sizes) <= 33
    assert text == decode(tokens)


def test_special_tokens_are_not_decoded_again_and_lose_no_space():
    def decode(tokens):
        sizes.append(len(tokens))
        return words.decode(tokens)

    words, sizes = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁": 1})), []
    words.decoder = tokenizers.decoders.Metaspace()
    words.add_special_tokens(["</s>"])
    assert streamed(decode, [2], [1, 0, *[2] * 100, 0, *[2] * 100, 1, 0]) == " a a  a"
    assert max(sizes) <= 4


def test_spaces_survive_a_tokenizer_that_strips_the_first():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1, "c": 2}))
    words.decoder = tokenizers.decoders.Metaspace()
    assert streamed(words.decode, [0], [1, 2, 0, 0]) == " bc a a"


@settings(max_examples=300)
@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4)))
def test_text_is_passed_on_up_to_the_first_stop(pieces, stops):
    matcher, seen, shown = StopMatcher(stops), "", ""
    for piece in pieces:
        seen += piece
        shown += matcher.push(piece, may_stop=True)
        starts = [seen.index(stop) for stop in stops if stop in seen]
        assert bool(matcher.matched) == bool(starts)
        if starts:
            assert shown == seen[: min(starts)]
            return
    assert shown + matcher.flush() == seen


def test_a_character_that_the_prompt_leaves_unfinished_belongs_to_the_answer():
    tokens = ids("a€b")
    assert streamed(BYTE_LEVEL.decode, tokens[:2], tokens[2:]) == "€b"
    assert streamed(BYTE_LEVEL.decode, ids("a\ufffd"), ids("b")) == "b"


def test_an_unfinished_character_spoils_no_other_under_byte_fallback():
    bytewise = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"<0x{byte:02X}>": byte for byte in range(256)})
    )
    bytewise.decoder = tokenizers.decoders.ByteFallback()
    assert streamed(bytewise.decode, [65], list("😀😀".encode()[:6])) == "😀\ufffd\ufffd"
