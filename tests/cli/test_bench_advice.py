"""Which method the report recommends, on made-up results."""

import pytest
from support.bench import answer, method, summary

from foredraft._bench.advice import advise, losing_levels, losing_prefill
from foredraft._bench.concurrency import LoadLevel, LoadResult
from foredraft._bench.prefill import PrefillTimes

PLAIN = summary("off", answer(101, first=2, rest=10))


def rival(name, tokens=101, *, first, rest):
    return summary(name, answer(tokens, first=first, rest=rest), baseline=PLAIN)


def advice_among(*rivals):
    summaries = [PLAIN, *rivals]
    return advise(summaries, {each.name: method() for each in summaries})


@pytest.mark.parametrize(("first", "expected"), [(6, "tree"), (8, "off")])
def test_faster_decoding_wins_only_if_it_makes_up_for_a_later_first_token(first, expected):
    tree = rival("tree", first=first, rest=5)
    assert tree.speed_up == 2
    assert advice_among(tree).best.name == expected


def test_an_earlier_first_token_can_make_up_for_slower_decoding():
    assert advice_among(rival("int4", first=0.5, rest=11)).best.name == "int4"


def test_a_method_does_not_win_by_stopping_early():
    short = rival("int4", 11, first=2, rest=2)
    assert short.answer_seconds < PLAIN.answer_seconds
    assert advice_among(short).best is PLAIN


def test_a_method_does_not_lose_by_writing_more():
    long = rival("int4", 401, first=2, rest=20)
    assert long.answer_seconds > PLAIN.answer_seconds
    assert advice_among(long).best.answer_speed_up == 12 / 7


def test_a_method_whose_answers_have_no_speed_is_not_a_candidate():
    advice = advice_among(rival("int4", 1, first=0.1, rest=0))
    assert (advice.best, advice.candidates) == (PLAIN, 1)


@pytest.mark.parametrize(("rest", "expected"), [(7.8, "auto"), (7.6, "chain")])
def test_the_default_is_recommended_unless_another_is_clearly_faster(rest, expected):
    advice = advice_among(rival("chain", first=2, rest=rest), rival("auto", first=2, rest=8))
    assert (advice.best.name, advice.fastest.name) == (expected, "chain")


def test_neither_a_peer_nor_a_method_with_its_own_temperature_is_recommended():
    hot, peer = rival("hot", first=1, rest=1), rival("peer", first=1, rest=2)
    advice = advise([PLAIN, hot, peer], {"off": method(), "hot": method(temperature=1)})
    assert (advice.best, advice.faster_peer) == (PLAIN, peer)
    assert advise([PLAIN, rival("peer", first=2, rest=11)], {"off": method()}).faster_peer is None
    assert advise([PLAIN, peer], {"off": method(temperature=1)}) is None


def test_the_prompts_that_were_won_are_counted():
    plain = summary("off", *[answer(11, first=1, rest=4)] * 3)
    answers = [answer(11, first=1, rest=rest) for rest in (1, 2, 5)]
    summaries = [plain, summary("auto", *answers, baseline=plain)]
    assert advise(summaries, {"off": method(), "auto": method()}).prompts_won == 2


def test_the_shortest_prompt_whose_prefill_outweighs_the_gain_is_found():
    auto = rival("auto", first=3, rest=5)
    times = [PrefillTimes(n, {"off": n / 100, "auto": n / 50}) for n in (64, 256, 1024, 4096)]
    assert losing_prefill(auto, PLAIN, times).length == 1024
    assert losing_prefill(auto, PLAIN, times[:2]) is None


def test_the_numbers_of_requests_at_which_the_baseline_is_clearly_faster_are_found():
    levels = [
        LoadLevel(requests, {"off": LoadResult(100, 1, 2), "auto": LoadResult(speed, 1, 2)})
        for requests, speed in {1: 90, 2: 150, 4: 99, 8: 90}.items()
    ]
    assert losing_levels(rival("auto", first=2, rest=5), PLAIN, levels) == [8]
