"""Downloads. Each hop is checked, resolved once, and dialled at the addresses that passed."""

import asyncio
import ipaddress
import math
import socket
import ssl
import zlib
from collections.abc import Awaitable, Callable, Sequence

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from infermux.core.errors import MediaFetchFailed, MediaNotAllowed, quote
from infermux.media.links import Address, WebLink, as_address
from infermux.media.policy import Policy
from infermux.media.settings import MediaSettings, check_size

Resolver = Callable[[str], Awaitable[Sequence[str]]]

_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"user-agent": "infermux", "accept-encoding": "identity"}


async def system_resolver(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(address[0]) for *_, address in found]


async def download(
    link: WebLink,
    policy: Policy,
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
    """The body, or the location of a redirect."""
    url = URL.build(
        scheme=link.scheme,
        authority=link.authority,
        path=link.path,
        query_string=link.query,
        encoded=True,
    )
    # A connection that is never reused cannot outlive the check of its address.
    connector = aiohttp.TCPConnector(
        resolver=_Pinned(addresses), use_dns_cache=False, force_close=True, ssl=tls or True
    )
    session = aiohttp.ClientSession(
        connector=connector,
        headers=_HEADERS,
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        auto_decompress=False,
        trust_env=False,
    )
    # aiohttp's messages hold the whole URL, so none is passed on.
    try:
        async with session, session.get(url, allow_redirects=False) as response:
            if response.status in _REDIRECTS and (location := response.headers.get("location")):
                return location
            if response.status not in (200, 203):
                raise _failed(link, f"answered with status {response.status}")
            return await _body(response, limit)
    except aiohttp.ClientConnectorCertificateError as error:
        reason = getattr(error.certificate_error, "verify_message", "unknown reason")
        raise _failed(link, f"has a certificate that is not trusted: {quote(reason)}") from None
    except aiohttp.ClientSSLError:
        raise _failed(link, "did not complete a TLS handshake") from None
    except aiohttp.ClientConnectorError:
        raise _failed(link, f"cannot be reached on port {link.port}") from None
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, zlib.error):
        raise _failed(link, "sent a reply that is damaged or incomplete") from None


async def _body(response: aiohttp.ClientResponse, limit: int) -> bytes:
    check_size(response.content_length or 0, limit)
    received = bytearray()
    async for chunk in response.content.iter_any():
        received += chunk
        check_size(len(received), limit)
    # Object stores send a file as it was stored, whichever encoding was asked for.
    if response.headers.get("content-encoding", "").lower() in ("gzip", "x-gzip", "deflate"):
        inflater = zlib.decompressobj(zlib.MAX_WBITS + 32)
        data = await asyncio.to_thread(inflater.decompress, received, limit + 1)
        check_size(len(data), limit)
        if not inflater.eof:
            raise zlib.error
        return data
    return bytes(received)


class _Pinned(AbstractResolver):
    """Gives aiohttp the checked addresses. It still verifies TLS against the name."""

    def __init__(self, addresses: list[Address]) -> None:
        self._addresses = addresses

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_UNSPEC
    ) -> list[ResolveResult]:
        return [
            ResolveResult(
                hostname=host,
                host=str(address),
                port=port,
                family=socket.AF_INET if address.version == 4 else socket.AF_INET6,
                proto=socket.IPPROTO_TCP,
                flags=socket.AI_NUMERICHOST | socket.AI_NUMERICSERV,
            )
            for address in self._addresses
        ]

    async def close(self) -> None:
        pass


def _failed(
    link: WebLink, fault: str, remedy: str = "Check the link, or send the media as a data URL."
) -> MediaFetchFailed:
    return MediaFetchFailed(f"the host {quote(link.host)} {fault}.", remedy)
