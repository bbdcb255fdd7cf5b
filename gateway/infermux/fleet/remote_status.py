"""Asking each remote server whether it is up and, if it is another gateway, for its devices."""

import asyncio
import contextlib
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from infermux.catalog.entry import CatalogEntry
from infermux.config.schema import Config
from infermux.core.devices import Device
from infermux.fleet.pool import protocol

if TYPE_CHECKING:
    from infermux.system.http_client import HttpClient

_TIMEOUT_SECONDS = 4
# A server that refused to list its devices is not asked again for this long, since it logs that.
_REFUSAL_SECONDS = 3600
_MAX_BODY_BYTES = 2**20


class RemoteDevice(Struct):
    device: Device
    budget: int
    reserved: int


class _Devices(Struct):
    devices: list[RemoteDevice]


class RemoteStatus(Struct, kw_only=True):
    name: str
    source: str
    problem: str | None = None
    is_gateway: bool = False
    # None if it is not a gateway, or if its key may not list them.
    devices: list[RemoteDevice] | None = None


class RemoteStatuses:
    def __init__(self) -> None:
        # By URL and key.
        self._refused_until: dict[tuple[str, str], float] = {}

    async def ask(self, config: Config, entries: Iterable[CatalogEntry]) -> list[RemoteStatus]:
        """Ask every server that the config names, once each. No prompt is sent."""
        import httpx

        from infermux.system.http_client import AiohttpTransport, HttpClient

        servers = {one.source: (name, one.options) for name, one in config.remotes.items()}
        for entry in entries:
            if "remote" in entry.resolver.engines:
                source = entry.config.source
                servers.setdefault(source, (urlsplit(source).netloc, entry.config.options))
        async with HttpClient(AiohttpTransport(), timeout=httpx.Timeout(None)) as client:
            asking = (
                self._ask(client, RemoteStatus(name=name, source=source), options)
                for source, (name, options) in servers.items()
            )
            return await asyncio.gather(*asking)

    async def _ask(
        self, client: "HttpClient", status: RemoteStatus, options: dict[str, Any]
    ) -> RemoteStatus:
        import httpx

        base, key = status.source.strip().rstrip("/"), str(options.get("api_key") or "")
        try:
            code, start = await _get(client, f"{base}/models", key, 4096)
        except (httpx.HTTPError, httpx.InvalidURL, TimeoutError):
            status.problem = "It is not answering."
            return status
        if code >= 500 or code in (401, 403):
            status.problem = f"It answered HTTP {code}."
        status.is_gateway = b'"owned_by":"infermux"' in start
        if status.is_gateway:
            with contextlib.suppress(httpx.HTTPError, TimeoutError, msgspec.DecodeError):
                status.devices = await self._devices(client, base.removesuffix("/v1"), key)
        return status

    async def _devices(self, client: "HttpClient", url: str, key: str) -> list[RemoteDevice] | None:
        """An admin key may list a gateway's devices, and so may one with `lend_devices`."""
        if body := await self._unless_refused(client, f"{url}/admin/devices", key):
            return msgspec.json.decode(body, type=_Devices).devices
        if body := await self._unless_refused(client, url + protocol.OFFER_PATH, key):
            offered = msgspec.json.decode(body, type=protocol.Offer).devices
            return [
                RemoteDevice(o.device, o.budget, o.budget - o.capacity + o.held) for o in offered
            ]
        return None

    async def _unless_refused(self, client: "HttpClient", url: str, key: str) -> bytes | None:
        if time.monotonic() < self._refused_until.get((url, key), 0):
            return None
        code, body = await _get(client, url, key, _MAX_BODY_BYTES)
        if code == 200:
            return body
        self._refused_until[url, key] = time.monotonic() + _REFUSAL_SECONDS
        return None


async def _get(client: "HttpClient", url: str, key: str, most_bytes: int) -> tuple[int, bytes]:
    """Return the status, and at least the start of the body."""
    headers, body = {"authorization": f"Bearer {key}"} if key else {}, b""
    async with (
        asyncio.timeout(_TIMEOUT_SECONDS),
        client.stream("GET", url, headers=headers) as response,
    ):
        async for chunk in response.aiter_raw():
            if len(body := body + chunk) >= most_bytes:
                break
    return response.status_code, body
