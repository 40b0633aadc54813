"""The parts that translate text and probabilities between two tokenizers."""

import math

import msgspec
import numpy as np
import pytest
from support.checkpoints import edit_json, make_tokenizer, random_checkpoint
from support.engines import load_model

from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.source import open_source
from foredraft._core.noise import gumbel_noise
from foredraft._core.records import SampleRequest, Sampling, Segment, TopK
from foredraft._drafters.draft_model import DraftModel
from foredraft._drafters.prompt_tail import PromptTail
from foredraft._drafters.sources.base import SequenceInfo, SourceQuery, finish
from foredraft._drafters.sources.cross_tokenizer import CrossTokenizerSource, TokenizerPair
from foredraft._drafters.translation.forecast import Forecast
from foredraft._drafters.translation.guesses import FollowerTable
from foredraft._drafters.translation.ranking import NoiseWeight, Ranker
from foredraft._drafters.tree import Node
from foredraft._text.token_splitter import TokenSplitter
from foredraft._text.tokenizer import Tokenizer
from foredraft._text.tokenizer_description import TokenizerDescription

TARGET_CHAT = (
    "<s>On {{ strftime_now('%d %B') }}.{% if messages[0].role != 'system' %}Be long.{% endif %}"
    "{% for message in messages %}{% if message.role == 'system' %}{{ message.content }}{% else %}"
    "<s>{{ message.role }}:{{ message.content }}<end>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
DRAFT_CHAT = (
    "<s>{% for message in messages %}[{{ message.role }}]{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
DRAFT_TOKENIZER = make_tokenizer([("a", "b"), ("c", "d")])


def chat_model(folder, tokenizer, template, **settings):
    random_checkpoint(folder, vocab_size=tokenizer.get_vocab_size(), **settings)
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    return Tokenizer(open_source(str(folder)))


def source_for(folder, *, reasons=False, context=2048, draft_chat=DRAFT_CHAT, tail=None):
    """The target's tokenizer, and a source whose draft model has another."""
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<think>"] * reasons)
    target = chat_model(folder / "target", tokenizer, TARGET_CHAT)
    where = folder / "draft"
    draft = chat_model(where, DRAFT_TOKENIZER, draft_chat, max_position_embeddings=context)
    description = TokenizerDescription.of(target, target.size)
    sent = msgspec.msgpack.decode(msgspec.msgpack.encode(description), type=TokenizerDescription)
    pair = TokenizerPair.of(sent, draft, read_checkpoint(open_source(str(where))))
    return target, CrossTokenizerSource(DraftModel(load_model(where)), pair, tail=tail)


def read_by_draft(source, prompt, chunk):
    """The text that the draft model has read of a prompt that came in chunks of this size."""
    info = SequenceInfo(Sampling(vocabulary=300, prompt_length=len(prompt)))
    state = source.start(prompt[:chunk], info)
    for start in range(chunk, len(prompt), chunk):
        state.commit(prompt[start : start + chunk])
    [end] = state.nodes_for([()], 0)
    return DRAFT_TOKENIZER.decode(state.tree.tokens + [node.token for node in end.path()], False)


def messages(*roles):
    return [{"role": role, "content": f"abcd XYZ {at}"} for at, role in enumerate(roles)]


def test_the_noise_is_the_native_samplers(target):
    logits = load_model(target).run([Segment([0], 0, [5])])
    for seed, position in [(0, 1), (7, 300), (2**64 - 1, 2**20)]:
        sampling = Sampling(vocabulary=261, prompt_length=1, seed=seed, temperature=1)
        [top] = logits.top_k([SampleRequest(0, sampling, position)], 261)
        plain = logits.rows[0][top.tokens] - logits.rows[0][:261].max()
        assert np.allclose(top.scores - plain, gumbel_noise(seed, position, top.tokens), atol=1e-5)


@pytest.mark.parametrize("chunk", [1, 2, 7, 999])
def test_the_draft_model_reads_a_chat_in_its_own_format(tmp_path, chunk):
    target, source = source_for(tmp_path)
    prompt = target.template.render(messages("user", "assistant", "user"), None)
    assert read_by_draft(source, target.encode_rendered(prompt), chunk) == (
        "<s>[user]abcd XYZ 0</s>[assistant]abcd XYZ 1</s>[user]abcd XYZ 2</s>[assistant]"
    )
    prompt = target.template.render(messages("system", "user"), {"strftime_now": lambda _: "May"})
    assert read_by_draft(source, target.encode_rendered(prompt), chunk) == (
        "<s>[system]May.abcd XYZ 0</s>[user]abcd XYZ 1</s>[assistant]"
    )


@pytest.mark.parametrize("chunk", [1, 7, 999])
def test_a_long_chat_keeps_its_opening_and_its_tail(tmp_path, chunk):
    target, source = source_for(tmp_path, tail=PromptTail(150))
    chat = [{"role": "user", "content": "P" * 100 + "Q" * 100 + "R" * 200}]
    text = read_by_draft(source, target.encode_rendered(target.template.render(chat, None)), chunk)
    assert text.startswith("<s>[user]PPP")
    assert text.endswith("R" * 200 + "</s>[assistant]")
    assert text.count("P") + text.count("Q") == 50


def test_plain_text_and_a_draft_with_no_template_get_no_markers(tmp_path):
    target, source = source_for(tmp_path / "chat", reasons=True)
    assert read_by_draft(source, target.encode("O<think>XYZ<end>"), 1) == "<s>O<think>XYZ"
    target, source = source_for(tmp_path / "base", reasons=True, draft_chat=None)
    prompt = target.encode_rendered(target.template.render(messages("user"), None))
    assert read_by_draft(source, prompt, 5).endswith(".Be long.user:abcd XYZ 0assistant:")


@pytest.mark.parametrize(("context", "examples"), [(2048, 2), (1024, 0)])
def test_examples_of_reasoning_come_first_if_there_is_room(tmp_path, context, examples):
    target, source = source_for(tmp_path, reasons=True, context=context)
    prompt = target.encode_rendered(target.template.render(messages("user"), None))
    text = read_by_draft(source, prompt, 9)
    assert text.count("[assistant]<think>") == examples
    assert text.endswith("[user]abcd XYZ 0</s>[assistant]")


def test_it_rates_any_token_of_the_target_once_the_model_has_run(tmp_path):
    target, source = source_for(tmp_path)
    prompt, path = target.encode("abc"), tuple(target.encode_rendered("dXYZ"))
    state = source.start(prompt, SequenceInfo(Sampling(vocabulary=261, prompt_length=len(prompt))))
    assert state.needs_pass(path)
    assert state.next_tokens(path) is state.features_of(path, 9) is None
    finish(source.run({state: [path]}))
    chances = state.next_tokens(path)
    assert list(chances.values()) == sorted(chances.values(), reverse=True)
    assert len(chances) > 20
    assert 0.5 < sum(chances.values()) < 1 + 1e-9
    [best] = state.suggest(SourceQuery(path))
    assert best.features == state.features_of(path, best.token) > state.features_of(path, 0)
    assert not state.needs_pass(tuple(target.encode_rendered("e" * 2000)))


@pytest.mark.parametrize(
    "fields",
    [
        {"text": b"abc", "lengths": b"\1\1"},
        {"text": b"", "lengths": b""},
        {"text": b"", "lengths": bytes(2**20 + 1)},
        {"text": b"a", "lengths": b"\1", "turns": {"reply": [0] * 2000}},
    ],
)
def test_a_description_is_checked_when_it_is_decoded(fields):
    with pytest.raises(msgspec.ValidationError):
        msgspec.msgpack.decode(msgspec.msgpack.encode(fields), type=TokenizerDescription)


def test_the_splitter_follows_merges_and_whitespace():
    pieces = [b"", b" ", b"a", b"b", b"c", b"bc", b"ab", b"  ", b"   ", b" a"]

    def first(text, detached=b" "):
        token = TokenSplitter(pieces, detached).first_token(text)
        return None if token is None else pieces[token]

    assert [first(b"ab"), first(b"abc"), first(b"?"), first(b"")] == [b"ab", b"a", None, None]
    assert [first(b"   a"), first(b"   "), first(b"   a", b"")] == [b"  ", b"   ", b"   "]
    assert TokenSplitter(pieces).next_bytes(b" ") == b" a"


class Trees:
    """Forecasts from a draft model's tree whose probabilities a test writes."""

    def __init__(self, target, draft):
        self.target, self.draft = ([text.encode() for text in each] for each in (target, draft))
        splitters = TokenSplitter(self.target), TokenSplitter(self.draft)
        self.pair = TokenizerPair(*splitters, None, 0, None, None)
        self.root = Node(0, None, 0, 0)

    def node(self, *texts):
        return self.root.descendant(self.draft.index(text.encode()) for text in texts)

    def score(self, path, probabilities):
        node = self.node(*path)
        node.confidences = {self.draft.index(k.encode()): p for k, p in probabilities.items()}
        node.top_k = TopK(list(node.confidences), [], 0)

    def forecast(self, last, *spellings):
        ends = [self.node(*each) for each in spellings]
        return Forecast(self.pair, ends, self.target.index(last.encode()))

    def chances(self, forecast):
        return {self.target[t].decode(): round(p, 3) for t, p in forecast.probabilities.items()}


def test_a_target_token_gathers_the_draft_tokens_that_it_spans():
    trees = Trees([" ", "1", "2", "12", " a"], [" ", "1", "2", "a", "."])
    trees.score([], {"1": 0.4, "a": 0.5, "2": 0.1})
    before = trees.forecast(" ", [])
    assert trees.chances(before) == {"1": 0.8, "2": 0.2}  # With "a", " " would have been " a".
    assert not before.is_stale()
    trees.score(["1"], {"2": 0.75, ".": 0.25})
    assert before.is_stale()
    assert trees.chances(trees.forecast(" ", [])) == {"12": 0.6, "1": 0.2, "2": 0.2}


def test_a_draft_token_that_spans_target_tokens_needs_no_second_pass():
    trees = Trees(["", "Haw", "ian", "."], ["", "Hawian", "Haw", "."])
    trees.score([], {"Hawian": 0.45, ".": 0.5, "Haw": 0.05})
    assert trees.chances(trees.forecast("", [])) == {"Haw": 0.5, ".": 0.5}
    inside = trees.forecast("Haw", ["Haw"])
    assert (inside.needs_pass, trees.chances(inside)) == (False, {"ian": 0.9})
    assert trees.forecast(".", ["."]).needs_pass


def test_two_spellings_of_whitespace_both_count():
    trees = Trees(["", "\n\n", "1", "A"], ["", "\n", "\n\n", "1", "A"])
    trees.score([], {"\n": 0.6, "\n\n": 0.4})
    trees.score(["\n"], {"\n": 1})
    trees.score(["\n", "\n"], {"A": 1})
    trees.score(["\n\n"], {"1": 1})
    assert trees.chances(trees.forecast("\n\n", ["\n\n"], ["\n", "\n"])) == {"A": 0.6, "1": 0.4}


def test_a_pass_also_runs_what_the_model_last_chose_after_its_first_node():
    trees, table = Trees(["a"], ["", "a", "b", "c"]), FollowerTable()
    assert table.with_guesses([trees.node("a")], 8) == [trees.node("a")]
    trees.score(["a"], {"b": 0.6, "c": 0.4})
    again = trees.node("b", "a")
    assert table.with_guesses([again], 1) == [again, trees.node("b", "a", "b")]
    assert table.with_guesses([again], 0) == [again]


@pytest.mark.parametrize(
    ("settings", "path", "expected"),
    [
        ({}, (), [1, 2, 3]),
        ({"repetition_penalty": 1.2}, (), [3, 1, 2]),
        ({"presence_penalty": 1}, (), [1, 3, 2]),
        ({"frequency_penalty": 0.6}, (1, 1), [3, 2, 1]),
        ({"bias": ((1, -math.inf), (7, 50))}, (), [7, 2, 3]),
        ({"withheld": (1,), "withheld_until": 3}, (), [2, 3]),
        ({"withheld": (1,), "withheld_until": 3}, (4,), [1, 2, 3]),
    ],
)
def test_the_ranking_follows_penalties_and_bias(settings, path, expected):
    ranker = Ranker(Sampling(vocabulary=8, prompt_length=1, **settings), NoiseWeight())
    ranker.commit([1, 2])
    assert list(ranker.rank({1: 0.5, 2: 0.3, 3: 0.2}, path, None)) == expected
    assert ranker.rank({1: 0.5, 3: 0.2}, path, np.array([0b1000], np.uint8)) == {3: 1}


@pytest.mark.parametrize(
    ("settings", "noisy", "winners"),
    [
        ({}, True, {1, 2}),
        ({}, False, {1}),
        ({"top_k": 1}, True, {1}),
        ({"top_p": 0.5}, True, {1}),
        ({"min_p": 0.9}, True, {1}),
    ],
)
def test_the_noise_counts_only_where_sampling_leaves_a_choice(settings, noisy, winners):
    def winner(seed):
        sampling = Sampling(vocabulary=8, prompt_length=1, seed=seed, temperature=1, **settings)
        ranker = Ranker(sampling, NoiseWeight() if noisy else None)
        return next(iter(ranker.rank({1: 0.6, 2: 0.4}, (), None)))

    assert set(map(winner, range(30))) == winners


@pytest.mark.parametrize("share", [0, 1])
def test_it_learns_how_much_of_the_noise_decides_the_targets_choice(share):
    weight = NoiseWeight()
    ranker = Ranker(Sampling(vocabulary=8, prompt_length=1, temperature=1), weight)
    for position in range(400):
        ranker.rank({0: 0.6, 1: 0.4}, (), None)
        ranker.commit([np.argmax(np.log([0.6, 0.4]) + share * gumbel_noise(0, position, [0, 1]))])
    assert weight.value == pytest.approx(share, abs=0.15)
