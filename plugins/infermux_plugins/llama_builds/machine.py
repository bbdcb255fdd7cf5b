"""Which of a release's archives suit a machine, by its cards, their driver and its libraries."""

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
_SYSTEMS = {"linux": "ubuntu", "windows": "win", "darwin": "macos"}
_PROCESSORS = {"x86_64": "x64", "amd64": "x64", "aarch64": "arm64", "arm64": "arm64"}
# The builds for x64's CPUs and for Vulkan are made on Ubuntu 22.04, and the others on 24.04.
_OLDER_GLIBC, _NEWER_GLIBC, _MACOS = (2, 34), (2, 38), (13, 3)
# What the Linux builds take from the system, each with Debian's name for its package.
_LINUX_LIBRARIES = {"libgomp.so.1": "libgomp1", "libssl.so.3": "libssl3"}
# CUDA 13's builds have only PTX for these cards, which the driver must be new enough to compile.
_ONLY_PTX = ((7, 5), (8, 0), (9, 0))


class Machine(NamedTuple):
    # As `infermux.sdk.OS` and the archives name them.
    system: str
    processor: str
    # Of glibc or of macOS. It is empty on Windows, and on a Linux with another libc.
    version: Version = ()
    cards: tuple[Device, ...] = ()
    missing_packages: tuple[str, ...] = ()


class Choice(NamedTuple):
    # What it computes on, such as "Vulkan and the CPU".
    backends: str
    card_kinds: tuple[str, ...]
    # Each is unpacked over those before it.
    assets: tuple[Asset, ...]
    drawback: str = ""


class Choices(NamedTuple):
    # Best first.
    usable: list[Choice]
    # Why the machine can run none of them, if so.
    obstacle: str = ""


def this_machine(devices: Sequence[Device]) -> Machine:
    libc, libc_version = platform.libc_ver()
    version = platform.mac_ver()[0] if OS == "darwin" else libc_version * (libc == "glibc")
    needed = _LINUX_LIBRARIES if OS == "linux" else {}
    return Machine(
        OS,
        _PROCESSORS.get(platform.machine().lower(), platform.machine()),
        _numbers(version),
        tuple(device for device in devices if device.kind in (*CARD_KINDS, "metal")),
        tuple(package for library, package in needed.items() if not _loads(library)),
    )


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def choices(release: Release, machine: Machine) -> Choices:
    if obstacle := _obstacle(machine, _OLDER_GLIBC if machine.processor == "x64" else _NEWER_GLIBC):
        return Choices([], obstacle)
    by_backend = _archives(release, machine)
    cpu, vulkan = by_backend.get("") or by_backend.get("cpu"), by_backend.get("vulkan")
    usable, drawback = [], ""
    if nvidia := [card for card in machine.cards if card.kind == "cuda"]:
        cuda, why_not = _cuda_choice(release, machine, nvidia)
        if cuda and vulkan and len(nvidia) < len(machine.cards):
            backends = cuda.backends.replace(" and", ", Vulkan and")
            cuda = Choice(backends, CARD_KINDS, (vulkan, *cuda.assets))
        usable += [cuda] if cuda else []
        drawback = f"{why_not} On NVIDIA's cards, Vulkan is usually slower than CUDA.".lstrip()
    if vulkan and machine.cards:
        usable.append(Choice("Vulkan and the CPU", CARD_KINDS, (vulkan,), drawback))
    if cpu and (machine.system, machine.processor) == ("darwin", "arm64"):
        usable.append(Choice("Metal and the CPU", ("metal",), (cpu,)))
    elif cpu:
        usable.append(Choice("the CPU", (), (cpu,), "It uses no GPU." * bool(machine.cards)))
    lacking = f"llama.cpp {release.tag} has no archive for {machine.system} on {machine.processor}."
    return Choices(usable, "" if usable else lacking)


def _archives(release: Release, machine: Machine, prefix: str = "") -> dict[str, Asset]:
    """By what their names have between the system and the processor, such as "cuda-12.8"."""
    system = _SYSTEMS.get(machine.system, machine.system)
    name = re.compile(
        rf"{prefix}llama-(?:b\d+-)?bin-{system}-(?:(.+)-)?{machine.processor}\.(?:zip|tar\.gz)"
    )
    matches = ((name.fullmatch(asset.name), asset) for asset in release.assets)
    return {found[1] or "": asset for found, asset in matches if found}


def _obstacle(machine: Machine, glibc: Version) -> str:
    has = _dotted(machine.version)
    if machine.system == "darwin" and machine.version < _MACOS:
        return f"llama.cpp's release needs macOS {_dotted(_MACOS)}, and this is {has}."
    if machine.system == "linux" and machine.version < glibc:
        has = has or "another libc"
        return f"llama.cpp's release needs glibc {_dotted(glibc)}, and this system has {has}."
    if packages := " and ".join(machine.missing_packages):
        return f"llama.cpp's release needs the system's {packages} (as Debian names its packages)."
    return ""


def _cuda_choice(
    release: Release, machine: Machine, cards: list[Device]
) -> tuple[Choice | None, str]:
    """The latest CUDA build that every card can run, or else why there is none."""
    if obstacle := _obstacle(machine, _NEWER_GLIBC):
        return None, obstacle.replace("release", "release for CUDA")
    builds, runtimes = _archives(release, machine), _archives(release, machine, "cudart-")
    why_not = f"llama.cpp {release.tag} has no CUDA archive with a checksum for this system."
    for backend in sorted(builds.keys() & runtimes.keys(), key=_numbers, reverse=True):
        toolkit = _numbers(backend)
        if not (why_not := next(filter(None, (_cannot_run(c, toolkit) for c in cards)), "")):
            backends = f"CUDA {_dotted(toolkit)} and the CPU"
            return Choice(backends, ("cuda",), (builds[backend], runtimes[backend])), ""
    return None, why_not


def _cannot_run(card: Device, toolkit: Version) -> str:
    """A card that did not say what it supports is left to the test of the installed build."""
    capability, driver = card.compute_capability, card.cuda_version
    least = (7, 5) if toolkit >= (13,) else (5, 0)
    if capability and capability < least:
        return (
            f"CUDA {_dotted(toolkit)} needs compute capability {_dotted(least)}, and {card.id}"
            f" has {_dotted(capability)}."
        )
    needed = (toolkit[0], 0) if toolkit >= (13,) and capability not in _ONLY_PTX else toolkit
    if driver and driver < needed:
        return (
            f"The CUDA build needs a driver for CUDA {_dotted(needed)}, and NVIDIA's driver here is"
            f" for {_dotted(driver)}. Update the driver and install again to get that build."
        )
    return ""


def _numbers(text: str) -> Version:
    return tuple(map(int, re.findall(r"\d+", text)))


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))
