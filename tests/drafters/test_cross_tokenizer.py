"""A draft model with another tokenizer drafts through text."""

import json
import math
import random
import shutil
from unittest import mock

import pytest
from support.checkpoints import (
    EOS,
    MERGES,
    edit_json,
    ids,
    make_tokenizer,
    random_checkpoint,
    reciting_checkpoint,
)
from support.clock import simulated_timings
from support.engines import (
    assert_accepted_and_rejected,
    draft_model_of,
    drafted_tokens,
    drafter_of,
    engine_of,
    essence,
    holds_no_pages,
)

from foredraft import LLM, SamplingParams, Speculation
from foredraft._checkpoint.source import open_source
from foredraft._core.noise import gumbel_noise
from foredraft._drafters.translation import ranking
from foredraft._text.token_bytes import TokenBytes
from foredraft._text.tokenizer import Tokenizer

pytestmark = pytest.mark.usefixtures("simulated_clock")

OTHER = make_tokenizer([("a", "b"), ("c", "d")])
TARGET_CHAT = (
    "{% for message in messages %}<s>{{ message.role }}:{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
DRAFT_CHAT = (
    "<s>{% for message in messages %}[{{ message.role }}]{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def with_template(folder, tokenizer, template):
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    return folder


def noise(length):
    """Text that both tokenizers split into single bytes."""
    return "".join(random.Random(length).choices("efghijklmnop 0123456789", k=length))


def draft_batches(llm):
    """A list that gathers every batch that the draft model runs from now on."""
    model, batches = draft_model_of(llm).model, []
    run = model.run
    model.run = lambda batch: batches.append(batch) or run(batch)
    return batches


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """Its ids for single bytes are the target's, so it is often right."""
    folder = random_checkpoint(tmp_path_factory.mktemp("other"), noise=0.05)
    OTHER.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize("method", ["chain", "tree", "auto", Speculation("chain", draft_tokens=3)])
def test_the_text_is_unchanged_whatever_bytes_it_has(target, other, method):
    prompts = ["é😀 abcd", "XYZ" * 40, "<end>", "x" * 990]
    params = [
        SamplingParams(seed=1, max_tokens=80, ignore_eos=True, temperature=0.3 * at, logprobs=0)
        for at in range(4)
    ]
    with (
        LLM(target, speculation="off") as plain,
        LLM(target, draft=other, speculation=method) as llm,
    ):
        answers = llm.generate(prompts, params)
        assert list(map(essence, answers)) == list(map(essence, plain.generate(prompts, params)))
        assert holds_no_pages(draft_model_of(llm))
    assert_accepted_and_rejected(answers)


def test_suggestions_are_encoded_afresh_in_the_targets_tokens(tmp_path):
    text = ">1abXYZ2é3😀cd4567"
    target = reciting_checkpoint(tmp_path / "target", [*ids(text), EOS])
    draft = reciting_checkpoint(tmp_path / "draft", [*OTHER.encode(text).ids[1:], EOS])
    OTHER.save(str(draft / "tokenizer.json"))
    with LLM(target, draft=draft, speculation=Speculation("chain", draft_tokens=5)) as llm:
        [answer] = llm.generate(">")
    assert (answer.text, answer.stats.rejections, answer.stats.rounds) == (text[1:], 0, 3)


@pytest.mark.parametrize("length", [240, 300, 900])
def test_it_reads_the_whole_of_a_long_prompt(target, other, length):
    with LLM(target, draft=other, speculation=Speculation("chain", draft_tokens=4)) as llm:
        batches = draft_batches(llm)
        [answer] = llm.generate(noise(length), SamplingParams(max_tokens=100, ignore_eos=True))
    assert batches[-1][0].start > length
    assert answer.stats.tokens_per_round > 1.2


@pytest.mark.parametrize("cost", [0.2, 0.4, 0.6, 0.8])
def test_a_costly_draft_reads_the_whole_prompt(target, other, cost):
    with simulated_timings(draft_cost=cost), LLM(target, draft=other, speculation="chain") as llm:
        batches = draft_batches(llm)
        [answer] = llm.generate(noise(900), SamplingParams(max_tokens=5, ignore_eos=True))
    assert answer.stats.drafted
    assert batches[-1][0].start >= 900


def test_it_reads_a_last_chunk_that_is_longer_in_its_own_tokens(tmp_path, other):
    """The target has a token for "ef", so its chunk of 256 is 512 of the draft model's tokens."""
    target = random_checkpoint(tmp_path)
    make_tokenizer([("e", "f"), ("c", "d")]).save(str(target / "tokenizer.json"))
    with LLM(target, draft=other, speculation="chain") as llm:
        batches = draft_batches(llm)
        llm.generate("ef" * 250, SamplingParams(max_tokens=5, ignore_eos=True))
    assert batches[-1][0].start >= 500


def test_a_deep_draft_encodes_each_node_only_a_few_times(tmp_path):
    text = "0123456789ABCDEFGHIJKLMNOPQRSTUVWefghijkmnopqrstu"
    target = reciting_checkpoint(tmp_path / "target", [*ids(text), EOS])
    draft = shutil.copytree(target, tmp_path / "draft")
    OTHER.save(str(draft / "tokenizer.json"))
    spy = mock.patch.object(TokenBytes, "encode", autospec=True, side_effect=TokenBytes.encode)
    with (
        LLM(target, draft=draft, speculation=Speculation("chain", draft_tokens=48)) as llm,
        spy as encode,
    ):
        [answer] = llm.generate(text[0])
    assert answer.stats.accepted == 47
    assert 48 <= encode.call_count < 8 * 48


def test_lookup_does_not_take_the_rows_of_better_candidates(tmp_path):
    """The prompt repeats each character of the answer, with a wrong one after it."""
    text = "0123456789ABCDEFGHIJKLMNOPQRSTUVW"
    target = reciting_checkpoint(tmp_path / "target", [*ids(text), EOS])
    draft = shutil.copytree(target, tmp_path / "draft")
    OTHER.save(str(draft / "tokenizer.json"))
    speeds = {}
    for method in ("chain", "auto"):
        with LLM(target, draft=draft, speculation=Speculation(method, draft_tokens=4)) as llm:
            [answer] = llm.generate(text[::-1])
        assert answer.text == text[1:]
        speeds[method] = answer.stats.tokens_per_round
    assert speeds["auto"] == speeds["chain"] > 4


def test_preemption_changes_nothing(target, other):
    prompts = [noise(20 + index) for index in range(6)]
    params = SamplingParams(max_tokens=100, ignore_eos=True, logprobs=0)
    with (
        LLM(target, speculation="off") as plain,
        LLM(target, draft=other, kv_cache_tokens=256) as llm,
    ):
        answers = llm.generate(prompts, params)
        assert list(map(essence, answers)) == list(map(essence, plain.generate(prompts, params)))
        assert engine_of(llm).scheduler.preemptions > 0
    assert_accepted_and_rejected(answers)


def test_its_drafts_keep_to_a_grammar(target, other):
    with LLM(target, draft=other, speculation=Speculation("chain", draft_tokens=4)) as llm:
        drafted = drafted_tokens(llm)
        llm.generate("x", SamplingParams(regex="[A-Wa-z]{99}"))
        assert llm._service.tokenizer.decode(list(drafted)).isalpha()


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 3},
        {"top_p": 0.6, "min_p": 0.1},
        {"repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": 0.5},
        {"logit_bias": {70: 8, 71: -math.inf}, "min_tokens": 30},
        {"regex": "[a-z ]{40}"},
    ],
)
def test_sampling_settings_change_nothing(target, other, settings):
    params = SamplingParams(seed=3, temperature=0.8, max_tokens=40, logprobs=0, **settings)
    prompts = ["abcd", noise(30)]
    with LLM(target, speculation="off") as plain, LLM(target, draft=other) as llm:
        answers = llm.generate(prompts, params)
        assert list(map(essence, answers)) == list(map(essence, plain.generate(prompts, params)))
    assert_accepted_and_rejected(answers)


def test_the_shared_noise_makes_sampled_drafts_better(target, other):
    def acceptance():
        params = [
            SamplingParams(seed=seed, temperature=1, max_tokens=100, ignore_eos=True)
            for seed in range(4)
        ]
        with LLM(target, draft=other, speculation=Speculation("chain", draft_tokens=2)) as llm:
            return sum(each.stats.acceptance_rate for each in llm.generate(["x"] * 4, params)) / 4

    shared = acceptance()
    with mock.patch.object(ranking, "gumbel_noise", lambda s, at, x: gumbel_noise(s, at + 1, x)):
        assert shared > acceptance() + 0.2


def test_under_the_ratio_rule_its_drafts_are_point_masses(target, other):
    speculation = Speculation("chain", draft_tokens=3, acceptance="ratio")
    with LLM(target, draft=other, speculation=speculation) as llm:
        drafter, drafts = drafter_of(llm), []
        propose = drafter.propose
        drafter.propose = lambda *args: drafts.extend(made := propose(*args)) or made
        answers = llm.generate("x", SamplingParams(seed=0, temperature=1, max_tokens=60))
    assert not any(draft.proposals for draft in drafts)
    assert_accepted_and_rejected(answers)


def test_a_chat_is_unchanged_with_chunks_and_prefix_hits(tmp_path):
    target = with_template(random_checkpoint(tmp_path / "target"), make_tokenizer(), TARGET_CHAT)
    draft = with_template(random_checkpoint(tmp_path / "draft", noise=0.05), OTHER, DRAFT_CHAT)
    chat = [{"role": "user", "content": noise(300)}]
    params = SamplingParams(max_tokens=30, ignore_eos=True, logprobs=0)
    with LLM(target, speculation="off") as plain, LLM(target, draft=draft) as llm:
        [expected], batches = plain.chat(chat, params), draft_batches(llm)
        [first] = llm.chat(chat, params)
        read = [token for [segment] in batches for token in segment.tokens]
        batches.clear()
        [second] = llm.chat(chat, params)
    assert essence(first) == essence(second) == essence(expected)
    assert OTHER.decode(read, False).startswith(f"<s>[user]{noise(300)}</s>[assistant]")
    assert second.stats.cached_prompt_tokens > 256 < batches[0][0].start


def test_tokenizers_are_compared_by_what_their_ids_spell(target, other, copy):
    renamed = json.dumps(json.loads(make_tokenizer(MERGES).to_str())).replace("<end>", "<stop>")
    (copy / "tokenizer.json").write_text(renamed)
    same, own, different = (Tokenizer(open_source(str(each))) for each in (copy, target, other))
    assert same.fingerprint == own.fingerprint != different.fingerprint
    assert own.has_same_tokens(same)
    assert not own.has_same_tokens(different)
