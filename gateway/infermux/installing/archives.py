"""Fetching an engine's archive, checking it, and unpacking it. All of this blocks."""

import tarfile
import tempfile
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

import httpx

from infermux.core.builds import Archive
from infermux.core.errors import DownloadFailed, SourceUnavailable, quote
from infermux.system import files
from infermux.weights.disk import remove, require_space
from infermux.weights.sources.blobs import sha256_of
from infermux.weights.sources.progress import progress_bar
from infermux.weights.sources.proxies import client_for

# A download that breaks off is resumed, until this many attempts in a row have added nothing.
_FRUITLESS_ATTEMPTS = 3
_TIMEOUT = httpx.Timeout(60, connect=15)
_OFFLINE = "Check the network, or give a mirror's URL or a copy of the archive as --from."


def install(archive: Archive, installation: Path, downloads: Path) -> None:
    """Put an archive's files in an installation. `downloads` keeps a download that is cut off."""
    is_remote = "://" in archive.location
    file = downloads / f"{archive.sha256}-{archive.name}" if is_remote else Path(archive.location)
    if is_remote:
        downloads.mkdir(parents=True, exist_ok=True)
        if not archive.sha256:
            # Nothing would show that the rest belongs to the same file.
            file.unlink(missing_ok=True)
        _download(archive, file)
    if archive.sha256 and (found := sha256_of(file)) != archive.sha256:
        if is_remote:
            file.unlink()
        raise DownloadFailed(
            f"{archive.name} has the wrong checksum: its SHA-256 is {found}, and should be"
            f" {archive.sha256}.",
            "Fetch it again. If it is a build of your own, give its checksum as --sha256.",
        )
    _unpack(file, archive.name, installation / archive.into)


def _download(archive: Archive, file: Path) -> None:
    file.touch()
    fruitless, url = 0, archive.location
    with client_for(url, timeout=_TIMEOUT) as client:
        while (before := file.stat().st_size) != archive.size_bytes or not before:
            try:
                _append(client, archive, file)
                return
            except httpx.HTTPError as error:
                size, reason = file.stat().st_size, quote(str(error) or type(error).__name__)
            if not size:
                raise SourceUnavailable(f"{_shown(url)} cannot be reached: {reason}.", _OFFLINE)
            if (fruitless := 0 if size > before else fruitless + 1) == _FRUITLESS_ATTEMPTS:
                raise DownloadFailed(
                    f"The download of {archive.name} was cut off after {size} bytes: {reason}.",
                    "Run this again, and it goes on from there.",
                )


def _append(client: httpx.Client, archive: Archive, file: Path) -> None:
    start = file.stat().st_size
    headers = {"accept-encoding": "identity"} | ({"range": f"bytes={start}-"} if start else {})
    with client.stream("GET", archive.location, headers=headers) as response:
        if start and response.status_code == httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE:
            return
        if not response.is_success:
            cause = f"{_shown(archive.location)} answered HTTP {response.status_code}."
            raise SourceUnavailable(cause, _OFFLINE)
        start *= response.status_code == httpx.codes.PARTIAL_CONTENT
        left = int(response.headers.get("content-length", 0))
        require_space(file.parent, left)
        bar = progress_bar(archive.name, start + left if left else None, "B", initial=start)
        with bar, file.open("ab" if start else "wb") as target:
            for chunk in response.iter_raw():
                bar.update(target.write(chunk))


def _shown(url: str) -> str:
    """The URL without the password or the token that a mirror's may have."""
    return str(httpx.URL(url).copy_with(userinfo=b"", query=None))


def _unpack(file: Path, name: str, target: Path) -> None:
    """The files go over those that are there, since one build may be made of several archives."""
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        try:
            (_unpack_zip if name.lower().endswith(".zip") else _unpack_tar)(file, Path(scratch))
        except tarfile.FilterError as error:
            raise _escape(name, error.tarinfo.name) from None
        except _Escapes as error:
            raise _escape(name, str(error)) from None
        except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, KeyError) as error:
            cause = f"{name} is cut off, or is not an archive: {quote(str(error))}."
            raise DownloadFailed(cause, "Fetch it again.") from None
        top = Path(scratch)
        while len(inside := list(top.iterdir())) == 1 and inside[0].is_dir():
            if inside[0].is_symlink():
                raise _escape(name, inside[0].name)
            top = inside[0]
        # Without its top folder, a link that led to the archive's root would lead outside.
        for link in filter(Path.is_symlink, top.rglob("*")):
            if ".." in link.readlink().parts and not _stays_inside(link, top):
                raise _escape(name, link.name)
        for path in inside:
            remove(target / path.name)
            files.replace(path, target / path.name)


def _stays_inside(link: Path, top: Path) -> bool:
    climbs = link.readlink().parts.count("..")
    return climbs < len(link.relative_to(top).parts)


class _Escapes(Exception):
    """Holds the name of a member that would be written outside the archive's folder."""


def _check_name(member: str) -> None:
    """Both libraries would quietly move some such members into the folder."""
    path = PureWindowsPath(member)
    if path.anchor or ".." in path.parts:
        raise _Escapes(member)


def _unpack_tar(file: Path, folder: Path) -> None:
    def checked(member: tarfile.TarInfo, destination: str) -> tarfile.TarInfo:
        _check_name(member.name)
        require_space(folder, member.size)
        return tarfile.data_filter(member, destination)

    with tarfile.open(file) as archive:
        archive.extractall(folder, filter=checked)


def _unpack_zip(file: Path, folder: Path) -> None:
    with zipfile.ZipFile(file) as archive:
        require_space(folder, sum(member.file_size for member in archive.infolist()))
        for member in archive.infolist():
            _check_name(member.filename)
            # A zip keeps no permissions, and its programs must be able to run.
            Path(archive.extract(member, folder)).chmod(0o755)


def _escape(archive: str, member: str) -> DownloadFailed:
    cause = f"{archive} has a path that leads outside the archive: {quote(member)}."
    return DownloadFailed(cause, "Nothing was installed. Get the archive from its makers.")
