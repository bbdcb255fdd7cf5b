"""`infermux pull` and `infermux convert`."""

import asyncio
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rich_click as click

from infermux.cli import display
from infermux.cli.display import say
from infermux.cli.engines import offer_install
from infermux.cli.options import config_option, only_variant, variant_configs, variant_option
from infermux.core.errors import ConfigError, InfermuxError, NotAccepted
from infermux.core.units import format_size
from infermux.system.processes import shell_word

if TYPE_CHECKING:
    from infermux.config.schema import Config
    from infermux.core.variant import Weights

# The GGUF type of each of Optimum's precisions.
_GGUF_TYPES = {"int4": "Q4_0", "int8": "Q8_0", "fp16": "F16", "fp32": "F32"}


@click.command()
@click.argument("model")
@config_option
@variant_option
def pull(model: str, config_file: str | None, variant: str | None) -> None:
    """Fetch and check MODEL: a name in the config, a short name or a source."""
    failed = ready = False
    for config in variant_configs(config_file, model, variant):
        name, one = only_variant(config)
        try:
            say(f"{name}/{one.name}: {_pull_or_offer_an_engine(config)}")
            ready = True
        except InfermuxError as error:
            # A model may have variants for machines with other engines.
            failed = failed or not isinstance(error, NotAccepted)
            kind = "skipped" if isinstance(error, NotAccepted) else "error"
            click.echo(f"{kind}: {name}/{one.name}: {error.message}", err=True)
    raise SystemExit(failed or not ready)


def _pull_or_offer_an_engine(config: "Config") -> str:
    try:
        return asyncio.run(_pull(config))
    except NotAccepted as error:
        if not offer_install(error.engine_to_install, error.message):
            raise
    return asyncio.run(_pull(config))


async def _pull(config: "Config") -> str:
    from infermux.control_plane.explain import Question, explain
    from infermux.control_plane.gateway import Gateway
    from infermux.registry import Plugins
    from infermux.weights.metadata import file_sizes
    from infermux.weights.sources import hub
    from infermux.weights.sources.source import HubSource, parse_source

    gateway = Gateway(config, Plugins())
    (entry,) = gateway.catalog.entries()
    if not any(set(engine.formats) - {"url"} for engine in entry.resolver.engines.values()):
        return "it has nothing to fetch."
    if isinstance(source := parse_source(entry.config.source, config.base), HubSource):
        for name in hub.drop_damaged(source):
            say(f"{name} was damaged, and has been removed.")
    await gateway.fleet.probe()

    async def explain_load() -> bool:
        """Print how the model would load. Return False if that is not known before the download."""
        answer = await explain(gateway, Question(entry.model))
        if explained := answer.fits is not None or entry.variant is not None:
            display.explanation(display.as_json_values(answer))
        return explained

    # A model that does not fit is still fetched, since it may be for another machine.
    explained = await explain_load()
    variant = await entry.resolve()
    if not explained:
        await explain_load()
    assert variant.weights
    size = format_size(sum(file_sizes(variant.weights).values()))
    return (
        f"{variant.weights.path} ({variant.weights.format}, {size}) is ready for {variant.engine}."
    )


@click.command()
@click.argument("source")
@click.option("--to", "target", type=click.Choice(["openvino", "gguf"]), required=True)
@click.option(
    "--weights",
    "precision",
    type=click.Choice(list(_GGUF_TYPES)),
    default="int8",
    show_default=True,
)
@click.option("--group-size", type=int, help="OpenVINO int4: weights that share a scale, or -1.")
@click.option("--ratio", type=click.FloatRange(0, 1), help="OpenVINO int4: the share of layers.")
@click.option("--sym", is_flag=True, help="OpenVINO int4 and int8: symmetric, as an NPU needs.")
@click.option("--output", type=Path, help="Default: a name in the working folder.")
@click.option("--python", type=Path, help="An environment that already has the converters.")
def convert(
    source: str,
    target: str,
    precision: str,
    output: Path | None,
    python: Path | None,
    **tuning: Any,
) -> None:
    """Convert SOURCE, a hub id or a folder of safetensors, to OpenVINO IR or GGUF."""
    from infermux.observability.logs import configure_logging
    from infermux.weights.disk import disk_errors, require_space
    from infermux.weights.library import obtain
    from infermux.weights.sources.source import UrlSource, parse_source, short_name

    configure_logging()
    flags = _optimum_flags(target, precision, tuning)
    if isinstance(parsed := parse_source(source, Path.cwd()), UrlSource):
        raise ConfigError("A server cannot be converted.", "Give a hub id or a folder.")
    ending = ".gguf" if target == "gguf" else "-ov"
    output = (output or Path(f"{short_name(parsed)}-{precision}{ending}")).absolute()
    if output.exists():
        raise ConfigError(f"{output} already exists.", "Remove it, or give another --output.")
    if python and not shutil.which(python):
        raise ConfigError(f"{python} is not a program that can be run.", "Correct --python.")
    weights = obtain(parsed, ["safetensors"], fetch=True)
    assert weights
    size = sum(file.stat().st_size for file in weights.files)
    require_space(output.parent, size * (2 if precision == "fp32" else 1))
    with disk_errors(output.parent):
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".converting-", dir=output.parent) as folder:
            partial = Path(folder, output.name)
            if target == "gguf":
                _to_gguf(weights, _GGUF_TYPES[precision], partial, python)
            else:
                _to_openvino(weights, ["--weight-format", precision, *flags], partial, python)
            for made in sorted(Path(folder).iterdir(), key=lambda path: path == partial):
                made.replace(output.with_name(made.name))
    say(f"Wrote {output}. Serve it with `infermux serve {shell_word(str(output))}`.")


def _optimum_flags(target: str, precision: str, tuning: dict[str, Any]) -> list[object]:
    flags: list[object] = []
    for name, value in tuning.items():
        if value is None or value is False:
            continue
        flag = f"--{name.replace('_', '-')}"
        takes = ("int4", "int8") if name == "sym" else ("int4",)
        if target != "openvino" or precision not in takes:
            raise ConfigError(
                f"{flag} is only for --to openvino with {' or '.join(takes)} weights.",
                "Leave it out.",
            )
        flags += [flag] if value is True else [flag, value]
    return flags


def _to_openvino(
    weights: "Weights", flags: list[object], output: Path, python: Path | None
) -> None:
    from infermux.registry import Plugins

    if not (converter := Plugins().converters.get("openvino")):
        raise ConfigError("The openvino plugin did not load.", "`infermux engines` says why.")
    click.echo("Exporting with Optimum Intel ...", err=True)
    converter.export(weights, flags, output, python)


def _to_gguf(weights: "Weights", kind: str, output: Path, python: Path | None) -> None:
    from infermux.weights.convert.gguf_conversion import ToGguf

    program = Path(str(shutil.which(python))).absolute() if python else None
    conversion = ToGguf(weights.path, kind, output.stem, python=program)
    conversion.check()
    conversion.write(weights.files, output)
    if conversion.has_projector:
        conversion.write_projector(weights.files, output.with_name(f"mmproj-{output.name}"))
