"""The only parser of media links, so that the link that is checked is the link that is fetched."""

import contextlib
import ipaddress
import re
import string
from pathlib import Path
from urllib import parse

import idna
from msgspec import Struct

from infermux.core.errors import MediaNotAllowed
from infermux.system.files import from_url

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_MAX_LINK_CHARACTERS = 16_384
_MAX_PATH_CHARACTERS = 4096
_DEFAULT_PORTS = {"http": 80, "https": 443}
# URL parsers disagree about these characters, so a link that has one has no single meaning.
_AMBIGUOUS = re.compile(r"[\\\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_AUTHORITY = re.compile(r"(\[[^\]]*\]|[^:\[\]]*)(?::([0-9]{0,5}))?")
_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
# Resolvers read 2130706433, 0x7f.1 and 127.1 as addresses.
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")


class WebLink(Struct, frozen=True):
    scheme: str
    # In the form that `canonical_host` returns.
    host: str
    port: int
    path: str
    query: str

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _DEFAULT_PORTS[self.scheme] else f"{host}:{self.port}"

    def follow(self, location: str) -> "WebLink":
        """Return the link that a redirect's Location header leads to."""
        _check_characters(location)
        here = parse.urlunsplit((self.scheme, self.authority, self.path, self.query, ""))
        try:
            link = parse_link(parse.urljoin(here, location))
        except ValueError:
            raise _bad_link("is malformed") from None
        if not isinstance(link, WebLink):
            raise MediaNotAllowed("the link leads to a local file.", "Link to the media itself.")
        return link


def parse_link(text: str) -> WebLink | Path:
    """Parse an http, https or file URL. Raise MediaNotAllowed for anything else."""
    _check_characters(text)
    try:
        parts = parse.urlsplit(text.strip(" "))
    except ValueError:
        raise _bad_link("is malformed") from None
    if parts.scheme == "file":
        path = parse.unquote(parts.path, errors="surrogateescape")
        if parts.netloc.lower() not in ("", "localhost") or path[:1] != "/" or "\0" in path:
            raise MediaNotAllowed(
                "the link does not name a local file by its absolute path.",
                "Write it as file:///folder/name.",
            )
        if len(path) > _MAX_PATH_CHARACTERS:
            raise _bad_link(f"has a path longer than {_MAX_PATH_CHARACTERS:,} characters")
        try:
            return from_url(path)
        except ValueError as error:
            raise _bad_link(str(error)) from None
    if parts.scheme not in _DEFAULT_PORTS:
        raise MediaNotAllowed(
            "the link is not an http, https, data or file URL.",
            "Send one of those, such as data:image/png;base64,...",
        )
    if "@" in parts.netloc:
        raise _bad_link("holds a user name or password")
    authority = _AUTHORITY.fullmatch(parts.netloc)
    if not authority or not (host := canonical_host(authority[1])):
        raise _bad_link("has no valid host")
    port = int(authority[2] or _DEFAULT_PORTS[parts.scheme])
    if not 0 < port < 2**16:
        raise _bad_link("has no valid port")
    return WebLink(parts.scheme, host, port, _escape(parts.path or "/"), _escape(parts.query))


def canonical_host(text: str) -> str | None:
    """Return a lower-case ASCII name with no final dot, an address with no brackets, or None."""
    if len(text) > 255 or "%" in text:
        return None
    if text.startswith("[") and text.endswith("]"):
        address = as_address(text[1:-1])
        return str(address) if address and address.version == 6 else None
    if not text.isascii():
        try:
            text = idna.encode(text, uts46=True).decode()
        except ValueError:
            return None
    text = text.lower().removesuffix(".")
    if address := as_address(text):
        return str(address)
    if len(text) > 253 or not _NAME.fullmatch(text) or _NUMBER.fullmatch(text.rpartition(".")[2]):
        return None
    return text


def as_address(host: str) -> Address | None:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host)
    return None


def _check_characters(text: str) -> None:
    if len(text) > _MAX_LINK_CHARACTERS:
        raise _bad_link(f"is longer than {_MAX_LINK_CHARACTERS:,} characters")
    if _AMBIGUOUS.search(text):
        raise _bad_link("holds a backslash or a control character")


def _escape(text: str) -> str:
    """Percent-encode `text`, but keep its existing escapes, on which a signed URL depends."""
    return parse.quote(text, safe=string.punctuation)


def _bad_link(fault: str) -> MediaNotAllowed:
    return MediaNotAllowed(f"the link {fault}.", "Correct it, or send the media as a data URL.")
