"""Installing an engine, from a channel on disk. tests/engines installs the real llama.cpp."""

import hashlib
import io
import json
import tarfile

import pytest
from msgspec import structs
from rattler import Subdir

from infermux.config.recommended import recommended, table
from infermux.core.builds import engine_folder, installation
from infermux.core.errors import ConfigError, DownloadFailed
from infermux.installing import conda, folders
from infermux.installing.installer import Installer
from infermux.sdk import Build, Device, EngineFailed
from infermux.sdk.unstable import BuildRequest
from infermux.testing import ScriptedEngine, ScriptedProbe, run_gateway, wait_until
from infermux_plugins import command, litert, llama_server, vllm
from infermux_plugins.llama_builds.pins import CONDA_NUMBER
from tests.assets import ROOT, shapes
from tests.runtime.test_supervisor import TOY
from tests.support import config_file, error_of, free_port, infermux, text_of

GIB, VERSION = 2**30, str(CONDA_NUMBER)
CPU = Device(id="cpu", memory=16 * GIB)
CARD = Device(id="cuda:0", name="NVIDIA RTX 3090", memory=24 * GIB)
SERVER = f"""#!/bin/sh
DEVICES="  Vulkan0: NVIDIA RTX 3090 (1 MiB, 1 MiB free)" exec {" ".join(TOY)} "$@"
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name, folder in (("INFERMUX_HOME", "home"), ("HOME", "user"), ("PATH", "none")):
        monkeypatch.setenv(name, str(tmp_path / folder))
    for name in ("CONDARC", "CONDA_CHANNEL_ALIAS", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "home"


def channel(folder, script=SERVER, sha256=None):
    """It has a llama.cpp for the CPU and Vulkan, and none for CUDA."""
    facts = {"name": "llama.cpp", "version": VERSION, "build": "cpu_a_0", "build_number": 0}
    facts |= {"depends": [], "subdir": str(Subdir.current())}
    package = folder / facts["subdir"] / f"llama.cpp-{VERSION}-cpu_a_0.tar.bz2"
    for part in (package.parent, folder / "noarch"):
        part.mkdir(parents=True, exist_ok=True)
        (part / "repodata.json").write_text("{}")
    files = {"bin/llama-server": script, "info/files": "bin/llama-server"}
    with tarfile.open(package, "w:bz2") as archive:
        for name, text in (files | {"info/index.json": json.dumps(facts)}).items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(text), 0o755
            archive.addfile(entry, io.BytesIO(text.encode()))
    facts["sha256"] = sha256 or hashlib.sha256(package.read_bytes()).hexdigest()
    package.with_name("repodata.json").write_text(json.dumps({"packages": {package.name: facts}}))
    return str(folder)


def install(source, devices=(CPU,)):
    """The toy server cannot pass llama.cpp's own test, so it need only say its version."""
    builds = llama_server.LlamaServerEngine().builds_for(devices, BuildRequest(source="conda"))
    builds = [structs.replace(build, check=("llama-server", "--list-devices")) for build in builds]
    Installer((said := []).append, channel=source).install(builds)
    return " ".join(said)


@pytest.mark.slow
def test_a_running_gateway_names_the_command_and_then_uses_what_it_installed(tmp_path):
    on_the_cpu = ScriptedEngine(name="library")
    on_the_cpu.formats = ("gguf",)
    model = {"source": str(shapes.gemma4_e2b(tmp_path / "m.gguf"))}
    models = {"m": model, "card": model | {"devices": ["cuda"]}}
    config = {"models": models, "server": {"probe_interval": "20ms"}}
    plugins = [on_the_cpu, llama_server, command, litert, vllm, ScriptedProbe(CPU, CARD)]
    with run_gateway(config, plugins, installed=False) as gateway:

        def advice():
            return gateway.http.get("/admin/devices").json()["advice"]

        def engine():
            return gateway.chat(model="m").headers.get("x-infermux-engine")

        refusal = error_of(gateway.chat(model="card"), 400, "invalid_model")
        assert "`infermux engines install llamacpp`" in refusal
        named = "`infermux engines install llama-server`"
        assert advice() == f"No installed engine can use cuda:0. Run {named}."
        assert (engine(), engine_folder("llama-server").exists()) == ("library", False)
        said = install(channel(tmp_path / "channel"), [CPU, CARD])
        assert "for CUDA" in said
        assert "Trying the next build" in said
        wait_until(lambda: engine() == "llama-server" and not advice())
        assert "Vulkan0" in json.loads(text_of(gateway.chat(model="card")))["argv"]
        folders.remove("llama-server")
        wait_until(lambda: engine() == "library")


def test_the_users_own_files_and_links_stay(tmp_path):
    (mine := tmp_path / "large disk/mine").mkdir(parents=True)
    engine_folder("llama-server").parent.mkdir(parents=True)
    engine_folder("llama-server").symlink_to(mine.parent)
    install(channel(tmp_path / "channel"))
    assert folders.remove("llama-server")
    assert list(mine.parent.iterdir()) == [mine]
    with pytest.raises(ConfigError, match="no folder 'someone/conda-forge'"):
        install("someone/conda-forge")


@pytest.mark.slow
def test_the_commands(tmp_path, home):
    def engines(*words):
        return infermux("engines", *words)

    install(channel(tmp_path / "channel"))
    listed = engines("--config", config_file(tmp_path, {}, server={"port": free_port()})).stdout
    assert f"llama-server: infermux installed llama.cpp b{VERSION}" in listed
    assert engines("remove", "LLAMACPP").returncode == 0
    assert [
        path.name for path in home.rglob("*") if path.is_file() and path.suffix != ".lock"
    ] == []
    assert "has not installed" in engines("remove", "llama-server").stderr
    assert "Did you mean 'llama-server'" in engines("install", "llama_server").stderr
    assert "has not installed any engine" in engines("update").stderr
    assert "takes no --from" in engines("install", "litert", "--version", "1").stderr
    assert "Unpack a release" in engines("install", "ovms").stderr


@pytest.mark.parametrize(
    ("spoiled", "error", "says"),
    [
        ({"sha256": "1" * 64}, DownloadFailed, "could not be fetched"),
        ({"script": "#!/bin/sh\necho Illegal instruction >&2; exit 1"}, EngineFailed, "Illegal"),
    ],
)
def test_a_damaged_or_unusable_build_leaves_nothing(tmp_path, spoiled, error, says):
    with pytest.raises(error, match=says):
        install(channel(tmp_path / "channel", **spoiled))
    assert not engine_folder("llama-server").exists()


def test_a_failed_upgrade_leaves_what_was_there(tmp_path):
    install(source := channel(tmp_path / "channel"))
    before = installation("llama-server")
    later = Build(engine="llama-server", label="", kinds=(), conda=("llama.cpp ==99999",))
    with pytest.raises(DownloadFailed, match="no such build"):
        Installer(len, channel=source).install([later])
    assert installation("llama-server") == before
    assert before.program("llama-server").is_file()


@pytest.mark.slow
def test_a_killed_install_is_never_seen_and_the_next_clears_it_away(tmp_path):
    killer = channel(tmp_path / "killer", "#!/bin/sh\nkill -9 $PPID")
    assert infermux("engines", "install", "llama-server", "--channel", killer).returncode == -9
    assert installation("llama-server") is None
    install(channel(tmp_path / "channel"))
    assert list(engine_folder("llama-server").glob("*/")) == [installation("llama-server").folder]


@pytest.mark.slow
def test_with_no_network_the_message_says_what_to_do():
    with pytest.raises(DownloadFailed, match=r"Check the network.*--channel") as raised:
        install(f"http://me:secret@127.0.0.1:{free_port()}/conda-forge")
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    "text",
    [
        "channel_alias: https://mirror.example/c/",
        "\ufeffcustom_channels:\r\n  conda-forge: https://mirror.example/c\r\n",
        "mirrored_channels: {conda-forge: ['https://mirror.example/c/conda-forge']}",
        "channels: [defaults, 'https://mirror.example/c/conda-forge']",
    ],
)
def test_the_users_mirror_is_used(tmp_path, monkeypatch, text):
    monkeypatch.setenv("CONDARC", str(settings := tmp_path / "condarc"))
    settings.write_text(text, "utf-8")
    assert conda.configured_channel() == "https://mirror.example/c/conda-forge"
    settings.write_text(f"{text}\n[")
    with pytest.raises(ConfigError, match="condarc cannot be read"):
        conda.configured_channel()


@pytest.mark.parametrize(
    ("card", "ram", "name"),
    [
        (None, 64, "smollm3"),
        (Device(id="intel-gpu:0", memory=30 * GIB, shared=True), 32, "smollm3"),
        (Device(id="cuda:0", memory=6 * GIB), 16, "gemma-4-e2b"),
        (Device(id="cuda:0", memory=120 * GIB, shared=True), 120, "gpt-oss-120b"),
        (Device(id="rocm:0", memory=62 * GIB, shared=True), 62, "gemma-4-26b-a4b"),
        (Device(id="cuda:0", memory=8 * GIB, shared=True), 8, "smollm3"),
        (Device(id="cuda:0", memory=8188 * 2**20), 16, "qwen3.5-9b"),
        (Device(id="cuda:0", memory=12 * GIB), 8, "qwen3.5-9b"),
        (Device(id="rocm:0", memory=16 * GIB), 32, "gpt-oss-20b"),
        (Device(id="metal:0", memory=27 * GIB, shared=True), 36, "gemma-4-26b-a4b"),
        (Device(id="cuda:0", memory=48 * GIB), 128, "gpt-oss-120b"),
    ],
)
def test_the_recommended_model(card, ram, name):
    assert recommended([Device(id="cpu", memory=ram * GIB), *filter(None, [card])]).name == name


def test_the_docs_have_the_same_recommendations():
    text = (ROOT / "docs/reference/sources.md").read_text()
    assert [row.name for row in table() if f"`{row.source}` | `{row.file}`" not in text] == []
