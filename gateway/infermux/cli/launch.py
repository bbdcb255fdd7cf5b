"""`infermux launch`."""

import os
import random
import string
import time
from pathlib import Path
from typing import Any

import rich_click as click

from infermux.cli.client import Client, client_options
from infermux.cli.display import plain
from infermux.cli.progress import model_card, with_progress
from infermux.control_plane.agents import AGENTS, DEFAULT_CONTEXT, Target
from infermux.core.errors import ConfigError, DiskError, InfermuxError, did_you_mean
from infermux.core.paths import state_dir
from infermux.system import files
from infermux.system.processes import find_program, replace_with

_AGENT_ALIASES = {"claude-code": "claude", "hermes-agent": "hermes"}
_PROBE_LENGTHS, _QUICK_PROBE_SECONDS = (0, 32, 512), 0.5


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("agent")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[-- ARGUMENT...]")
@click.option("--model", help="Default: the gateway's default model.")
@click.option("--print", "only_print", is_flag=True, help="Show the settings, and start nothing.")
@client_options
def launch(
    client: Client, agent: str, arguments: tuple[str, ...], model: str | None, only_print: bool
) -> None:
    """Start a coding agent against the gateway: claude, codex, hermes, openclaw, opencode or pi."""
    name = _AGENT_ALIASES.get(agent.lower(), agent.lower())
    if name not in AGENTS:
        raise ConfigError(f"There is no agent named {agent!r}.", did_you_mean(agent, AGENTS))
    if not (only_print or find_program(name)):
        raise ConfigError(f"`{name}` is not on PATH.", f"Run `{AGENTS[name].install}`.")
    card = model_card(client, model)
    speed = None
    if not only_print or card["context_length"] is None:
        _load(client, card["id"])
        speed = _prefill_speed(client, card["id"])
        card = model_card(client, card["id"])
    context = _check_model(card, name)
    folder = state_dir("agents", name)
    has_vision = "image" in card["modalities"]
    target = Target(client.url, card["id"], context, has_vision, folder, Path.cwd(), speed)
    setup = AGENTS[name].setup(target)
    for note in setup.notes:
        click.echo(f"note: {note}", err=True)
    command = [name, *setup.args, *arguments]
    if only_print:
        click.echo(setup.script(command))
        return
    try:
        files.make_private(folder)
        for path, text in setup.files.items():
            # Atomic, since another launch may be reading the file.
            with files.atomic_write(path) as partial:
                partial.write_text(text, "utf-8")
    except OSError as error:
        raise DiskError(f"{folder} cannot be written ({error}).", "Set INFERMUX_HOME.") from None
    key = client.key(admin=False) or "none"
    env = {variable: value for variable, value in os.environ.items() if variable not in setup.unset}
    try:
        replace_with(command, env | setup.env | dict.fromkeys(setup.key_variables, key))
    except (OSError, ValueError) as error:
        raise ConfigError(f"`{name}` could not be started: {error}.") from None


def _load(client: Client, model: str) -> None:
    """Load the model and show the progress, since agents give up on a slow first reply.

    This sends a one-token request, which unlike /admin/load needs no admin key.
    """
    body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    with_progress(client, model, lambda: client.call("/v1/chat/completions", body))


def _prefill_speed(client: Client, model: str) -> float | None:
    """Return a loaded model's prompt tokens a second, or None if its server does not count them.

    The first prompt is empty, and shows the time that any request takes. The last is sent only if
    the one before it was too quick to time.
    """
    speed = latency = None
    for num_digits in _PROBE_LENGTHS:
        # No cache holds random digits.
        text = " ".join(["Hi", *random.choices(string.digits, k=num_digits)])
        body = {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": 1}
        began = time.perf_counter()
        try:
            usage = client.call("/v1/chat/completions", body)["usage"]
        except InfermuxError:
            # The window may be too small for this, or the key's rate used up. The agent may start.
            break
        seconds = time.perf_counter() - began
        if latency is None:
            latency = seconds
            continue
        tokens = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
        speed = tokens / max(seconds - latency, seconds / 10) or None
        if seconds - latency > _QUICK_PROBE_SECONDS:
            break
    return speed


def _check_model(card: Any, agent: str) -> int:
    """Warn if the model does not suit the agent, and return the context length to tell it."""
    context: int = card["context_length"] or DEFAULT_CONTEXT
    least, model, warnings = AGENTS[agent].least_context, plain(card["id"]), []
    if card["context_length"] is None:
        warnings.append(
            f"the window of {model} is not known, so {context} is assumed. Set `context`."
        )
    if context < least:
        warnings.append(
            f"{agent} needs a window of {least} tokens or more, and {model} has {context}. "
            "Raise its `context`, or choose another model."
        )
    if "tools" not in card["features"]:
        warnings.append(f"{model} cannot call tools on its engine, and {agent} needs them.")
    for warning in warnings:
        click.echo(f"warning: {warning}", err=True)
    return context
