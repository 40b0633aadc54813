from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft._core.records import Context, Sampling
from foredraft._drafters.lookup import LookupDrafter, SuffixIndex

SAMPLING = Sampling(vocabulary=256, prompt_length=1)


def drafted(drafter, text, budget=5):
    return bytes(drafter.propose([Context(0, list(text), SAMPLING, budget)])[0].tokens)


@settings(max_examples=200)
@given(st.text("abc", max_size=40).map(str.encode))
def test_the_index_finds_the_longest_repeated_suffix_after_every_token(text):
    index = SuffixIndex()
    for size, token in enumerate(text, 1):
        index.append(token)
        longest = max(n for n in range(size) if text[size - n : size] in text[: size - 1])
        length, end = index.match
        assert length == longest
        if length:
            assert end < size
            assert text[end - length : end] == text[size - length : size]


def test_the_longest_match_beats_a_more_recent_one():
    assert drafted(LookupDrafter(fixed_length=True), b"abc12345 bc678 abc") == b"12345"


def test_a_copy_that_runs_off_the_end_repeats():
    assert drafted(LookupDrafter(fixed_length=True), b"xabab") == b"ababa"


def test_drafts_follow_the_output_and_grow_with_the_match():
    drafter = LookupDrafter(fixed_length=False)
    assert drafted(drafter, b"abcdefgh") == b""
    assert drafted(drafter, b"abcdefgh a") == b"bc"
    assert drafted(drafter, b"abcdefgh abc") == b"defg"
    drafter.release(0)
    assert drafted(drafter, b"xyx") == b"yx"
