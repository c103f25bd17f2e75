"""What an operator sees: Prometheus metrics, and a line of the log for each request. Neither has a client's text."""

import logging
import time
from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from akvjax.serving.stats import TOKEN_KINDS, Eviction
from akvjax.serving.traffic import Traffic, Visit

logger = logging.getLogger("akvjax.requests")

_SECONDS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 2, 5)]
_POLLED = "/health", "/metrics"


class Monitor:
    """Each has its own registry, so that a process can hold several servers."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic, self.registry = traffic, CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"akvjax_{name}_seconds", meaning, buckets=_SECONDS, registry=self.registry)

        self._requests = Counter("akvjax_requests", "HTTP requests", ["route", "status"], registry=self.registry)
        self._first = seconds("time_to_first_token", "From a request's arrival to its first token")
        self._each = seconds("time_per_output_token", "A request's mean time from one token to the next")
        self._whole = seconds("request", "From a request's arrival to the end of its answer")

    def record(self, visit: Visit, route: str) -> None:
        """`route` is one of the server's own, since a path is a client's text."""
        self._requests.labels(route, visit.status).inc()
        seconds, line = time.monotonic() - visit.began, dict[str, object](status=visit.status)
        if visit.tenant:
            line["key"] = visit.tenant
        if exchange := visit.exchange:
            line["id"] = exchange.id
            if visit.status == 200:
                usage = exchange.usage()
                line |= usage.pop("prompt_tokens_details") | usage
                self._whole.observe(seconds)
            if made := exchange.progress:
                self._first.observe(made.first_at - visit.began)
                line["first_token_seconds"] = f"{made.first_at - visit.began:.3f}"
                if made.steps:
                    self._each.observe((made.last_at - made.first_at) / made.steps)
        level = logging.DEBUG if route in _POLLED else logging.INFO
        logger.log(level, "%s %s seconds=%.3f", route, " ".join(f"{k}={v}" for k, v in line.items()), seconds)

    def collect(self) -> Iterator[Metric]:
        """The engine's figures, which Prometheus asks for at each scrape."""
        if not (service := self._traffic.service):
            return
        stats = service.engine.stats
        totals = stats.totals
        yield GaugeMetricFamily("akvjax_running_requests", "Choices that steps are computing", stats.running)
        yield GaugeMetricFamily("akvjax_waiting_requests", "Choices in the queue", stats.waiting)
        pool = GaugeMetricFamily("akvjax_pool_slots", "Slots of the KV pool", labels=["state"])
        yield _filled(pool, {"pinned": stats.pinned_tokens, "idle": stats.idle_tokens, "free": stats.free_tokens})
        tokens = CounterMetricFamily("akvjax_tokens", "Tokens, by what became of them", labels=["kind"])
        yield _filled(tokens, {kind: totals.tokens[kind] for kind in TOKEN_KINDS})
        evicted = CounterMetricFamily("akvjax_evicted_pages", "Pages given to a new writer", labels=["kind"])
        yield _filled(evicted, {kind: totals.evicted_pages[kind] for kind in get_args(Eviction)})
        yield CounterMetricFamily("akvjax_restores", "Prefills that computed lost entries again", totals.restores)
        yield CounterMetricFamily("akvjax_preemptions", "Requests sent back for lack of pages", totals.preemptions)
        yield CounterMetricFamily("akvjax_failed_steps", "Steps that raised an error", totals.failed_steps)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: dict[str, int]) -> Metric:
    for label, value in values.items():
        family.add_metric([label], value)
    return family
