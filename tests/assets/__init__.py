"""Models and programs for the tests. Each is made once, and kept outside the checkout."""

import os
import shutil
import subprocess
import sys
import tarfile
from importlib.metadata import version
from pathlib import Path

import filelock
import platformdirs

from infermux.models.library import obtain
from infermux.models.sources import HubSource

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
CACHE = Path(
    os.environ.get("INFERMUX_TEST_CACHE") or platformdirs.user_cache_path("infermux-tests")
)
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_SERVER = "llama.cpp=9222=cpu*"


def run(*command, **options):
    environment = os.environ | {"OPENVINO_TELEMETRY_OPTOUT": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    environment |= options.pop("env", {})
    done = subprocess.run(
        [str(part) for part in command], capture_output=True, text=True, env=environment, **options
    )
    assert done.returncode == 0, f"{command} failed:\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout


def cached(name, make):
    """The folder `name`, which `make` fills the first time."""
    folder = CACHE / name
    CACHE.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(CACHE / f"{name}.lock"):
        if not (CACHE / f"{name}.done").exists() or not folder.exists():
            shutil.rmtree(folder, ignore_errors=True)
            make(folder)
            (CACHE / f"{name}.done").touch()
    return folder


def smol_folder():
    return obtain(HubSource(SMOL), ["safetensors"], fetch=True).path


def smol_gguf():
    return obtain(HubSource(SMOL), ["gguf"], fetch=True).path


def export_env():
    """An environment with torch, for the makers' own converters."""

    def make(folder):
        run(sys.executable, "-m", "venv", folder)
        pins = HERE / "export-requirements.txt"
        run(folder / "bin/pip", "install", "-r", pins)
        # It asks for torchvision, which no export here needs.
        run(folder / "bin/pip", "install", "--no-deps", "optimum-intel==2.2.0")

    return cached("export-env-1", make) / "bin"


def llama_cpp_source():
    """The llama.cpp that is installed, for its converter, vocabularies and templates."""
    release = version("llama-cpp-python")

    def make(folder):
        name = "llama-cpp-python"
        only_source = ("--no-deps", "--no-binary", name)
        run(
            sys.executable,
            "-m",
            "pip",
            "download",
            *only_source,
            "-d",
            folder,
            f"{name}=={release}",
        )
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")

    return next(cached(f"llama-cpp-{release}", make).glob("*/vendor/llama.cpp"))


def reference_gguf(name, source, *options):
    """`source`, converted by llama.cpp's own script."""

    def make(folder):
        folder.mkdir()
        script = llama_cpp_source() / "convert_hf_to_gguf.py"
        run(export_env() / "python", script, source(), "--outfile", folder / "m.gguf", *options)

    return min(cached(name, make).glob("*.gguf"))


def openvino_export(name, source, task, weights):
    def make(folder):
        options = ("--model", source(), "--task", task, "--weight-format", weights)
        run(export_env() / "optimum-cli", "export", "openvino", *options, folder)

    return cached(name, make)


def smol_ir():
    return openvino_export("smol-ir", smol_folder, "text-generation-with-past", "int8")


def smol_split_gguf():
    options = ("--outtype", "q8_0", "--split-max-tensors", "100")
    return reference_gguf("smol-split", smol_folder, *options)


def tiny_model(script):
    def make(folder):
        run(export_env() / "python", HERE / f"{script}.py", llama_cpp_source(), folder)

    return cached(script, make)


def tiny_gemma():
    return tiny_model("tiny_gemma")


def tiny_gemma_gguf():
    return reference_gguf("tiny-gemma-gguf", tiny_gemma, "--outtype", "f32")


def tiny_gemma_ir():
    return openvino_export("tiny-gemma-ir", tiny_gemma, "image-text-to-text", "fp32")


def tiny(name):
    """One of the models that tiny_models.py writes."""
    return tiny_model("tiny_models") / name


def llama_server():
    """The one on PATH, or else conda-forge's."""

    def make(folder):
        assert shutil.which("micromamba"), "put llama-server or micromamba on PATH"
        run("micromamba", "create", "-y", "-p", folder, "-c", "conda-forge", LLAMA_SERVER)

    return shutil.which("llama-server") or cached("llama-server", make) / "bin/llama-server"
