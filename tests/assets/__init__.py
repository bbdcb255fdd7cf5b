"""Models and programs for the tests. Each is made once, and kept outside the checkout."""

import base64
import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import gguf
import platformdirs

from infermux.weights.convert import source_package, tools
from infermux.weights.library import obtain
from infermux.weights.sources.source import HubSource

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
CACHE = Path(
    os.environ.get("INFERMUX_TEST_CACHE") or platformdirs.user_cache_path("infermux-tests")
)
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"
VOICE = "rhasspy/piper-voices:en_US-ljspeech-medium"
OPEN_WEBUI = "open-webui==0.12.4"
HERMES = "hermes-agent==0.19.0"
NPM_AGENTS = (
    "@anthropic-ai/claude-code@2.1.358",
    "@earendil-works/pi-coding-agent@1.10.0",
    "@openai/codex@0.177.3",
    "openclaw@2026.9.6",
    "opencode-ai@1.19.5",
)
_UNMARKED = "a test that needs a model or a download must be marked `downloads`"
# False while a test runs that `make test-quick` would run.
may_download = True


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
    assert may_download, _UNMARKED
    folder = CACHE / name
    CACHE.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(CACHE / f"{name}.lock"):
        if not (CACHE / f"{name}.done").exists() or not folder.exists():
            shutil.rmtree(folder, ignore_errors=True)
            make(folder)
            (CACHE / f"{name}.done").touch()
    return folder


def from_hub(repo):
    assert may_download, _UNMARKED
    return obtain(HubSource(repo), ["safetensors"], fetch=True).path


def smol_folder():
    return from_hub(SMOL)


def smol_gguf():
    assert may_download, _UNMARKED
    return obtain(HubSource(SMOL), ["gguf"], fetch=True).path


def large_gguf():
    assert may_download, _UNMARKED
    return obtain(HubSource(SMOL.replace("135M", "1.7B")), ["gguf"], fetch=True).path


def smollm3_gguf(precision):
    """A K quantization needs the installed llama.cpp."""
    assert may_download, _UNMARKED
    return obtain(HubSource(SMOLLM3, precision), ["gguf"], fetch=True).path


def export_env():
    """An environment with torch, for the makers' own converters."""

    return cached("export-env-1", tools.install_environment) / "bin"


def overlay(name, *packages):
    """The variable that adds these packages, and none that they depend on, to an environment."""

    def make(folder):
        run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, *packages)

    return {"PYTHONPATH": str(cached(name, make))}


def with_references():
    """For `export_env`: the libraries that our own results are compared with."""
    libraries = "sentence-transformers==6.3.0", "diffusers==0.37.1", "pillow==13.0.0"
    return overlay("references-1", *libraries, "importlib_metadata", "lazy-importer", "zipp")


def sentence_transformers(*arguments, **options):
    script = HERE / "reference_encoders.py"
    output = run(export_env() / "python", script, *arguments, env=with_references(), **options)
    return json.loads(output.splitlines()[-1])


def tiny_encoders():
    return cached("tiny-encoders-1", lambda to: sentence_transformers("make", from_hub(MINILM), to))


def tiny_diffusion_ir():
    def make(folder):
        env, source = with_references(), folder / "source"
        run(export_env() / "python", HERE / "tiny_diffusion.py", source, env=env)
        options = "--model", source, "--task", "text-to-image", "--weight-format", "fp32"
        run(export_env() / "optimum-cli", "export", "openvino", *options, folder / "ir", env=env)

    return cached("tiny-diffusion-1", make) / "ir"


def heic(png, orientation=1):
    """The encoder is under the GPL, so it has a process of its own."""
    script = (
        "import base64, io, sys, pillow_heif; from PIL import Image;"
        "pillow_heif.register_heif_opener(); file, exif = io.BytesIO(), Image.Exif();"
        f"exif[274] = {orientation}; image = Image.open(io.BytesIO(base64.b64decode(input())));"
        "image.save(file, 'HEIF', exif=exif.tobytes(), tile_size=64);"
        "print(base64.b64encode(file.getvalue()).decode())"
    )
    env, given = overlay("heif-1", "pillow-heif==1.9.0"), base64.b64encode(png).decode()
    return base64.b64decode(run(sys.executable, "-c", script, env=env, input=given))


def llama_cpp_source():
    """The llama.cpp that is pinned, for its converter, vocabularies and templates."""
    folder = cached(f"llama-cpp-{source_package.VERSION}", source_package.unpack)
    return next(folder.glob("*/vendor/llama.cpp"))


def template(name):
    return (llama_cpp_source() / f"models/templates/{name}.jinja").read_text()


def reference_gguf(name, source, *options):
    """`source`, converted by llama.cpp's own script."""

    def make(folder):
        folder.mkdir()
        script = llama_cpp_source() / "convert_hf_to_gguf.py"
        run(export_env() / "python", script, source(), "--outfile", folder / "m.gguf", *options)

    return min(cached(name, make).glob("*.gguf"))


def multimodal_gguf(name, source, model_type):
    """A folder with a model and its projector."""

    def make(folder):
        folder.mkdir()
        convert = export_env() / "python", llama_cpp_source() / "convert_hf_to_gguf.py", source()
        run(*convert, "--outfile", folder / "m.gguf", "--outtype", model_type)
        run(*convert, "--outfile", folder / "mmproj-m.gguf", "--outtype", "f32", "--mmproj")
        # SmolVLM would read every image as seventeen tiles.
        fields = gguf.GGUFReader(folder / "mmproj-m.gguf", "r+").fields
        if size := fields.get("clip.vision.preproc_image_size"):
            size.parts[-1][0] = 512

    return cached(name, make) / "m.gguf"


def openvino_export(name, source, task, weights, *more):
    def make(folder):
        options = ("--model", source(), "--task", task, "--weight-format", weights, *more)
        run(export_env() / "optimum-cli", "export", "openvino", *options, folder)
        # Without torchvision, the export leaves an image model's settings behind.
        for settings in source().glob("preprocessor_config.json"):
            shutil.copyfile(settings, folder / settings.name)

    return cached(name, make)


def smol_ir():
    return openvino_export("smol-ir", smol_folder, "text-generation-with-past", "int8")


def smol_split_gguf():
    options = ("--outtype", "q8_0", "--split-max-tensors", "100")
    return reference_gguf("smol-split", smol_folder, *options)


def smolvlm_gguf():
    return multimodal_gguf("smolvlm-gguf", lambda: from_hub(SMOLVLM), "q8_0")


def minilm_gguf():
    return reference_gguf("minilm-gguf", lambda: from_hub(MINILM), "--outtype", "f32")


def minilm_ir():
    options = "feature-extraction", "fp32", "--library", "transformers"
    return openvino_export("minilm-ir", lambda: from_hub(MINILM), *options)


def reranker_ir():
    options = "text-classification", "fp32", "--library", "transformers"
    return openvino_export("reranker-ir", lambda: from_hub(RERANKER), *options)


def whisper_ir():
    task = "automatic-speech-recognition-with-past"
    return openvino_export("whisper-ir", lambda: from_hub(WHISPER), task, "fp32")


def speech():
    """A recording of someone reading the news of the moon landing."""
    return llama_cpp_source() / "tools/mtmd/test-2.mp3"


def tiny_model(script, revision=""):
    """What `script` writes. Give it a new `revision` when that changes."""

    def make(folder):
        run(export_env() / "python", HERE / f"{script}.py", llama_cpp_source(), folder)

    return cached(script + revision, make)


def tiny_gemma():
    return tiny_model("tiny_gemma")


def tiny_gemma_gguf():
    return reference_gguf("tiny-gemma-gguf", tiny_gemma, "--outtype", "f32")


def tiny_gemma_with_projector():
    return multimodal_gguf("tiny-gemma-projector", tiny_gemma, "f32")


def tiny_gemma3_ir():
    source = functools.partial(tiny_model, "tiny_gemma3", "-2")
    return openvino_export("tiny-gemma3-ir-2", source, "image-text-to-text", "fp32")


def tiny_gemma_ir():
    return openvino_export("tiny-gemma-ir", tiny_gemma, "image-text-to-text", "fp32")


def tiny(name):
    """One of the models that tiny_models.py writes."""
    return tiny_model("tiny_models", "-2") / name


def vllm_env():
    """vLLM for the CPU, and Ray."""

    def make(folder):
        run(sys.executable, "-m", "venv", folder)
        run(folder / "bin/pip", "install", "--no-deps", "-r", HERE / "vllm-requirements.txt")

    folder = cached("vllm-env-1", make)
    # It is packaged under another name, and looks its version up under its own.
    (packages,) = folder.glob("lib/python*/site-packages")
    (known := packages / "vllm-0.32.0+cpu.dist-info").mkdir(exist_ok=True)
    (known / "METADATA").write_text("Metadata-Version: 2.1\nName: vllm\nVersion: 0.32.0+cpu\n")
    return folder / "bin"


def node():
    def make(folder):
        run("micromamba", "create", "-y", "-p", folder, "-c", "conda-forge", "nodejs=24")

    return cached("node-24", make) / "bin"


def from_npm(name, *packages):
    def make(folder):
        path = {"PATH": f"{node()}{os.pathsep}{os.environ['PATH']}"}
        flags = "--no-audit", "--no-fund", "--prefix", folder
        run(node() / "npm", "install", *flags, *packages, env=path)

    return cached(name, make)


def from_pip(name, *arguments):
    def make(folder):
        run(sys.executable, "-m", "venv", folder)
        run(folder / "bin/pip", "install", "--no-compile", *arguments)

    return cached(name, make) / "bin"


def agents():
    """A PATH with the six coding agents on it, and the Node that five of them need."""
    folders = from_npm("agents-npm-1", *NPM_AGENTS) / "node_modules/.bin", hermes(), node()
    return os.pathsep.join(map(str, (*folders, os.defpath)))


def ollama_js():
    return from_npm("ollama-js-1", "ollama@0.6")


def langchain():
    return from_pip("langchain-1", "langchain-ollama==1.2.0")


def open_webui():
    """Without the libraries of its own embedding and speech models, which it imports on use."""
    folder = from_pip("open-webui-1", "--no-deps", OPEN_WEBUI)

    def make(done):
        script = (
            "from importlib.metadata import requires; print(*requires('open-webui'), sep='\\n')"
        )
        listed = run(folder / "python", "-c", script).splitlines()
        left_out = ("extra ==", "sentence-transformers", "accelerate", "faster-whisper", "torch")
        wanted = (line for line in listed if not any(word in line for word in left_out))
        run(folder / "pip", "install", "--no-compile", *wanted)
        done.mkdir()

    cached("open-webui-1-needs", make)
    return folder


def hermes():
    return from_pip("hermes-1", HERMES)


def llama_server():
    """The one in the build that the tests install."""
    from tests.assets import llama_cpp

    return llama_cpp.cpu_build() / "llama-server"


def axe_core():
    return from_npm("axe-core-1", "axe-core@4.14.1") / "node_modules/axe-core/axe.min.js"
