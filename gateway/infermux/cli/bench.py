"""`infermux bench` and `infermux tune`."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import rich_click as click

from infermux.cli.display import plain, print_json, say, table
from infermux.cli.options import (
    config_option,
    json_option,
    only_variant,
    variant_configs,
    variant_option,
    with_variant_keys,
)
from infermux.core.availability import unavailable
from infermux.core.errors import ConfigError, DiskError
from infermux.core.units import format_size

if TYPE_CHECKING:
    from infermux.cli.trial import Trial, Workload
    from infermux.config.schema import Config

_COUNT = click.IntRange(1)


def _timing_command(runs: int) -> Callable[[Callable[..., None]], click.Command]:
    def decorate(function: Callable[..., None]) -> click.Command:
        for option in (
            json_option,
            click.option("--runs", type=_COUNT, default=runs, show_default=True),
            click.option("--output-tokens", "output", type=_COUNT, default=256, show_default=True),
            click.option("--prompt-tokens", "prompt", type=_COUNT, default=1024, show_default=True),
            variant_option,
            config_option,
            click.argument("model"),
        ):
            function = option(function)
        return click.command()(function)

    return decorate


@_timing_command(runs=3)
def bench(
    model: str, config_file: str | None, variant: str | None, as_json: bool, **sizes: int
) -> None:
    """Time each variant of MODEL, which is a name in the config or a source."""
    from infermux.cli.trial import Workload

    trials = _run_trials(variant_configs(config_file, model, variant), Workload(**sizes))
    _show(trials, as_json)


@_timing_command(runs=1)
def tune(
    model: str, config_file: str | None, variant: str | None, as_json: bool, **sizes: int
) -> None:
    """Try the engines, devices and thread counts that MODEL leaves open, and keep the fastest."""
    from infermux.catalog.tuning import Winner, tuning, tuning_key
    from infermux.cli.trial import Workload

    workload, trials, winners = Workload(**sizes), [], []
    for config in variant_configs(config_file, model, variant):
        results = _run_trials(asyncio.run(_candidates(config)), workload)
        trials += results
        if timed := [trial for trial in results if trial.token_seconds and not trial.error]:
            best = min(timed, key=lambda trial: _workload_seconds(trial, workload))
            winners.append(best)
            winner = Winner(best.engine or "", (best.device or "").partition(":")[0], best.threads)
            if not tuning().put(tuning_key(config, only_variant(config)[1]), winner):
                raise DiskError("The winner could not be saved.", "Set INFERMUX_HOME.")
    _show(trials, as_json, winners)


def _workload_seconds(trial: "Trial", workload: "Workload") -> float:
    """Estimate the time for the whole workload, even if the trial's reply ended early."""
    return (trial.first_token_seconds or 0) + (trial.token_seconds or 0) * (workload.output - 1)


async def _candidates(config: "Config") -> list["Config"]:
    """Return a config for each engine, device and thread count that the variant leaves open."""
    from infermux.control_plane.gateway import Gateway
    from infermux.registry import Plugins

    name, variant = only_variant(config)
    plugins, found = Plugins(), []
    fleet = Gateway(config, plugins).fleet
    await fleet.probe()
    cores, inventory = fleet.cores.count, fleet.inventory
    thread_counts = sorted({cores, max(cores * 3 // 4, 1), max(cores // 2, 1)}, reverse=True)
    for engine in plugins.engines.values():
        if variant.engine != engine.name and (
            variant.engine or not engine.formats or unavailable(engine)
        ):
            continue
        usable = (d for d in inventory.devices() if engine.name in inventory.engines_for(d.id))
        # The engine in a variant's own `python` may use devices that ours cannot.
        kinds = [device.kind for device in (inventory.devices() if variant.python else usable)]
        placements = [(kind,) for kind in engine.device_kinds if kind in kinds]
        for devices in [variant.devices] if variant.devices else placements:
            tries_threads = devices == ("cpu",) and not variant.threads
            for threads in thread_counts if tries_threads else [variant.threads]:
                keys = {"engine": engine.name, "devices": devices, "threads": threads}
                candidate = with_variant_keys(config, **keys)
                # Skip an engine that does not read this source, or does not know these options.
                with contextlib.suppress(ConfigError):
                    Gateway(candidate, plugins)
                    found.append(candidate)
    if not found:
        raise ConfigError(
            f"No installed engine runs {name} on a device here.", "See `infermux doctor`."
        )
    return found


def _run_trials(configs: Iterable["Config"], workload: "Workload") -> list["Trial"]:
    from infermux.cli.trial import run_trial

    trials: list[Trial] = []
    for config in configs:
        name, variant = only_variant(config)
        place = variant.name, variant.engine, ",".join(variant.devices) or None
        # Skip the other thread counts of an engine and device that have already failed.
        if not any(t.error and (t.variant, t.engine, t.device) == place for t in trials):
            words = (*dict.fromkeys(place), variant.threads and f"{variant.threads} threads")
            click.echo(plain(f"Timing {name}: {', '.join(filter(None, words))}"), err=True)  # type: ignore[arg-type]
            trials.append(run_trial(config, workload))
    return trials


def _show(trials: list["Trial"], as_json: bool, winners: list["Trial"] | None = None) -> None:
    if as_json:
        print_json({"trials": trials} | ({} if winners is None else {"winners": winners}))
    else:
        _table([trial for trial in trials if not trial.error])
        for trial in trials:
            if trial.error:
                say(f"{trial.variant} ({trial.engine or 'any engine'}): {trial.error}")
        for best in winners or ():
            threads = f" with {best.threads} threads" * bool(best.threads)
            choice = f"{best.engine} on {best.device}{threads}"
            say(f"{best.variant} will use {choice}, once the gateway reloads.")
    if all(trial.error for trial in trials):
        raise SystemExit(1)


def _table(trials: list["Trial"]) -> None:
    def shown(value: float | None, unit: str, scale: int = 1, digits: int = 1) -> str | None:
        return None if value is None else f"{value * scale:.{digits}f} {unit}"

    def row(t: "Trial") -> list[object]:
        memory = " + ".join(format_size(size) for size in (t.peak_memory, t.device_memory) if size)
        return [
            *(t.variant, t.engine, t.device, t.threads, f"{t.prompt_tokens} + {t.output_tokens}"),
            *(shown(seconds, "s", digits=2) for seconds in (t.load_seconds, t.first_token_seconds)),
            shown(t.prefill_tokens_per_second, "tok/s"),
            shown(t.decode_tokens_per_second, "tok/s"),
            *(shown(seconds, "ms", 1000) for seconds in (t.token_seconds, t.slow_token_seconds)),
            memory,
        ]

    names = ("variant", "engine", "device", "threads", "tokens", "load", "first token")
    if trials:
        table((*names, "prefill", "decode", "a token", "p95", "peak memory"), map(row, trials))
