"""What `/metrics` reports. No label takes its value from a request, so the number of series is bounded."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import jax
import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from static_dist._base import PromptCounters
from static_dist._rules import CacheCounters

_PREFIX = "static_dist_"
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_BATCH_SIZES = tuple(2**power for power in range(11))
_STAGES = ("check", "queue", "search", "collect", "total")
_COMPILATION_EVENT = "/jax/core/compile/backend_compile_duration"  # a hit in the cache on disk raises it too


class Metrics:
    def __init__(self) -> None:
        self._registry = prometheus.CollectorRegistry()
        self._thread = threading.local()
        prometheus.ProcessCollector(registry=self._registry)
        self.requests = self._counter("requests", "Requests for results, by HTTP status.", "status")
        self.short_answers = self._counter("short_answers", "Answers with fewer results than were asked for.")
        self.index_updates = self._counter("index_updates", "Attempts to take up a changed index.", "outcome")
        self._compilations = self._counter("compilations", "Programs compiled since the start-up.", "cause")
        for outcome in ("applied", "compiled", "refused"):
            self.index_updates.labels(outcome)
        for cause in ("request", "index", "start"):
            self._compilations.labels(cause)
        seconds = prometheus.Histogram(
            f"{_PREFIX}stage_seconds",
            "The time of an answered request in each stage.",
            ["stage"],
            buckets=_SECONDS,
            registry=self._registry,
        )
        self.seconds = {stage: seconds.labels(stage) for stage in _STAGES}
        self.batch_size = prometheus.Histogram(
            f"{_PREFIX}batch_size", "Requests in a batch.", buckets=_BATCH_SIZES, registry=self._registry
        )
        self.ready = self._gauge("ready", "1 if /readyz says yes.")
        self.queue_depth = self._gauge("queue_depth", "Checked requests that wait for a batch.")
        self.in_flight = self._gauge("requests_in_flight", "Accepted requests that have no answer yet.")
        self.programs_pending = self._gauge(
            "programs_pending", "Programs yet to be compiled in the background."
        )
        self.index_stale = self._gauge("index_stale", "1 while the index in the folder cannot be taken up.")
        self.model_stale = self._gauge("model_stale", "1 if the last SIGHUP was refused.")
        self.model = prometheus.Info(f"{_PREFIX}model", "The model that is served.", registry=self._registry)
        self.index_items = self._gauge("index_items", "Items in the index that is served.")
        self.withheld_items = self._gauge("withheld_items", "Those of them that the model cannot spell.")
        self.index = prometheus.Info(
            f"{_PREFIX}index", "The version that is served.", registry=self._registry
        )

    def text(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def report_rule_cache(self, counters: Callable[[], CacheCounters | None]) -> None:
        self._registry.register(_RuleCacheCollector(counters))

    def report_prompt_cache(self, counters: Callable[[], PromptCounters | None]) -> None:
        self._registry.register(_PromptCacheCollector(counters))

    def count_compilations(self) -> None:
        """From now on. They count as caused by a request, unless made within `compiling_for`."""

        def count(event: str, duration_secs: float, **_: str | int) -> None:
            if event == _COMPILATION_EVENT:
                self._compilations.labels(getattr(self._thread, "cause", "request")).inc()

        jax.monitoring.register_event_duration_secs_listener(count)

    @contextlib.contextmanager
    def compiling_for(self, cause: str) -> Iterator[None]:
        self._thread.cause = cause
        try:
            yield
        finally:
            del self._thread.cause

    def _counter(self, name: str, text: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(_PREFIX + name, text, labels, registry=self._registry)

    def _gauge(self, name: str, text: str) -> prometheus.Gauge:
        return prometheus.Gauge(_PREFIX + name, text, registry=self._registry)


class _PromptCacheCollector(Collector):
    def __init__(self, counters: Callable[[], PromptCounters | None]):
        self._counters = counters

    def collect(self) -> Iterator[Metric]:
        counters = self._counters() or PromptCounters()  # a model of the user's own has none
        name = f"{_PREFIX}prompt_cache"
        yield CounterMetricFamily(f"{name}_hits", "Prompt tokens whose keys were found.", counters.hits)
        yield CounterMetricFamily(f"{name}_misses", "Prompt tokens that the model read.", counters.misses)
        yield GaugeMetricFamily(
            f"{name}_bytes", "Of the pages in use, on the fullest device.", counters.bytes
        )


class _RuleCacheCollector(Collector):
    def __init__(self, counters: Callable[[], CacheCounters | None]):
        self._counters = counters

    def collect(self) -> Iterator[Metric]:
        counters = self._counters() or CacheCounters(
            hits=0, misses=0, bytes=0, entries=0, budget=0
        )  # a grammar's
        name = f"{_PREFIX}rule_cache"
        yield CounterMetricFamily(f"{name}_hits", "Filters and boosts found in the cache.", counters.hits)
        yield CounterMetricFamily(f"{name}_misses", "Filters and boosts evaluated.", counters.misses)
        yield GaugeMetricFamily(f"{name}_bytes", "The host memory of that cache.", counters.bytes)
