"""The Prometheus metrics. Every label value comes from the config or from a fixed set."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.registry import Collector

from infermux import __version__
from infermux.core.devices import Device
from infermux.core.events import GenerationStats
from infermux.core.record import Caller, Record

# Histogram buckets, from a cached token to a cold model on a slow disk.
_SECONDS_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 300, 600)
_TOKEN_SECONDS_BUCKETS = (0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 2.5)
_ROUTE = ("model", "variant", "engine")
_SENSORS = {
    "utilization": ("ratio", "How busy a device is."),
    "temperature": ("celsius", "A device's temperature."),
    "power": ("watts", "What a device draws."),
}

# Gives a gauge's samples, each as its labels' values and then a number.
Readings = Callable[[], Iterable[tuple[Any, ...]]]


class _CallerSeries(Collector):
    def __init__(self, registry: CollectorRegistry, caller: Caller) -> None:
        self._registry, self._caller = registry, caller

    def collect(self) -> Iterable[Metric]:
        for family in self._registry.collect():
            family.samples = [sample for sample in family.samples if self._is_own(sample.labels)]
            yield family

    def _is_own(self, labels: dict[str, str]) -> bool:
        caller, model = self._caller, labels.get("model")
        is_own_key = labels.get("key", caller.name) == caller.name
        return is_own_key and (not model or caller.may_use(model))


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = self._counter("requests", "Requests that ended.", *_ROUTE, "api", "outcome")
        self.tokens = self._counter("tokens", "Prompt, cached and reply tokens.", *_ROUTE, "kind")
        self.running = self._gauge("requests_running", "Generations in an engine.", "model")
        self.waiting = self._gauge("requests_waiting", "Generations waiting for one.", "model")
        self._loaded = self._gauge("model_loaded", "Instances that are ready.", "model", "variant")
        self.duration = self._seconds("request_duration", "From arrival to the last byte.")
        self.queue_wait = self._seconds("queue_wait", "From arrival until an engine has it.")
        self.first_token = self._seconds("time_to_first_token", "From arrival to first content.")
        self.per_token = self._seconds(
            "time_per_output_token", "Mean gap between a reply's tokens.", _TOKEN_SECONDS_BUCKETS
        )
        self.load_time = self._seconds("model_load", "Loading, without download or conversion.")
        self.unloads = self._counter("model_unloads", "Instances that ended.", *_ROUTE, "reason")
        self.fallbacks = self._counter("fallbacks", "Failures that moved a request on.", *_ROUTE)
        self.preemptions = self._counter("preemptions", "Requests that began again.", "model")
        self.loops = self._counter(
            "loops", "Replies that fell into repetition.", *_ROUTE, "outcome"
        )
        self.web_searches = self._counter("web_searches", "Searches that were run.", "outcome")
        self.restarts = self._counter("engine_restarts", "Loads after a death.", *_ROUTE)
        self.reloads = self._counter("config_reloads", "Readings of the config.", "outcome")
        self._restores = self._counter("cache_restores", "Saved state used.", *_ROUTE, "source")
        self._drafts = self._counter(
            "draft_tokens", "Tokens drafted by speculative decoding.", *_ROUTE, "outcome"
        )
        self._prefilled_ahead = self._counter(
            "prefilled_ahead_tokens", "Prompt tokens that were prefilled while idle.", *_ROUTE
        )
        self._key_requests = self._counter("key_requests", "Requests by key.", "key", "outcome")
        self._key_tokens = self._counter("key_tokens", "Tokens by key.", "key", "kind")
        self._cost = self._counter("cost", "What tokens cost.", "key", "model", "variant")
        self._allowances = self._gauge("allowance_left", "What a key has left.", "key", "kind")
        self._fetches = self._counter("media_fetches", "Links to media.", "outcome")
        self._memory = self._gauge("device_memory_bytes", "A device's memory.", "device", "kind")
        self._peers = self._gauge("peer_up", "1 if a gateway's devices can be borrowed.", "peer")
        self.peer_bytes = self._counter("peer_bytes", "Traffic of loans.", "peer", "kind")
        self._sensors = {
            name: self._gauge(f"device_{name}_{unit}", meaning, "device")
            for name, (unit, meaning) in _SENSORS.items()
        }
        self._watched: dict[Gauge, Readings] = {}
        self._devices: Callable[[], Iterable[Device]] = tuple
        self._gauge("build_info", "The running version.", "version").labels(__version__).set(1)
        for outcome in ("ok", "failed"):
            self.reloads.labels(outcome)
        # `metric.labels(...)`, cached: the lookup costs more than counting does.
        self.series: Callable[..., Any] = functools.cache(lambda metric, *of: metric.labels(*of))

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"infermux_{name}", meaning, labels, registry=self.registry)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"infermux_{name}", meaning, labels, registry=self.registry)

    def _seconds(
        self, name: str, meaning: str, buckets: Iterable[float] = _SECONDS_BUCKETS
    ) -> Histogram:
        return Histogram(
            f"infermux_{name}_seconds", meaning, _ROUTE, registry=self.registry, buckets=[*buckets]
        )

    def watch(
        self,
        *,
        memory: Readings,
        loaded: Readings,
        peers: Readings,
        allowances: Readings,
        devices: Callable[[], Iterable[Device]],
    ) -> None:
        """Set the callbacks of the gauges that are read at each scrape."""
        self._watched = {self._memory: memory, self._loaded: loaded, self._allowances: allowances}
        self._watched[self._peers] = peers
        self._devices = devices

    def fetched(self, outcome: str) -> None:
        self._fetches.labels(outcome).inc()

    def generated(self, record: Record, stats: GenerationStats) -> None:
        route = record.model, record.variant, record.engine
        if stats.restored:
            self.series(self._restores, *route, stats.restored).inc()
        if stats.prefilled_ahead:
            self.series(self._prefilled_ahead, *route).inc(stats.prefilled_ahead)
        if stats.drafted:
            self.series(self._drafts, *route, "accepted").inc(stats.accepted)
            self.series(self._drafts, *route, "rejected").inc(stats.drafted - stats.accepted)

    def render(self, caller: Caller) -> bytes:
        """Render the metrics. A restricted key sees only its own series, and its models'."""
        for gauge, read in self._watched.items():
            gauge.clear()
            for *labels, value in read():
                gauge.labels(*labels).inc(value)
        for name, gauge in self._sensors.items():
            gauge.clear()
            for device in self._devices():
                if (reading := getattr(device, name)) is not None:
                    gauge.labels(device.id).set(reading)
        sees_all = caller.is_admin or caller.reads_all_metrics
        return generate_latest(self.registry if sees_all else _CallerSeries(self.registry, caller))

    def ended(self, record: Record, now: float) -> None:
        usage, key, series = record.total_usage, record.caller.name, self.series
        route = record.model, record.variant, record.engine
        series(self.requests, *route, record.api, record.outcome).inc()
        if key:
            series(self._key_requests, key, record.outcome).inc()
        for kind in usage.__struct_fields__:
            if count := getattr(usage, kind):
                series(self.tokens, *route, kind).inc(count)
                if key:
                    series(self._key_tokens, key, kind).inc(count)
        if record.cost:
            series(self._cost, key, record.model, record.variant).inc(record.cost)
        # A request that was abandoned in the queue counts too, since its wait was the worst.
        if record.leased is not None or (record.model and record.outcome == "cancelled"):
            series(self.queue_wait, *route).observe((record.leased or now) - record.arrived)
            series(self.duration, *route).observe(now - record.arrived)
        if record.first_token is not None:
            series(self.first_token, *route).observe(record.first_token - record.arrived)
            if (tokens := usage.completion / record.choices) > 1:
                gap = (now - record.first_token) / (tokens - 1)
                series(self.per_token, *route).observe(gap)
