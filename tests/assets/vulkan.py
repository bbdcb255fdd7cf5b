"""Mesa's lavapipe, a Vulkan device on the CPU, and llama.cpp's binding built for Vulkan."""

import json
import os
import sys

from tests.assets import HERE, ROOT, cached, run
from tests.assets.programs import from_conda

# Denying every optional extension leaves out most of the shaders, which lavapipe would not use.
_PLAIN_SHADERS = """#!/bin/sh
for word; do case $word in *feature-tests/*)
  grep -o 'GL_[A-Za-z0-9_]*' "$word" | sed 's/^/extension not supported: /' >&2; exit 1
esac; done
exec {sdk}/bin/glslc "$@"
"""


def _sdk():
    packages = "mesa-lavapipe=26.2", "libvulkan-loader", "libvulkan-headers", "spirv-headers"
    return from_conda("lavapipe-26.2", *packages, "shaderc").parent


def loader():
    """A folder with Vulkan's loader and nothing else."""

    def make(folder):
        folder.mkdir()
        (folder / "libvulkan.so.1").symlink_to(_sdk() / "lib/libvulkan.so.1")

    return cached("vulkan-loader", make)


def _two_cards(driver):
    libraries = os.pathsep.join(filter(None, (str(loader()), os.environ.get("LD_LIBRARY_PATH"))))
    return {
        "VK_DRIVER_FILES": str(driver),
        "GGML_VK_VISIBLE_DEVICES": "0,0",
        "LD_LIBRARY_PATH": libraries,
    }


def lavapipe():
    """The environment in which it is two cards."""
    return _two_cards(next(_sdk().glob("share/vulkan/icd.d/*.json")))


def roomy_lavapipe():
    """The same for sizing a large model, which it could not run."""

    def make(folder):
        folder.mkdir()
        real = f'-DLAVAPIPE="{_sdk()}/lib/libvulkan_lvp.so"'
        options = "-shared", "-fPIC", f"-I{_sdk()}/include", real, "-o", folder / "driver.so"
        run("cc", HERE / "roomy_lavapipe.c", *options)
        driver = {"api_version": "1.3.0", "library_path": str(folder / "driver.so")}
        (folder / "icd.json").write_text(
            json.dumps({"file_format_version": "1.0.0", "ICD": driver})
        )

    return _two_cards(cached("roomy-lavapipe", make) / "icd.json")


def binding():
    """A folder to put first on PYTHONPATH. The first time, it compiles for many minutes."""

    def make(folder):
        sdk, compiler = _sdk(), folder / "glslc"
        folder.mkdir()
        compiler.write_text(_PLAIN_SHADERS.format(sdk=sdk))
        compiler.chmod(0o755)
        defines = f"CMAKE_PROJECT_INCLUDE={ROOT}/llamacpp.cmake;GGML_VULKAN=on"
        defines += f";Vulkan_GLSLC_EXECUTABLE={compiler}"
        env = {"SKBUILD_CMAKE_DEFINE": defines, "VULKAN_SDK": str(sdk)}
        env["CMAKE_ARGS"] = f"-DSPIRV-Headers_DIR={sdk}/share/cmake/SPIRV-Headers"
        pinned = "--constraint", ROOT / "constraints.txt", "llama-cpp-python"
        options = "--no-deps", "--no-cache-dir", "--target", folder
        run(sys.executable, "-m", "pip", "install", *options, *pinned, env=env)

    return cached("llama-cpp-python-0.3.38-vulkan", make)
