"""Real vLLM, on the CPU."""

import contextlib
import os
import secrets
import signal
import subprocess
import tempfile

import psutil

from infermux.testing import run_gateway
from infermux.testing.conformance import EngineConformance
from tests import assets
from tests.assets.adapters import peft_adapter
from tests.support import QUESTION, OfficialClient, alive, error_of, free_port, instances, text_of

GREEDY = {"temperature": 0, "max_tokens": 12}
RAY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_TOKEN": secrets.token_hex()}


def vllm(source=assets.SMOL, **options):
    return {
        "engine": "vllm",
        "source": source,
        "python": str(assets.vllm_env() / "python"),
        "env": {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": "1"},
        "options": {"dtype": "float32", "args": ["--enforce-eager"], **options},
    }


class TestVllm(OfficialClient, EngineConformance):
    cache_block = 128

    @classmethod
    def variant(cls):
        return vllm() | {"context": 1024}


def test_an_adapter_changes_only_its_own_name(tmp_path):
    # It fills a block of the cache, and leaves the model unsure of the next word.
    prompt = "1, 2, 3, " * 15 + "\n\nMy favourite thing in the world is"

    def first(name):
        body = {"model": name, "prompt": prompt, "max_tokens": 1, "logprobs": 0}
        reply = gateway.http.post("/v1/completions", json=body | {"temperature": 0})
        return reply.raise_for_status().json()["choices"][0]["logprobs"]["token_logprobs"][0]

    tuned = {"from": "m", "adapter": peft_adapter(tmp_path / "lora", 1)}
    models = {"m": vllm(dtype="bfloat16") | {"context": 1024}, "tuned": tuned}
    models["wrong"] = {"from": "m", "adapter": str(tmp_path)}
    with run_gateway({"models": models}) as gateway:
        base, adapted, again = map(first, ("m", "tuned", "m"))
        assert abs(again - base) < 0.05 < abs(adapted - base)
        assert "not a PEFT" in error_of(gateway.chat(model="wrong"), 400, "invalid_request")
        tokens = gateway.http.post("/tokenize", json={"model": "m", "content": "a b"}).json()
        assert (len(tokens["tokens"]), list(instances(gateway))) == (2, ["m"])


def test_it_makes_room_for_an_in_process_model_and_comes_back():
    models = {
        "big": vllm() | {"context": 1024},
        "small": {"engine": "openvino", "source": assets.SMOL, "context": 1024},
    }
    with run_gateway({"models": models, "devices": {"cpu": {"memory": "2.6GiB"}}}) as gateway:
        for name in ("big", "small", "big"):
            before = [process.pid for process in psutil.Process().children(True)]
            assert "Paris" in text_of(gateway.chat(QUESTION, model=name, **GREEDY))
            assert list(instances(gateway)) == [name]
            assert name == "big" or (before and not any(map(alive, before)))


def test_a_second_node_holds_half_of_the_layers():
    port = free_port()
    variant = vllm(nodes=2, head=f"127.0.0.1:{port}") | {"context": 1024}
    # With --enforce-eager, the CPU build's later stages never make their buffers, and fail. This
    # avoids a long compilation instead.
    traced_only = '--compilation-config={"mode": 2, "backend": "eager"}'
    variant["env"], variant["options"]["args"] = {"OMP_NUM_THREADS": "1"}, [traced_only]
    command = [assets.vllm_env() / "vllm", "serve", assets.smol_folder(), "--headless"]
    command += ["--nnodes=2", "--node-rank=1", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command += ["--pipeline-parallel-size=2", "--distributed-executor-backend=mp"]
    command += ["--max-model-len=1024", "--max-num-seqs=64", "--dtype=float32"]
    command += [f"--kv-cache-memory-bytes={2**28}", traced_only]
    env = os.environ | {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    env |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", **variant["env"]}
    with subprocess.Popen(command, env=env, start_new_session=True) as second:
        try:
            with run_gateway({"models": {"m": variant}}) as gateway:
                assert "Paris" in text_of(gateway.chat(QUESTION, **GREEDY))
        finally:
            os.killpg(second.pid, signal.SIGKILL)


@contextlib.contextmanager
def ray_cluster():
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        command = [assets.vllm_env() / "ray", "start", "--head", "--block", f"--port={port}"]
        command += ["--node-ip-address=127.0.0.1", "--include-dashboard=false", "--num-cpus=4"]
        command += ["--disable-usage-stats", "--object-store-memory=200000000"]
        env = os.environ | RAY | {"PYTHONUNBUFFERED": "1"}
        with subprocess.Popen(
            [*command, f"--temp-dir={folder}"],
            env=env,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as head:
            try:
                assert any("Ray runtime started" in line for line in head.stdout)
                yield f"127.0.0.1:{port}"
            finally:
                for process in psutil.Process(head.pid).children(True):
                    with contextlib.suppress(psutil.Error):
                        process.kill()
                os.killpg(head.pid, signal.SIGKILL)


def test_it_joins_a_ray_cluster_where_the_cpu_build_can_place_no_worker():
    with ray_cluster() as address:
        variant = vllm(ray=address) | {"context": 1024}
        variant["options"]["args"] += ["--kv-cache-memory-bytes", 2**28]
        variant["env"] |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        variant["env"] |= RAY
        with run_gateway({"models": {"m": variant}}) as gateway:
            message = error_of(gateway.chat(QUESTION, **GREEDY), 502, "engine_failed")
    # It says this only once it has connected.
    assert "current platform cpu does not support ray" in message
