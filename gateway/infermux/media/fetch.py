"""Downloading media. Each hop is checked, resolved once, and reached only at allowed addresses."""

import asyncio
import ipaddress
import math
import socket
import ssl
import zlib
from collections.abc import Awaitable, Callable, Sequence

import httpx

from infermux.core.errors import MediaFetchFailed, MediaNotAllowed, quote
from infermux.media.links import Address, WebLink, as_address
from infermux.media.policy import MediaPolicy
from infermux.media.settings import MediaSettings, check_size
from infermux.system.http_client import AiohttpTransport, HttpClient, TlsError

Resolver = Callable[[str], Awaitable[Sequence[str]]]

_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"user-agent": "infermux", "accept": "*/*", "accept-encoding": "identity"}


async def system_resolver(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(address[0]) for *_, address in found]


async def download(
    link: WebLink,
    policy: MediaPolicy,
    settings: MediaSettings,
    limit: int,
    resolver: Resolver | None,
    tls: ssl.SSLContext | None,
) -> bytes:
    first, seconds = link, settings.fetch_timeout
    try:
        async with asyncio.timeout(None if math.isinf(seconds) else seconds):
            for _ in range(settings.max_redirects + 1):
                policy.check_host(link.host)
                addresses = await _resolve(link, resolver or system_resolver)
                reply = await _get(link, policy.usable(link.host, addresses), limit, tls)
                if isinstance(reply, bytes):
                    return reply
                link = link.follow(reply)
    except MediaNotAllowed as error:
        if link is first:
            raise
        raise MediaNotAllowed(
            f"after a redirect from {quote(first.host)}, {error.cause}", error.remedy
        ) from None
    except TimeoutError:
        raise _failed(
            link, f"took more than {seconds:g} s", "Retry, or raise `media.fetch_timeout`."
        ) from None
    raise _failed(
        first,
        f"led to more redirects than the {settings.max_redirects} allowed",
        "Link to the media itself, or raise `media.max_redirects`.",
    )


async def _resolve(link: WebLink, resolver: Resolver) -> list[Address]:
    if address := as_address(link.host):
        return [address]
    try:
        found = await resolver(link.host)
    except OSError:
        found = []
    if not found:
        raise _failed(link, "has no address")
    return [ipaddress.ip_address(text) for text in found]


async def _get(
    link: WebLink, addresses: list[Address], limit: int, tls: ssl.SSLContext | None
) -> bytes | str:
    """Return the body, or the location of a redirect."""
    # Each hop has a client of its own, so no connection outlives the check of its address.
    transport = AiohttpTransport(addresses=addresses, tls=tls)
    try:
        async with (
            HttpClient(transport, timeout=httpx.Timeout(None)) as client,
            client.stream(
                "GET",
                f"{link.scheme}://{link.authority}",
                # Left to derive this, httpx refuses a name that is not valid IDNA.
                headers=_HEADERS | {"host": link.authority},
                extensions={"target": f"{link.path}?{link.query}".encode()},
            ) as response,
        ):
            if response.status_code in _REDIRECTS and (location := _header(response, b"location")):
                return location
            if response.status_code not in (200, 203):
                raise _failed(link, f"answered with status {response.status_code}")
            return await _body(response, limit)
    except TlsError as error:
        if reason := error.certificate_fault:
            raise _failed(link, f"has a certificate that is not trusted: {quote(reason)}") from None
        raise _failed(link, "did not complete a TLS handshake") from None
    except httpx.ConnectError:
        raise _failed(link, f"cannot be reached on port {link.port}") from None
    except (httpx.HTTPError, zlib.error):
        raise _failed(link, "sent a reply that is damaged or incomplete") from None


def _header(response: httpx.Response, name: bytes) -> str:
    """Return a header's first value, or "". httpx would join repeats, and guess the encoding."""
    values = (value for key, value in response.headers.raw if key.lower() == name)
    return next(values, b"").decode(errors="surrogateescape")


async def _body(response: httpx.Response, limit: int) -> bytes:
    check_size(int(_header(response, b"content-length") or 0), limit)
    received = bytearray()
    async for chunk in response.aiter_raw():
        received += chunk
        check_size(len(received), limit)
    # Object stores send a file as it was stored, whichever encoding was asked for.
    if _header(response, b"content-encoding").lower() in ("gzip", "x-gzip", "deflate"):
        inflater = zlib.decompressobj(zlib.MAX_WBITS + 32)
        data = await asyncio.to_thread(inflater.decompress, received, limit + 1)
        check_size(len(data), limit)
        if not inflater.eof:
            raise zlib.error
        return data
    return bytes(received)


def _failed(
    link: WebLink, fault: str, remedy: str = "Check the link, or send the media as a data URL."
) -> MediaFetchFailed:
    return MediaFetchFailed(f"the host {quote(link.host)} {fault}.", remedy)
