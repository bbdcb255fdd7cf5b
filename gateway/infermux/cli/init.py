"""`infermux init`."""

import asyncio
import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import rich_click as click

from infermux.cli.display import plain, say
from infermux.cli.engines import offer_install
from infermux.core.errors import ConfigError
from infermux.core.paths import user_config
from infermux.core.units import format_size
from infermux.system.processes import shell_word

if TYPE_CHECKING:
    from infermux.control_plane.gateway import Gateway
    from infermux.control_plane.reports import Devices, VariantReport
    from infermux.fleet.advice import InstallAdvice

_STARTER = """\
# No model was found, so here is a starter: a 270 MB download that runs anywhere, and knows little.
[models.smol]
source = "HuggingFaceTB/SmolLM2-135M-Instruct"
"""
# The model to suggest for a small Intel GPU. It runs on OpenVINO, which is always installed.
_INTEL_GPU_SOURCE = "OpenVINO/gemma-4-E2B-it-int4-ov"
_OLLAMA_URL = "http://localhost:11434/v1"


@click.command()
@click.argument("folders", nargs=-1, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--output", type=Path, help="Default: your own config file. - prints it.")
@click.option("--force", is_flag=True, help="Replace the file, and keep the old one as .bak.")
def init(folders: tuple[Path, ...], output: Path | None, force: bool) -> None:
    """Write a config for this machine, and the models that it and any FOLDERS already hold."""
    from infermux.weights.disk import disk_errors

    output = output or user_config()
    printing = str(output) == "-"
    if not (printing or force) and output.exists():
        raise ConfigError(f"{output} already exists.", "Give --force, or another --output.")
    found = _find_models(folders)
    devices, variants, advice = asyncio.run(_inspect(found))
    if advice:
        click.echo(plain(str(advice)), err=True)
        if not printing and offer_install(advice.engine):
            devices, variants, _ = asyncio.run(_inspect(found))
    usable = [name for name in found if not variants[name].problem]
    for name in usable:
        for what in found[name].left:
            click.echo(plain(f"{name}: not carried over: {what}"), err=True)
    usable_first = sorted(found, key=lambda name: name not in usable)
    tables = [_table(name, found[name], variants[name]) for name in usable_first]
    starter = [] if usable else [_STARTER]
    text = "\n".join([*_header(devices), *tables, *starter, *_suggestion(devices, found)])
    if printing:
        click.echo(text, nl=False)
        return
    with disk_errors(output.parent):
        output.parent.mkdir(parents=True, exist_ok=True)
        if output.exists():
            output.replace(output.with_name(f"{output.name}.bak"))
        output.write_text(text, "utf-8")
    flag = "" if output == user_config() else f" --config {shell_word(str(output))}"
    counts = f"{len(usable)} of the {len(found)} models found"
    say(f"Wrote {output}, with {counts}. Run `infermux serve{flag}`.")


class Candidate(NamedTuple):
    """A model that was found on this machine."""

    # The model's table in the config.
    keys: dict[str, Any]
    # Where the model was found, such as "Ollama".
    origin: str
    # Settings that could not be carried over from there.
    left: Sequence[str] = ()
    problem: str | None = None


def _find_models(folders: tuple[Path, ...]) -> dict[str, Candidate]:
    """Find the models on disk. Ollama's are named first, since clients already use those names."""
    from infermux.config.importing.ollama import not_carried, sharing_weights, table_of
    from infermux.config.load import literal, unused_name
    from infermux.weights.sources.local import models_on_disk
    from infermux.weights.sources.ollama import ollama_models

    by_name = {model.name.casefold(): model for model in reversed([*ollama_models()])}
    models = sorted(by_name.values(), key=lambda model: model.name)
    tables = {model.name: table_of(model) for model in models}
    shared = sharing_weights({m.name: tables[m.name][0] for m in models if not m.problem})
    for name, table in shared.items():
        wanted = tables[name][0].get("context")
        if wanted and wanted != shared[table.get("from", name)].get("context"):
            tables[name][1].append(not_carried("num_ctx", wanted))
    found = {
        m.name: Candidate(literal(shared.get(m.name, {})), "Ollama", tables[m.name][1], m.problem)
        for m in models
    }
    seen = {Path(model.source).resolve() for model in models if model.source}
    for one in models_on_disk(folders):
        if (real := Path(one.source).resolve()) not in seen and one.source.isprintable():
            seen.add(real)
            keys = {"source": literal(one.source)}
            found[unused_name(one.name.lower(), found)] = Candidate(keys, one.origin)
    return found


def _install_advice(gateway: "Gateway") -> "InstallAdvice | None":
    """Say which engine to install: one for an unused GPU, or else the one that most models need."""
    from infermux.fleet.advice import InstallAdvice, for_idle_cards

    if advice := for_idle_cards(gateway.fleet.inventory):
        return advice
    problems = (entry.problem for entry in gateway.catalog.entries() if entry.problem)
    needed = Counter(filter(None, (problem.engine_to_install for problem in problems)))
    for engine, count in needed.most_common(1):
        return InstallAdvice(engine, f"No installed engine reads {count} of the models found.")
    return None


def _suggestion(devices: "Devices", found: Collection[str]) -> Iterator[str]:
    from infermux.config.recommended import recommended

    row = recommended([report.device for report in devices.devices])
    cards = {report.device.kind for report in devices.devices} - {"cpu", "npu", "adb"}
    name, source, needs = row.name, row.source, " It needs `infermux engines install llamacpp`."
    if not row.memory and cards == {"intel-gpu"}:
        name, source, needs = "gemma-4-e2b", _INTEL_GPU_SOURCE, ""
    if name not in found:
        # The model is slow on a CPU, so without a GPU its table is commented out.
        off = "" if cards else "# "
        yield (
            f"# Recommended for this machine, and fetched when a request first names it.{needs}\n"
            f'{off}[models."{name}"]\n{off}source = "{source}"\n'
        )


async def _inspect(
    found: dict[str, Candidate],
) -> tuple["Devices", dict[str, "VariantReport"], "InstallAdvice | None"]:
    """Report on the devices and on each model, without fetching, converting or loading any."""
    from infermux.config.load import parse_config
    from infermux.control_plane import reports
    from infermux.control_plane.gateway import Gateway
    from infermux.observability.logs import configure_logging
    from infermux.registry import Plugins

    configure_logging(quiet=True)
    config = parse_config({"models": {n: one.keys for n, one in found.items() if not one.problem}})
    gateway, variants = Gateway(config, Plugins()), {}
    await gateway.fleet.probe()
    for name, one in found.items():
        variant = reports.VariantReport(name="", source="", state="failed", problem=one.problem)
        if route := gateway.catalog.names.routes.get(name):
            (entry,) = gateway.catalog.models[route.model]
            resolved = await entry.resolve_local()
            (variant,) = (await reports.model(gateway, route.model)).variants
            if resolved and route.adapter:
                variant.problem = variant.problem or resolved.capabilities.adapters[route.adapter]
        variants[name] = variant
    return reports.devices(gateway), variants, _install_advice(gateway)


def _header(devices: "Devices") -> Iterator[str]:
    yield "# Written by `infermux init`. Saving it reloads a running gateway.\n"
    yield "version = 1\n"
    yield '[server]\nhost = "127.0.0.1"    # beyond loopback, set api_keys too\nport = 8080\n'
    for report in devices.devices:
        device, engines = report.device, ", ".join(report.engines) or "none; see `infermux doctor`"
        facts = plain(f"{device.name}, {format_size(device.memory)}. Engines: {engines}.")
        budget = f'memory = "{format_size(report.budget)}"    # for all models together'
        yield f'# {facts}\n# [devices."{device.id}"]\n# {budget}\n'


def _table(name: str, found: Candidate, variant: "VariantReport") -> str:
    from infermux.config.writing import table_text

    heading = f"models.{json.dumps(name, ensure_ascii=False)}"
    lines = table_text(heading, found.keys).split("\n")[:-1]
    if variant.problem:
        if found.origin == "Ollama":
            remote = f'{{ source = "{_OLLAMA_URL}", options.model = {json.dumps(name)} }}'
            lines.append(f"While Ollama runs, this would serve it instead: variants = [{remote}]")
        reason = plain(f"From {found.origin}. {variant.problem}")
        return "".join(f"# {line}\n" for line in (reason, *lines))
    facts = "It is converted on first use."
    if variant.memory:
        uses = " and ".join(variant.operations), ", ".join(variant.modalities)
        size = format_size(variant.memory)
        facts = f"It will {uses[0]} ({uses[1]}) on {variant.engine}, in about {size}."
    if "from" in found.keys:
        facts = "It shares the loaded weights, and the window, of the model that it is from."
    left = (f"# Not carried over: {plain(what)}" for what in found.left)
    return "\n".join([f"# From {found.origin}. {facts}", *left, *lines, ""])
