"""Keeping the caches of one key, or one `cache_group`, from those of the rest."""

import contextlib
import functools
import hashlib
import hmac
import secrets

import structlog
from msgspec import structs

from infermux.config.schema import Key, Server
from infermux.core.events import Finish
from infermux.core.paths import state_dir
from infermux.core.prefixes import UNSTORED_SALT
from infermux.core.record import Record
from infermux.system import files

HEADER = "x-infermux-cache-salt"
# Passes a request's `store: false` on to another gateway.
STORE_HEADER = "x-infermux-store"
_SECRET_BYTES = 32

log = structlog.get_logger()


def tenant_of(key: Key) -> str:
    """It is empty for the caches that callers with no key have."""
    if key.cache_group is None:
        return f"key {hashlib.sha256(key.key.encode()).hexdigest()}"
    return key.cache_group and f"group {key.cache_group.strip().casefold()}"


def has_several(server: Server) -> bool:
    keys = (*server.api_keys, *server.admin_keys)
    groups = {key.key if key.cache_group is None else tenant_of(key) for key in keys}
    return len(groups | ({""} if server.allow_anonymous else set())) > 1


def uncounted(finish: Finish) -> Finish:
    """For an engine whose count of cached tokens may tell of another tenant's prompt."""
    return structs.replace(finish, usage=structs.replace(finish.usage, cached=0))


class Salts:
    """They are signed, so that no caller can work out a header that gives another's salt."""

    def assign(self, record: Record) -> None:
        """A caller's own header divides its cache further, as a gateway in front of this needs."""
        parts = record.caller.tenant, record.relay.get(HEADER, "")
        if any(parts):
            record.salted_by_caller = bool(parts[1])
            salt = hmac.digest(self._secret, repr(parts).encode(), "sha256").hex()
            record.cache_salt = record.relay[HEADER] = salt
        if not record.may_store:
            # Its caches are kept apart, so that none of it ends up in another's saved state.
            record.cache_salt = UNSTORED_SALT + record.cache_salt
            record.relay[STORE_HEADER] = "false"

    @functools.cached_property
    def _secret(self) -> bytes:
        """It is kept, so that snapshots outlive a restart."""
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
