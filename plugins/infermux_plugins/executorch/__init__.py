"""The `executorch` engine: .pte programs, on this machine's CPU or on an Android phone's NPU."""

import asyncio
import contextlib
import shutil
from collections.abc import AsyncIterator, Sequence
from importlib.util import find_spec
from typing import get_args

from infermux.sdk import (
    Build,
    Capabilities,
    Device,
    DeviceProbe,
    Engine,
    Feature,
    InvalidModel,
    MemoryEstimate,
    Model,
    Placement,
    TokenBackend,
    Variant,
    Weights,
    WeightsFormat,
    hookimpl,
    open_token_model,
    side_folder,
)
from infermux_plugins.executorch.adb import INSTALL_ADB, AdbProbe
from infermux_plugins.executorch.format import PteFormat
from infermux_plugins.executorch.options import Options
from infermux_plugins.executorch.phone import PhoneBackend
from infermux_plugins.executorch.program import Program, read_program

_PACKAGE = "executorch==1.4.1"
_MODULE = "executorch.extension.pybindings.portable_lib"
_INSTALL = "run `infermux engines install executorch`."
_PHONE = "A program for a Qualcomm NPU needs only adb, and such a phone attached."
_CPU_DELEGATES = {"XnnpackBackend"}
_TORCH_BYTES = 250 * 2**20
_TOKENIZER_BYTES = 100 * 2**20


class ExecuTorchEngine(Engine):
    name = "executorch"
    formats = ("pte",)
    options = Options
    device_kinds = ("cpu", "adb")

    def __init__(self) -> None:
        self.libraries = {_MODULE: _PACKAGE} if _is_installed() else {}

    def unavailable(self) -> str | None:
        return None if _is_installed() or shutil.which("adb") else f"{_INSTALL} {_PHONE}"

    def builds(self, devices: Sequence[Device]) -> list[Build]:
        return [
            Build(
                engine=self.name,
                label="ExecuTorch 1.4.1",
                kinds=self.device_kinds,
                pip=(_PACKAGE, "torch==2.13.0"),
                pip_sources=("antlr4-python3-runtime==4.9.3",),
                size=6 * 2**30,
                check=("python", "-c", f"import {_MODULE}"),
            )
        ]

    async def refuses(self, device: Device) -> str | None:
        if device.kind == "cpu":
            return None if _is_installed() else f"{_INSTALL} {_PHONE}"
        maker = device.handles.get("soc-maker", "")
        if maker and maker.lower() not in ("qti", "qualcomm"):
            return f"its chip is made by {maker}, and only Qualcomm's are supported."
        return None

    async def inspect(self, variant: Variant) -> Capabilities:
        assert variant.weights
        weights = variant.weights
        program = await asyncio.to_thread(read_program, weights.path)
        if not program.context:
            cause = f"{weights.path} does not give its context length, as a language model's would."
            raise InvalidModel(cause, "Export it with ExecuTorch's `export_llm`.")
        if not (side_folder(weights) / "tokenizer.json").is_file():
            cause = f"{weights.path} has no tokenizer.json beside it."
            raise InvalidModel(cause, "Copy that and the chat template from the original model.")
        size = sum(file.stat().st_size for file in weights.files) + program.working_memory
        # The x86 wheel lists QnnBackend even with no NPU, so its list of backends is not used.
        if "QnnBackend" in program.delegates:
            why = "the program is compiled for a Qualcomm NPU. Attach such a phone"
            why += "." if shutil.which("adb") else f", and {INSTALL_ADB}."
            return Capabilities(
                features=frozenset({"completion", "tools"}),
                context=program.context,
                memory=MemoryEstimate(fixed=size, host=_TOKENIZER_BYTES),
                refusals={"cpu": why},
                parallel=1,
            )
        _check_runs_here(weights, program)
        return Capabilities(
            features=frozenset(get_args(Feature)),
            context=program.context,
            memory=MemoryEstimate(fixed=size, host=_TORCH_BYTES + _TOKENIZER_BYTES),
            refusals={"adb": "only a program compiled for Qualcomm's QNN is sent to a phone."},
            # Each step holds the GIL, and a failed check in a kernel aborts the process.
            isolate=True,
            salts_cache=True,
            forward=frozenset({"ignore_eos"}),
            parallel=1,
        )

    @contextlib.asynccontextmanager
    async def open(self, variant: Variant, placement: Placement) -> AsyncIterator[Model]:
        def load() -> TokenBackend:
            assert variant.weights
            device = placement.devices[0]
            if device.kind == "adb":
                return PhoneBackend(variant.weights, variant.options, device)
            from infermux_plugins.executorch.host import HostBackend

            return HostBackend(variant.weights, variant.options, placement.threads)

        assert placement.context
        async with open_token_model(load, variant, placement.context) as model:
            yield model


def _is_installed() -> bool:
    return find_spec("executorch") is not None


def _check_runs_here(weights: Weights, program: Program) -> None:
    if foreign := sorted(program.delegates - _CPU_DELEGATES):
        cause = f"{weights.path} is compiled for {' and '.join(foreign)}."
        raise InvalidModel(cause, "Use an export for XNNPACK, or one for QNN and a phone.")
    inputs = program.methods.get("forward", ())
    shapes = [len(tensor.sizes) for tensor in inputs]
    if shapes != [2, 1] or not (inputs[0].dynamic or inputs[0].sizes == (1, 1)):
        cause = f"{weights.path} has no `forward` method that takes tokens and their position."
        raise InvalidModel(cause, "Export it with a KV cache (`use_kv_cache`).")
    if not _is_installed():
        error = InvalidModel(f"To run {weights.path.name} on this machine, {_INSTALL}")
        raise error.fixed_by_installing("executorch")


@hookimpl
def infermux_engines() -> list[Engine]:
    return [ExecuTorchEngine()]


@hookimpl
def infermux_devices() -> list[DeviceProbe]:
    return [AdbProbe()]


@hookimpl
def infermux_formats() -> list[WeightsFormat]:
    return [PteFormat()]
