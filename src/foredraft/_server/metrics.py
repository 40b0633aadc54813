"""The Prometheus metrics that /metrics reports."""

import math
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from foredraft._engine.sequence import SequenceState
from foredraft._runtime.service import Service
from foredraft._types.results import Stats

_SECONDS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200)
_COUNTS = {
    "rounds": "Forward passes of the target model after a sequence's first token.",
    "drafted": "Draft tokens that were verified.",
    "accepted": "Draft tokens that were accepted.",
    "rejections": "Rounds that ended by rejecting a draft token.",
    "outcome_hits": "SSD rounds whose outcome was in the speculation cache.",
    "outcome_misses": "SSD rounds whose outcome was not in the speculation cache.",
    "cached_prompt_tokens": "Prompt tokens that came from the prefix cache.",
}


class Metrics(Collector):
    """A sequence is counted when its request ends, whether or not it finished."""

    def __init__(self, service: Service) -> None:
        self.registry = CollectorRegistry()
        self._service = service
        self._totals = Stats()
        self._prompt_tokens = self._generated_tokens = 0
        self._requests = Counter(
            "foredraft_requests",
            "HTTP requests. Status 499 means that the client left before any reply.",
            ["route", "status"],
            registry=self.registry,
        )
        self._first_token = self._histogram("first_token", "Time from queueing to the first token.")
        self._later_token = self._histogram(
            "token", "A sequence's mean time per token after the first."
        )
        self._answer = self._histogram("answer", "Time from queueing to the last token.")
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def count_request(self, route: str, status: int) -> None:
        self._requests.labels(route, status).inc()

    def count_answer(self, sequence: SequenceState) -> None:
        stats, tokens = sequence.output.stats, len(sequence.output.tokens)
        if not stats.prefill_seconds:  # It was cancelled before its first token.
            return
        for name in _COUNTS:
            setattr(self._totals, name, getattr(self._totals, name) + getattr(stats, name))
        self._prompt_tokens += len(sequence.request.prompt)
        self._generated_tokens += tokens
        self._first_token.observe(stats.prefill_seconds)
        self._answer.observe(stats.prefill_seconds + stats.decode_seconds)
        if tokens > 1:
            self._later_token.observe(stats.decode_seconds / (tokens - 1))

    def collect(self) -> Iterator[Metric]:
        status, totals = self._service.status(), self._totals
        for name, description, count in (
            *((name, description, getattr(totals, name)) for name, description in _COUNTS.items()),
            ("prompt_tokens", "Prompt tokens, counted for each sequence.", self._prompt_tokens),
            ("generated_tokens", "Generated tokens.", self._generated_tokens),
            ("preemptions", "Times that a sequence was preempted.", status.preemptions),
            ("drafter_outages", "Outages of the drafter or its worker.", status.drafter.outages),
        ):
            yield CounterMetricFamily(f"foredraft_{name}", description, count)
        for name, description, value in (
            ("running", "Sequences that are running.", status.running),
            ("waiting", "Sequences that are waiting to run.", status.waiting),
            ("drafter_up", "0 during an outage of the drafter, else 1.", int(status.drafter.is_up)),
            ("cache_pages", "The KV cache's size in pages.", status.pages),
            ("cache_held_pages", "KV cache pages that running sequences hold.", status.held_pages),
            (
                "cache_idle_pages",
                "KV cache pages kept only as the prefix cache.",
                status.idle_pages,
            ),
            (
                "acceptance_rate",
                "The share of tested draft tokens accepted so far.",
                totals.acceptance_rate,
            ),
            ("hit_rate", "The hit rate of SSD's speculation cache so far.", totals.hit_rate),
        ):
            yield GaugeMetricFamily(
                f"foredraft_{name}", description, math.nan if value is None else value
            )

    def _histogram(self, name: str, description: str) -> Histogram:
        return Histogram(
            f"foredraft_{name}_seconds", description, buckets=_SECONDS, registry=self.registry
        )
