"""Keeping the caches of one key, or one `cache_group`, from those of the rest."""

import contextlib
import functools
import hashlib
import hmac
import secrets

import structlog

from infermux.config.schema import Key, Server
from infermux.core.paths import state_dir
from infermux.core.prefixes import UNSTORED_SALT
from infermux.core.record import Record
from infermux.system import files

SALT_HEADER = "x-infermux-cache-salt"
# Passes a request's `store: false` on to another gateway.
STORE_HEADER = "x-infermux-store"
_SECRET_BYTES = 32

log = structlog.get_logger()


def tenant_of(key: Key) -> str:
    """Name a key's tenant. The empty name is the tenant of callers with no key."""
    if key.cache_group is None:
        return f"key {hashlib.sha256(key.key.encode()).hexdigest()}"
    return key.cache_group and f"group {key.cache_group.strip().casefold()}"


def has_several_tenants(server: Server) -> bool:
    keys = (*server.api_keys, *server.admin_keys)
    groups = {key.key if key.cache_group is None else tenant_of(key) for key in keys}
    return len(groups | ({""} if server.allow_anonymous else set())) > 1


class Salts:
    """Derives cache salts by HMAC, so that no caller can craft a header that gives another's."""

    def __init__(self) -> None:
        # For requests with no salt header, so it holds one salt for each tenant.
        self._cached_salt_of = functools.cache(self._salt_of)

    def assign(self, record: Record) -> None:
        """Salt a request by its tenant and its salt header, which a gateway in front sends."""
        parts = record.caller.tenant, record.relay.get(SALT_HEADER, "")
        salt = ""
        if any(parts):
            salt = self._salt_of(parts) if parts[1] else self._cached_salt_of(parts)
            record.pass_on({SALT_HEADER: salt})
        if not record.may_store:
            # A separate cache keeps this prompt out of another request's snapshot on disk.
            salt = UNSTORED_SALT + salt
            record.pass_on({STORE_HEADER: "false"})
        record.salted(salt, by_caller=bool(parts[1]))

    def _salt_of(self, parts: tuple[str, str]) -> str:
        return hmac.digest(self._secret, repr(parts).encode(), "sha256").hex()

    @functools.cached_property
    def _secret(self) -> bytes:
        """The HMAC key, which is saved so that snapshots outlive a restart."""
        file, fresh = state_dir("cache-secret", "v1"), secrets.token_bytes(_SECRET_BYTES)
        try:
            files.make_private(file.parent)
            with contextlib.suppress(FileNotFoundError):
                if len(kept := file.read_bytes()) == _SECRET_BYTES:
                    return kept
            with files.atomic_write(file, private=True) as partial:
                partial.write_bytes(fresh)
        except OSError as error:
            log.warning("keys' snapshots will not outlive a restart", reason=str(error))
        return fresh
