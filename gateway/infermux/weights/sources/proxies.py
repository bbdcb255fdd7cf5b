"""HTTP clients for downloads, which follow the user's proxy settings.

httpx reads the same variables, but fails on any that it cannot parse, even one that no request
would use. `ProxyRouter` chooses a proxy for each request, and so for each redirect.
"""

import fnmatch
import ipaddress
import os
import re
from types import ModuleType
from typing import NamedTuple
from urllib.parse import quote, unquote
from urllib.request import getproxies

import httpx
from socksio import SOCKSError

from infermux.core.errors import ConfigError

# GNOME writes "socks" for SOCKS5. Host names are always resolved by the SOCKS proxy.
_SCHEMES = {"": "http", "http": "http", "https": "https"} | dict.fromkeys(
    ("socks", "socks5", "socks5h"), "socks5"
)
_SETTING = re.compile(r"(?:(\w+)://)?(?:(.*)@)?(.*)", re.DOTALL)
_HOST_AND_PORT = re.compile(r"(\[.*\]|[^:]*):(\d+)")
_DEFAULT_PORTS = {"http": 80, "https": 443}
_TIMEOUT = httpx.Timeout(60, connect=15)


class UnusableProxy(ConfigError):
    """A request would go through a proxy whose setting cannot be used."""


class Proxy(NamedTuple):
    # The name of the setting. Messages show this and never the URL, which may hold a password.
    setting: str
    url: str


def client_for(url: str, timeout: httpx.Timeout = _TIMEOUT) -> httpx.Client:
    """Create a client to download `url` with, which follows redirects.

    Raises `ConfigError` if the proxy for `url` cannot be used. A request raises the same for the
    proxy of a host that it is redirected to.
    """
    proxy_for(url)
    return httpx.Client(transport=ProxyRouter(), follow_redirects=True, timeout=timeout)


def proxy_for(url: str) -> Proxy | None:
    """The proxy that a request for `url` goes through, or None if it goes directly."""
    target, settings = httpx.URL(url), getproxies()
    kind = next((kind for kind in (target.scheme, "all") if settings.get(kind, "").strip()), None)
    exceptions = re.findall(r"[^\s,;]+", settings.get("no", "").lower())
    if kind is None or any(_is_exempt(target, entry) for entry in exceptions):
        return None
    value = settings[kind]
    variables = [
        name for name in os.environ if name.lower() == f"{kind}_proxy" and os.environ[name] == value
    ]
    # `getproxies` prefers the name in lower case, which sorts last.
    setting = max(variables, default="the system's settings")
    return Proxy(setting, _proxy_url(setting, value, target.host))


def _is_exempt(target: httpx.URL, entry: str) -> bool:
    """Whether one entry of NO_PROXY covers `target`. A domain covers its subdomains."""
    scheme, _, entry = entry.rstrip("/").rpartition("://")
    if with_port := _HOST_AND_PORT.fullmatch(entry):
        if int(with_port[2]) != (target.port or _DEFAULT_PORTS.get(target.scheme)):
            return False
        entry = with_port[1]
    if scheme not in ("", "all", target.scheme):
        return False
    entry, host = re.sub(r"[][]", "", entry), target.host.rstrip(".")
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    except ValueError:
        domain = entry.removeprefix("*.").strip(".")
        return fnmatch.fnmatchcase(host, domain) or host.endswith(f".{domain}")


def _proxy_url(setting: str, value: str, host: str) -> str:
    """Convert a proxy setting to a URL for httpx. The password need not be percent-encoded."""
    ((scheme, credentials, address), *_) = _SETTING.findall(value.strip())
    remedy = f"Write it like http://host:3128 or socks5://host:1080, or add {host} to NO_PROXY."
    if scheme.lower() not in _SCHEMES:
        cause = f"The proxy in {setting} is of the kind {scheme}, which is not supported."
        raise UnusableProxy(cause, remedy)
    login = f"{quote(unquote(credentials), safe=':')}@" if credentials else ""
    try:
        url = httpx.URL(f"{_SCHEMES[scheme.lower()]}://{login}{address}")
        if re.fullmatch(r"[\w.:-]+", url.host) and 0 <= (url.port or 0) < 2**16:
            return str(url)
    except (httpx.InvalidURL, ValueError):
        pass
    raise UnusableProxy(f"The proxy in {setting} is not a host and a port.", remedy)


class ProxyRouter(httpx.BaseTransport):
    """Sends each request through the transport of its proxy, which is made on first use."""

    def __init__(self, library: ModuleType = httpx) -> None:
        """`library` is httpx2 for huggingface_hub, which accepts only that library's clients."""
        self._library = library
        self._transports: dict[str | None, httpx.BaseTransport] = {}

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        library, proxy = self._library, proxy_for(str(request.url))
        url = proxy.url if proxy else None
        if url not in self._transports:
            self._transports.setdefault(url, library.HTTPTransport(proxy=url))
        try:
            return self._transports[url].handle_request(request)
        except (library.ConnectError, library.ProxyError, SOCKSError) as error:
            if proxy is None:
                raise
            kind = library.ProxyError if isinstance(error, SOCKSError) else type(error)
            raise kind(f"through the proxy in {proxy.setting}: {error}") from error

    def close(self) -> None:
        for transport in self._transports.values():
            transport.close()
