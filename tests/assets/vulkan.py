"""Mesa's lavapipe, a Vulkan device on the CPU."""

import json
import os

from tests.assets import HERE, cached, run
from tests.assets.programs import from_conda


def sdk():
    packages = "mesa-lavapipe=26.2", "libvulkan-loader", "libvulkan-headers", "spirv-headers"
    return from_conda("lavapipe-26.2", *packages, "shaderc").parent


def loader():
    """A folder with Vulkan's loader and nothing else."""

    def make(folder):
        folder.mkdir()
        (folder / "libvulkan.so.1").symlink_to(sdk() / "lib/libvulkan.so.1")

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
    return _two_cards(next(sdk().glob("share/vulkan/icd.d/*.json")))


def roomy_lavapipe():
    """The same for sizing a large model, which it could not run."""

    def make(folder):
        folder.mkdir()
        real = f'-DLAVAPIPE="{sdk()}/lib/libvulkan_lvp.so"'
        options = "-shared", "-fPIC", f"-I{sdk()}/include", real, "-o", folder / "driver.so"
        run("cc", HERE / "roomy_lavapipe.c", *options)
        driver = {"api_version": "1.3.0", "library_path": str(folder / "driver.so")}
        (folder / "icd.json").write_text(
            json.dumps({"file_format_version": "1.0.0", "ICD": driver})
        )

    return _two_cards(cached("roomy-lavapipe", make) / "icd.json")
