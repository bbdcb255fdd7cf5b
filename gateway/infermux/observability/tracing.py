"""Exporting each request as a trace, by OpenTelemetry's conventions for generative AI.

A trace holds no text of a prompt or a reply. This module needs the `tracing` extra.
"""

import time
from collections.abc import Iterator
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from infermux import __version__
from infermux.config.schema import Tracing
from infermux.core.record import Phase, Record

_EXPORT_SECONDS = 5
_RECORD_ATTRIBUTES = ("api", "variant", "device", "priority", "outcome")
_PROPAGATOR = TraceContextTextMapPropagator()


class Tracer:
    def __init__(self, settings: Tracing) -> None:
        self.settings, url = settings, settings.endpoint.rstrip("/")
        url += "" if urlsplit(url).path.endswith("/traces") else "/v1/traces"
        ours = Resource.create({"service.name": "infermux", "service.version": __version__})
        resource = ours.merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        exporter = OTLPSpanExporter(url, headers=settings.headers, timeout=_EXPORT_SECONDS)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("infermux", __version__)
        self._open: dict[str, trace.Span] = {}

    def begin(self, record: Record) -> None:
        """Start the request's span, and have any server that the request reaches continue it."""
        if record.id not in self._open:
            parent, began = _PROPAGATOR.extract(record.relay), _epoch_nanoseconds(record.arrived)
            span = self._tracer.start_span("", parent, trace.SpanKind.SERVER, start_time=began)
            self._open[record.id] = span
            headers: dict[str, str] = {}
            _PROPAGATOR.inject(headers, trace.set_span_in_context(span))
            record.pass_on(headers)

    def end(self, record: Record, now: float) -> None:
        self.begin(record)
        span, operation = self._open.pop(record.id), record.operation or record.api
        span.update_name(f"{operation} {record.model}".strip())
        usage, failed = record.usage, record.has_failed
        facts: dict[str, str | int] = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": record.engine or "infermux",
            "gen_ai.request.model": record.asked,
            "gen_ai.request.choice.count": record.choices * (record.choices > 1),
            "gen_ai.response.model": record.model,
            "gen_ai.usage.input_tokens": usage.prompt,
            "gen_ai.usage.output_tokens": usage.completion,
            "gen_ai.usage.cache_read.input_tokens": usage.cached,
            "error.type": record.outcome * failed,
            "infermux.request.id": record.id,
            "infermux.key": record.caller.name,
            **{f"infermux.{name}": getattr(record, name) for name in _RECORD_ATTRIBUTES},
        }
        span.set_attributes({name: value for name, value in facts.items() if value})
        if failed:
            span.set_status(trace.StatusCode.ERROR, record.message)
        parent = trace.set_span_in_context(span)
        for phase, began, ended in _phases(record, now):
            part = self._tracer.start_span(phase, parent, start_time=_epoch_nanoseconds(began))
            part.end(_epoch_nanoseconds(ended))
        span.end(_epoch_nanoseconds(now))

    def close(self) -> None:
        """Block until every finished span has been sent."""
        self._provider.shutdown()


def _phases(record: Record, now: float) -> Iterator[tuple[Phase, float, float]]:
    if not record.model:
        return
    at, leased = record.arrived, record.leased or now
    for phase, began, ended in record.waits:
        if began - at > 0.001:
            yield "queue", at, began
        yield phase, began, (at := ended)
    yield "queue", at, leased
    if record.leased:
        yield "prefill", leased, record.first_token or now
    if record.first_token:
        yield "decode", record.first_token, now


def _epoch_nanoseconds(moment: float) -> int:
    """Convert a time on the monotonic clock to Unix time."""
    return time.time_ns() - int((time.monotonic() - moment) * 1e9)
