"""Finding the key that a request has, and so who its caller is."""

import hashlib
import hmac

from litestar.types import Scope

from infermux.api.http.body import header
from infermux.api.http.sites import check_browser, is_local
from infermux.config.schema import Key, Server
from infermux.core.errors import Forbidden, InvalidApiKey
from infermux.core.record import Caller
from infermux.request_path.tenants import has_several, tenant_of


def caller_of(scope: Scope) -> Caller:
    caller: Caller = scope["state"]["caller"]
    return caller


def require_admin(scope: Scope, server: Server, what: str) -> None:
    if not (server.api_keys or server.admin_keys):
        if not is_local(scope):
            raise Forbidden(
                f"With no key, {what} answers only programs on the gateway's own machine.",
                "Call it there, at 127.0.0.1 or localhost, or set `server.admin_keys`.",
            )
    elif not _matching(given := given_keys(scope), server.admin_keys):
        error = Forbidden if _matching(given, server.api_keys) else InvalidApiKey
        raise error(f"{what} takes an admin key.", "Send one of `server.admin_keys`.")


def key_of(given: list[bytes], server: Server) -> Key | None:
    """The valid key among a request's `given_keys`, if any."""
    return _matching(given, (*server.admin_keys, *server.api_keys))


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
    among_others, has_rivals = has_several(server), count + server.allow_anonymous > 1
    if key is None:
        # Without `allow_anonymous`, it reaches only the open routes and public metrics.
        models = ("*",) if server.allow_anonymous else ()
        return Caller(models=models, among_others=among_others, has_rivals=has_rivals)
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
        reads_all_metrics=not key.models or ("*" in key.models and not key.requests_per_minute),
    )


def given_keys(scope: Scope) -> list[bytes]:
    """The digest of each key that the request has, valid or not."""
    scheme, _, token = header(scope, b"authorization").partition(" ")
    given = (token if scheme.lower() == "bearer" else "", header(scope, b"x-api-key"))
    return [_digest(text.strip()) for text in given if text.strip()]


def _digest(key: str) -> bytes:
    """Of one length, so that comparing shows nothing of a key's."""
    return hashlib.blake2s(key.encode()).digest()


def _matching(given: list[bytes], keys: tuple[Key, ...]) -> Key | None:
    found = [key for key in keys for one in given if hmac.compare_digest(_digest(key.key), one)]
    return found[0] if found else None
