"""The builds to try for what the user asked of `infermux engines install`, best first."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

from msgspec import structs

from infermux.sdk import Build, NoDevice, quote
from infermux.sdk.unstable import (
    PROGRAM_SUFFIX,
    Archive,
    BuildRequest,
    ConfigError,
    SourceUnavailable,
    sha256_of,
)
from infermux_plugins.llama_builds import compiling, github
from infermux_plugins.llama_builds.machine import CARD_KINDS, Machine, usable_builds
from infermux_plugins.llama_builds.pins import (
    CONDA_NUMBER,
    SERVER_ENGINE,
    TAG,
    Asset,
    Release,
    pinned_release,
)

_MIB, _GIB = 2**20, 2**30
_ARCHIVE_ENDINGS = (".tar.gz", ".tgz", ".tar.xz", ".tar", ".zip")
# Where to look for the programs in a checkout, a build folder or an installation.
_PROGRAM_FOLDERS = ("", "bin", "build/bin", "bin/Release", "build/bin/Release")
# The compressed kernels of conda-forge's CUDA build fail on an older driver.
_MIN_CONDA_CUDA_DRIVER = (12, 4)
_CONDA_DRAWBACK = (
    f"This is conda-forge's b{CONDA_NUMBER}, which lacks later architectures and serves only as"
    " llama-server, without llamacpp's drafts. On Linux it has no AVX, so on the CPU it is 3 to 5"
    " times slower than the release."
)


def builds_for(machine: Machine, wanted: BuildRequest) -> list[Build]:
    source = wanted.source
    if wanted.sha256 and not re.fullmatch(r"[0-9a-f]{64}", wanted.sha256):
        raise ConfigError("--sha256 takes 64 hexadecimal digits.", "Correct it.")
    if wanted == BuildRequest():
        return _with_fallbacks(machine)
    if source in (None, "release"):
        return _from_release(machine, wanted, github.downloads_url(), "release")
    assert source
    if source == "conda":
        _reject_flags(version=wanted.version, sha256=wanted.sha256)
        return _from_conda(machine)
    if source == "source":
        _reject_flags(sha256=wanted.sha256)
        return [_from_source(machine, wanted.version)]
    if re.match(r"https?://", source, re.IGNORECASE):
        if not urlsplit(source).path.lower().endswith(_ARCHIVE_ENDINGS):
            return _from_release(machine, wanted, source.rstrip("/"), "mirror")
        return [_from_archive(source, unquote(urlsplit(source).path.rpartition("/")[2]), wanted)]
    local = url2pathname(urlsplit(source).path) if source.startswith("file://") else source
    if (path := Path(local).expanduser().absolute()).is_file():
        return [_from_archive(str(path), path.name, wanted)]
    if path.is_dir():
        return [_from_folder(path, wanted)]
    raise ConfigError(
        f"There is no file or folder {quote(source)}.",
        "Give --from release, source, conda, your build's folder, an archive or a URL.",
    )


def _reject_flags(**flags: str | None) -> None:
    for flag, value in flags.items():
        if value:
            raise ConfigError(f"--{flag} means nothing with this --from.", "Leave it out.")


def _with_fallbacks(machine: Machine) -> list[Build]:
    """List the pinned release's builds, then the conda and source fallbacks. Uses no network."""
    published, obstacle = _release_builds(
        machine, pinned_release(), github.downloads_url(), "release"
    )
    others = _from_conda(machine)
    if compiling.has_compiler():
        native = _from_source(machine, None)
        # Even conda-forge's build is faster on a card than a native one is on the CPU.
        leaves_cards_idle = any(card.kind not in native.kinds for card in machine.cards)
        others.insert(len(others) if leaves_cards_idle else 0, native)
    return published + [
        structs.replace(build, is_fallback=True, drawback=f"{obstacle} {build.drawback}".strip())
        for build in others
    ]


def _from_release(
    machine: Machine, wanted: BuildRequest, base_url: str, source: str
) -> list[Build]:
    expected, obstacle = usable_builds(pinned_release(), machine)
    if obstacle:
        raise NoDevice(obstacle, "Mend that, or use --from source or --from conda.")

    def suits(release: Release) -> bool:
        """Whether the archive for this machine's cards has been uploaded yet."""
        found = usable_builds(release, machine).usable
        return any(build.card_kinds == expected[0].card_kinds for build in found)

    release = github.find_release(wanted.version, suits)
    builds, obstacle = _release_builds(machine, release, base_url, source)
    if not builds:
        raise SourceUnavailable(obstacle, "Give another --version, or use --from source.")
    if not wanted.sha256:
        return builds
    first, *others = builds[0].archives
    return [
        structs.replace(builds[0], archives=(structs.replace(first, sha256=wanted.sha256), *others))
    ]


def _release_builds(
    machine: Machine, release: Release, base_url: str, source: str
) -> tuple[list[Build], str]:
    """Return the builds of a release that suit the machine, and the reason if there are none."""

    def archive(asset: Asset) -> Archive:
        location = f"{base_url}/{release.tag}/{asset.name}"
        return Archive(name=asset.name, location=location, sha256=asset.sha256)

    usable, obstacle = usable_builds(release, machine)
    converter_source = _source_archive(release.tag, for_converter=True)
    builds = [
        Build(
            engine=SERVER_ENGINE,
            label=f"llama.cpp {release.tag} for {build.backends}",
            kinds=(*build.card_kinds, "cpu"),
            size=2 * _GIB if len(build.assets) > 1 else 200 * _MIB,
            version=release.tag,
            source=source,
            archives=(*map(archive, build.assets), *converter_source),
            drawback=build.drawback,
        )
        for build in usable
    ]
    return builds, obstacle


def _source_archive(tag: str, *, for_converter: bool) -> tuple[Archive, ...]:
    """Return a tag's unchecksummed source. The pinned tag's is in the binding's package instead."""
    if tag == TAG:
        return ()
    note = f"So safetensors will be converted as {TAG} converts them." if for_converter else ""
    name, location = f"llama.cpp-{tag}.tar.gz", github.source_url(tag)
    return (Archive(name=name, location=location, sha256=None, into="source", if_missing=note),)


def _from_archive(location: str, name: str, wanted: BuildRequest) -> Build:
    """Describe a build from one archive. A pinned archive's name implies its pinned checksum."""
    _reject_flags(version=wanted.version)
    pinned, is_remote = dict(pinned_release().assets), "://" in location
    if is_remote and not (wanted.sha256 or name in pinned):
        raise ConfigError(
            f"infermux has no checksum for {quote(name)}.",
            "Give its SHA-256 as --sha256. The release's page shows it beside the file.",
        )
    sha256 = wanted.sha256 or pinned.get(name) or sha256_of(Path(location))
    archives = [Archive(name=name, location=location, sha256=sha256)]
    if "-cuda-" in name:
        runtime = "cudart-" + (re.sub(r"-b\d+-", "-", name) if name.endswith(".zip") else name)
        runtime_location = location.replace(name, runtime)
        if runtime in pinned if is_remote else Path(runtime_location).is_file():
            checksum = pinned.get(runtime) or sha256_of(Path(runtime_location))
            archives.append(Archive(name=runtime, location=runtime_location, sha256=checksum))
    return Build(
        engine=SERVER_ENGINE,
        label=f"llama.cpp from {name}",
        kinds=("cuda",) if "-cuda-" in name else (),
        source="archive",
        archives=tuple(archives),
    )


def _from_folder(path: Path, wanted: BuildRequest) -> Build:
    _reject_flags(version=wanted.version, sha256=wanted.sha256)
    program = f"llama-server{PROGRAM_SUFFIX}"
    for folder in (path / inner for inner in _PROGRAM_FOLDERS):
        if (folder / program).is_file():
            label, own = "your own llama.cpp", str(folder)
            return Build(
                engine=SERVER_ENGINE, label=label, kinds=(), source="folder", own_folder=own
            )
    raise ConfigError(
        f"There is no {program} in {path}, or in its bin or build/bin.",
        "Give the folder of a build that has it, or the file of an archive.",
    )


def _from_source(machine: Machine, version: str | None) -> Build:
    if not compiling.has_compiler():
        cause = "There is no C++ compiler on PATH."
        raise ConfigError(cause, "Install one, such as Debian's build-essential, or omit --from.")
    is_latest = (version or "").lower() == "latest"
    tag = github.find_release(version, bool).tag if is_latest else github.build_tag(version)
    backends, kinds = compiling.gpu_backends(machine.cards)
    idle = [card.id for card in machine.cards if card.kind not in kinds]
    return Build(
        engine=SERVER_ENGINE,
        # The flags are in the label so that changing them causes a new compilation.
        label=f"llama.cpp {tag}, compiled here for {_backends_label(backends)}"
        + (f" with {flags}" if (flags := os.environ.get("CMAKE_ARGS")) else ""),
        kinds=(*kinds, "cpu"),
        size=_GIB,
        version=tag,
        source="source",
        archives=_source_archive(tag, for_converter=False),
        drawback="Compiling takes about ten minutes on two cores, and longer for a GPU."
        + f" It will not use {' or '.join(idle)}, for want of nvcc or Vulkan's glslc." * bool(idle),
    )


def _backends_label(backends: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(backends), "the CPU")))


def _from_conda(machine: Machine) -> list[Build]:
    """List conda-forge's builds. None has ROCm, but all except macOS's have Vulkan for AMD."""

    def build(backends: Sequence[str], kinds: tuple[str, ...], variant: str, size: int) -> Build:
        return Build(
            engine=SERVER_ENGINE,
            label=f"llama.cpp b{CONDA_NUMBER} for {_backends_label(backends)}",
            kinds=(*kinds, "cpu"),
            conda=(f"llama.cpp =={CONDA_NUMBER} {variant}",),
            size=size,
            version=f"b{CONDA_NUMBER}",
            drawback=_CONDA_DRAWBACK,
        )

    if machine.system == "darwin":
        return [build(["Metal"], ("metal",), "*", _GIB)]
    plain = build(["Vulkan"], CARD_KINDS, "cpu_*", _GIB)
    drivers = [card.cuda_version for card in machine.cards if card.kind == "cuda"]
    if drivers and all(not driver or driver >= _MIN_CONDA_CUDA_DRIVER for driver in drivers):
        # Unlike CUDA 13, this runs on cards back to the GTX 900 series.
        return [build(["CUDA", "Vulkan"], CARD_KINDS, "cuda129_*", 3 * _GIB), plain]
    return [plain]
