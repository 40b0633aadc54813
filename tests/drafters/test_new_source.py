"""The source that docs/contributing.md shows works as written, once it is in the table."""

import re
from pathlib import Path
from unittest import mock

import pytest
from support.checkpoints import EOS, ids, reciting_checkpoint
from support.engines import lockstep_llm

from foredraft import SamplingParams, Speculation
from foredraft._drafters import state

PAGE = Path(__file__).parents[2] / "docs" / "contributing.md"
SCRIPT = [*ids("ABCDEFGHIJKLMNOPQRSTUVW"), EOS]  # Consecutive ids, with nothing to look up.


@pytest.fixture(scope="module")
def sources():
    section = PAGE.read_text().partition("## Adding a source of draft tokens")[2]
    names = {}
    exec(re.search(r"```python\n(.*?)```", section, re.S)[1], names)
    return [*state.MODEL_FREE_SOURCES, names["NextIdSource"]]


@pytest.mark.parametrize("rule", ["shared-noise", "ratio"])
def test_it_drafts_beside_lookup(tmp_path, sources, rule):
    """The prompt makes lookup suggest a wrong token wherever the new source has the right one."""
    reciter, prompt = reciting_checkpoint(tmp_path, SCRIPT), SCRIPT[-2::-1]

    def generate():
        speculation = Speculation("lookup", draft_tokens=8, acceptance=rule)
        with lockstep_llm(reciter, speculation=speculation) as llm:
            [answer] = llm.generate([prompt], SamplingParams(temperature=0.1, seed=0))
        assert answer.token_ids == SCRIPT[1:]
        return answer.stats.accepted

    assert generate() == 0
    with mock.patch.object(state, "MODEL_FREE_SOURCES", sources):
        assert generate() > 10


@pytest.mark.usefixtures("simulated_clock")
@pytest.mark.parametrize("draft_threads", [None, 1], ids=["tree", "ssd"])
def test_it_drafts_beside_a_model(tmp_path, draft, sources, draft_threads, monkeypatch):
    # SSD's backup could otherwise recycle a right token from the row of a rejected one.
    monkeypatch.setattr(state.RecyclingSource, "observe", lambda *arguments: None)
    reciter = reciting_checkpoint(tmp_path, SCRIPT)

    def accepted_without_the_model():
        with lockstep_llm(reciter, draft=draft, draft_threads=draft_threads) as llm:
            pieces = list(llm.stream(SCRIPT[:1]))
        assert pieces[-1].completion.token_ids == SCRIPT[1:]
        return sum(origin == "lookup" for piece in pieces for _, origin in piece.spans)

    assert accepted_without_the_model() == 0
    with mock.patch.object(state, "MODEL_FREE_SOURCES", sources):
        assert accepted_without_the_model() > len(SCRIPT) // 3
