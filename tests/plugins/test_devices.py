"""Each probe, against what its source is documented to return."""

import asyncio
import os
import platform
import shutil
import subprocess
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from infermux.fleet.inventory import Inventory
from infermux.registry import Plugins
from infermux.sdk import Device, EngineFailed, call_in_child
from infermux.testing import ScriptedProbe
from infermux_plugins.devices import intel, nvidia, vulkan
from infermux_plugins.devices.amd import AmdProbe
from infermux_plugins.devices.apple import MetalProbe
from infermux_plugins.devices.cpu import CpuProbe
from infermux_plugins.llamacpp.backends import Gpu, find_gpu

GIB = 2**30


@pytest.fixture(autouse=True)
def no_masks(monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(
            content if isinstance(content, bytes) else f"{content}\n".encode()
        )
    return root


def test_this_machines_cpu():
    (cpu,) = CpuProbe().probe()
    assert 1 <= cpu.cores <= os.cpu_count()
    assert 0 < cpu.ours < cpu.memory <= psutil.virtual_memory().total


XEON = "\n".join(
    f"processor\t: {n}\nmodel name\t: Intel(R) Xeon(R) Gold 6430\nphysical id\t: {n // 4}\n"
    f"core id\t\t: {n % 2}\nflags\t\t: fpu avx avx2 avx512f amx_bf16 amx_tile\n"
    for n in range(8)
)
CGROUP_V2 = {
    "proc/self/cgroup": "0::/pod/app",
    "sys/fs/cgroup/pod/app/memory.max": "max",
    "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/memory.max": 8 * GIB,
    "sys/fs/cgroup/pod/memory.current": 5 * GIB,
    "sys/fs/cgroup/pod/memory.stat": f"anon 1\ninactive_file {GIB}\nactive_file {GIB}",
    "sys/fs/cgroup/pod/cpu.max": "150000 100000",
}
CGROUP_V1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 8 * GIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 5 * GIB,
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {2 * GIB}",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 200000,
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
}
UNLIMITED_V1 = CGROUP_V1 | {
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 9223372036854771712,
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1,
}


@pytest.mark.parametrize(
    ("cgroup", "expected"),
    [({}, (64, 4, 4)), (UNLIMITED_V1, (64, 4, 4)), (CGROUP_V2, (8, 3, 2)), (CGROUP_V1, (8, 3, 2))],
)
def test_cpu_within_cgroup_limits(tmp_path, monkeypatch, cgroup, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    meminfo = f"MemTotal:  {64 * 2**20} kB\nMemFree: 1 kB\nMemAvailable:  {60 * 2**20} kB"
    root = write(tmp_path, {"proc/cpuinfo": XEON, "proc/meminfo": meminfo, **cgroup})
    (cpu,) = CpuProbe(root).probe()
    assert (cpu.memory / GIB, cpu.used / GIB, cpu.cores) == expected
    assert (cpu.sockets, cpu.features) == (2, ("avx", "avx2", "avx512f", "amx_tile", "amx_bf16"))


@pytest.fixture
def nvml(monkeypatch):
    """NVML's C functions, behind the real pynvml: each fills in its out-parameter."""
    cards = [
        {
            "name": b"RTX 3060",
            "uuid": b"GPU-aa11",
            "bus": 0x01,
            "total": 12 * GIB,
            "free": 11 * GIB,
        },
        {
            "name": b"RTX 4090",
            "uuid": b"GPU-bb22",
            "bus": 0xC1,
            "total": 24 * GIB,
            "free": 24 * GIB,
        },
    ]
    asked = []

    def fill(pointer, **fields):
        for name, value in fields.items():
            setattr(getattr(pointer, "_obj", pointer), name, value)
        return pynvml.NVML_SUCCESS

    def handle(index, _):
        asked.append(cards[index.value])
        return asked[-1].get("error", pynvml.NVML_SUCCESS)

    def partition(_, index, out):
        card = next(card for card in reversed(asked) if "parts" in card)
        if index.value >= len(card["parts"]):
            return pynvml.NVML_ERROR_NOT_FOUND
        asked.append({"bus": card["bus"]} | card["parts"][index.value])
        return pynvml.NVML_SUCCESS

    def memory(_, out):
        if "total" not in asked[-1]:
            return pynvml.NVML_ERROR_NOT_SUPPORTED
        return fill(out, total=asked[-1]["total"], free=asked[-1]["free"])

    library = {
        "nvmlInitWithFlags": lambda _: pynvml.NVML_SUCCESS,
        "nvmlShutdown": lambda: pynvml.NVML_SUCCESS,
        "nvmlDeviceGetCount_v2": lambda out: fill(out, value=len(cards)),
        "nvmlDeviceGetHandleByIndex_v2": handle,
        "nvmlDeviceGetName": lambda _, out, size: fill(out, value=asked[-1]["name"]),
        "nvmlDeviceGetUUID": lambda _, out, size: fill(out, value=asked[-1]["uuid"]),
        "nvmlDeviceGetPciInfo_v3": lambda _, out: fill(out, bus=asked[-1]["bus"]),
        "nvmlDeviceGetMemoryInfo": memory,
        "nvmlDeviceGetMigMode": lambda _, now, later: fill(now, value="parts" in asked[-1]),
        "nvmlDeviceGetMaxMigDeviceCount": lambda _, out: fill(out, value=7),
        "nvmlDeviceGetMigDeviceHandleByIndex": partition,
        "nvmlDeviceGetUtilizationRates": lambda _, out: fill(out, gpu=37),
        "nvmlDeviceGetTemperatureV": lambda _, out: fill(out, temperature=61),
        "nvmlDeviceGetPowerUsage": lambda _, out: fill(out, value=142_500),
        "nvmlDeviceGetCudaComputeCapability": lambda _, major, minor: (
            fill(major, value=8) or fill(minor, value=6)
        ),
        "nvmlSystemGetCudaDriverVersion": lambda out: fill(out, value=12080),
    }
    monkeypatch.setattr(pynvml, "_LoadNvmlLibrary", lambda: None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", library.__getitem__)
    return SimpleNamespace(cards=cards, library=library, asked=asked)


def test_nvidia(nvml):
    first, second = nvidia.NvidiaProbe().probe()
    assert (first.id, first.name, first.memory, first.used) == ("cuda:0", "RTX 3060", 12 * GIB, GIB)
    assert (second.id, second.uuid, second.pci) == ("cuda:1", "GPU-bb22", "0000:c1:00.0")
    assert (first.utilization, first.temperature, first.power) == (0.37, 61, 142.5)
    nvml.library["nvmlDeviceGetPowerUsage"] = lambda *_: pynvml.NVML_ERROR_NOT_SUPPORTED
    assert [card.power for card in nvidia.NvidiaProbe().probe()] == [None, None]


def test_nvidias_compute_capability_and_cuda_version(nvml):
    card = nvidia.NvidiaProbe().probe()[0]
    assert (card.compute_capability, card.cuda_version) == ((8, 6), (12, 8))
    for name in ("nvmlDeviceGetCudaComputeCapability", "nvmlSystemGetCudaDriverVersion"):
        nvml.library[name] = lambda *_: pynvml.NVML_ERROR_NOT_SUPPORTED
    card = nvidia.NvidiaProbe().probe()[0]
    assert (card.compute_capability, card.cuda_version) == (None, None)


def set_power(root, bus, status):
    folder = root / f"sys/bus/pci/drivers/nvidia/0000:{bus:02x}:00.0"
    write(folder, {"power/runtime_status": status})


def test_a_suspended_nvidia_card_is_listed_but_not_woken(nvml, tmp_path):
    set_power(tmp_path, 0x01, "suspended")
    set_power(tmp_path, 0xC1, "active")
    probe = nvidia.NvidiaProbe(tmp_path)
    # Only NVML knows what the card is, so the first probe asks.
    awake = probe.probe()
    nvml.asked.clear()
    first, second = probe.probe()
    assert [card["name"] for card in nvml.asked] == [b"RTX 4090"]
    assert (first.id, first.uuid, first.memory) == ("cuda:0", "GPU-aa11", 12 * GIB)
    assert (first.used, first.power, first.compute_capability) == (None, None, (8, 6))
    assert second == awake[1]
    set_power(tmp_path, 0x01, "active")
    assert probe.probe() == awake


def test_nvml_is_not_started_while_every_card_is_suspended(nvml, tmp_path):
    added = nvml.cards.pop()
    set_power(tmp_path, 0x01, "suspended")
    probe, starts = nvidia.NvidiaProbe(tmp_path), []
    nvml.library["nvmlInitWithFlags"] = lambda _: starts.append(1) or pynvml.NVML_SUCCESS
    assert [[card.name for card in probe.probe()] for _ in range(3)] == [["RTX 3060"]] * 3
    assert len(starts) == 1
    nvml.cards.insert(0, added)
    set_power(tmp_path, 0xC1, "active")
    assert [card.name for card in probe.probe()] == ["RTX 4090", "RTX 3060"]


@pytest.mark.parametrize(
    ("mask", "names"),
    [
        ("1", ["4090"]),
        ("1,0", ["4090", "3060"]),
        ("GPU-bb", ["4090"]),
        ("0,-1,1", ["3060"]),
        ("", []),
    ],
)
def test_cuda_visible_devices(nvml, monkeypatch, mask, names):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    found = [(card.id, card.name[4:]) for card in nvidia.NvidiaProbe().probe()]
    assert found == [(f"cuda:{index}", name) for index, name in enumerate(names)]


def test_a_mask_counts_in_cudas_order_not_nvmls(nvml, monkeypatch):
    monkeypatch.delenv("CUDA_DEVICE_ORDER")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(nvidia, "call_in_child", lambda _: ["GPU-bb22"])
    assert [card.name for card in nvidia.NvidiaProbe().probe()] == ["RTX 4090"]


def test_a_lost_card_does_not_unmask_another(nvml, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    probe = nvidia.NvidiaProbe()
    assert len(probe.probe()) == 1
    nvml.cards[0]["error"] = pynvml.NVML_ERROR_GPU_IS_LOST
    assert probe.probe() == []
    assert "cannot read card 0" in probe.notes[0]
    assert "hides 1 of 1" in probe.notes[1]


def test_each_mig_partition_is_a_device(nvml):
    part = {"name": b"A100 MIG 3g.20gb", "total": 20 * GIB, "free": 20 * GIB}
    nvml.cards[0]["parts"] = [part | {"uuid": b"MIG-a"}, part | {"uuid": b"MIG-b"}]
    nvml.cards[1]["parts"] = []
    inventory = Inventory(Plugins([ScriptedProbe()], installed=False))
    inventory.plugins.probes = [nvidia.NvidiaProbe()]
    asyncio.run(inventory.refresh({}))
    found = [(card.id, card.uuid, card.memory) for card in inventory.devices()]
    assert found == [("cuda:0", "MIG-a", 20 * GIB), ("cuda:1", "MIG-b", 20 * GIB)]
    assert "Card 1 is in MIG mode" in inventory.plugins.probe_notes()["nvidia"][0]


@pytest.mark.parametrize("lacking", ["nvmlInitWithFlags", "nvmlDeviceGetPciInfo_v3"])
def test_a_jetson_is_found_without_nvml(nvml, tmp_path, lacking):
    nvml.library[lacking] = lambda *_: pynvml.NVML_ERROR_NOT_SUPPORTED
    tree = {"compatible": "nvidia,p3768\0nvidia,tegra234\0", "model": "Jetson Orin Nano\0"}
    write(tmp_path / "proc/device-tree", tree)
    (card,) = nvidia.NvidiaProbe(tmp_path).probe()
    assert (card.id, card.name, card.shared) == ("cuda:0", "Jetson Orin Nano", True)


def test_a_card_with_no_driver_is_mentioned(nvml, tmp_path):
    nvml.library["nvmlInitWithFlags"] = lambda _: pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
    probe = nvidia.NvidiaProbe(
        write(tmp_path, {"sys/class/drm/renderD128/device/vendor": "0x10de"})
    )
    assert probe.probe() == []
    assert "no NVML" in probe.notes[0]


def test_vulkan_reports_only_what_no_other_probe_answers_for(tmp_path, monkeypatch):
    monkeypatch.delenv("GGML_VK_VISIBLE_DEVICES", raising=False)
    adapters = [
        ("NVIDIA RTX 3090", 0x10DE, 2, 24 * GIB, "0000:01:00.0"),
        ("AMD Radeon RX 7900 (RADV)", 0x1002, 2, 20 * GIB, "0000:03:00.0"),
        ("llvmpipe", 0x10005, 4, 64 * GIB, None),
    ]
    monkeypatch.setattr(vulkan, "call_in_child", lambda _: adapters)
    write(tmp_path, {"dev/dxg": ""})
    assert (probe := vulkan.VulkanProbe(tmp_path)).probe() == []
    assert "assume_present" in probe.notes[0]
    write(tmp_path, {"usr/lib/wsl/lib/libnvidia-ml.so.1": ""})
    assert (probe.probe(), probe.notes) == ([], [])
    adapters.append(("Microsoft Direct3D12 (AMD Radeon RX 9070)", 0x1002, 2, 16 * GIB, None))
    adapters.append(("Intel Iris Xe", 0x8086, 1, 8 * GIB, "0000:00:02.0"))
    found = [(d.id, d.memory, d.shared) for d in vulkan.VulkanProbe(tmp_path).probe()]
    assert found == [("vulkan:0", 16 * GIB, False), ("vulkan:1", 8 * GIB, True)]


def test_nvidia_with_unified_memory_or_a_broken_driver(nvml):
    del nvml.cards[0]["total"]
    assert [card.shared for card in nvidia.NvidiaProbe().probe()] == [True, False]
    nvml.library["nvmlInitWithFlags"] = lambda _: pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
    with pytest.raises(EngineFailed, match="version mismatch"):
        nvidia.NvidiaProbe().probe()


@pytest.fixture
def amd(tmp_path):
    cards = {
        128: ("0000:c4:00.0", 2, {"mem_info_vram_total": GIB // 2, "gpu_metrics": b"\x78\0\2\1"}),
        129: (
            "0000:03:00.0",
            1,
            {"mem_info_vram_total": 16 * GIB, "unique_id": "4b2c1a9f8d3e6f7a"},
        ),
        130: ("0000:00:02.0", 0, {"vendor": "0x8086"}),
    }
    for minor, (address, node, files) in cards.items():
        common = {"vendor": "0x1002", "device": "0x744c", "mem_info_vram_used": GIB // 4}
        common |= {"mem_info_gtt_total": 30 * GIB, "mem_info_gtt_used": GIB}
        folder = write(tmp_path / "sys/devices/pci0000:00" / address, common | files)
        properties = f"simd_count 96\ndrm_render_minor {minor}"
        write(tmp_path, {f"sys/class/kfd/kfd/topology/nodes/{node}/properties": properties})
        write(tmp_path, {f"dev/dri/renderD{minor}": "", f"sys/class/drm/renderD{minor}/dev": ""})
        (tmp_path / f"sys/class/drm/renderD{minor}/device").symlink_to(folder)
    return tmp_path


def test_amd(amd):
    found = [(d.id, d.pci, d.memory / GIB, d.used / GIB, d.shared) for d in AmdProbe(amd).probe()]
    assert found == [
        ("rocm:0", "0000:03:00.0", 16, 0.25, False),
        ("rocm:1", "0000:c4:00.0", 30, 1, True),
    ]


def test_amd_sensors_are_read_unless_the_card_sleeps(amd):
    sensors = {"hwmon/hwmon3/temp1_input": 54000, "hwmon/hwmon3/power1_input": 87_000_000}
    folder = write(amd / "sys/class/drm/renderD129/device", sensors | {"gpu_busy_percent": 12})
    card = AmdProbe(amd).probe()[0]
    assert (card.utilization, card.temperature, card.power) == (0.12, 54, 87)
    write(folder, {"power/runtime_status": "suspended"})
    assert AmdProbe(amd).probe()[0].temperature is None


def test_cpu_load_and_temperature(tmp_path):
    files = {"proc/stat": "cpu  10 0 10 80 0 0 0 0 0 0"}
    for number, (name, value) in enumerate((("nvme", 70000), ("k10temp", 48500))):
        folder = f"sys/class/hwmon/hwmon{number}"
        files |= {f"{folder}/name": name, f"{folder}/temp1_input": value}
    probe = CpuProbe(write(tmp_path, files))
    probe.probe()
    write(tmp_path, {"proc/stat": "cpu  70 0 25 100 5 0 0 0 0 0"})
    (cpu,) = probe.probe()
    assert (cpu.utilization, cpu.temperature) == (0.75, 48.5)


@pytest.mark.parametrize(
    ("masks", "pci"),
    [
        ({"ROCR_VISIBLE_DEVICES": "GPU-4B2C1A9F8D3E6F7A"}, "0000:03:00.0"),
        ({"HIP_VISIBLE_DEVICES": "1"}, "0000:c4:00.0"),
        ({"ROCR_VISIBLE_DEVICES": "1,0", "HIP_VISIBLE_DEVICES": "1"}, "0000:03:00.0"),
    ],
)
def test_rocm_masks(amd, monkeypatch, masks, pci):
    for name, value in masks.items():
        monkeypatch.setenv(name, value)
    assert [(card.id, card.pci) for card in AmdProbe(amd).probe()] == [("rocm:0", pci)]


def test_intel_from_openvinos_own_property_types():
    from openvino._pyopenvino.properties.device import PCIInfo, Type

    def gpu(vendor, kind, bus, size):
        return {
            "DEVICE_ARCHITECTURE": f"GPU: vendor={vendor} arch=v12.0.0",
            "DEVICE_TYPE": kind,
            "DEVICE_PCI_INFO": PCIInfo(0, bus, 2, 0),
            "GPU_DEVICE_TOTAL_MEM_SIZE": size * GIB,
        }

    properties = {
        "CPU": {},
        "GPU.0": gpu("0x8086", Type.INTEGRATED, 0, 28),
        "GPU.1": gpu("0x10de", Type.DISCRETE, 1, 24),
        "GPU.2": gpu("0x8086", Type.DISCRETE, 3, 12),
        "NPU": {"FULL_DEVICE_NAME": "Intel(R) AI Boost", "NPU_DEVICE_TOTAL_MEM_SIZE": 2 * GIB},
    }
    core = SimpleNamespace(
        available_devices=list(properties),
        get_property=lambda name, key: properties[name].get(key, properties[name]),
    )
    found = [(d.id, d.handles["openvino"], d.pci, d.shared) for d in intel.describe(core)]
    assert found == [
        ("intel-gpu:0", "GPU.0", "0000:00:02.0", True),
        ("intel-gpu:1", "GPU.2", "0000:03:02.0", False),
        ("npu:0", "NPU", None, True),
    ]


@pytest.mark.slow
def test_openvino_is_asked_in_a_child_and_only_when_the_hardware_changes(tmp_path, monkeypatch):
    assert isinstance(call_in_child(intel.openvino_devices), list)
    answers = [[], [{"id": "npu:0"}]]
    monkeypatch.setattr(intel, "call_in_child", lambda _: answers.pop())
    probe = intel.IntelProbe(write(tmp_path, {"sys/class/accel/accel0/device/vendor": "0x8086"}))
    assert probe.probe() == probe.probe() == [Device(id="npu:0")]
    shutil.rmtree(tmp_path / "sys")
    assert probe.probe() == []
    write(tmp_path, {"sys/class/drm/renderD128/device/vendor": "0x8086"})
    assert probe.probe() == []
    assert "intel-opencl-icd" in probe.notes[0]
    shutil.rmtree(tmp_path / "sys")
    assert (probe.probe(), probe.notes) == ([], [])


@pytest.mark.parametrize(("limit", "gib"), [("", 48), ("0", 48), ("57344", 56)])
def test_metal(monkeypatch, limit, gib):
    output = f"machdep.cpu.brand_string: Apple M2 Max\nhw.memsize: {64 * GIB}\n"
    output += f"iogpu.wired_limit_mb: {limit}\n" * bool(limit)
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=output))
    expected = Device(id="metal:0", name="Apple M2 Max", memory=gib * GIB, shared=True)
    assert MetalProbe().probe() == [expected]


def test_one_card_has_one_identity_and_a_failing_probe_is_reported():
    class Failing(ScriptedProbe):
        name = "failing"

        def probe(self):
            raise OSError("no driver")

    card = Device(id="cuda:0", memory=100, pci="0000:01:00.0")
    again = Device(id="intel-gpu:1", pci=card.pci, handles={"openvino": "GPU.1"})
    probes = [ScriptedProbe(card), Failing(), ScriptedProbe(again)]
    inventory = Inventory(Plugins(probes, installed=False))
    asyncio.run(inventory.refresh({}))
    (known,) = inventory.known.values()
    assert (known.device.id, known.device.handles, known.budget) == ("cuda:0", again.handles, 90)
    assert inventory.errors == {"failing": "no driver"}


def test_llama_cpp_finds_the_chosen_card_whatever_its_number_there():
    gpus = [
        Gpu(0, "Vulkan0", "RTX 3060", "0000:01:00.0"),
        Gpu(1, "CUDA0", "RTX 4090", "0000:c1:00.0"),
        Gpu(2, "CUDA1", "RTX 3060", "0000:01:00.0"),
        Gpu(3, "SYCL0", "Arc B580", None),
    ]
    assert find_gpu(Device(id="cuda:0", pci="0000:01:00.0"), gpus).name == "CUDA1"
    assert find_gpu(Device(id="intel-gpu:0", name="Arc B580 (dGPU)"), gpus).name == "SYCL0"
    assert find_gpu(Device(id="cuda:2", name="RTX 3060", pci="0000:02:00.0"), gpus) is None
