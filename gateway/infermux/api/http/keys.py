"""Identifying a request's caller by its API key."""

import hashlib
import hmac

from litestar.types import Scope

from infermux.api.http.body import header
from infermux.api.http.sites import check_browser, is_local
from infermux.config.access import account_of
from infermux.config.schema import Key, Server
from infermux.core.errors import Forbidden, InvalidApiKey
from infermux.core.record import Caller
from infermux.request_path.tenants import has_several_tenants, tenant_of


def caller_of(scope: Scope) -> Caller:
    caller: Caller = scope["state"]["caller"]
    return caller


def require_admin(caller: Caller, server: Server, what: str) -> None:
    if caller.is_admin:
        return
    if not (server.api_keys or server.admin_keys):
        raise Forbidden(
            f"With no key, {what} answers only programs on the gateway's own machine.",
            "Call it there, at 127.0.0.1 or localhost, or set `server.admin_keys`.",
        )
    error = Forbidden if caller.identity else InvalidApiKey
    raise error(f"{what} takes an admin key.", "Send one of `server.admin_keys`.")


def key_of(given: list[bytes], server: Server) -> Key | None:
    """Return the valid key among a request's `given_keys`, if any. An admin's key wins."""
    keys = (*server.admin_keys, *server.api_keys)
    found = [key for key in keys for one in given if hmac.compare_digest(_digest(key.key), one)]
    return found[0] if found else None


def check_keyless(scope: Scope, path: str, server: Server) -> None:
    """Raise unless a request with no valid key may use this path."""
    if path == "/metrics" and server.public_metrics:
        return
    if (server.api_keys or server.admin_keys) and (
        path == "/metrics" or not server.allow_anonymous
    ):
        cause = "The API key is not valid." if given_keys(scope) else "The request has no API key."
        raise InvalidApiKey(cause, "Send one as `Authorization: Bearer KEY`, or as `x-api-key`.")
    check_browser(scope, server)


def caller_with(key: Key | None, scope: Scope, server: Server) -> Caller:
    if not (count := len(server.api_keys) + len(server.admin_keys)):
        return Caller(ceiling="high", is_admin=is_local(scope))
    among_others, has_rivals = has_several_tenants(server), count + server.allow_anonymous > 1
    if key is None:
        # Without `allow_anonymous`, this caller reaches only the open routes and public metrics.
        models = ("*",) if server.allow_anonymous else ()
        return Caller(models=models, among_others=among_others, has_rivals=has_rivals)
    limits = key.requests_per_minute, key.tokens_per_day, key.spend_per_month
    return Caller(
        name=key.name,
        models=key.models,
        identity=_digest(key.key),
        priority=key.priority,
        ceiling=key.priority,
        tenant=tenant_of(key),
        among_others=among_others,
        is_admin=key in server.admin_keys,
        has_rivals=has_rivals,
        reads_all_metrics=not key.models or ("*" in key.models and limits == (None, None, None)),
        account=account_of(key),
        tokens_per_day=key.tokens_per_day,
        spend_per_month=key.spend_per_month,
        may_borrow=key.lend_devices,
    )


def given_keys(scope: Scope) -> list[bytes]:
    """Return the digest of each key that the request sent, valid or not."""
    scheme, _, token = header(scope, b"authorization").partition(" ")
    given = (token if scheme.lower() == "bearer" else "", header(scope, b"x-api-key"))
    return [_digest(text.strip()) for text in given if text.strip()]


def _digest(key: str) -> bytes:
    """Digests have one length, so the time taken to compare them reveals nothing of a key's."""
    return hashlib.blake2s(key.encode()).digest()
