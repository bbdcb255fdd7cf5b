"""A snapshot on disk that only this run of the gateway can read, for `store: false`.

The file has the size of its index, then the index, and then the engine's state. Each of those two
is a nonce, AES-GCM's ciphertext and its tag. No later run can read it, so it has no version.
"""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import psutil

from infermux.core.paths import cache_dir
from infermux.core.placement import SealingKey
from infermux.runtime.snapshots.files import Damaged, Index, unpack_index
from infermux.system.files import anonymous_pages, atomic_write, make_private

_LENGTH_BYTES = 8
_KEY_BYTES, _NONCE_BYTES, _TAG_BYTES = 32, 12, 16
_CHUNK_BYTES = 2**22


def root() -> Path:
    """Return the folder in which each running gateway has a subfolder, and holds a lock file."""
    return cache_dir("snapshots", "unstored")


@contextlib.contextmanager
def sealing_key() -> Iterator[SealingKey | None]:
    """Yield a new key, or None if the cache is not writable. Deletes killed gateways' files."""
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


def write(path: Path, key: SealingKey, index: bytes, state: memoryview) -> None:
    with atomic_write(path) as partial, partial.open("wb") as file:
        file.write(len(index).to_bytes(_LENGTH_BYTES, "little"))
        _encrypt(memoryview(index), key, file)
        _encrypt(state, key, file)


def read_index(path: Path, key: SealingKey) -> Index:
    with path.open("rb") as file:
        return _decrypt_index(file, key)


def read_state(path: Path, key: SealingKey) -> memoryview:
    with path.open("rb") as file:
        size = _decrypt_index(file, key).state_bytes
        return _decrypt(file, key, plaintext_buffer(size))


def plaintext_buffer(size: int) -> memoryview:
    if size > psutil.virtual_memory().available // 2:
        raise MemoryError("there is too little free memory to encrypt or decrypt it")
    return anonymous_pages(size)


def _decrypt_index(file: BinaryIO, key: SealingKey) -> Index:
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    if length > os.fstat(file.fileno()).st_size:
        raise Damaged
    return unpack_index(_decrypt(file, key, memoryview(bytearray(length))).tobytes())


def _cipher(key: SealingKey, nonce: bytes) -> Any:
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

    return Cipher(algorithms.AES(key.secret), modes.GCM(nonce))


def _encrypt(plain: memoryview, key: SealingKey, file: BinaryIO) -> None:
    file.write(nonce := secrets.token_bytes(_NONCE_BYTES))
    stream = _cipher(key, nonce).encryptor()
    for at in range(0, len(plain), _CHUNK_BYTES):
        file.write(stream.update(plain[at : at + _CHUNK_BYTES]))
    file.write(stream.finalize() + stream.tag)


def _decrypt(file: BinaryIO, key: SealingKey, plain: memoryview) -> memoryview:
    from cryptography.exceptions import InvalidTag

    try:
        stream = _cipher(key, file.read(_NONCE_BYTES)).decryptor()
        for at in range(0, len(plain), _CHUNK_BYTES):
            chunk = plain[at : at + _CHUNK_BYTES]
            chunk[:] = stream.update(file.read(len(chunk)))
        stream.finalize_with_tag(file.read(_TAG_BYTES))
    except (InvalidTag, ValueError):
        raise Damaged from None
    return plain
