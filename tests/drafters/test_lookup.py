from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft._core.records import DraftRequest, Prices, Sampling
from foredraft._drafters.local import LocalDrafter
from foredraft._drafters.sources import lookup as lookup_module
from foredraft._drafters.sources.lookup import IndexPool
from foredraft._drafters.sources.suffix_index import SuffixIndex
from foredraft._drafters.state import SourceSet, TreeConfig

SAMPLING = Sampling(vocabulary=256, prompt_length=1)
FIVE = Prices.fixed(5)
TEXTS = st.text("abc", max_size=40).map(str.encode)


def lookup():
    return LocalDrafter(SourceSet(None, model_free=True), TreeConfig())


def drafted(drafter, text, prices=FIVE):
    return bytes(drafter.propose([DraftRequest(0, list(text), SAMPLING, 30)], prices)[0].tokens)


@settings(max_examples=200)
@given(TEXTS, TEXTS)
def test_the_index_finds_the_longest_suffix_that_has_a_continuation(text, drafted):
    def check(match, whole, indexed):
        longest = max(n for n in range(len(whole)) if whole[len(whole) - n :] in indexed[:-1])
        assert match.length == longest
        if longest:
            continuations = [
                token for token in b"abc" if whole[-longest:] + bytes([token]) in indexed
            ]
            token, count = index.continuation(match)
            assert (token in continuations, count) == (True, len(continuations))

    index = SuffixIndex()
    for size, token in enumerate(text, 1):
        index.append(token)
        check(index.match, text[:size], text[:size])
    match = index.match
    for size, token in enumerate(drafted, 1):
        match = index.after(match, token)
        check(match, text + drafted[:size], text)


def test_of_equal_matches_the_latest_wins():
    assert drafted(lookup(), b"1a2 3a4 5a")[:1] == b"4"


def test_the_longest_match_beats_a_more_recent_one():
    assert drafted(lookup(), b"abc12345 bc678 abc") == b"12345"


def test_a_copy_that_runs_off_the_end_repeats():
    assert drafted(lookup(), b"xabab") == b"ababa"


def test_planned_drafts_grow_with_the_match():
    drafter, prices = lookup(), Prices(1.0, [0.3] * 30, 1)
    text = b"abcdefghijklmnopqrstuvwxyz0123456789"
    assert drafted(drafter, text, prices) == b""
    short, long = (drafted(drafter, text + b" " + text[:n], prices) for n in (2, 14))
    assert (text[2:].startswith(short), text[14:].startswith(long)) == (True, True)
    assert 0 < len(short) < len(long)
    drafter.release(0)
    assert drafted(drafter, b"xyx") == b"yxyxy"


@pytest.fixture
def appended(monkeypatch):
    """Every token that any index takes from now on."""
    tokens, append = [], SuffixIndex.append
    monkeypatch.setattr(
        SuffixIndex, "append", lambda *both: (tokens.append(both[1]), append(*both))
    )
    return tokens


def test_a_long_prompt_is_indexed_over_many_rounds(appended):
    drafter, text = lookup(), Random(0).randbytes(5000)
    assert drafted(drafter, text + text[100:140]) == text[140:145]
    assert len(appended) == 1024
    text += text[100:140] + text[4000:4040]
    for _ in range(4):
        draft = drafted(drafter, text)
    assert (draft, bytes(appended)) == (text[4040:4045], text)


def test_the_indexes_share_a_bound_and_leave_room_for_the_next(appended, monkeypatch):
    monkeypatch.setattr(lookup_module, "INDEX_POOL", pool := IndexPool(20_000))
    text = Random(0).randbytes(3000)
    drafters = [lookup() for _ in range(64)]  # As a worker has, one for each of its engines.
    for _ in range(3):
        drafts = [drafted(drafter, text + text[:8]) for drafter in drafters]
    assert 19_000 < len(appended) == pool.used <= 20_000
    assert drafts[0] == text[8:13]
    for drafter in drafters:
        drafter.release(0)
    assert pool.used == 0
    hog = lookup()
    for _ in range(30):
        drafted(hog, text * 10)
    assert pool.used == 10_000
    assert drafted(lookup(), b"xabab") == b"ababa"


@settings(max_examples=100)
@given(TEXTS.filter(len), st.integers(0, 60))
def test_a_full_index_suggests_what_follows_a_match_in_its_part(text, capacity):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lookup_module, "INDEX_POOL", IndexPool(capacity))
        draft = drafted(lookup(), text)
    indexed = text[: capacity // 2]
    longest = max(n for n in range(len(text)) if text[len(text) - n :] in indexed[:-1])
    assert bool(draft) == bool(longest)
    assert not draft or text[-longest:] + draft[:1] in indexed
