"""Which hosts, addresses and files media may come from. Nothing here opens a connection."""

import os
from collections.abc import Callable, Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network
from pathlib import Path
from typing import TypeVar

from infermux.core.errors import ConfigError, MediaNotAllowed, quote
from infermux.media.links import Address, as_address, canonical_host
from infermux.media.settings import MediaSettings

T = TypeVar("T")
Network = IPv4Network | IPv6Network

# The networks that no setting can allow, each with the reason that an error gives.
_FORBIDDEN = {
    ip_network(network): why
    for why, networks in {
        "link-local": "169.254.0.0/16 fe80::/10",
        "not the address of a host": "0.0.0.0/8 224.0.0.0/4 255.255.255.255 :: ff00::/8",
        # The metadata services outside the link-local range: AWS, Google, Alibaba and Azure.
        "a cloud metadata service": "fd00:ec2::254 fd20:ce::254 100.100.100.200 168.63.129.16",
    }.items()
    for network in networks.split()
}
_MAPPED = IPv6Network("::ffff:0:0/96")
# Mapped, compatible, translated and NAT64 addresses end in the IPv4 address that they stand for.
_IPV4_WRAPPERS = (_MAPPED, *map(IPv6Network, ("::/96", "::ffff:0:0:0/96", "64:ff9b::/96")))
_LOCAL_NAT64 = IPv6Network("64:ff9b:1::/48")
_ISATAP_MARKS = (0x00005EFE, 0x02005EFE)
# Some Python versions call 192.0.0.0/24 global, and all call unassigned IPv6 space global.
_PROTOCOL_ASSIGNMENTS = IPv4Network("192.0.0.0/24")
_GLOBAL_UNICAST = IPv6Network("2000::/3")


class MediaPolicy:
    def __init__(self, settings: MediaSettings) -> None:
        self._domains = frozenset(_parse_setting(settings, "allowed_domains", _parse_domain))
        self._suffixes = tuple(name[1:] for name in self._domains if name.startswith("*."))
        self._networks = _parse_setting(settings, "allowed_networks", _parse_network)
        self._folders = _parse_setting(settings, "allowed_local_paths", _parse_folder)

    def check_host(self, host: str) -> None:
        """Raise MediaNotAllowed if a canonical host can be refused without resolving it."""
        address = as_address(host)
        # Checked first, so that the error does not suggest a setting that cannot help.
        if address and _why_forbidden(address):
            raise self._refusal(host, address)
        if not ("all" in self._domains or host in self._domains or host.endswith(self._suffixes)):
            raise MediaNotAllowed(
                f"the host {quote(host)} is not allowed.",
                "Add it to `media.allowed_domains`, or send the media as a data URL.",
            )
        if address:
            self.usable(host, [address])

    def allows(self, address: Address) -> bool:
        return not _why_forbidden(address) and not self._unlisted(address)

    def usable(self, host: str, addresses: Sequence[Address]) -> list[Address]:
        """Return the host's addresses that may be dialled. Raise MediaNotAllowed if none may."""
        if allowed := [address for address in addresses if self.allows(address)]:
            return allowed
        raise self._refusal(host, addresses[0])

    def locate(self, path: Path) -> Path:
        """Resolve an allowed path's symlinks. A refusal doesn't reveal whether the file exists."""
        try:
            real = Path(os.path.realpath(path)) if self._folders else None
        except (OSError, ValueError, RecursionError):
            real = None
        if real is None or not any(real.is_relative_to(folder) for folder in self._folders):
            raise MediaNotAllowed(
                f"the file {quote(str(path))} is not allowed.",
                "Add its folder to `media.allowed_local_paths`, or send it as a data URL.",
            )
        return real

    def _unlisted(self, address: Address) -> list[Address]:
        return [
            target
            for target in _destinations(address)
            if not _is_public(target) and not any(target in network for network in self._networks)
        ]

    def _refusal(self, host: str, address: Address) -> MediaNotAllowed:
        if why := _why_forbidden(address):
            return MediaNotAllowed(
                f"the host {quote(host)} is at {address}, which is {why}.",
                "Not even `media.allowed_networks` can allow that. Send the media as a data URL.",
            )
        return MediaNotAllowed(
            f"the host {quote(host)} is at {self._unlisted(address)[0]}, which is not public.",
            "Add that address or its range to `media.allowed_networks`.",
        )


def _destinations(address: Address) -> tuple[Address, ...]:
    """Return every address that a connection to `address` may reach. All must be allowed."""
    if isinstance(address, IPv4Address) or int(address) <= 1:
        return (address,)
    tail = IPv4Address(address.packed[-4:])
    if any(address in wrapper for wrapper in _IPV4_WRAPPERS):
        return (tail,)
    outer: tuple[Address, ...] = address.teredo or (address.sixtofour or address,)
    if address in _LOCAL_NAT64 or int.from_bytes(address.packed[8:12]) in _ISATAP_MARKS:
        return (*outer, tail)
    return outer


def _why_forbidden(address: Address) -> str | None:
    targets = _destinations(address)
    return next((why for net, why in _FORBIDDEN.items() if any(t in net for t in targets)), None)


def _is_public(address: Address) -> bool:
    if isinstance(address, IPv6Address):
        return address.is_global and address in _GLOBAL_UNICAST
    return address.is_global and address not in _PROTOCOL_ASSIGNMENTS


def _parse_setting(settings: MediaSettings, key: str, parse: Callable[[str], T]) -> list[T]:
    parsed = []
    for index, entry in enumerate(getattr(settings, key)):
        try:
            parsed.append(parse(entry.strip()))
        except ConfigError as error:
            raise ConfigError(f"media.{key}[{index}]: {error.cause}", error.remedy) from None
    return parsed


def _parse_domain(entry: str) -> str:
    name = entry.removeprefix("*.")
    if host := canonical_host(name):
        if name == entry:
            return host
        if not as_address(host):
            return f"*.{host}"
    if "/" in entry or "@" in entry:
        # Not echoed, since a URL may hold a token.
        raise ConfigError(
            "this is a URL or a range, not a domain.",
            'Write the name alone, such as "example.org". Ranges go in `media.allowed_networks`.',
        )
    if entry.rpartition(":")[2].isdigit():
        raise ConfigError(f"{quote(entry)} has a port.", "Leave it out: every port is allowed.")
    raise ConfigError(
        f"{quote(entry)} is not a domain.", 'Write "example.org", "*.example.org" or "all".'
    )


def _parse_network(entry: str) -> Network:
    try:
        network = ip_network(entry, strict=False)
    except ValueError:
        raise ConfigError(
            f"{quote(entry)} is not a network.", 'Write a range such as "192.168.1.0/24".'
        ) from None
    if isinstance(network, IPv6Network) and network.subnet_of(_MAPPED):
        network = IPv4Network((network.network_address.packed[-4:], network.prefixlen - 96))
    for forbidden, why in _FORBIDDEN.items():
        if network.network_address in forbidden and network.broadcast_address in forbidden:
            raise ConfigError(f"{quote(entry)} is {why}, which is never allowed.", "Remove it.")
    return network


def _parse_folder(entry: str) -> Path:
    if "\0" in entry or not Path(entry).is_absolute():
        raise ConfigError(
            f"{quote(entry)} is not an absolute path.", 'Write a folder such as "/srv/pictures".'
        )
    return Path(os.path.realpath(entry))
