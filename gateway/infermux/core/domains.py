"""Which sites a web search may return."""

import contextlib
import fnmatch
import re
from collections.abc import Iterable
from urllib.parse import unquote, urlsplit

from msgspec import Struct

from infermux.core.errors import InvalidRequest, quote

_ENTRY = re.compile(r"(?:https?://)?(?:\*?\.)?([\w-]+(?:\.[\w-]+)*)\.?(/\S{0,500})?", re.IGNORECASE)
_MAX_ENTRIES = 100


class Site(Struct, frozen=True):
    """A host with its subdomains, and a path with all that follows it. A path may hold `*`."""

    host: str
    path: str = ""

    def has(self, host: str, path: str) -> bool:
        pattern = re.sub(r"[\[?]", r"[\g<0>]", self.path) + "*"
        return f".{host}".endswith(f".{self.host}") and fnmatch.fnmatchcase(path or "/", pattern)


class DomainFilter(Struct, frozen=True):
    allowed: tuple[Site, ...] = ()
    blocked: tuple[Site, ...] = ()
    # Why the client's lists cannot be applied. That is an error only on a gateway that searches.
    fault: str = ""

    @classmethod
    def of(cls, allowed: list[str] | None, blocked: list[str] | None) -> "DomainFilter":
        try:
            return cls(_sites(allowed or []), _sites(blocked or []))
        except ValueError as error:
            return cls(fault=str(error))

    def check(self) -> None:
        if self.fault:
            remedy = "Write it as example.com, which covers its subdomains, or as example.com/path."
            raise InvalidRequest(self.fault, remedy, param="tools")

    def allows(self, url: str) -> bool:
        """Whether a result may be shown. Only an http or https URL ever may."""
        try:
            parts = urlsplit(url)
            host, path = _ascii_host(parts.hostname or ""), unquote(parts.path)
        except ValueError:
            return False
        # A browser reads a backslash as a slash, and would go to another host than this one.
        if parts.scheme not in ("http", "https") or not host or re.search(r"[\\\s]", url):
            return False

        def is_among(sites: Iterable[Site]) -> bool:
            return any(site.has(host, path) for site in sites)

        return (not self.allowed or is_among(self.allowed)) and not is_among(self.blocked)


def _ascii_host(host: str) -> str:
    return host.rstrip(".").lower().encode("idna").decode()


def _sites(entries: list[str]) -> tuple[Site, ...]:
    if len(entries) > _MAX_ENTRIES:
        raise ValueError(f"A web search's filter has more than {_MAX_ENTRIES} domains.")
    return tuple(map(_site, entries))


def _site(entry: str) -> Site:
    with contextlib.suppress(UnicodeError):
        if found := _ENTRY.fullmatch(entry.strip()):
            return Site(_ascii_host(found[1]), unquote(found[2] or ""))
    raise ValueError(f"{quote(entry)} is not a domain.")
