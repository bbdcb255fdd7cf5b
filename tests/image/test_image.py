"""The `cpu` image is built, run as Compose runs it, and serves a model on each of its engines.

This needs root, podman, runc and mmdebstrap. The base is a Debian that is made here, with this
machine's certificates, so that no registry of images is needed.
"""

import os
import subprocess

import httpx
import pytest

from infermux.testing import RunningGateway, wait_until
from tests import assets
from tests.assets import llama_cpp
from tests.servers.releases import serving_releases
from tests.support import QUESTION, free_port, text_of

BASE, IMAGE = "localhost/infermux-test-base", "localhost/infermux-test"
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
KEYS = {f"INFERMUX_{name}_KEY": name.lower() for name in ("API", "ADMIN", "METRICS")}


def podman(*arguments):
    """These flags need no systemd. Unlike crun, runc also works with both versions of cgroups."""
    flags = "--runtime=runc", "--cgroup-manager=cgroupfs", "--events-backend=none"
    return assets.run("podman", *flags, *arguments)


def make_base(folder):
    folder.mkdir(exist_ok=True)
    own = "/usr/local/share/ca-certificates"
    hooks = f'mkdir -p "$1{own}" && cp -r {own}/. "$1{own}"', 'chroot "$1" update-ca-certificates'
    flags = "--variant=minbase", "--include=ca-certificates"
    flags += tuple(f"--customize-hook={hook}" for hook in hooks)
    assets.run("mmdebstrap", *flags, "bookworm", folder / "base.tar")


@pytest.fixture(scope="module")
def image():
    variables = (f"--change=ENV {name}={CERTIFICATES}" for name in ("PIP_CERT", "SSL_CERT_FILE"))
    podman("import", *variables, assets.cached("image-base-1", make_base) / "base.tar", BASE)
    archive = llama_cpp.release_archive()
    with serving_releases() as releases:
        releases.publish(llama_cpp.TAG, archive)
        url = f"{releases.url}/assets/{llama_cpp.TAG}/{archive.name}"
        arguments = f"BASE={BASE}", f"LLAMA_CPP=--from {url} --sha256 {llama_cpp.sha256(archive)}"
        flags = (
            "--network=host",
            "--pull=never",
            "--format=docker",
            "--target=cpu",
            f"--tag={IMAGE}",
        )
        flags += ("--layers=false",)
        flags += tuple(f"--build-arg={argument}" for argument in arguments)
        podman("build", *flags, "--file", assets.ROOT / "deploy/Dockerfile", assets.ROOT)
    yield IMAGE
    podman("rmi", "--force", IMAGE, BASE)


def test_the_image_serves_its_starter_model_and_a_gguf(image, tmp_path):
    name, port = f"infermux-test-{os.getpid()}", free_port()
    config = (assets.ROOT / "deploy/config/cpu.toml").read_text()
    config += f'[models.gguf]\nsource = "{assets.SMOL}"\n'
    (tmp_path / "cpu.toml").write_text(config)
    flags = "--network=host", "--read-only", "--cap-drop=ALL"
    flags += "--no-healthcheck", "--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096"
    flags += (f"--volume={tmp_path}/cpu.toml:/etc/infermux/cpu.toml:ro",)
    hub = {key: value for key, value in os.environ.items() if key.startswith("HF_HUB_D")}
    flags += tuple(f"--env={key}={value}" for key, value in (KEYS | hub).items())
    podman("run", "--detach", f"--name={name}", *flags, image, "serve", "--port", port)
    url, headers = f"http://127.0.0.1:{port}", {"authorization": "Bearer api"}

    def is_ready():
        assert podman("inspect", "--format={{.State.Running}}", name).strip() == "true"
        try:
            return http.get("/ready").is_success
        except httpx.TransportError:
            return False

    try:
        with httpx.Client(base_url=url, headers=headers, timeout=600, trust_env=False) as http:
            wait_until(is_ready, 600)
            for model, engine in (("smol", "openvino"), ("gguf", "llamacpp")):
                reply = RunningGateway(url, http).chat(
                    QUESTION, model=model, temperature=0, max_tokens=12
                )
                assert "Paris" in text_of(reply)
                assert reply.headers["x-infermux-engine"] == engine
        podman("stop", "--time=120", name)
        assert podman("inspect", "--format={{.State.ExitCode}}", name).strip() == "0"
    finally:
        subprocess.run(["podman", "logs", name], check=False)
        podman("rm", "--force", "--volumes", name)
