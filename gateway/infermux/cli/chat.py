"""`infermux chat`."""

import base64
import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rich_click as click

from infermux.cli.client import Client, client_options
from infermux.cli.display import plain
from infermux.cli.launch import model_card
from infermux.core.errors import ConfigError, InfermuxError

_HELP = (
    "/image FILE and /audio FILE attach one to your next message. /new starts over, and /quit ends."
)
# Control characters, except for tab and newline.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

Json = dict[str, Any]


@click.command()
@click.argument("prompt", required=False)
@click.option("--model", help="Default: the gateway's default model.")
@click.option("--system", help="A system message.")
@click.option("--image", "images", multiple=True, metavar="FILE", help="Attach an image.")
@click.option("--audio", "sounds", multiple=True, metavar="FILE", help="Attach a sound.")
@client_options
def chat(
    client: Client,
    prompt: str | None,
    model: str | None,
    system: str | None,
    images: tuple[str, ...],
    sounds: tuple[str, ...],
) -> None:
    """Talk to a model on the running gateway. With a PROMPT, answer it and any piped input."""
    preamble: list[Json] = [{"role": "system", "content": system}] if system else []
    attached = [_attachment("image", name) for name in images]
    attached += [_attachment("audio", name) for name in sounds]
    name = model_card(client, model)["id"]
    if prompt is not None:
        if sys.stdin and not sys.stdin.isatty() and (piped := _read_piped()):
            prompt = f"{prompt}\n\n{piped}".lstrip("\n")
        _stream_reply(client, name, [*preamble, _message(prompt, attached)])
        return
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Importing it gives `input` line editing and history.
        click.echo(f"Talking to {plain(name)}. {_HELP}", err=True)
    history = preamble
    for line in _input_lines():
        command, _, argument = line.partition(" ")
        try:
            if command == "/quit":
                return
            if command == "/new":
                history, attached = preamble, []
            elif command in ("/image", "/audio"):
                attached.append(_attachment(command[1:], argument.strip().strip("'\"")))
            elif command == "/help":
                click.echo(_HELP, err=True)
            elif line:
                # A turn that fails is not added to the history, so the conversation can go on.
                asked, attached = [*history, _message(line, attached)], []
                history = [*asked, _stream_reply(client, name, asked)]
        except InfermuxError as error:
            click.echo(f"error: {plain(error)}", err=True)
        except KeyboardInterrupt:
            click.echo()


def _read_piped() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").rstrip()
    except UnicodeDecodeError:
        cause = "The piped input is not UTF-8 text."
        raise ConfigError(cause, "Convert it, or attach a file with --image or --audio.") from None


def _input_lines() -> Iterator[str]:
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            yield input("> " * sys.stdin.isatty()).strip()


def _attachment(kind: str, name: str) -> Json:
    """Build the part for a file, or for a link that the gateway fetches under its policy."""
    url = name
    if not name.startswith(("http://", "https://")):
        try:
            url = "data:;base64," + base64.b64encode(Path(name).expanduser().read_bytes()).decode()
        except (OSError, ValueError, RuntimeError) as error:
            raise ConfigError(f"{name!r} cannot be read ({error}).", "Check the path.") from None
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def _message(text: str, attached: list[Json]) -> Json:
    return {"role": "user", "content": [*attached, {"type": "text", "text": text}]}


def _stream_reply(client: Client, model: str, messages: list[Json]) -> Json:
    """Print the reply as it comes. Reasoning goes to standard error, so that a pipe gets none."""
    reply, reason = {"reasoning_content": "", "content": ""}, None
    for chunk in client.stream("/v1/chat/completions", {"model": model, "messages": messages}):
        for choice in chunk["choices"]:
            reason = choice["finish_reason"] or reason
            for field in reply:
                if text := choice["delta"].get(field):
                    is_reasoning = field != "content"
                    if not (is_reasoning or reply[field]) and reply["reasoning_content"]:
                        click.echo(err=True)
                    reply[field] += text
                    safe = _CONTROL.sub(lambda found: plain(found[0]), text)
                    click.secho(safe, nl=False, err=is_reasoning, dim=is_reasoning or None)
    click.echo()
    if reason is None:
        raise InfermuxError("The reply ended early.", "Retry.")
    if reason == "length":
        click.echo("(The reply filled the model's window.)", err=True)
    return {"role": "assistant", **reply}
