"""The Prometheus metrics. Every label value comes from the config or from a fixed set."""

import time
from collections.abc import Callable, Iterable

import structlog
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from infermux import __version__
from infermux.observability.record import Record

# From a cached token to a cold model on a slow disk.
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 300, 600)
_TOKEN_SECONDS = (0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 2.5)
_ROUTE = ("model", "variant", "engine")

# Two labels and a value.
Readings = Callable[[], Iterable[tuple[str, str, int]]]
log = structlog.get_logger()


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.requests = self._counter("requests", "Requests that ended.", *_ROUTE, "api", "outcome")
        self.tokens = self._counter("tokens", "Prompt, cached and reply tokens.", *_ROUTE, "kind")
        self.running = self._gauge("requests_running", "Generations in an engine.", "model")
        self.waiting = self._gauge("requests_waiting", "Generations waiting for one.", "model")
        self._loaded = self._gauge("model_loaded", "Instances that are ready.", "model", "variant")
        self.duration = self._seconds("request_duration", "From arrival to the last byte.")
        self.queue_wait = self._seconds("queue_wait", "From arrival until an engine has it.")
        self.first_token = self._seconds("time_to_first_token", "From arrival to first content.")
        self.per_token = self._seconds(
            "time_per_output_token", "Mean gap between a reply's tokens.", _TOKEN_SECONDS
        )
        self.load_time = self._seconds("model_load", "Loading, without download or conversion.")
        self.unloads = self._counter("model_unloads", "Instances that ended.", *_ROUTE, "reason")
        self._fetches = self._counter("media_fetches", "Links to media.", "outcome")
        self._memory = self._gauge("device_memory_bytes", "A device's memory.", "device", "kind")
        self._watched: dict[Gauge, Readings] = {}
        self._gauge("build_info", "The running version.", "version").labels(__version__).set(1)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"infermux_{name}", meaning, labels, registry=self.registry)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"infermux_{name}", meaning, labels, registry=self.registry)

    def _seconds(self, name: str, meaning: str, buckets: Iterable[float] = _SECONDS) -> Histogram:
        return Histogram(
            f"infermux_{name}_seconds", meaning, _ROUTE, registry=self.registry, buckets=[*buckets]
        )

    def watch(self, *, memory: Readings, loaded: Readings) -> None:
        """Give the sources of the gauges that are read at each scrape."""
        self._watched = {self._memory: memory, self._loaded: loaded}

    def fetched(self, outcome: str) -> None:
        self._fetches.labels(outcome).inc()

    def render(self) -> bytes:
        for gauge, read in self._watched.items():
            gauge.clear()
            for first, second, value in read():
                gauge.labels(first, second).inc(value)
        return generate_latest(self.registry)

    def ended(self, record: Record) -> None:
        """Count a request, and write its log line."""
        now, usage = time.monotonic(), record.usage
        route = record.model, record.variant, record.engine
        self.requests.labels(*route, record.api, record.outcome).inc()
        for kind in usage.__struct_fields__:
            if count := getattr(usage, kind):
                self.tokens.labels(*route, kind).inc(count)
        if record.leased is not None:
            self.queue_wait.labels(*route).observe(record.leased - record.arrived)
            self.duration.labels(*route).observe(now - record.arrived)
        if record.first_token is not None:
            self.first_token.labels(*route).observe(record.first_token - record.arrived)
            if usage.completion > 1:
                gap = (now - record.first_token) / (usage.completion - 1)
                self.per_token.labels(*route).observe(gap)
        notes = {
            "key": record.caller.name,
            "cache_miss": record.cache_miss,
            "left_out": record.left_out,
        }
        log.info(
            "request",
            id=record.id,
            model=record.model,
            variant=record.variant,
            device=record.device,
            outcome=record.outcome,
            seconds=round(now - record.arrived, 3),
            prompt=usage.prompt,
            cached=usage.cached,
            completion=usage.completion,
            **{name: value for name, value in notes.items() if value},
        )
