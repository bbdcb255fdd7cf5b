"""Downloading an engine's archive, checking its SHA-256, and unpacking it. These block."""

import functools
import tempfile
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

import httpx

from infermux.core.builds import Archive
from infermux.core.errors import DownloadFailed, SourceUnavailable, quote
from infermux.system import files
from infermux.system.tar import tarfile
from infermux.weights.disk import file_size, remove, require_space
from infermux.weights.sources.blobs import sha256_of
from infermux.weights.sources.progress import progress_bar
from infermux.weights.sources.proxies import client_for
from infermux.weights.sources.retries import retry_until_stalled

_MAX_STALLED_ATTEMPTS = 3
_OFFLINE_REMEDY = "Check the network, or give a mirror's URL or a copy of the archive as --from."


def install(archive: Archive, installation: Path, downloads: Path) -> None:
    """Unpack an archive into an installation. A partial download is kept in `downloads`."""
    is_remote = "://" in archive.location
    file = downloads / f"{archive.sha256}-{archive.name}" if is_remote else Path(archive.location)
    if is_remote:
        downloads.mkdir(parents=True, exist_ok=True)
        if not archive.sha256:
            # Without a checksum, a resumed download could mix two different files unnoticed.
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
    def is_resumable(error: BaseException) -> bool:
        return isinstance(error, httpx.HTTPError) and file_size(file) > 0

    file.touch()
    try:
        with client_for(archive.location) as client:
            resume = functools.partial(_append, client, archive, file)
            retry_until_stalled(resume, file, is_resumable, _MAX_STALLED_ATTEMPTS)
    except httpx.HTTPError as error:
        reason = quote(str(error) or type(error).__name__)
        if not (size := file_size(file)):
            cause = f"{_redacted(archive.location)} cannot be reached: {reason}."
            raise SourceUnavailable(cause, _OFFLINE_REMEDY) from None
        raise DownloadFailed(
            f"The download of {archive.name} was cut off after {size} bytes: {reason}.",
            "Run this again, and it goes on from there.",
        ) from None


def _append(client: httpx.Client, archive: Archive, file: Path) -> None:
    start = file_size(file)
    if start and start == archive.size_bytes:
        return
    headers = {"accept-encoding": "identity"} | ({"range": f"bytes={start}-"} if start else {})
    with client.stream("GET", archive.location, headers=headers) as response:
        if start and response.status_code == httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE:
            return
        if not response.is_success:
            cause = f"{_redacted(archive.location)} answered HTTP {response.status_code}."
            raise SourceUnavailable(cause, _OFFLINE_REMEDY)
        if response.status_code != httpx.codes.PARTIAL_CONTENT:
            start = 0
        left = int(response.headers.get("content-length", 0))
        require_space(file.parent, left)
        bar = progress_bar(archive.name, start + left if left else None, "B", initial=start)
        with bar, file.open("ab" if start else "wb") as target:
            for chunk in response.iter_raw():
                bar.update(target.write(chunk))


def _redacted(url: str) -> str:
    """Remove the credentials and the query, which may hold a token, from a mirror's URL."""
    return str(httpx.URL(url).copy_with(userinfo=b"", query=None))


def _unpack(file: Path, name: str, target: Path) -> None:
    """Unpack over the files in `target`, since one build may be made of several archives."""
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        try:
            (_unpack_zip if name.lower().endswith(".zip") else _unpack_tar)(file, Path(scratch))
        except tarfile.FilterError as error:
            raise _unsafe_path_error(name, error.tarinfo.name) from None
        except _UnsafePath as error:
            raise _unsafe_path_error(name, str(error)) from None
        except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, KeyError) as error:
            cause = f"{name} is cut off, or is not an archive: {quote(str(error))}."
            raise DownloadFailed(cause, "Fetch it again.") from None
        top = Path(scratch)
        while len(inside := list(top.iterdir())) == 1 and inside[0].is_dir():
            if inside[0].is_symlink():
                raise _unsafe_path_error(name, inside[0].name)
            top = inside[0]
        # The top folder is stripped, so a symlink to the archive's root would lead outside.
        for link in filter(Path.is_symlink, top.rglob("*")):
            if ".." in link.readlink().parts and not _stays_inside(link, top):
                raise _unsafe_path_error(name, link.name)
        for path in inside:
            remove(target / path.name)
            files.replace(path, target / path.name)


def _stays_inside(link: Path, top: Path) -> bool:
    climbs = link.readlink().parts.count("..")
    return climbs < len(link.relative_to(top).parts)


class _UnsafePath(Exception):
    """Holds the name of a member that would be written outside the archive's folder."""


def _check_name(member: str) -> None:
    """Reject an absolute path or a "..", some of which tarfile and zipfile silently rewrite."""
    path = PureWindowsPath(member)
    if path.anchor or ".." in path.parts:
        raise _UnsafePath(member)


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
            # zipfile does not restore permissions, and the programs must be executable.
            Path(archive.extract(member, folder)).chmod(0o755)


def _unsafe_path_error(archive: str, member: str) -> DownloadFailed:
    cause = f"{archive} has a path that leads outside the archive: {quote(member)}."
    return DownloadFailed(cause, "Nothing was installed. Get the archive from its makers.")
