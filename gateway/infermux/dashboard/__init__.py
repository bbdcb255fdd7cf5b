"""The dashboard's static files. They hold no data: the page asks /admin for it, with a key."""

from importlib.resources import files

from litestar import Controller, Response, Router, get
from litestar.exceptions import NotFoundException
from litestar.params import FromPath

_MEDIA_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' blob:",
    "media-src blob:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # Only the sanitizer can parse a string as markup.
    "require-trusted-types-for 'script'",
    "trusted-types dompurify",
)
_HEADERS = {
    "content-security-policy": "; ".join(_CONTENT_SECURITY_POLICY),
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",
    "referrer-policy": "no-referrer",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-cache",
}


class DashboardController(Controller):
    path = "/ui"

    def __init__(self, owner: Router) -> None:
        super().__init__(owner)
        # Read once, so that no request names a path on disk.
        self._files = {
            file.name: (file.read_bytes(), media_type)
            for folder in ("static", "vendor")
            for file in (files(__name__) / folder).iterdir()
            if (media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]))
        }

    @get()
    async def page(self) -> Response[bytes]:
        """The dashboard."""
        return self._reply("index.html")

    @get("/{name:str}")
    async def asset(self, name: FromPath[str]) -> Response[bytes]:
        """One of the dashboard's scripts, styles or images."""
        return self._reply(name)

    def _reply(self, name: str) -> Response[bytes]:
        if name not in self._files:
            raise NotFoundException
        content, media_type = self._files[name]
        return Response(content, media_type=media_type, headers=_HEADERS)
