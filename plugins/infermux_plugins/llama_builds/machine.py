"""Choosing the release archives that suit a machine's cards, driver and system libraries."""

import ctypes
import platform
import re
from collections.abc import Sequence
from typing import NamedTuple

from infermux.sdk import OS, Device
from infermux_plugins.llama_builds.pins import Asset, Release

Version = tuple[int, ...]
# Vulkan serves every maker's cards.
CARD_KINDS = ("cuda", "rocm", "intel-gpu", "vulkan")
_ARCHIVE_SYSTEMS = {"linux": "ubuntu", "windows": "win", "darwin": "macos"}
_ARCHIVE_PROCESSORS = {"x86_64": "x64", "amd64": "x64", "aarch64": "arm64", "arm64": "arm64"}
# The x64 CPU and Vulkan builds are made on Ubuntu 22.04, and the others on 24.04.
_OLDER_GLIBC, _NEWER_GLIBC = (2, 34), (2, 38)
_MIN_MACOS = (13, 3)
# The system libraries that the Linux builds need, each with its Debian package.
_LINUX_LIBRARIES = {"libgomp.so.1": "libgomp1", "libssl.so.3": "libssl3"}
# CUDA 13's builds have only PTX for these cards, which the driver must be new enough to compile.
_PTX_ONLY = ((7, 5), (8, 0), (9, 0))


class Machine(NamedTuple):
    # The system as in `infermux.sdk.OS`, and the processor as in the archives' names.
    system: str
    processor: str
    # The version of glibc or macOS. Empty on Windows, and on Linux with another libc.
    version: Version = ()
    cards: tuple[Device, ...] = ()
    missing_packages: tuple[str, ...] = ()


class ReleaseBuild(NamedTuple):
    """The archives of a release that together make one build."""

    # For the build's label, such as "Vulkan and the CPU".
    backends: str
    card_kinds: tuple[str, ...]
    # Each archive is unpacked over those before it.
    assets: tuple[Asset, ...]
    drawback: str = ""


class UsableBuilds(NamedTuple):
    # Best first.
    usable: list[ReleaseBuild]
    # Why `usable` is empty, if it is.
    obstacle: str = ""


def this_machine(devices: Sequence[Device]) -> Machine:
    libc, libc_version = platform.libc_ver()
    glibc_version = libc_version if libc == "glibc" else ""
    version = platform.mac_ver()[0] if OS == "darwin" else glibc_version
    needed = _LINUX_LIBRARIES if OS == "linux" else {}
    return Machine(
        OS,
        _ARCHIVE_PROCESSORS.get(platform.machine().lower(), platform.machine()),
        _parse_version(version),
        tuple(device for device in devices if device.kind in (*CARD_KINDS, "metal")),
        tuple(package for library, package in needed.items() if not _can_load(library)),
    )


def _can_load(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def usable_builds(release: Release, machine: Machine) -> UsableBuilds:
    glibc = _OLDER_GLIBC if machine.processor == "x64" else _NEWER_GLIBC
    if obstacle := _unmet_requirement(machine, glibc):
        return UsableBuilds([], obstacle)
    by_backend = _archives_by_backend(release, machine)
    cpu, vulkan = by_backend.get("") or by_backend.get("cpu"), by_backend.get("vulkan")
    usable, drawback = [], ""
    if nvidia := [card for card in machine.cards if card.kind == "cuda"]:
        cuda, why_not = _cuda_build(release, machine, nvidia)
        if cuda and vulkan and len(nvidia) < len(machine.cards):
            backends = cuda.backends.replace(" and", ", Vulkan and")
            cuda = ReleaseBuild(backends, CARD_KINDS, (vulkan, *cuda.assets))
        usable += [cuda] if cuda else []
        drawback = f"{why_not} On NVIDIA's cards, Vulkan is usually slower than CUDA.".lstrip()
    if vulkan and machine.cards:
        usable.append(ReleaseBuild("Vulkan and the CPU", CARD_KINDS, (vulkan,), drawback))
    if cpu and (machine.system, machine.processor) == ("darwin", "arm64"):
        usable.append(ReleaseBuild("Metal and the CPU", ("metal",), (cpu,)))
    elif cpu:
        drawback = "It uses no GPU." if machine.cards else ""
        usable.append(ReleaseBuild("the CPU", (), (cpu,), drawback))
    lacking = f"llama.cpp {release.tag} has no archive for {machine.system} on {machine.processor}."
    return UsableBuilds(usable, "" if usable else lacking)


def _archives_by_backend(release: Release, machine: Machine, prefix: str = "") -> dict[str, Asset]:
    """Key the machine's archives by the backend in their names, such as "cuda-12.8" or ""."""
    system = _ARCHIVE_SYSTEMS.get(machine.system, machine.system)
    name = re.compile(
        rf"{prefix}llama-(?:b\d+-)?bin-{system}-(?:(.+)-)?{machine.processor}\.(?:zip|tar\.gz)"
    )
    matches = ((name.fullmatch(asset.name), asset) for asset in release.assets)
    return {found[1] or "": asset for found, asset in matches if found}


def _unmet_requirement(machine: Machine, glibc: Version, what: str = "release") -> str:
    has = _dotted(machine.version)
    if machine.system == "darwin" and machine.version < _MIN_MACOS:
        return f"llama.cpp's {what} needs macOS {_dotted(_MIN_MACOS)}, and this is {has}."
    if machine.system == "linux" and machine.version < glibc:
        has = has or "another libc"
        return f"llama.cpp's {what} needs glibc {_dotted(glibc)}, and this system has {has}."
    if packages := " and ".join(machine.missing_packages):
        return f"llama.cpp's {what} needs the system's {packages} (as Debian names its packages)."
    return ""


def _cuda_build(
    release: Release, machine: Machine, cards: list[Device]
) -> tuple[ReleaseBuild | None, str]:
    """Return the newest CUDA build that every card can run, or None and the reason."""
    if obstacle := _unmet_requirement(machine, _NEWER_GLIBC, "release for CUDA"):
        return None, obstacle
    builds = _archives_by_backend(release, machine)
    runtimes = _archives_by_backend(release, machine, "cudart-")
    why_not = f"llama.cpp {release.tag} has no CUDA archive with a checksum for this system."
    for backend in sorted(builds.keys() & runtimes.keys(), key=_parse_version, reverse=True):
        toolkit = _parse_version(backend)
        why_not = next(filter(None, (_why_card_cannot_run(card, toolkit) for card in cards)), "")
        if not why_not:
            backends = f"CUDA {_dotted(toolkit)} and the CPU"
            return ReleaseBuild(backends, ("cuda",), (builds[backend], runtimes[backend])), ""
    return None, why_not


def _why_card_cannot_run(card: Device, toolkit: Version) -> str:
    """Say why a card cannot run a CUDA build. What it does not report is left to the build test."""
    capability, driver = card.compute_capability, card.cuda_version
    min_capability = (7, 5) if toolkit >= (13,) else (5, 0)
    if capability and capability < min_capability:
        return (
            f"CUDA {_dotted(toolkit)} needs compute capability {_dotted(min_capability)}, and"
            f" {card.id} has {_dotted(capability)}."
        )
    needed = (toolkit[0], 0) if toolkit >= (13,) and capability not in _PTX_ONLY else toolkit
    if driver and driver < needed:
        return (
            f"The CUDA build needs a driver for CUDA {_dotted(needed)}, and NVIDIA's driver here is"
            f" for {_dotted(driver)}. Update the driver and install again to get that build."
        )
    return ""


def _parse_version(text: str) -> Version:
    return tuple(map(int, re.findall(r"\d+", text)))


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))
