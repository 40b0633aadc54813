"""A prediction, or the prompt, is followed through the answer's edits."""

from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft._core.alignment import CopyCounter
from foredraft._core.records import ROOT, DraftRequest, Prices, Sampling
from foredraft._drafters import state
from foredraft._drafters.local import LocalDrafter
from foredraft._drafters.sources.copies import PromptCopySource
from foredraft._drafters.state import SourceSet, TreeConfig

PRICES = Prices(1.0, [0.1] * 48, 1)
TEXT = Random(0).sample(range(1000), 200)
NEW = list(range(1000, 1030))
# Each edited text, and the most rounds that the edit may add.
EDITS = {
    "insertion": (TEXT[:90] + NEW[:3] + TEXT[90:], 4),
    "long insertion": (TEXT[:90] + NEW + TEXT[90:], 33),
    "deletion": (TEXT[:90] + TEXT[140:], 3),
    "replacement": (TEXT[:90] + NEW[:1] + TEXT[92:], 2),
    "move": (TEXT[100:] + TEXT[:100], 8),
    "preamble": (NEW[:3] + TEXT, 4),
}


def drafts_for(answer, prediction=(), prompt=(2000,), prices=PRICES):
    """The draft of each round, if the target gives this answer."""
    drafter = LocalDrafter(SourceSet(None, model_free=True), TreeConfig())
    sampling = Sampling(vocabulary=3000, prompt_length=len(prompt))
    for end in range(1, len(prompt), 64):
        drafter.propose([DraftRequest(0, prompt[:end], sampling, 0, prediction=prediction)], prices)
    drafts, length = [], 0
    while length < len(answer):
        request = DraftRequest(0, [*prompt, *answer[:length]], sampling, 48, prediction=prediction)
        drafts += drafter.propose([request], prices)
        paths = map(drafts[-1].path_to, range(ROOT, len(drafts[-1].tokens)))
        length += 1 + max(len(path) for path in paths if path == answer[length:][: len(path)])
    return drafts


def test_a_right_prediction_is_drafted_from_its_start_in_long_runs():
    drafts = drafts_for(TEXT, TEXT)
    assert drafts[0].tokens[:8] == tuple(TEXT[:8])
    assert max(len(draft.tokens) for draft in drafts) == 48
    assert len(drafts) <= 6


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_costs_few_rounds(edit):
    answer, rounds = EDITS[edit]
    assert len(drafts_for(answer, TEXT)) <= len(drafts_for(TEXT, TEXT)) + rounds


def test_a_useless_prediction_soon_takes_no_rows():
    drafts = drafts_for(list(range(1000, 1100)), TEXT)
    assert len(drafts) == 100
    assert not any(draft.tokens for draft in drafts[9:])


def test_a_quotation_resumes_at_its_own_place_among_lines_that_look_alike(monkeypatch):
    """After each edit, lookup finds the start of a later line, or nothing."""
    lines = [[*TEXT[20 * n : 20 * n + 12], 500, 501, 502, 503] for n in range(10)]
    prompt = [token for line in lines for token in line]
    answer = [NEW[at // 16] if at % 16 == 11 else token for at, token in enumerate(prompt)]
    resuming = drafts_for(answer, prompt=prompt)
    others = [each for each in state.MODEL_FREE_SOURCES if each is not PromptCopySource]
    monkeypatch.setattr(state, "MODEL_FREE_SOURCES", others)
    # Each edit takes a round, and then a second for the rest of its line.
    assert len(resuming) <= 2 * len(lines) + 4 < len(drafts_for(answer, prompt=prompt))


def copied(answer, text):
    counter = CopyCounter(text)
    for token in answer:
        counter.append(token)
    return counter.count


@pytest.mark.parametrize(
    ("edit", "count"), list(zip(EDITS, [200, 200, 150, 198, 200, 200], strict=True))
)
def test_the_copied_tokens_are_counted(edit, count):
    assert copied(EDITS[edit][0], TEXT) == count


def test_neither_a_second_copy_nor_scattered_tokens_count():
    assert copied(TEXT + TEXT, TEXT) == len(TEXT)
    assert copied(TEXT[::-1], TEXT) == 0


@given(st.text("abc", max_size=40).map(str.encode), st.text("abc", max_size=40).map(str.encode))
def test_no_token_is_counted_twice(answer, text):
    assert copied(answer, text) <= sum(min(answer.count(t), text.count(t)) for t in b"abc")
    assert copied(text, text) == len(text)
