"""Ollama's pull, create, copy and delete. Each edits the config file."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Sequence
from typing import Any

from litestar import Controller, Response, delete, post
from litestar.response import Stream
from msgspec import Struct

from infermux.api.dialects.decoding import refuse_any
from infermux.api.dialects.ollama.encode import NDJSON, error_body, json_line
from infermux.api.routes.dependencies import GatewayDep, Payload
from infermux.api.routes.ollama.listings import Named
from infermux.catalog.entry import CatalogEntry
from infermux.config.importing.ollama import carried
from infermux.control_plane import changes
from infermux.core.dialect import parse_body
from infermux.core.errors import InfermuxError, InvalidRequest

Status = dict[str, Any]
_PROGRESS_SECONDS = 0.25
_FROM_FILES = "Print its config with `infermux import Modelfile`, or run `infermux add FILE`."
# The fields that a preset cannot have, each with its error's remedy.
_REFUSED = {
    "files": _FROM_FILES,
    "adapters": _FROM_FILES,
    "template": "Leave it out, or give the model a Jinja `chat_template` in the config.",
    "messages": "Put the examples in `system`.",
    "quantize": "Pull the quantisation that you want.",
}


class Pull(Named, kw_only=True):
    stream: bool | None = None


class Create(Pull, kw_only=True, rename={"base": "from"}):
    base: str | None = None
    system: str | None = None
    parameters: dict[str, Any] | None = None


class Copy(Struct):
    source: str
    destination: str


class OllamaChangesController(Controller):
    @post("/api/pull", status_code=200, reply=Status, stream_type=NDJSON)
    async def pull(self, gateway: GatewayDep, payload: Payload[Pull]) -> Response[Any]:
        """Fetch a model of the config's, or fetch a hub id and add it."""
        entries, tables = changes.to_fetch(gateway, _model_name(payload.asked))

        async def steps() -> AsyncIterator[Status]:
            yield {"status": "pulling manifest"}
            async for status in _download_progress(entries):
                yield status
            for name, table in tables.items():
                await changes.put(gateway, name, table)

        return await _report(steps(), payload.stream)

    @post("/api/create", status_code=200, body=Create, reply=Status, stream_type=NDJSON)
    async def create(self, gateway: GatewayDep, payload: Payload[dict[str, Any]]) -> Response[Any]:
        """Add a preset of a model, with its own system prompt and defaults."""
        body = parse_body(payload, Create)
        refuse_any(payload, _REFUSED)
        if not body.base:
            raise InvalidRequest("The request has no `from`.", "Name a model.", param="from")
        keys, left = carried(body.system, body.parameters or {})
        left += [name for name in ("license", "renderer", "parser") if payload.get(name)]
        await changes.derive(gateway, _model_name(body.asked), body.base, keys)
        warnings = [f"not carried over: {what}" for what in left]

        async def steps() -> AsyncIterator[Status]:
            for warning in warnings:
                yield {"status": warning}

        return await _report(steps(), body.stream, warnings)

    @post("/api/copy", status_code=200)
    async def copy(self, gateway: GatewayDep, payload: Payload[Copy]) -> str:
        """Copy a model. The two share their loaded weights until one of them is changed."""
        await changes.copy(gateway, _model_name(payload.destination), payload.source)
        return ""

    @delete("/api/delete", status_code=200)
    async def remove(self, gateway: GatewayDep, payload: Payload[Named]) -> str:
        """Take a model out of the config. Its weights stay on disk."""
        await changes.remove(gateway, _model_name(payload.asked))
        return ""

    @post("/api/blobs/{digest:str}")
    async def upload(self) -> None:
        """Refuse an upload of weights, which are used where they lie."""
        raise InvalidRequest("Weights are not uploaded to this gateway.", _FROM_FILES)


def _model_name(asked: str) -> str:
    if not (name := asked.strip().removesuffix(":latest")):
        raise InvalidRequest("The request names no model.", "Send `model`.", param="model")
    return name


async def _download_progress(entries: list[CatalogEntry]) -> AsyncIterator[Status]:
    """Fetch the first variant that an engine accepts. The download goes on if the client leaves."""
    for entry in entries:
        digest = hashlib.sha256(entry.config.source.encode()).hexdigest()
        line = {"status": f"pulling {digest[:12]}", "digest": f"sha256:{digest}"}
        work, progress = asyncio.ensure_future(entry.resolve()), entry.resolver.progress
        try:
            while not work.done():
                await asyncio.wait([work], timeout=_PROGRESS_SECONDS)
                if total := progress.total:
                    yield line | {"total": total, "completed": min(progress.done, total)}
            work.result()
            return
        except InfermuxError:
            if entry is entries[-1]:
                raise
        finally:
            work.cancel()


async def _report(
    steps: AsyncIterator[Status], stream: bool | None, warnings: Sequence[str] = ()
) -> Response[Any]:
    async def lines() -> AsyncIterator[bytes]:
        try:
            async for status in steps:
                yield json_line(status)
        except InfermuxError as error:
            yield error_body(error) + b"\n"
        else:
            yield json_line({"status": "success"})

    if stream is not False:
        return Stream(lines(), media_type=NDJSON)
    async for _ in steps:
        pass
    return Response({"status": "success"} | ({"warnings": warnings} if warnings else {}))
