"""Ollama's pull, create, copy and delete. Each edits the config file."""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from typing import Any

from litestar import Response, delete, post
from litestar.handlers import HTTPRouteHandler
from litestar.response import Stream
from msgspec import Struct

from infermux.api.dialects.decoding import refuse_any
from infermux.api.dialects.ollama.encode import NDJSON, error_body, json_line
from infermux.api.http.body import read_json
from infermux.api.routes.ollama.listings import Incoming, Named
from infermux.catalog.entry import CatalogEntry
from infermux.config.importing.ollama import carried
from infermux.control_plane import changes
from infermux.control_plane.gateway import Gateway
from infermux.core.dialect import parse_body
from infermux.core.errors import InfermuxError, InvalidRequest

Status = dict[str, Any]
_PROGRESS_SECONDS = 0.25
_FROM_FILES = "Print its config with `infermux import Modelfile`, or run `infermux add FILE`."
# What a preset cannot have, each with the way to get it.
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


def ollama_changes(gateway: Gateway) -> list[HTTPRouteHandler]:
    async def read(request: Incoming) -> dict[str, Any]:
        return await read_json(request.scope, request.receive, gateway.config.limits)

    @post("/api/pull", status_code=200, body=Pull, reply=Status, stream_type=NDJSON)
    async def pull(request: Incoming) -> Response[Any]:
        """Fetch a model of the config's, or fetch a hub id and add it."""
        body = parse_body(await read(request), Pull)
        entries, tables = changes.to_fetch(gateway, _name(body.asked))

        async def steps() -> AsyncIterator[Status]:
            yield {"status": "pulling manifest"}
            async for status in _fetching(entries):
                yield status
            for name, table in tables.items():
                await changes.put(gateway, name, table)

        return await _report(steps(), body.stream)

    @post("/api/create", status_code=200, body=Create, reply=Status, stream_type=NDJSON)
    async def create(request: Incoming) -> Response[Any]:
        """Add a preset of a model, with its own system prompt and defaults."""
        body = parse_body(raw := await read(request), Create)
        refuse_any(raw, _REFUSED)
        if not body.base:
            raise InvalidRequest("The request has no `from`.", "Name a model.", param="from")
        keys, left = carried(body.system, body.parameters or {})
        left += [name for name in ("license", "renderer", "parser") if raw.get(name)]
        await changes.derive(gateway, _name(body.asked), body.base, keys)

        async def steps() -> AsyncIterator[Status]:
            for what in left:
                yield {"status": f"not carried over: {what}"}

        return await _report(steps(), body.stream)

    @post("/api/copy", status_code=200, body=Copy)
    async def copy(request: Incoming) -> Response[bytes]:
        """Copy a model. The two share their loaded weights until one of them is changed."""
        body = parse_body(await read(request), Copy)
        await changes.copy(gateway, _name(body.destination), body.source)
        return Response(b"", media_type="text/plain")

    @delete("/api/delete", status_code=200, body=Named)
    async def remove(request: Incoming) -> Response[bytes]:
        """Take a model out of the config. Its weights stay on disk."""
        await changes.remove(gateway, _name(parse_body(await read(request), Named).asked))
        return Response(b"", media_type="text/plain")

    @post("/api/blobs/{digest:str}")
    async def upload() -> None:
        """Refuse an upload of weights, which are used where they lie."""
        raise InvalidRequest("Weights are not uploaded to this gateway.", _FROM_FILES)

    return [pull, create, copy, remove, upload]


def _name(asked: str) -> str:
    if not (name := asked.strip().removesuffix(":latest")):
        raise InvalidRequest("The request names no model.", "Send `model`.", param="model")
    return name


async def _fetching(entries: list[CatalogEntry]) -> AsyncIterator[Status]:
    """Of the first variant that an engine accepts. A download outlives its client."""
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


async def _report(steps: AsyncIterator[Status], stream: bool | None) -> Response[Any]:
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
    notes = [one["status"] async for one in steps if one["status"].startswith("not ")]
    return Response({"status": "success"} | ({"warnings": notes} if notes else {}))
