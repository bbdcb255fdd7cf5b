"""init, doctor, chat, bench and convert, as commands."""

import json
import shutil

import pytest

from infermux.sdk import EngineFailed, ReasoningDelta, Text, read_header
from infermux.system import OS
from infermux.testing import run_gateway
from tests import assets
from tests.support import (
    QUESTION,
    config_file,
    infermux,
    picture,
    scripted,
    text_of,
    tone,
    write_gguf,
)

SMALL = ("--prompt-tokens", 64, "--output-tokens", 8, "--runs", 1, "--json")


@pytest.mark.downloads
def test_init_finds_other_programs_models_and_writes_a_config_that_works(tmp_path):
    home, mine = tmp_path / "home", tmp_path / 'my "${models}"'
    blob = home / ".ollama/models/blobs/sha256-abc"
    manifest = home / ".ollama/models/manifests/registry.ollama.ai/library/smol.lm/135m"
    studio = home / ".lmstudio/models/org/repo/Studio-Q8_0.gguf"
    for path in (blob, manifest, studio):
        path.parent.mkdir(parents=True)
    shutil.copy(assets.smol_gguf(), blob)
    studio.hardlink_to(blob)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:abc"}
    manifest.write_text(json.dumps({"layers": [layer]}))
    manifest.with_name("junk").write_text("[")
    write_gguf(mine / "vocabulary.gguf", tensors=0)
    (mine / "own.gguf").hardlink_to(blob)
    repo = assets.smol_folder().parents[1]
    (home / "hub").mkdir()
    (home / "hub" / repo.name).symlink_to(repo)
    env = {"HOME": str(home), "XDG_CONFIG_HOME": str(home), "HF_HUB_CACHE": str(home / "hub")}

    assert "with 4 of the 6 models" in infermux("init", mine, env=env).stdout
    path = home / "infermux/config.toml"
    assert "no weights" in path.read_text()
    assert '# [models."smol.lm:junk"]' in path.read_text()
    assert f'source = "{assets.SMOL}"' in path.read_text()
    path.write_text(path.read_text() + "\n[snapshots]\ndisk = 0\n")
    with run_gateway(path) as gateway:
        names = {card["id"] for card in gateway.http.get("/v1/models").json()["data"]}
        assert names == {"own", "smol.lm:135m", "studio-q8_0", "smollm2-135m-instruct"}
        assert "Paris" in text_of(
            gateway.chat(QUESTION, model="smol.lm:135m", temperature=0, max_tokens=12)
        )
    assert "--force" in infermux("init", env=env).stderr
    assert infermux("init", "--force", env=env).returncode == 0
    assert "own.gguf" in path.with_name("config.toml.bak").read_text()


@pytest.mark.slow
def test_init_on_an_empty_machine_offers_the_starter(tmp_path):
    env = {"HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    (path := tmp_path / "c.toml").write_text(infermux("init", "--output", "-", env=env).stdout)
    assert "with 1 model." in infermux("check", "--config", path).stdout


@pytest.mark.slow
def test_doctor_gives_the_command_that_mends_each_fault(tmp_path):
    def doctor(**models):
        done = infermux("doctor", "--json", "--config", config_file(tmp_path, models))
        return done.returncode, {
            f["subject"]: (f["state"], f["detail"]) for f in json.loads(done.stdout)
        }

    status, found = doctor(m={"source": "org/not-fetched"})
    assert (status, found["engine openvino"], found["device cpu"][0]) == (0, ("ok", "on cpu"), "ok")
    assert found["model m/default"] == ("absent", "`infermux pull m` fetches it.")
    remedy = "WSL2" if OS == "windows" else "infermux engines install vllm"
    assert remedy in found["engine vllm"][1]
    status, found = doctor(m={"source": str(tmp_path / "gone.gguf")})
    assert (status, found["model m/default"][0]) == (1, "broken")
    status, found = doctor(m={"sorce": "x"})
    assert (status, found["config"][0], found["engine openvino"][0]) == (1, "broken", "ok")


@pytest.mark.slow
def test_chat_keeps_a_conversation_and_takes_media(tmp_path):
    def script(request):
        if request.messages[-1].parts[-1] == Text("fail"):
            return ["Half", EngineFailed("It broke.")]
        return [ReasoningDelta("Hm."), "Line\n", "\x1b[2J北京"]

    (tmp_path / "a b.png").write_bytes(picture())
    (tmp_path / "c.wav").write_bytes(tone())
    lines = "/image 'a b.png'\n/image gone.png\nOne\nfail\nTwo\n/new\nThree\n/quit\nUnsent\n"
    with scripted(script) as (gateway, engine):
        once = infermux("chat", "--url", gateway.url, "--audio", "c.wav", "Hi", cwd=tmp_path)
        talk = infermux("chat", "--url", gateway.url, "--system", "S", input=lines, cwd=tmp_path)
        assert infermux("chat", "--url", gateway.url, "fail").returncode == 1
    assert (once.stdout, once.stderr) == ("Line\n\\x1b[2J北京\n", "Hm.\n")
    assert "gone.png" in talk.stderr
    assert "It broke." in talk.stderr
    seen = [(len(r.messages), [m.modality for m in r.media()]) for r in engine.requests[:-1]]
    assert seen == [(1, ["audio"]), (2, ["image"]), (4, ["image"]), (4, ["image"]), (2, [])]


@pytest.mark.downloads
def test_bench_times_each_variant(tmp_path):
    with scripted([step for _ in range(20) for step in ("word ", 0.002)]) as (far, _):
        variants = [
            {"engine": "openvino", "source": assets.SMOL, "context": 512},
            {"name": "far", "source": f"{far.url}/v1"},
            {"name": "gone", "source": str(tmp_path / "gone.gguf")},
        ]
        done = infermux(
            "bench", "m", "--config", config_file(tmp_path, {"m": {"variants": variants}}), *SMALL
        )
    local, remote, gone = json.loads(done.stdout)["trials"]
    for trial in (local, remote):
        assert (trial["prompt_tokens"], trial["output_tokens"]) == (64, 8)
        assert trial["decode_tokens_per_second"] * trial["token_seconds"] == pytest.approx(1)
    assert (local["device"], remote["device"], remote["peak_memory"]) == ("cpu", "remote", None)
    assert local["peak_memory"] > assets.smol_gguf().stat().st_size
    assert "no file or folder" in gone["error"]
    assert "Did you mean 'smol'" in infermux("bench", "smal").stderr


@pytest.mark.downloads
def test_convert_to_gguf_needs_no_torch(tmp_path):
    def convert(*more):
        return infermux("convert", assets.SMOL, "--to", "gguf", *more, cwd=tmp_path)

    assert convert("--weights", "int4").returncode == 0
    (made,) = tmp_path.iterdir()
    assert made.name == "SmolLM2-135M-Instruct-int4.gguf"
    assert {tensor.type for tensor in read_header(made).tensors} == {"F32", "Q4_0"}
    assert "already exists" in convert("--weights", "int4").stderr
    assert "only for --to openvino" in convert("--ratio", "0.5").stderr


@pytest.mark.slow
def test_init_says_how_to_reach_a_model_that_only_ollama_loads(tmp_path):
    write_gguf(tmp_path / "blobs/sha256-abc", "gptoss")
    (manifest := tmp_path / "manifests/registry/library/gpt-oss/20b").parent.mkdir(parents=True)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:abc"}
    manifest.write_text(json.dumps({"layers": [layer]}))
    env = dict.fromkeys(("HOME", "HF_HUB_CACHE", "OLLAMA_MODELS"), str(tmp_path))
    text = infermux("init", "--output", "-", env=env).stdout
    assert '# [models."gpt-oss:20b"]' in text
    assert 'source = "http://localhost:11434/v1", options.model = "gpt-oss:20b"' in text
