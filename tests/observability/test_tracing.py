"""Traces, as OpenTelemetry's own exporter sends them and its own message types read them."""

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from infermux.config.load import parse_config
from infermux.core.errors import ConfigError
from infermux.testing import run_gateway
from tests.api.support import CHAT, ok, post
from tests.support import http_server, scripted

TRACE, CLIENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def attributes(span):
    return {a.key: a.value.string_value or a.value.int_value for a in span.attributes}


def test_one_trace_goes_through_a_gateway_and_its_upstream():
    bodies = []

    def collect(request):
        assert (request.path, request.headers["x-team"]) == ("/v1/traces", "ours")
        bodies.append(request.rfile.read(int(request.headers["content-length"])))
        request.answer(200)

    with http_server(collect) as url:
        tracing = {"tracing": {"endpoint": url, "headers": {"x-team": "ours"}}}
        with (
            scripted(["A private ", "reply."], config=tracing, loading=[0.01]) as (far, _),
            run_gateway(tracing | {"models": {"near": {"source": f"{far.url}/v1"}}}) as near,
        ):
            turns = [{"role": "user", "content": "A private prompt."}]
            ok(post(near, CHAT, {"traceparent": f"00-{TRACE}-{CLIENT}-01"}, messages=turns))
            near.chat(model="absent")
    assert b"private" not in b"".join(bodies)
    batches = (r for b in bodies for r in ExportTraceServiceRequest.FromString(b).resource_spans)
    spans = [span for batch in batches for scope in batch.scope_spans for span in scope.spans]
    outer, inner, failed = (
        next(s for s in spans if s.name == n) for n in ("chat near", "chat m", "chat")
    )
    assert {span.trace_id.hex() for span in spans if span is not failed} == {TRACE}
    assert (outer.parent_span_id.hex(), inner.parent_span_id) == (CLIENT, outer.span_id)
    phases = [span for span in spans if span.parent_span_id == inner.span_id]
    assert {span.name for span in phases} == {"queue", "load", "prefill", "decode"}
    assert attributes(inner).items() >= {
        ("gen_ai.operation.name", "chat"),
        ("gen_ai.provider.name", "scripted"),
        ("gen_ai.request.model", "m"),
        ("gen_ai.usage.input_tokens", 3),
        ("gen_ai.usage.output_tokens", 2),
    }
    assert (attributes(failed)["error.type"], failed.status.code) == ("model_not_found", 2)


def test_without_the_extra_the_config_says_what_to_install(monkeypatch):
    monkeypatch.setattr("infermux.config.load._can_trace", lambda: False)
    with pytest.raises(ConfigError, match=r"infermux\[tracing\]"):
        parse_config({"tracing": {"endpoint": "http://127.0.0.1:4318"}})
