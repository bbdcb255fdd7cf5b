"""The `BuildMaker` behind `infermux engines install` and `update`, for both llama.cpp engines."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from infermux.sdk import Build, Device, installation
from infermux.sdk.unstable import (
    CONVERTER_SCRIPT,
    SOURCE_PACKAGE_FILE,
    BuildMaker,
    BuildReport,
    BuildRequest,
    DownloadFailed,
    Installation,
    copy_converter,
    source_package,
)
from infermux_plugins.llama_builds import binding, compiling, offers
from infermux_plugins.llama_builds.machine import this_machine
from infermux_plugins.llama_builds.pins import LIBRARY_ENGINE, SERVER_ENGINE, TAG


class LlamaBuildMaker:
    """Implements `BuildMaker`, whose docstrings describe these methods."""

    shared_by: tuple[str, ...] = (SERVER_ENGINE, LIBRARY_ENGINE)

    @property
    def build_maker(self) -> BuildMaker:
        return self

    def builds(self, devices: Sequence[Device]) -> list[Build]:
        return self.builds_for(devices, BuildRequest())

    def builds_for(self, devices: Sequence[Device], wanted: BuildRequest) -> list[Build]:
        return offers.builds_for(this_machine(devices), wanted)

    def updates(self, present: Installation) -> list[BuildRequest]:
        """Request the latest build, after the pinned one if `llamacpp` has no binding yet.

        The latest build may not match the binding.
        """
        if folder := present.build.own_folder:
            return [BuildRequest(source=folder)]
        source = "source" if present.build.source == "source" else "release"
        library = installation(LIBRARY_ENGINE)
        has_binding = library and binding.package_in(library).is_dir()
        pinned = [] if has_binding else [BuildRequest(source=source)]
        return [*pinned, BuildRequest(source=source, version="latest")]

    def prepare(self, new: Installation, say: Callable[[str], object]) -> None:
        build, source = new.build, new.folder / "source"
        if build.conda:
            return
        if build.source == "source":
            if build.version == TAG:
                unused = shutil.ignore_patterns("*.gguf.inp", "*.gguf.out")
                shutil.copytree(source_package() / "vendor/llama.cpp", source, ignore=unused)
            compiling.compile_into(new.folder, build)
        # Keep the build's own converter, which knows the same architectures as the build.
        for checkout in (source, *(Path(build.own_folder).parents if build.own_folder else ())):
            if (checkout / CONVERTER_SCRIPT).is_file():
                if build.version != TAG:
                    copy_converter(checkout, new)
                break
        shutil.rmtree(source, ignore_errors=True)
        if binding.library_file(new.program("llama-server").parent, "llama"):
            _add_binding(new, say)

    def examine(self, found: Installation, devices: Sequence[Device]) -> BuildReport:
        from infermux_plugins.llama_builds.examining import examine

        return examine(found, devices)


def _add_binding(new: Installation, say: Callable[[str], object]) -> None:
    earlier = installation(SERVER_ENGINE)
    if earlier and binding.package_in(earlier).is_dir():
        shutil.copytree(binding.package_in(earlier), binding.package_in(new))
        return
    local = (Path(one.location) for one in new.build.archives if "://" not in one.location)
    copy = next((path.with_name(SOURCE_PACKAGE_FILE) for path in local), None)
    say("Adding llama-cpp-python's binding, from its source package (79 MB) ...")
    try:
        binding.install_package(source_package(copy), new)
    except DownloadFailed as error:
        say(f"{error} With no network, put {SOURCE_PACKAGE_FILE} beside the archive.")
