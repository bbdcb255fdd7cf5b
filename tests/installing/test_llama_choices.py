"""Which of llama.cpp's builds a machine is offered. Nothing is fetched or run."""

import pytest

from infermux.sdk import Device, NoDevice
from infermux.sdk.unstable import BuildRequest, ConfigError, SourceUnavailable
from infermux_plugins.llama_builds import compiling, github, offers
from infermux_plugins.llama_builds.instructions import from_system_info
from infermux_plugins.llama_builds.machine import Machine, usable_builds
from infermux_plugins.llama_builds.pins import TAG, Asset, Release, pinned_release
from tests.servers.releases import serving_releases

UBUNTU, DEBIAN = Machine("linux", "x64", (2, 39)), Machine("linux", "x64", (2, 36))
WINDOWS = Machine("windows", "x64")
AMD, APPLE = Device(id="rocm:0"), Device(id="metal:0")


def nvidia(capability=(8, 6), cuda=(12, 8)):
    return Device(id="cuda:0", compute_capability=capability, cuda_version=cuda)


def having(machine, *cards):
    return machine._replace(cards=cards)


def suffixes(choice):
    return [asset.name.partition("-bin-")[2].removesuffix(".tar.gz") for asset in choice.assets]


@pytest.mark.parametrize(
    ("machine", "expected", "drawback"),
    [
        (DEBIAN, ["ubuntu-x64"], ""),
        (having(DEBIAN, AMD), ["ubuntu-vulkan-x64"], ""),
        (having(UBUNTU, nvidia()), ["ubuntu-cuda-12.8-x64"] * 2, ""),
        (having(UBUNTU, nvidia(), AMD), ["ubuntu-vulkan-x64", *["ubuntu-cuda-12.8-x64"] * 2], ""),
        (having(DEBIAN, nvidia()), ["ubuntu-vulkan-x64"], "for CUDA needs glibc 2.38"),
        (having(UBUNTU, nvidia(cuda=(12, 2))), ["ubuntu-vulkan-x64"], "a driver for CUDA 12.8"),
        (having(UBUNTU, nvidia((3, 5))), ["ubuntu-vulkan-x64"], "compute capability 5.0"),
        (Machine("linux", "arm64", (2, 39)), ["ubuntu-arm64"], ""),
        (WINDOWS, ["win-cpu-x64.zip"], ""),
        (having(WINDOWS, nvidia(cuda=(12, 4))), ["win-cuda-12.4-x64.zip"] * 2, ""),
        (Machine("darwin", "arm64", (14, 1), (APPLE,)), ["macos-arm64"], ""),
    ],
)
def test_the_archive_for_a_machine(machine, expected, drawback):
    best = usable_builds(pinned_release(), machine).usable[0]
    assert suffixes(best) == expected
    assert drawback in best.drawback if drawback else not best.drawback


@pytest.mark.parametrize(
    ("card", "toolkit"),
    [
        (nvidia((8, 9), (13, 0)), "13.5"),
        (nvidia((9, 0), (13, 0)), "12.9"),
        (nvidia((9, 0), (13, 5)), "13.5"),
        (nvidia((6, 1), (13, 5)), "12.9"),
    ],
)
def test_a_later_release_has_its_own_toolkits(card, toolkit):
    names = [f"llama-b13000-bin-ubuntu-cuda-{each}-x64.tar.gz" for each in ("12.9", "13.5")]
    assets = tuple(Asset(prefix + name, "0" * 64) for name in names for prefix in ("", "cudart-"))
    (best,) = usable_builds(Release("b13000", assets), having(UBUNTU, card)).usable
    assert suffixes(best) == [f"ubuntu-cuda-{toolkit}-x64"] * 2


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        (Machine("linux", "x64", (2, 31)), "needs glibc 2.34, and this system has 2.31"),
        (Machine("linux", "x64"), "this system has another libc"),
        (Machine("linux", "arm64", (2, 36)), "needs glibc 2.38"),
        (Machine("linux", "riscv64", (2, 39)), "no archive for linux on riscv64"),
        (DEBIAN._replace(missing_packages=("libgomp1",)), "needs the system's libgomp1"),
        (Machine("darwin", "arm64", (12, 7)), "needs macOS 13.3"),
    ],
)
def test_where_no_release_runs_a_fallback_says_why_and_what_it_costs(machine, reason, monkeypatch):
    monkeypatch.setattr(compiling, "has_compiler", lambda: True)
    native, conda = offers.builds_for(machine, BuildRequest())
    assert (native.origin, conda.origin) == ("source", "conda-forge")
    assert reason in native.drawback
    assert "ten minutes" in native.drawback
    assert "3 to 5 times slower" in conda.drawback
    with pytest.raises(NoDevice, match=reason):
        offers.builds_for(machine, BuildRequest(source="release"))


def test_a_card_that_cannot_be_compiled_for_gets_conda_first(monkeypatch, tmp_path):
    monkeypatch.setattr(compiling, "has_compiler", lambda: True)
    monkeypatch.setenv("PATH", str(tmp_path))

    def fallbacks(card):
        builds = offers.builds_for(having(UBUNTU, card), BuildRequest())
        return [b.conda[0].split()[-1] if b.conda else b.source for b in builds if b.is_fallback]

    assert fallbacks(nvidia()) == ["cuda129_*", "cpu_*", "source"]
    assert fallbacks(nvidia(cuda=(12, 2))) == ["cpu_*", "source"]


@pytest.fixture
def releases(monkeypatch):
    with serving_releases() as site:
        monkeypatch.setenv("INFERMUX_GITHUB_URL", site.url)
        yield site


def publish(site, number, *backends):
    names = (f"llama-b{number}-bin-ubuntu-{backend}x64.tar.gz" for backend in backends)
    site.publish(f"b{number}", **dict.fromkeys(names, b"archive"))


def chosen(version, machine=DEBIAN):
    return offers.builds_for(machine, BuildRequest(version=version))[0].version


def test_the_latest_is_the_newest_build_that_has_this_machines_archive(releases):
    publish(releases, 13000, "", "vulkan-")
    for number in range(13001, 13013):
        publish(releases, number, "")
    releases.publish("v1.1.0", **{"nightly-tag.txt": b"b13002\n"})
    publish(releases, 13013)
    assert chosen("latest") == "b13012"
    assert chosen("latest", having(DEBIAN, AMD)) == "b13000"
    assert [chosen(name) for name in ("v1.1.0", "1.1.0", "13001", "B13001")] == [
        *("b13002", "b13002", "b13001", "b13001")
    ]


def test_the_pinned_build_needs_no_list_of_releases(releases):
    assert chosen(TAG) == TAG
    assert releases.asked == []


def test_a_version_that_cannot_be_had_is_explained(releases):
    with pytest.raises(ConfigError, match="has no release b5"):
        chosen("b5")
    with pytest.raises(ConfigError, match="not a version"):
        chosen("../main")
    with pytest.raises(SourceUnavailable, match="has an archive for this machine"):
        chosen("latest")
    releases.calls_left = 0
    with pytest.raises(SourceUnavailable, match=r"too many requests.* 3\d minutes.*GITHUB_TOKEN"):
        chosen("latest")


def test_a_token_goes_only_to_github(monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", "secret")
    assert github.api_headers("https://api.github.com/repos") == {"authorization": "Bearer secret"}
    assert github.api_headers("https://api.github.com.example.org/repos") == {}


@pytest.mark.parametrize(
    ("wanted", "says"),
    [
        (BuildRequest(sha256="abc"), "64 hexadecimal"),
        (BuildRequest(source="conda", version="latest"), "--version means nothing"),
        (BuildRequest(source="relase"), "no file or folder 'relase'"),
        (BuildRequest(source="http://127.0.0.1:1/own.tar.gz"), "Give its SHA-256"),
        (BuildRequest(source="."), "There is no llama-server"),
    ],
)
def test_flags_that_cannot_be_followed(wanted, says):
    with pytest.raises(ConfigError, match=says):
        offers.builds_for(DEBIAN, wanted)


def test_a_cuda_archive_brings_the_runtime_that_lies_beside_it(tmp_path):
    names = f"llama-{TAG}-bin-win-cuda-12.4-x64.zip", "cudart-llama-bin-win-cuda-12.4-x64.zip"
    for name in names:
        (tmp_path / name).touch()
    (build,) = offers.builds_for(WINDOWS, BuildRequest(source=str(tmp_path / names[0])))
    pinned = dict(pinned_release().assets)
    assert [(a.name, a.sha256) for a in build.archives] == [(n, pinned[n]) for n in names]


def test_instructions_are_read_from_the_cpus_part_of_the_line():
    line = (
        "CUDA : ARCHS = 900 | USE_GRAPHS = 1 | CPU : SSE3 = 1 | AVX = 1 | AVX2 = 1 | OPENMP = 1 |"
    )
    report = from_system_info(line)
    assert (report.backends, report.instructions) == (("CUDA", "CPU"), ("SSE3", "AVX", "AVX2"))
