"""`infermux doctor`."""

import asyncio
import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import rich_click as click

from infermux.cli.display import say
from infermux.cli.options import config_option
from infermux.core.availability import unavailable
from infermux.core.builds import installation
from infermux.core.errors import ConfigError, EngineFailed, InfermuxError
from infermux.core.paths import cache_dir, state_dir
from infermux.core.units import format_size
from infermux.system.files import inaccessible_device_files
from infermux.system.processes import shell_word

if TYPE_CHECKING:
    from infermux.control_plane.gateway import Gateway
    from infermux.control_plane.reports import Engines, Models

_MIN_FREE_BYTES = 2 * 2**30
# "absent" is for something optional, and "broken" for something that should work.
State = Literal["ok", "absent", "broken"]


class Finding(NamedTuple):
    state: State
    subject: str
    detail: str


@click.command()
@config_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def doctor(config_file: str | None, as_json: bool) -> None:
    """Say which engines, devices and models work, and how to fix those that don't."""
    findings = asyncio.run(_examine(config_file))
    if as_json:
        click.echo(json.dumps([finding._asdict() for finding in findings], indent=2))
    else:
        width = max(len(finding.subject) for finding in findings)
        for state, subject, detail in findings:
            say(f"{state:8}{subject:{width}}  {detail}")
    raise SystemExit(any(finding.state == "broken" for finding in findings))


async def _examine(config_file: str | None) -> list[Finding]:
    from infermux.config.load import find_config, load_config, parse_config
    from infermux.control_plane import reports
    from infermux.control_plane.gateway import Gateway
    from infermux.observability.logs import configure_logging
    from infermux.registry import Plugins

    configure_logging(quiet=True)
    plugins = Plugins()
    try:
        gateway = Gateway(load_config(find_config(config_file)), plugins)
        findings = [Finding("ok", "config", gateway.config.origin)]
    except ConfigError as error:
        gateway = Gateway(parse_config({}), plugins)
        findings = [Finding("broken", "config", error.message)]
    await gateway.fleet.probe()
    findings += await asyncio.to_thread(list, _engines(gateway, await reports.engines(gateway)))
    findings += [*_devices(gateway), *_folders()]
    await gateway.reloads.discover()
    for name, problem in gateway.catalog.remotes.problems.items():
        subject = f"remote {name}"
        findings.append(Finding("broken" if problem else "ok", subject, problem or "it answers"))
    # Resolve first, because `reports.models` would not wait for a server that is slow to fail.
    await asyncio.gather(*(entry.resolve_local() for entry in gateway.catalog.entries()))
    return [*findings, *_models(await reports.models(gateway))]


def _models(found: "Models") -> Iterator[Finding]:
    for model in found.models:
        served = any(not variant.problem for variant in model.variants)
        for variant in model.variants:
            subject = f"model {model.name}/{variant.name}"
            if variant.problem:
                yield Finding("absent" if served else "broken", subject, variant.problem)
            elif variant.state == "absent":
                remedy = f"`infermux pull {shell_word(model.name)}` fetches it."
                yield Finding("absent", subject, remedy)
            else:
                yield Finding("ok", subject, f"on {variant.engine}")


def _engines(gateway: "Gateway", found: "Engines") -> Iterator[Finding]:
    from infermux.runtime.process.oneshot import output_of

    for plugin, reason in gateway.plugins.broken.items():
        yield Finding("broken", f"plugin {plugin}", f"{reason}. Reinstall the package that has it.")
    for report in found.engines:
        subject = f"engine {report.name}"
        if report.unavailable:
            yield Finding("absent", subject, report.unavailable)
            continue
        if report.build and report.build.slowness:
            yield _slow_build(gateway, report.name, report.build.slowness[0])
        if report.installed:
            yield _installed_build(gateway, report.name, report.devices)
            continue
        # A library that is installed may still fail to load, or crash as it does.
        for module, package in gateway.plugins.engines[report.name].libraries.items():
            try:
                output_of([sys.executable, "-P", "-c", f"import {module}"], {})
            except InfermuxError as error:
                fix = f"{shell_word(sys.executable)} -m pip install --force-reinstall {package}"
                yield Finding("broken", subject, f"{error.cause} Run `{fix}`.")
                break
        else:
            devices = ", ".join(report.devices) or "no device of this machine"
            yield Finding("ok", subject, f"on {devices}")


def _slow_build(gateway: "Gateway", name: str, slowness: str) -> Finding:
    engine, remedy = gateway.plugins.engines[name], ""
    if maker := engine.build_maker:
        better = engine.builds(gateway.fleet.inventory.devices())[0]
        command = f"`infermux engines install {maker.shared_by[-1]}`"
        if not better.conda:
            remedy = f" {command} replaces it with {better.label}."
    return Finding("absent", f"speed of {name}", slowness + remedy)


def _installed_build(gateway: "Gateway", engine: str, devices: list[str]) -> Finding:
    from infermux.installing.installer import examine

    subject, found = f"engine {engine}", installation(engine)
    assert found
    maker = gateway.plugins.engines[engine].build_maker
    try:
        report = examine(found, maker, gateway.fleet.inventory.devices())
        if engine not in report.engines:
            raise EngineFailed(" ".join(report.notes))
    except InfermuxError as error:
        return Finding("broken", subject, f"{error.cause} Run `infermux engines install {engine}`.")
    return Finding("ok", subject, f"{found.build.label}, on {', '.join(devices) or 'no device'}")


def _devices(gateway: "Gateway") -> Iterator[Finding]:
    from infermux.control_plane import reports
    from infermux.fleet.inventory import DISABLED

    found = reports.devices(gateway)
    for probe, reason in found.probe_errors.items():
        yield Finding("broken", f"probe {probe}", reason)
    for probe, notes in found.probe_notes.items():
        yield from (Finding("absent", f"probe {probe}", note) for note in notes)
    if found.advice:
        yield Finding("absent", "idle GPU", found.advice)
    for report in found.devices:
        subject = f"device {report.device.id}"
        if report.engines:
            budget = format_size(report.budget)
            yield Finding("ok", subject, f"{report.device.name}, with {budget} for models")
        for engine, reason in report.refusals.items():
            # An engine that is missing altogether has a line of its own.
            if not (report.engines and unavailable(gateway.plugins.engines[engine])):
                state: State = "absent" if report.engines or reason == DISABLED else "broken"
                yield Finding(state, subject, f"not for {engine}: {reason}")
    for node, fix in inaccessible_device_files().items():
        yield Finding("broken", str(node), f"You may not use it. Run `{fix}`, and log in again.")


def _folders() -> Iterator[Finding]:
    from huggingface_hub import constants

    from infermux.weights.disk import nearest_existing

    for name, folder, variable in (
        ("cache", cache_dir(), "INFERMUX_HOME"),
        ("state", state_dir(), "INFERMUX_HOME"),
        ("hub cache", Path(constants.HF_HUB_CACHE), "HF_HOME"),
    ):
        existing = nearest_existing(folder)
        free_bytes = shutil.disk_usage(existing).free
        free = format_size(free_bytes)
        if not (existing.is_dir() and os.access(existing, os.W_OK)):
            yield Finding("broken", name, f"{folder} cannot be written. Set {variable}.")
        elif free_bytes < _MIN_FREE_BYTES:
            yield Finding("broken", name, f"{folder} has only {free} free. Set {variable}.")
        else:
            yield Finding("ok", name, f"{folder}, with {free} free")
