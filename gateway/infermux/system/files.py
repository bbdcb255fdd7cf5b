"""Mapped memory, and the files behind it or behind a device."""

import mmap
import os
from pathlib import Path


def anonymous_pages(size: int) -> memoryview:
    """Unlike a bytearray's, these go back to the system as soon as they are dropped."""
    return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))


def reserve(descriptor: int, size: int) -> None:
    """Writing to a mapped page that the disk has no room for would kill the process."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, size)
        return
    while size:
        size -= os.write(descriptor, bytes(min(size, 2**22)))


def closed_device_files() -> dict[Path, str]:
    """The accelerators' files that this user may not open, each with the command that allows it."""
    nodes = (*Path("/dev/dri").glob("renderD*"), *Path("/dev/accel").glob("*"), Path("/dev/kfd"))
    return {
        node: f"sudo usermod -aG {node.stat().st_gid} $USER"
        for node in nodes
        if node.exists() and not os.access(node, os.R_OK | os.W_OK)
    }
