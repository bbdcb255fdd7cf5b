"""Validating the access settings of `[server]`. No message here ever quotes an API key."""

import hashlib
import ipaddress
import re
from typing import Any

from msgspec import structs

from infermux.config.schema import Key, Server
from infermux.config.tables import key_error

_KEY_LISTS = ("api_keys", "admin_keys")


def is_loopback(host: str | None) -> bool:
    try:
        address = ipaddress.ip_address((host or "").strip("[]"))
    except ValueError:
        return (host or "").lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def account_of(key: Key) -> str:
    """What a key's usage is stored under: its name, unless that is only its place in a list."""
    if not key.name.startswith(("api_keys[", "admin_keys[")):
        return key.name
    return f"#{hashlib.sha256(key.key.encode()).hexdigest()[:12]}"


def keys_as_tables(server: Any) -> Any:
    """Expand each API key that is written as a bare string into a table."""
    if not isinstance(server, dict):
        return server
    lists = {name: server[name] for name in _KEY_LISTS if name in server}
    return server | {
        name: [
            {"key": item} if isinstance(item, str) else item
            for item in (given if isinstance(given, list) else [given])
        ]
        for name, given in lists.items()
    }


def checked_access(server: Server) -> Server:
    """Return `server` with every key named, and hosts and origins as a browser writes them."""
    lists: dict[str, list[Key]] = {name: [] for name in _KEY_LISTS}
    for name, found in lists.items():
        for index, given in enumerate(getattr(server, name)):
            here, secret = f"server.{name}[{index}]", given.key.strip()
            key = structs.replace(given, key=secret, name=given.name or f"{name}[{index}]")
            if not re.fullmatch("[!-~]+", secret):
                remedy = "Make one with `openssl rand -hex 24`."
                raise key_error(here, "a key is printable ASCII, with no spaces.", remedy)
            for other in (*lists["api_keys"], *lists["admin_keys"]):
                if other.key == secret or other.name == key.name:
                    raise key_error(here, f"{other.name} has this key or name.", "Change one.")
            found.append(key)
    if not (is_loopback(server.host) or any(lists.values()) or server.allow_anonymous):
        raise key_error(
            "server.host",
            f"anyone who can reach {server.host} could use the gateway, since it has no key.",
            "Set `server.api_keys` (--api-key), or `server.allow_anonymous` (--allow-anonymous).",
        )
    if server.tls_key and not server.tls_cert:
        raise key_error("server.tls_cert", "`tls_key` needs it.", "Name the certificate's file.")
    return structs.replace(
        server,
        api_keys=tuple(lists["api_keys"]),
        admin_keys=tuple(lists["admin_keys"]),
        allowed_hosts=tuple(map(_normalize_host, server.allowed_hosts)),
        allowed_origins=tuple(map(_normalize_origin, server.allowed_origins)),
    )


def _normalize_host(written: str) -> str:
    if not (found := re.fullmatch(r"(\*|(\*\.)?[\w.-]+?)\.?(:\d+)?", written.strip(), re.ASCII)):
        cause = f"{written!r} is not a host's name."
        raise key_error("server.allowed_hosts", cause, 'Write it like "box.lan" or "*.lan".')
    return found[1].lower()


def _normalize_origin(written: str) -> str:
    origin = written.strip().lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[\w.:\[\]-]+", origin, re.ASCII):
        cause = f"{written!r} is not an origin."
        raise key_error("server.allowed_origins", cause, 'Write it like "https://app.lan:3000".')
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", lambda m: m[1] or m[2], origin)
