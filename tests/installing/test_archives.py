"""Fetching and unpacking an engine's archive, whole or damaged."""

import hashlib
import io
import tarfile
import zipfile

import pytest

from infermux.installing import archives
from infermux.sdk.unstable import Archive, DownloadFailed, SourceUnavailable
from tests.servers.releases import serving_releases

PROGRAM = bytes(range(256)) * 400


def tarball(*members):
    """Each member is a file's name, or a link's name and its target."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz", compresslevel=0) as archive:
        for member in members:
            entry = tarfile.TarInfo(member if isinstance(member, str) else member[0])
            if isinstance(member, str):
                entry.size = len(PROGRAM)
            else:
                entry.type, entry.linkname = tarfile.SYMTYPE, member[1]
            archive.addfile(entry, io.BytesIO(PROGRAM))
    return file.getvalue()


def zipped(*names):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name in names:
            archive.writestr(name, PROGRAM)
    return file.getvalue()


@pytest.fixture
def releases():
    with serving_releases() as site:
        yield site


@pytest.fixture
def install(releases, tmp_path):
    def run(name, data, sha256=None):
        releases.publish("b1", **{name: data})
        url = f"{releases.url}/ggml-org/llama.cpp/releases/download/b1/{name}"
        archive = Archive(
            name=name, location=url, sha256=sha256 or hashlib.sha256(data).hexdigest()
        )
        archives.install(archive, tmp_path / "a/new", tmp_path / "downloads")
        return {path.name: path.read_bytes() for path in (tmp_path / "a/new/bin").iterdir()}

    return run


def test_several_archives_make_one_flat_folder(install):
    install("main.tar.gz", tarball("llama-b1/server", "llama-b1/library"))
    install("runtime.tar.gz", tarball("cudart-llama-b1/runtime"))
    files = install("more.zip", zipped("library", "backend"))
    assert files == dict.fromkeys(("server", "library", "runtime", "backend"), PROGRAM)


def test_a_download_that_breaks_off_goes_on_from_there(install, releases):
    data, releases.cuts = tarball("llama-b1/server"), [1000, 2000, 2000, 2000, 2000]
    with pytest.raises(DownloadFailed, match=r"cut off after 2000 bytes.*Run this again") as raised:
        install("main.tar.gz", data)
    assert not isinstance(raised.value, SourceUnavailable)
    releases.cuts = [50_000]
    assert install("main.tar.gz", data) == {"server": PROGRAM}


def test_a_wrong_checksum_unpacks_nothing_and_keeps_nothing(install, tmp_path):
    with pytest.raises(DownloadFailed, match="wrong checksum"):
        install("main.tar.gz", tarball("server"), "0" * 64)
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.tar.gz", tarball("llama-b1/../../escaped")),
        ("a.tar.gz", tarball("/escaped")),
        ("a.tar.gz", tarball(("llama-b1/out", "../../.."), "llama-b1/out/escaped")),
        ("a.tar.gz", tarball(("llama-b1/escaped", "/etc/passwd"))),
        ("a.zip", zipped("../../escaped")),
        ("a.zip", zipped("..\\escaped")),
        ("a.zip", zipped("C:/escaped")),
    ],
    ids=range(7),
)
def test_a_path_that_leads_outside_is_refused(install, tmp_path, name, data):
    with pytest.raises(DownloadFailed, match="leads outside the archive"):
        install(name, data)
    assert not list(tmp_path.rglob("escaped"))


@pytest.mark.parametrize(
    ("name", "data"),
    [("a.tar.gz", tarball("a")[:5000]), ("a.zip", zipped("a")[:5000]), ("a.tar.gz", b"<html>")],
    ids=range(3),
)
def test_a_file_that_is_no_whole_archive(install, name, data):
    with pytest.raises(DownloadFailed, match="cut off, or is not an archive"):
        install(name, data)


def test_a_mirrors_password_is_not_shown(releases, tmp_path):
    url = f"{releases.url.replace('//', '//me:secret@')}/a.zip?token=secret"
    with pytest.raises(SourceUnavailable, match="answered HTTP 404") as raised:
        archives.install(Archive(name="a.zip", location=url, sha256=None), tmp_path, tmp_path)
    assert "secret" not in str(raised.value)
