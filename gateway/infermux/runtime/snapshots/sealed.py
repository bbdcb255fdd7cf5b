"""A snapshot on disk that only this run of the gateway can read, for `store: false`.

The file has the size of its index, then the index, and then the engine's state. Each of those two
is a nonce, AES-GCM's ciphertext and its tag. No later run can read it, so it has no version.
"""

import contextlib
import os
import secrets
import shutil
import struct
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import psutil

from infermux.core.engine import SealingKey
from infermux.core.paths import cache_dir
from infermux.runtime.snapshots.files import Damaged, Fill
from infermux.system.files import anonymous_pages, atomic_write, make_private

_COUNT, _SIZES = struct.Struct("<Q"), struct.Struct("<QQ")
_KEY_BYTES, _NONCE_BYTES, _TAG_BYTES = 32, 12, 16
_PIECE_BYTES = 2**22


def root() -> Path:
    """It has a folder for each gateway that is running, and beside that a lock which it holds."""
    return cache_dir("snapshots", "unstored")


@contextlib.contextmanager
def sealing_key() -> Iterator[SealingKey | None]:
    """A new key, or None if the cache cannot be written. It clears up after killed gateways."""
    folder = root() / secrets.token_hex(8)
    lock = filelock.FileLock(folder.with_suffix(".lock"), blocking=False)
    try:
        make_private(root())
        for stale in root().glob("*.lock"):
            with contextlib.suppress(OSError):
                with filelock.FileLock(stale, blocking=False):
                    shutil.rmtree(stale.with_suffix(""), ignore_errors=True)
                stale.unlink()
        lock.acquire()
    except OSError:
        yield None
        return
    try:
        yield SealingKey(secrets.token_bytes(_KEY_BYTES), str(folder))
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        lock.release()
        with contextlib.suppress(OSError):
            Path(lock.lock_file).unlink()


def write(path: Path, key: SealingKey, tokens: list[int], least: int, state: memoryview) -> None:
    index = _SIZES.pack(least, len(state)) + array("q", tokens).tobytes()
    with atomic_write(path) as partial, partial.open("wb") as file:
        file.write(_COUNT.pack(len(index)))
        _encrypt(memoryview(index), key, file)
        _encrypt(state, key, file)


def in_memory(size: int, fill: Fill) -> memoryview:
    """A state that must not be copied straight into a file's pages, as others are."""
    fill(state := _pages(size))
    return state


def read_index(path: Path, key: SealingKey) -> tuple[list[int], int, int]:
    """Its tokens, the shortest usable prefix, and its state's size."""
    with path.open("rb") as file:
        return _index_in(file, key)


def read_state(path: Path, key: SealingKey) -> memoryview:
    with path.open("rb") as file:
        *_, size = _index_in(file, key)
        return _decrypt(file, key, _pages(size))


def _pages(size: int) -> memoryview:
    if size > psutil.virtual_memory().available // 2:
        raise MemoryError("there is too little free memory to encrypt or decrypt it")
    return anonymous_pages(size)


def _index_in(file: BinaryIO, key: SealingKey) -> tuple[list[int], int, int]:
    count = int.from_bytes(file.read(_COUNT.size), "little")
    if count > os.fstat(file.fileno()).st_size:
        raise Damaged
    index = _decrypt(file, key, memoryview(bytearray(count)))
    least, size = _SIZES.unpack_from(index)
    return array("q", index[_SIZES.size :].tobytes()).tolist(), least, size


def _cipher(key: SealingKey, nonce: bytes) -> Any:
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

    return Cipher(algorithms.AES(key.secret), modes.GCM(nonce))


def _encrypt(plain: memoryview, key: SealingKey, file: BinaryIO) -> None:
    file.write(nonce := secrets.token_bytes(_NONCE_BYTES))
    stream = _cipher(key, nonce).encryptor()
    for at in range(0, len(plain), _PIECE_BYTES):
        file.write(stream.update(plain[at : at + _PIECE_BYTES]))
    file.write(stream.finalize() + stream.tag)


def _decrypt(file: BinaryIO, key: SealingKey, plain: memoryview) -> memoryview:
    from cryptography.exceptions import InvalidTag

    try:
        stream = _cipher(key, file.read(_NONCE_BYTES)).decryptor()
        for at in range(0, len(plain), _PIECE_BYTES):
            piece = plain[at : at + _PIECE_BYTES]
            piece[:] = stream.update(file.read(len(piece)))
        stream.finalize_with_tag(file.read(_TAG_BYTES))
    except (InvalidTag, ValueError):
        raise Damaged from None
    return plain
