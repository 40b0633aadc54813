"""What the log and the metrics say of a worker that fails."""

import pytest
from prometheus_client import generate_latest
from support.engines import drafter_of, engine_of, eventually, lockstep_llm

from foredraft import LLM, SamplingParams, Speculation
from foredraft._drafters.ssd import wire
from foredraft._drafters.ssd.connection import Timeouts
from foredraft._runtime import ssd as runtime_ssd
from foredraft._server.metrics import Metrics

WAITING = Speculation("ssd", draft_tokens=3, backup="draft")
PARAMS = SamplingParams(max_tokens=20, ignore_eos=True)


def reported(llm):
    """The gauge and the counter."""
    lines = generate_latest(Metrics(llm._service).registry).decode().splitlines()
    values = dict(line.split() for line in lines if line.startswith("foredraft_drafter"))
    return float(values["foredraft_drafter_up"]), float(values["foredraft_drafter_outages_total"])


def test_each_death_of_a_worker_is_warned_of_and_counted(target, draft, caplog, monkeypatch):
    monkeypatch.setattr(runtime_ssd, "LOCAL_TIMEOUTS", Timeouts(60, reply=60, silence=60))
    with LLM(target, draft=draft, speculation=WAITING, threads=1) as llm:
        assert reported(llm) == (1, 0)
        for deaths in (1, 2, 3):
            worker = drafter_of(llm).connection.link.process
            worker.kill()
            worker.wait()
            llm.generate("hello", SamplingParams(max_tokens=1))
            assert reported(llm) == (0, deaths)
            eventually(lambda: llm.generate("hello", PARAMS)[0].stats.outcome_hits)
            assert (reported(llm), len(caplog.messages)) == ((1, deaths), deaths)


def test_a_worker_that_is_often_late_is_one_outage(target, draft, caplog, monkeypatch):
    replies = []

    def lose_every_third_reply(message):
        if isinstance(message, wire.Drafts):
            replies.append(message)
            if len(replies) % 3 == 0:
                return []
        return [message]

    monkeypatch.setattr(runtime_ssd, "LOCAL_TIMEOUTS", Timeouts(60, reply=0.001, last_retry=0))
    link = {"tamper": lose_every_third_reply, "passes": 0}
    with lockstep_llm(target, draft=draft, speculation=WAITING, link=link) as llm:
        llm.generate("hello", SamplingParams(max_tokens=100, ignore_eos=True))
        assert len(replies) > 15
        assert (reported(llm), len(caplog.messages)) == ((0, 1), 1)


@pytest.mark.parametrize("failed_pass", [None, 3])
def test_a_round_that_is_retried_counts_once(target, draft, failed_pass):
    with lockstep_llm(target, draft=draft, speculation=WAITING) as llm:
        model, drafter, passes, rounds = engine_of(llm).model, drafter_of(llm), [], set()
        run, propose = model.run, drafter.propose

        def note_rounds(requests, prices):
            rounds.update((each.sequence_id, len(each.tokens)) for each in requests if each.budget)
            return propose(requests, prices)

        model.run = lambda batch: (
            passes.append(0) or (1 / 0 if len(passes) == failed_pass else run(batch))
        )
        drafter.propose = note_rounds
        stats = [each.stats for each in llm.generate(["one", "another"], PARAMS)]
    assert sum(each.outcome_hits + each.outcome_misses for each in stats) == len(rounds)
