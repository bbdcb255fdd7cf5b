"""Printing for a terminal: tables, and the admin routes' answers."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import rich_click as click

from infermux.core.builds import BuildReport
from infermux.core.units import format_size

_ACTIONS = {
    "use": "would use {}, which is loaded",
    "load": "would load {}",
    "wait": "would wait for {}",
    "fetch": "would fetch {} first",
}


def plain(value: object) -> str:
    """Escape unprintable characters: a name from a model or a server may hold terminal escapes."""
    text = "-" if value in (None, "") else str(value)
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def say(text: str) -> None:
    click.echo(plain(text))


def as_json_values(value: object) -> Any:
    """Convert a report to what a client would decode from its admin route."""
    return msgspec.json.decode(msgspec.json.encode(value))


def print_json(value: object) -> None:
    click.echo(json.dumps(msgspec.to_builtins(value), indent=2))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [[heading.upper() for heading in headings], *([*map(plain, row)] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def _size(size: int | None) -> str | None:
    return None if size is None else format_size(size)


def _memory(claims: dict[str, int]) -> str:
    return ", ".join(f"{format_size(size)} on {name}" for name, size in claims.items() if size)


def _split(place: Any) -> str | None:
    """Describe where the layers are, given the report of an instance or an explanation."""
    if not (split := place.get("split")):
        return None
    counts = zip(split["gpu_layers"], place["devices"], strict=True)
    parts = [f"{count} layers on {device}" for count, device in counts]
    parts += [f"{split['cpu_layers']} layers in RAM"] * bool(split["cpu_layers"])
    parts += [f"the experts of {split['cpu_experts']} in RAM"] * bool(split["cpu_experts"])
    parts += ["the output layer in RAM"] * bool(split.get("output_in_ram"))
    return ", ".join(parts)


def devices(answer: Any) -> None:
    def row(item: Any) -> list[object]:
        device = item["device"]
        sizes = (device["memory"], device["used"], item["budget"], item["reserved"], item["free"])
        return [device["id"], device["name"], *map(_size, sizes), ", ".join(item["engines"])]

    headings = ("id", "name", "memory", "in use", "budget", "reserved", "free", "engines")
    table(headings, map(row, answer["devices"]))
    for item in answer["devices"]:
        device = item["device"]
        if device["cores"]:
            counts = f"cores: {device['cores']}, sockets: {device['sockets']}"
            say(f"{device['id']}: {', '.join([counts, *device['features']])}")
        if device["shared"]:
            say(f"{device['id']}: draws on system memory")
        for engine, reason in item["refusals"].items():
            say(f"{device['id']}: not for {engine}: {reason}")
    for peer in answer.get("peers", ()):
        if peer["problem"]:
            say(f"{peer['name']} lends nothing now. {peer['problem']}")
        else:
            say(f"{peer['name']} is up, and answers in {peer['round_trip_seconds'] * 1000:.0f} ms.")
    for probe, reason in answer["probe_errors"].items():
        say(f"The {probe} probe failed: {reason}")
    for probe, notes in answer.get("probe_notes", {}).items():
        say(f"The {probe} probe: {' '.join(notes)}")
    if answer.get("advice"):
        say(answer["advice"])


def engines(answer: Any) -> None:
    def row(engine: Any) -> list[object]:
        build = engine.get("build") or {}
        return [
            *(engine["name"], "no" if engine["unavailable"] else "yes"),
            *map(", ".join, (engine["formats"], engine["devices"])),
            *(build.get("version"), build.get("source")),
        ]

    columns = "engine", "available", "reads", "devices", "version", "source"
    table(columns, map(row, answer["engines"]))
    for engine in answer["engines"]:
        if engine.get("installed"):
            say(f"{engine['name']}: infermux installed {engine['installed']}")
        build = msgspec.convert(engine.get("build") or {}, BuildReport)
        if build.backends:
            say(
                f"{engine['name']}: its backends are {', '.join(build.backends)}, and its vector"
                f" instructions are {', '.join(build.instructions) or 'none'}"
            )
        for note in (*build.notes, *build.slowness):
            say(f"{engine['name']}: {note}")
        if engine["unavailable"]:
            say(f"{engine['name']}: {engine['unavailable']}")
        for device, reason in engine["refusals"].items():
            say(f"{engine['name']}: not on {device}: {reason}")
    for plugin, reason in answer["broken_plugins"].items():
        say(f"The {plugin} plugin did not load: {reason}")


def models(answer: Any) -> None:
    variants = [(model["name"], v) for model in answer["models"] for v in model["variants"]]

    def row(model: str, v: Any) -> list[object]:
        size = v["memory"] and ("" if v["measured"] else "~") + format_size(v["memory"])
        takes = ", ".join(v["modalities"])
        return [model, v["name"], v["engine"], v["state"], v["context"], size, takes, v["source"]]

    headings = ("model", "variant", "engine", "state", "context", "memory", "takes", "source")
    table(headings, (row(*pair) for pair in variants))
    for model, variant in variants:
        if variant["problem"]:
            say(f"{model}/{variant['name']}: {variant['problem']}")
    for model in answer["models"]:
        for preset in model.get("presets", ()):
            say(f"{preset['name']} is a preset of {model['name']}.")
    if answer["config_error"]:
        say(f"The last edit of the config was not taken: {answer['config_error']}")


def model(answer: Any) -> None:
    def facts(indent: str, **named: object) -> None:
        for name, value in named.items():
            if isinstance(value, dict):
                value = [f"{key} = {item}" for key, item in value.items()]
            if value:
                shown = ", ".join(value) if isinstance(value, list) else value
                say(f"{indent}{name + ':':11}{shown}")

    base, own = answer["model"], answer["preset"] or answer["model"]
    say(own["name"] + f", a preset of {base['name']}" * (own is not base))
    facts("  ", aliases=own["aliases"], system=own["system"], defaults=own.get("defaults"))
    facts("  ", adapter=own.get("adapter"), presets=[p["name"] for p in own.get("presets", ())])
    for v in base["variants"]:
        say(f"  variant {v['name']}: {v['state']}")
        facts("    ", source=v["source"], engine=v["engine"], context=v["context"])
        facts("    ", memory=_size(v["memory"]), takes=v["modalities"], serves=v["operations"])
        facts("    ", **{key: v[key] for key in ("features", "defaults", "adapter", "problem")})


def instances(answer: Any) -> None:
    def row(i: Any) -> list[object]:
        state = i["state"] + ", pinned" * i["pinned"]
        idle = None if i["idle_seconds"] is None else f"{i['idle_seconds']:.0f} s"
        load = f"{i['requests']}/{i['slots']}"
        names = i["model"], i["variant"], i["engine"]
        return [*names, state, i["context"], load, idle, _memory(i["memory"])]

    headings = ("model", "variant", "engine", "state", "context", "requests", "idle", "memory")
    table(headings, map(row, answer["instances"]))
    for instance in answer["instances"]:
        if split := _split(instance):
            say(f"{instance['model']}/{instance['variant']}: {split}")
    if answer["waiting"]:
        say(f"Requests waiting: {answer['waiting']}")


def loaded(answer: Any) -> None:
    instances({"instances": [answer], "waiting": 0})


def explanation(answer: Any) -> None:
    if answer["action"] == "refuse":
        say(f"A request for {answer['model']} would be refused.")
    else:
        action = _ACTIONS[answer["action"]].format(f"the variant {answer['variant']}")
        say(f"A request for {answer['model']} {action}.")
    facts = {
        "engine": answer["engine"],
        "devices": ", ".join(answer["devices"]),
        "context": answer["context"],
        "memory": _memory(answer["memory"]),
        "split": _split(answer),
        "files": ", ".join(f"{n} ({_size(size)})" for n, size in answer.get("files", {}).items()),
        "fits": {True: "yes", False: "no"}.get(answer.get("fits"))
        or (answer["action"] == "fetch" and "not known until it has been fetched"),
    }
    for name, value in facts.items():
        if value:
            say(f"  {name + ':':9}{value}")
    for victim in answer["evicts"]:
        when = " once it has drained" if victim["idle_seconds"] is None else ""
        say(f"  evicts:  {victim['model']}/{victim['variant']} ({_memory(victim['memory'])}){when}")
    for variant, reason in answer["others"].items():
        say(f"Not {variant}: {reason}")
