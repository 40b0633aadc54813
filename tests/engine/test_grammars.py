"""Schemas and regexes hold under every method, and change nothing between methods."""

import json
import random
import re

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher
from support.checkpoints import EOS, VOCABULARY, ids, random_checkpoint
from support.engines import (
    METHODS,
    assert_accepted_and_rejected,
    drafted_tokens,
    engine_of,
    essence,
    lockstep_llm,
    matcher_of,
    scripted_llm,
)
from support.schemas import EITHER, PERSON

from foredraft import LLM, ForedraftError, SamplingParams, Speculation
from foredraft._core.records import Draft, allows
from foredraft._text.grammar.matcher import GrammarMatcher
from foredraft._text.grammar.table import token_table
from foredraft._text.lark_rules import json_expression

pytestmark = pytest.mark.usefixtures("simulated_clock")

WORDS = r"([a-f]{3,9} ){6}\d/é"
REQUESTS = [
    SamplingParams(seed=seed, temperature=seed % 2, logprobs=1, **constraint)
    for seed in range(4)
    for constraint in (
        {"json_schema": PERSON},
        {"regex": WORDS, "top_k": 4, "frequency_penalty": 0.3},
        {"max_tokens": 30},
    )
]
REFERENCES = {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(9000)} | {"9000": {}}
PROMPTS = [f"{index} abc fed " * 5 for index in range(len(REQUESTS))]


@pytest.fixture(scope="module")
def plain(target):
    with LLM(target, speculation="off") as llm:
        yield llm


@pytest.fixture(scope="module")
def table(plain):
    return token_table(plain._service.tokenizer.serialized(), [EOS])


@pytest.fixture(scope="module")
def expected(plain):
    return [plain.generate(*pair)[0] for pair in zip(PROMPTS, REQUESTS, strict=True)]


def test_answers_fit(expected):
    for answer in expected[0::3]:
        jsonschema.validate(json.loads(answer.text), PERSON)
    for answer in expected[1::3]:
        assert re.fullmatch(WORDS, answer.text, re.ASCII)
        assert (answer.finish_reason, answer.token_ids[-1]) == ("stop", EOS)


@pytest.mark.parametrize("cache", [4096, 256])
@pytest.mark.parametrize("method", METHODS[1:])
def test_every_method_gives_the_same_answers_preempted_or_not(
    target, draft, expected, method, cache
):
    with lockstep_llm(target, draft=draft, speculation=method, kv_cache_tokens=cache) as llm:
        answers = llm.generate(PROMPTS, REQUESTS)
        assert (engine_of(llm).scheduler.preemptions > 0) == (cache == 256)
    assert list(map(essence, answers)) == list(map(essence, expected))
    assert_accepted_and_rejected(answers[0::3] + answers[1::3])


@pytest.mark.parametrize(
    "speculation",
    [*METHODS[1:], *(Speculation(m, acceptance="ratio") for m in ("lookup", "chain", "ssd"))],
)
def test_drafts_keep_to_the_grammar(target, draft, speculation):
    with lockstep_llm(target, draft=draft, speculation=speculation) as llm:
        drafted = drafted_tokens(llm)
        params = SamplingParams(regex="[abc]{60}", temperature=1, seed=0)
        [answer] = llm.generate("ax by cz", params)
    assert set() < drafted - {EOS} <= set(ids("abc"))
    assert re.fullmatch("[abc]{60}", answer.text)


def test_what_a_grammar_forces_is_drafted_with_no_model(target):
    with LLM(target, draft=None) as llm:
        [answer] = llm.generate("x", SamplingParams(regex="the only answer"))
    assert (answer.text, answer.stats.rounds) == ("the only answer", 1)


def test_drafts_that_break_the_grammar_leave_no_trace(target, expected):
    rng = random.Random(0)

    def wild(request):
        return Draft.chain(rng.choices([*ids('abc "'), EOS, VOCABULARY - 1], k=4))

    with scripted_llm(target, wild) as llm:
        answers = llm.generate(PROMPTS, REQUESTS)
    assert list(map(essence, answers)) == list(map(essence, expected))
    assert_accepted_and_rejected(answers)


def test_one_branch_of_a_draft_does_not_get_anothers_mask(plain):
    with matcher_of(plain, SamplingParams(json_schema=EITHER)) as matcher:
        matcher.commit(ids('{"'))
        after_a, after_b = (matcher.allowed(ids(f'{key}": 1')) for key in "ab")
    assert (allows(after_a, ids(",")[0]), allows(after_b, ids(",")[0])) == (True, False)


@given(st.integers(0, 2**32), st.sampled_from([PERSON, EITHER]))
def test_a_mask_depends_on_the_text_alone(plain, table, seed, schema):
    """The reference is a new llguidance matcher for each mask, which has seen no other path."""
    rng, text = random.Random(seed), []
    params = SamplingParams(json_schema=schema)
    source = LLMatcher.grammar_from_lark(f"start: {json_expression(schema, is_strict=True)}")

    def reference(tokens):
        fresh = LLMatcher(table, source, log_level=0)
        is_open = EOS not in tokens and fresh.consume_tokens(tokens)
        return fresh.compute_bitmask() if is_open else b"\0"

    with matcher_of(plain, params) as matcher:
        while True:
            for _ in range(3):
                path = []
                for _ in range(rng.randint(1, 6)):
                    mask = matcher.allowed(path)
                    assert mask.tobytes() == reference(text + path)
                    allowed = [token for token in range(VOCABULARY) if allows(mask, token)]
                    path.append(rng.choice(allowed or [9]))
            if EOS in path:
                return
            matcher.commit(path)
            text += path


def test_min_tokens_holds_until_the_grammar_has_nothing_left(plain):
    params = SamplingParams(regex="a{1,5}", min_tokens=20, logit_bias={EOS: 50})
    assert plain.generate("x", params)[0].text == "aaaaa"


def test_ids_beyond_the_tokenizers_are_masked(tmp_path):
    params = SamplingParams(regex="[a-z]{9}", logit_bias={VOCABULARY + 70: 100})
    with LLM(random_checkpoint(tmp_path, vocab_size=VOCABULARY + 90)) as llm:
        assert len(llm.generate("x", params)[0].token_ids) == 10


def test_a_schema_may_be_text_and_cannot_set_the_compilers_options(plain):
    schema = '{"const": [1, {"a": "é"}], "x-guidance": {"whitespace_flexible": true}}'
    assert plain.generate("x", SamplingParams(json_schema=schema))[0].text == '[1, {"a": "é"}]'


@pytest.mark.parametrize(
    ("params", "problem"),
    [
        ({"regex": "("}, "unclosed group"),
        ({"regex": "a\\"}, "backslash"),
        ({"regex": r"[^\s\S]"}, "no text fits"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"regex": "ab", "logit_bias": {ids("b")[0]: -float("inf")}}, "logit_bias bans"),
        ({"regex": "a", "json_schema": {}}, "not both"),
        ({"json_schema": "[1]"}, "not a JSON object"),
        ({"json_schema": {"const": {1, 2}}}, "not a JSON object"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"$ref": "#/$defs/lost"}}, "lost"),
        ({"json_schema": {"type": "integer", "multipleOf": 999983}}, "seconds to compile"),
        ({"json_schema": {"$ref": "#/$defs/0", "$defs": REFERENCES}}, "too complex"),
    ],
)
def test_a_constraint_that_cannot_be_kept_says_why(plain, params, problem):
    with pytest.raises(ForedraftError, match=problem):
        plain.generate("x", SamplingParams(**params))


@pytest.mark.parametrize("rule", ["shared-noise", "ratio"])
def test_a_dead_end_after_the_last_token_does_not_matter(target, rule):
    params = {"regex": "abcd", "logit_bias": {ids("d")[0]: -float("inf")}, "temperature": 1}
    with LLM(target, speculation=Speculation("lookup", acceptance=rule)) as llm:
        assert llm.generate("x", SamplingParams(**params, stop="c", logprobs=1))[0].text == "ab"
        texts = []
        with pytest.raises(ForedraftError, match="logit_bias bans"):
            texts.extend(piece.text for piece in llm.stream("x", SamplingParams(**params)))
        assert "".join(texts) == "abc"


@pytest.mark.parametrize("text", ["<end>", "a </s> b", "<s><s>é"])
def test_forced_text_that_spells_a_special_token_stays_text(plain, text):
    assert plain.generate("x", SamplingParams(json_schema={"const": text}))[0].text == f'"{text}"'


def test_the_drafter_and_the_verifier_compute_each_mask_once(target, draft, monkeypatch):
    def ask(matcher, connection, path):
        texts.append((matcher, *matcher._committed, *path))
        real_ask(matcher, connection, path)

    texts, real_ask = [], GrammarMatcher._ask
    monkeypatch.setattr(GrammarMatcher, "_ask", ask)
    speculation = Speculation("chain", draft_tokens=4)
    with LLM(target, draft=target, draft_quantize=None, speculation=speculation) as llm:
        [answer] = llm.generate("x", SamplingParams(regex="[a-z]{40}"))
    assert answer.stats.accepted > 30
    assert len(texts) == len(set(texts)) > 40
