"""A stand-in for GitHub's pages and API of llama.cpp's releases."""

import contextlib
import hashlib
import re
import time
from urllib.parse import parse_qs, urlsplit

from tests.support import http_server

_PAGES, _API = "/ggml-org/llama.cpp", "/api/v3/repos/ggml-org/llama.cpp/releases"


class Releases:
    def __init__(self):
        self.url = ""
        # Each release's files by name, by its tag, oldest first. And each tag's source tarball.
        self.files, self.sources = {}, {}
        self.asked = []
        # Faults: the calls that the API still allows, and where each download in turn breaks off.
        self.calls_left, self.cuts = 60, []

    def publish(self, tag, *paths, **contents):
        self.files.setdefault(tag, {}).update({p.name: p.read_bytes() for p in paths} | contents)

    def handle(self, request):
        url = urlsplit(request.path)
        self.asked.append(url.path)
        if url.path.startswith(_API):
            self._api(request, url.path.removeprefix(_API), parse_qs(url.query))
        elif found := re.fullmatch(f"{_PAGES}/releases/download/(.+)/(.+)", url.path):
            if found[2] in self.files.get(found[1], {}):
                request.answer(302, headers={"location": f"/assets/{found[1]}/{found[2]}?sig=1"})
            else:
                request.answer(404, b"Not Found")
        elif found := re.fullmatch("/assets/(.+)/(.+)", url.path):
            self._download(request, self.files[found[1]][found[2]])
        else:
            tag = url.path.removeprefix(f"{_PAGES}/archive/refs/tags/").removesuffix(".tar.gz")
            request.answer(*((200, self.sources[tag]) if tag in self.sources else (404, b"")))

    def _api(self, request, path, query):
        allowed, self.calls_left = self.calls_left > 0, max(self.calls_left - 1, 0)
        headers = {"x-ratelimit-limit": 60, "x-ratelimit-remaining": self.calls_left}
        headers["x-ratelimit-reset"] = int(time.time()) + 1830
        if not allowed:
            request.answer(403, {"message": "API rate limit exceeded for 127.0.0.1."}, headers)
        elif not path:
            size, page = int(query.get("per_page", [30])[0]), int(query.get("page", [1])[0])
            if page * size < len(self.files):
                headers["link"] = f'<{self.url}{_API}?per_page={size}&page={page + 1}>; rel="next"'
            tags = [*reversed(self.files)][(page - 1) * size : page * size]
            request.answer(200, list(map(self._described, tags)), headers)
        elif (tag := path.removeprefix("/tags/")) in self.files:
            request.answer(200, self._described(tag), headers)
        else:
            request.answer(404, {"message": "Not Found", "status": "404"}, headers)

    def _described(self, tag):
        assets = [
            {
                "name": name,
                "state": "uploaded",
                "size": len(data),
                "digest": f"sha256:{hashlib.sha256(data).hexdigest()}",
                "browser_download_url": f"{self.url}{_PAGES}/releases/download/{tag}/{name}",
            }
            for name, data in self.files[tag].items()
        ]
        return {"tag_name": tag, "draft": False, "prerelease": tag[0] == "b", "assets": assets}

    def _download(self, request, data):
        wanted = re.fullmatch(r"bytes=(\d+)-", request.headers.get("range", ""))
        start = int(wanted[1]) if wanted else 0
        if start >= len(data):
            request.answer(416)
            return
        end = self.cuts.pop(0) if self.cuts else len(data)
        headers = {"content-length": len(data) - start}
        if wanted:
            headers["content-range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        request.answer(206 if wanted else 200, data[start:end], headers)


@contextlib.contextmanager
def serving_releases():
    releases = Releases()
    with http_server(releases.handle) as releases.url:
        yield releases
