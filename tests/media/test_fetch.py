"""Links, against servers and files that each test makes."""

import asyncio
import gzip
import os
import socket
import ssl
import threading
from urllib.parse import urlsplit

import pytest
import trustme

from infermux.core.errors import MediaFetchFailed, MediaInvalid, MediaNotAllowed, RequestTooLarge
from infermux.media import files
from infermux.media.arrays import pixels
from infermux.system import loop
from tests.media.support import (
    BLUE,
    RED,
    load,
    load_all,
    opened,
    picture,
    redirect,
    refusal,
    site,
    source,
    untouched,
)


def raw(reply):
    return lambda request: request.wfile.write(reply)


def test_a_download_sends_the_link_as_written_and_nothing_else(monkeypatch, tmp_path):
    def handle(request):
        if request.path == "/first":
            request.answer(307, headers={"location": "/a%2Fb c?s=%2f%3D", "set-cookie": "a=b"})
        else:
            request.answer(200, picture(), {"content-type": "text/html"})

    (tmp_path / "netrc").write_text("machine cdn.test login me password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with site(handle) as (url, seen), untouched() as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy}")
        assert tuple(pixels(load(f"{url}/first"))[0, 0]) == RED
    assert seen[1].path == "/a%2Fb%20c?s=%2f%3D"
    assert seen[1].headers["host"] == urlsplit(url).netloc
    assert not {"cookie", "authorization", "referer"} & {name.lower() for name in seen[1].headers}


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_without_an_injected_resolver(host):
    with site() as (url, _):
        assert load(url.replace("cdn.test", host), allowed_domains=(host,), resolver=None)


def test_a_name_or_a_path_that_httpx_would_refuse_or_tidy():
    with site() as (url, seen):
        link = url.replace("cdn.test", "xn--a.test") + "/a/../b"
        assert load(link, allowed_domains=("xn--a.test",))
    assert (seen[0].headers["host"], seen[0].path) == (urlsplit(link).netloc, "/a/../b")


def test_a_refusal_names_the_host_and_the_setting():
    with untouched() as port:
        link = f"http://cdn.test:{port}/?token"
        message = refusal(MediaNotAllowed, link, allowed_domains=())
        assert "'cdn.test'" in message and "media.allowed_domains" in message
        for host in ("cdn.test", "127.0.0.1", "[::ffff:127.0.0.1]"):
            keys = {"allowed_domains": ("all",), "allowed_networks": ()}
            message = refusal(MediaNotAllowed, link.replace("cdn.test", host), **keys)
            assert "127.0.0.1" in message and "media.allowed_networks" in message


def test_every_link_is_checked_before_any_is_fetched():
    with untouched() as port, pytest.raises(MediaNotAllowed):
        load_all([*(f"http://cdn.test:{port}/{n}" for n in range(9)), f"http://b.test:{port}/"])


@pytest.mark.parametrize(
    "link",
    [
        "http://other.test:{}/?token",
        "//127.0.0.1:{}/",
        "http://cdn.test:{}\\@other.test/",
        "http://me:token@cdn.test:{}/",
        "http://cdn.test:{}/a\tb",
        "gopher://cdn.test:{}/",
    ],
)
def test_what_is_refused_as_a_link_is_refused_as_a_redirect(link):
    with untouched() as port, site(redirect(link.format(port))) as (url, seen):
        refusal(MediaNotAllowed, link.format(port))
        refusal(MediaNotAllowed, url)
    assert len(seen) == 1


def test_a_redirect_to_an_allowed_name_at_a_refused_address():
    async def resolver(host):
        return ["127.0.0.1" if host == "cdn.test" else "127.0.0.2"]

    with untouched("127.0.0.2") as port, site(redirect(f"http://b.test:{port}")) as (url, _):
        message = refusal(MediaNotAllowed, url, resolver=resolver, allowed_domains=("all",))
    assert all(words in message for words in ("'cdn.test'", "'b.test'", "allowed_networks"))


def test_a_redirect_never_leads_to_a_file(tmp_path):
    (file := tmp_path / "a.png").write_bytes(picture())
    with site(redirect(file.as_uri())) as (url, _):
        refusal(MediaNotAllowed, url, allowed_local_paths=(str(tmp_path),))


@pytest.mark.parametrize("most", [0, 3])
def test_redirects_are_counted(most):
    with site(redirect("/again")) as (url, seen):
        assert "media.max_redirects" in refusal(MediaFetchFailed, url, max_redirects=most)
    assert len(seen) == most + 1


def test_the_checked_address_is_the_one_dialled():
    answers = [["127.0.0.2", "127.0.0.1"], ["127.0.0.2"]]

    async def resolver(host):
        return answers.pop(0)

    with site() as (url, seen), untouched("127.0.0.2", urlsplit(url).port):
        assert load(url, resolver=resolver)
    assert (len(seen), len(answers)) == (1, 1)


@pytest.mark.parametrize(
    ("certified", "trusted", "works"),
    [("cdn.test", True, True), ("127.0.0.1", True, False), ("cdn.test", False, False)],
)
def test_tls_is_verified_against_the_name(certified, trusted, works):
    authority, asked = trustme.CA(), []
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(client)
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(certified).configure_cert(server)
    server.sni_callback = lambda _, name, __: asked.append(name)

    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % len(picture()) + picture())
        writer.close()

    async def run():
        async with (
            await asyncio.start_server(answer, "127.0.0.1", 0, ssl=server) as listener,
            opened(tls=client if trusted else None) as loader,
        ):
            port = listener.sockets[0].getsockname()[1]
            return await loader.load([source(f"https://cdn.test:{port}/")])

    if works:
        assert loop.run(run())
    else:
        with pytest.raises(MediaFetchFailed, match="certificate"):
            loop.run(run())
    assert asked == ["cdn.test"]


def test_a_server_that_does_not_speak_tls():
    async def answer(reader, writer):
        await reader.read(1)
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        writer.close()

    async def run():
        async with (
            await asyncio.start_server(answer, "127.0.0.1", 0) as listener,
            opened() as loader,
        ):
            await loader.load([source(f"https://cdn.test:{listener.sockets[0].getsockname()[1]}/")])

    with pytest.raises(MediaFetchFailed, match="TLS handshake"):
        loop.run(run())


def endless(request):
    request.wfile.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
    while True:
        request.wfile.write(b"1000\r\n" + bytes(4096) + b"\r\n")


def gzipped(data):
    return lambda request: request.answer(200, gzip.compress(data), {"content-encoding": "gzip"})


@pytest.mark.parametrize(
    "handle",
    [
        raw(b"HTTP/1.1 200 OK\r\ncontent-length: 99999999999\r\n\r\n"),
        endless,
        gzipped(bytes(2**22)),
    ],
    ids=["declared", "endless", "compressed"],
)
def test_size_is_limited_while_downloading(handle):
    with site(handle) as (url, _):
        assert "limits.media_size" in refusal(RequestTooLarge, url, media_size=50_000)


def test_a_file_that_is_stored_compressed():
    with site(gzipped(picture())) as (url, _):
        assert load(url, media_size=1000) == load(picture())


def test_the_time_limit_covers_the_whole_download():
    def trickle(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        while not threading.Event().wait(0.01):
            request.wfile.write(b"x")

    async def stuck(host):
        await asyncio.Event().wait()

    with site(trickle) as (url, _):
        assert "media.fetch_timeout" in refusal(MediaFetchFailed, url, fetch_timeout=0.1)
        assert "fetch_timeout" in refusal(MediaFetchFailed, url, fetch_timeout=0.01, resolver=stuck)


@pytest.mark.parametrize(
    "reply",
    [
        b"",
        b"not HTTP\r\n\r\n",
        b"HTTP/1.1 404 token\r\n\r\ntoken",
        b"HTTP/1.1 302 Found\r\n\r\n",
        b"HTTP/1.1 200 OK\r\ncontent-length: 100\r\n\r\nshort",
        b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\nxyz\r\n",
        b"HTTP/1.1 200 OK\r\ncontent-encoding: gzip\r\n\r\nnot gzip",
    ],
)
def test_bad_replies(reply):
    with site(raw(reply)) as (url, _):
        assert "'cdn.test'" in refusal(MediaFetchFailed, f"{url}/?token")


def test_hosts_that_cannot_be_reached():
    async def unknown(host):
        raise socket.gaierror

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        link = f"http://cdn.test:{closed.getsockname()[1]}/?token"
        assert "cannot be reached" in refusal(MediaFetchFailed, link)
        assert "no address" in refusal(MediaFetchFailed, link, resolver=unknown)


@pytest.mark.parametrize("head", [b"", b"HTTP/1.1 200 OK\r\n\r\nsome"])
def test_cancelling_closes_the_connection(head):
    began, closed, outcomes = threading.Event(), threading.Event(), []

    def hang(request):
        request.wfile.write(head)
        began.set()
        try:
            request.rfile.read(1)
        finally:
            closed.set()

    async def run(url):
        async with opened(on_fetch=outcomes.append, fetch_timeout=float("inf")) as loader:
            task = asyncio.create_task(loader.load([source(url)]))
            assert await asyncio.to_thread(began.wait, 60)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert await asyncio.to_thread(closed.wait, 60)

    with site(hang) as (url, _):
        loop.run(run(url))
    assert outcomes == ["cancelled"]


def test_local_files(tmp_path):
    inside, outside = tmp_path / "pics", tmp_path / "pics-private"
    for folder, colour in ((inside, RED), (outside, BLUE)):
        folder.mkdir()
        (folder / "a b.png").write_bytes(picture(colour))
    (tmp_path / "alias").symlink_to(inside)
    (inside / "near").symlink_to(inside / "a b.png")
    (inside / "away").symlink_to(outside)
    (inside / "loop").symlink_to(inside / "loop")
    (inside / "empty").touch()
    os.mkfifo(inside / "pipe")
    url, keys = inside.as_uri(), {"allowed_local_paths": (str(tmp_path / "alias"),)}

    assert load(f"{url}/a%20b.png", **keys) == load(f"{url}/near", **keys) == load(picture(RED))
    assert "media.allowed_local_paths" in refusal(MediaNotAllowed, f"{url}/near")
    for tail in ("-private/a b.png", "/%2e%2e/pics-private/a b.png", "/away/a b.png", "/away/no"):
        refusal(MediaNotAllowed, url + tail, **keys)
    refusal((MediaNotAllowed, MediaFetchFailed), f"{url}/loop/../away/a b.png", **keys)
    for tail in ("", "/pipe", "/missing", "/loop"):
        refusal(MediaFetchFailed, url + tail, **keys)
    refusal(MediaInvalid, f"{url}/empty", **keys)
    refusal(RequestTooLarge, f"{url}/near", media_size=10, **keys)
    # As if links had been put there after the check.
    for swapped in (inside / "away" / "a b.png", inside / "near"):
        with pytest.raises(MediaFetchFailed):
            files.read(swapped, 1000)
