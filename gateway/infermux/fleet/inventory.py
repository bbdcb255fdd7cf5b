"""The devices that the probes see, with their budgets and which engines can use them."""

import asyncio
from collections.abc import Collection, Mapping

import structlog
from msgspec import Struct, structs

from infermux.config.schema import DeviceConfig
from infermux.core.builds import installation, own_python
from infermux.core.devices import CPU, Device, DeviceProbe
from infermux.core.engine import Engine
from infermux.registry import Plugins
from infermux.runtime.threads import in_background
from infermux.system import descriptors

CARD_SHARE, SYSTEM_SHARE = 0.9, 0.75
# A probe that takes longer keeps its last answer, and is not asked again until it has returned.
PROBE_SECONDS = 20
DISABLED = "the config disables it."

log = structlog.get_logger()


class KnownDevice(Struct, frozen=True):
    device: Device
    budget: int
    # Why an engine of the right kind cannot use it, by engine.
    refusals: dict[str, str]
    enabled: bool


class Inventory:
    def __init__(self, plugins: Plugins) -> None:
        self.plugins = plugins
        self.known: dict[str, KnownDevice] = {}
        # Why a probe failed, by probe.
        self.errors: dict[str, str] = {}
        self._seen: dict[int, list[Device]] = {}
        self._probing: dict[int, asyncio.Task[None]] = {}
        # A card keeps its id while the gateway runs, even if one before it vanishes.
        self._ids: dict[str, str] = {}
        self._refusals: dict[tuple[str, str, object], str | None] = {}
        self._refreshing = asyncio.Lock()

    async def refresh(self, settings: Mapping[str, DeviceConfig]) -> None:
        async with self._refreshing:
            asked = {
                index: asyncio.create_task(self._probe(index, probe))
                for index, probe in enumerate(self.plugins.probes)
                if index not in self._probing or self._probing[index].done()
            }
            self._probing |= asked
            if asked:
                await asyncio.wait(asked.values(), timeout=PROBE_SECONDS)
            devices = self._merged()
            for name, setting in settings.items():
                if setting.assume_present and name not in devices:
                    devices[name] = Device(id=name, name="assumed", memory=setting.memory or 0)
            for name in sorted(self.known.keys() ^ devices.keys()) if self.known else ():
                log.warning("device appeared" if name in devices else "device vanished", id=name)
            # A device that returns may do so with another driver.
            self._refusals = {key: why for key, why in self._refusals.items() if key[1] in devices}
            self.known = {
                name: await self._described(device, settings.get(name, DeviceConfig()))
                for name, device in devices.items()
            }

    async def _probe(self, index: int, probe: DeviceProbe) -> None:
        try:
            found = list(await in_background(probe.probe))
            # A driver that cannot open its files may just report fewer devices.
            if len(found) >= len(self._seen.get(index, ())) or not descriptors.scarce():
                self._seen[index] = found
            self.errors.pop(probe.name, None)
        except Exception as error:
            if descriptors.ran_out(error) or descriptors.scarce():
                return
            # One failure may be a hiccup, and isn't worth unloading every model for.
            if probe.name in self.errors:
                self._seen[index] = [d for d in self._seen.get(index, ()) if d.kind == CPU]
            if self.errors.get(probe.name) != str(error):
                log.warning("a device probe failed", probe=probe.name, reason=str(error))
            self.errors[probe.name] = str(error)

    def _merged(self) -> dict[str, Device]:
        """One device for each piece of hardware. The first probe to report it describes it."""
        devices: dict[str, Device] = {}
        for device in (found for index in sorted(self._seen) for found in self._seen[index]):
            # The partitions of one card share its address, but not its UUID.
            twin = next((d for d in devices.values() if _same_hardware(d, device)), None)
            if twin:
                devices[twin.id] = structs.replace(twin, handles=device.handles | twin.handles)
                continue
            name = self._id_for(device)
            devices.setdefault(name, structs.replace(device, id=name))
        return devices

    def _id_for(self, device: Device) -> str:
        if not (identity := device.uuid or device.pci):
            return device.id
        if identity not in self._ids:
            taken = set(self._ids.values())
            spare = (f"{device.kind}:{number}" for number in range(len(taken) + 1))
            self._ids[identity] = next(name for name in (device.id, *spare) if name not in taken)
        return self._ids[identity]

    async def _described(self, device: Device, setting: DeviceConfig) -> KnownDevice:
        share = SYSTEM_SHARE if device.kind == CPU else 1 if device.shared else CARD_SHARE
        budget = int(device.memory * share) if setting.memory is None else int(setting.memory)
        refusals = {}
        for engine in self.plugins.engines.values():
            if device.kind in engine.device_kinds:
                reason = DISABLED if not setting.enabled else None
                if reason := reason or await self._refusal(engine, device):
                    refusals[engine.name] = reason
        return KnownDevice(device, min(budget, device.memory), refusals, setting.enabled)

    async def _refusal(self, engine: Engine, device: Device) -> str | None:
        installed = installation(engine.name)
        if installed and own_python(engine):
            suits = device.kind in installed.build.kinds
            return None if suits else f"{installed.build.label} does not run on it."
        # An engine may be installed or removed while the gateway runs.
        key = engine.name, device.id, installed
        if key not in self._refusals:
            try:
                self._refusals[key] = engine.unavailable() or await engine.refuses(device)
            except Exception as error:
                # Not remembered, so that it is asked again.
                return f"it could not be asked ({error})."
        return self._refusals[key]

    def devices(self) -> list[Device]:
        return [known.device for known in self.known.values()]

    def has_card_for(self, engine: str, wanted: Collection[str]) -> bool:
        """Whether it can use a device other than the CPU, among any `wanted` kinds and ids."""
        cards = (d for d in self.devices() if d.kind != CPU and engine in self.engines_for(d.id))
        return any(not wanted or card.id in wanted or card.kind in wanted for card in cards)

    def engines_for(self, name: str) -> list[str]:
        """The engines that can use a device."""
        known = self.known[name]
        engines = self.plugins.engines.values()
        able = (engine.name for engine in engines if known.device.kind in engine.device_kinds)
        return [engine for engine in able if engine not in known.refusals]


def _same_hardware(a: Device, b: Device) -> bool:
    if a.kind == b.kind and a.uuid and b.uuid:
        return a.uuid == b.uuid
    return bool((a.uuid and a.uuid == b.uuid) or (a.pci and a.pci == b.pci))
