"""The dashboard's static files. They hold no data: the page asks /admin for it, with a key."""

from importlib.resources import files

from litestar import Response, get
from litestar.exceptions import NotFoundException
from litestar.handlers import HTTPRouteHandler
from litestar.params import FromPath

_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' blob:",
    "media-src blob:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With no policy to make one, no string can be parsed as markup, even by our own scripts.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-cache",
}


def dashboard_routes() -> list[HTTPRouteHandler]:
    # Read once, so that no request names a path on disk.
    found = {
        file.name: (file.read_bytes(), media_type)
        for file in (files(__name__) / "static").iterdir()
        if (media_type := _TYPES.get(file.name.rpartition(".")[2]))
    }

    def reply(name: str) -> Response[bytes]:
        if name not in found:
            raise NotFoundException
        content, media_type = found[name]
        return Response(content, media_type=media_type, headers=_HEADERS)

    @get("/ui")
    async def page() -> Response[bytes]:
        """The dashboard."""
        return reply("index.html")

    @get("/ui/{name:str}")
    async def asset(name: FromPath[str]) -> Response[bytes]:
        """One of the dashboard's scripts, styles or images."""
        return reply(name)

    return [page, asset]
