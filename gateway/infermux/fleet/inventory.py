"""The devices that the probes see, with their budgets and which engines can use them."""

import asyncio
from collections.abc import Collection, Mapping

import structlog
from msgspec import Struct, structs

from infermux.config.schema import DeviceConfig
from infermux.core.availability import own_python
from infermux.core.builds import installation
from infermux.core.devices import CPU, Device, DeviceProbe
from infermux.core.engine import Engine
from infermux.registry import Plugins
from infermux.runtime.threads import in_background
from infermux.system import descriptors

# The default budget, as a share of a device's memory.
_CARD_BUDGET_SHARE, _CPU_BUDGET_SHARE = 0.9, 0.75
# A slower probe's previous result is used, and the probe is not run again until it has returned.
_PROBE_TIMEOUT_SECONDS = 20
DISABLED = "the config disables it."

log = structlog.get_logger()


class KnownDevice(Struct, frozen=True):
    device: Device
    budget: int
    # By engine: why it cannot use this device, though it supports the device's kind.
    refusals: dict[str, str]
    enabled: bool


class Inventory:
    def __init__(self, plugins: Plugins) -> None:
        self.plugins = plugins
        self.known: dict[str, KnownDevice] = {}
        # Why a probe failed, by probe.
        self.errors: dict[str, str] = {}
        # Both are keyed by a probe's index in `plugins.probes`.
        self._last_found: dict[int, list[Device]] = {}
        self._probe_tasks: dict[int, asyncio.Task[None]] = {}
        # Ids by UUID or PCI address, so that a card keeps its id if an earlier card vanishes.
        self._stable_ids: dict[str, str] = {}
        # By device id, then by engine name and installed build.
        self._refusal_cache: dict[str, dict[tuple[str, object], str | None]] = {}
        self._refreshing = asyncio.Lock()

    async def refresh(self, settings: Mapping[str, DeviceConfig]) -> None:
        async with self._refreshing:
            started = {
                index: asyncio.create_task(self._probe(index, probe))
                for index, probe in enumerate(self.plugins.probes)
                if index not in self._probe_tasks or self._probe_tasks[index].done()
            }
            self._probe_tasks |= started
            if started:
                await asyncio.wait(started.values(), timeout=_PROBE_TIMEOUT_SECONDS)
            devices = self._merge_duplicates()
            for name, setting in settings.items():
                if setting.assume_present and name not in devices:
                    devices[name] = Device(id=name, name="assumed", memory=setting.memory or 0)
            for name in sorted(self.known.keys() ^ devices.keys()) if self.known else ():
                log.warning("device appeared" if name in devices else "device vanished", id=name)
            # Forget a vanished device's refusals, since it may return with another driver.
            self._refusal_cache = {name: self._refusal_cache.get(name, {}) for name in devices}
            self.known = {
                name: await self._known_device(device, settings.get(name, DeviceConfig()))
                for name, device in devices.items()
            }

    async def _probe(self, index: int, probe: DeviceProbe) -> None:
        try:
            found = list(await in_background(probe.probe))
            # When file descriptors run short, a driver may silently report fewer devices.
            if len(found) >= len(self._last_found.get(index, ())) or not descriptors.scarce():
                self._last_found[index] = found
            self.errors.pop(probe.name, None)
        except Exception as error:
            if descriptors.ran_out(error) or descriptors.scarce():
                return
            # One failure may be transient, so only a second in a row removes the probe's cards.
            if probe.name in self.errors:
                last = self._last_found.get(index, ())
                self._last_found[index] = [device for device in last if device.kind == CPU]
            if self.errors.get(probe.name) != str(error):
                log.warning("a device probe failed", probe=probe.name, reason=str(error))
            self.errors[probe.name] = str(error)

    def _merge_duplicates(self) -> dict[str, Device]:
        """Return one device for each piece of hardware. The first probe's description wins."""
        devices: dict[str, Device] = {}
        for index in sorted(self._last_found):
            for device in self._last_found[index]:
                if same := next((d for d in devices.values() if _same_hardware(d, device)), None):
                    devices[same.id] = structs.replace(same, handles=device.handles | same.handles)
                else:
                    name = self._stable_id(device)
                    devices.setdefault(name, structs.replace(device, id=name))
        return devices

    def _stable_id(self, device: Device) -> str:
        if not (identity := device.uuid or device.pci):
            return device.id
        if identity not in self._stable_ids:
            taken = set(self._stable_ids.values())
            ids = device.id, *(f"{device.kind}:{number}" for number in range(len(taken) + 1))
            self._stable_ids[identity] = next(name for name in ids if name not in taken)
        return self._stable_ids[identity]

    async def _known_device(self, device: Device, setting: DeviceConfig) -> KnownDevice:
        card_share = 1 if device.shared else _CARD_BUDGET_SHARE
        share = _CPU_BUDGET_SHARE if device.kind == CPU else card_share
        budget = int(device.memory * share) if setting.memory is None else int(setting.memory)
        refusals = {}
        for engine in self.plugins.engines.values():
            if device.kind in engine.device_kinds:
                reason = await self._refusal(engine, device) if setting.enabled else DISABLED
                if reason:
                    refusals[engine.name] = reason
        return KnownDevice(device, min(budget, device.memory), refusals, setting.enabled)

    async def _refusal(self, engine: Engine, device: Device) -> str | None:
        installed = installation(engine.name)
        if installed and own_python(engine):
            suits = device.kind in installed.build.kinds
            return None if suits else f"{installed.build.label} does not run on it."
        # The key has the build, since an engine may be installed or removed while the gateway runs.
        cache, key = self._refusal_cache[device.id], (engine.name, installed)
        if key not in cache:
            try:
                cache[key] = engine.unavailable() or await engine.refuses(device)
            except Exception as error:
                # Not cached, so that the engine is asked again at the next refresh.
                return f"it could not be asked ({error})."
        return cache[key]

    def devices(self) -> list[Device]:
        return [known.device for known in self.known.values()]

    def has_card_for(self, engine: str, wanted: Collection[str]) -> bool:
        """Whether an engine can use a card. `wanted` lists the allowed kinds and ids, if any."""
        cards = (d for d in self.devices() if d.kind != CPU and engine in self.engines_for(d.id))
        return any(not wanted or card.id in wanted or card.kind in wanted for card in cards)

    def engines_for(self, name: str) -> list[str]:
        known = self.known[name]
        engines = self.plugins.engines.values()
        able = (engine.name for engine in engines if known.device.kind in engine.device_kinds)
        return [engine for engine in able if engine not in known.refusals]


def _same_hardware(a: Device, b: Device) -> bool:
    # The partitions of one card share its PCI address, but not its UUID.
    if a.kind == b.kind and a.uuid and b.uuid:
        return a.uuid == b.uuid
    return bool((a.uuid and a.uuid == b.uuid) or (a.pci and a.pci == b.pci))
