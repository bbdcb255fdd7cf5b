"""The device probes: CPU, NVIDIA, AMD, Intel, Apple, and other GPUs through Vulkan."""

from infermux.sdk import DeviceProbe, hookimpl
from infermux_plugins.devices.amd import AmdProbe
from infermux_plugins.devices.apple import MetalProbe
from infermux_plugins.devices.cpu import CpuProbe
from infermux_plugins.devices.intel import IntelProbe
from infermux_plugins.devices.nvidia import NvidiaProbe
from infermux_plugins.devices.vulkan import VulkanProbe


@hookimpl
def infermux_devices() -> list[DeviceProbe]:
    return [CpuProbe(), NvidiaProbe(), AmdProbe(), IntelProbe(), MetalProbe(), VulkanProbe()]
