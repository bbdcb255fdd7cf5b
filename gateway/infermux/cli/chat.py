"""`infermux chat`."""

import base64
import contextlib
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
    opening: list[Json] = [{"role": "system", "content": system}] if system else []
    attached = [_attachment("image", name) for name in images]
    attached += [_attachment("audio", name) for name in sounds]
    name = model_card(client, model)["id"]
    if prompt is not None:
        if sys.stdin and not sys.stdin.isatty() and (piped := _piped()):
            prompt = f"{prompt}\n\n{piped}".lstrip("\n")
        _answer(client, name, [*opening, _message(prompt, attached)])
        return
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Importing it gives `input` line editing and history.
        click.echo(f"Talking to {plain(name)}. {_HELP}", err=True)
    history = opening
    for line in _lines():
        command, _, argument = line.partition(" ")
        try:
            if command == "/quit":
                return
            if command == "/new":
                history, attached = opening, []
            elif command in ("/image", "/audio"):
                attached.append(_attachment(command[1:], argument.strip().strip("'\"")))
            elif command == "/help":
                click.echo(_HELP, err=True)
            elif line:
                # A turn that fails is left out, so that the conversation can go on.
                asked, attached = [*history, _message(line, attached)], []
                history = [*asked, _answer(client, name, asked)]
        except InfermuxError as error:
            click.echo(f"error: {plain(error)}", err=True)
        except KeyboardInterrupt:
            click.echo()


def _piped() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").rstrip()
    except UnicodeDecodeError:
        cause = "The piped input is not UTF-8 text."
        raise ConfigError(cause, "Convert it, or attach a file with --image or --audio.") from None


def _lines() -> Iterator[str]:
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            yield input("> " * sys.stdin.isatty()).strip()


def _attachment(kind: str, name: str) -> Json:
    """A link is for the gateway to fetch, under its own policy."""
    url = name
    if not name.startswith(("http://", "https://")):
        try:
            url = "data:;base64," + base64.b64encode(Path(name).expanduser().read_bytes()).decode()
        except (OSError, ValueError, RuntimeError) as error:
            raise ConfigError(f"{name!r} cannot be read ({error}).", "Check the path.") from None
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def _message(text: str, attached: list[Json]) -> Json:
    return {"role": "user", "content": [*attached, {"type": "text", "text": text}]}


def _answer(client: Client, model: str, messages: list[Json]) -> Json:
    """Print the reply as it comes. Reasoning goes to standard error, so that a pipe gets none."""
    said, reason = {"reasoning_content": "", "content": ""}, None
    for chunk in client.stream("/v1/chat/completions", {"model": model, "messages": messages}):
        for choice in chunk["choices"]:
            reason = choice["finish_reason"] or reason
            for field in said:
                if text := choice["delta"].get(field):
                    thought = field != "content"
                    if not (thought or said[field]) and said["reasoning_content"]:
                        click.echo(err=True)
                    said[field] += text
                    safe = "".join(
                        c if c in "\n\t" or not _is_control(c) else plain(c) for c in text
                    )
                    click.secho(safe, nl=False, err=thought, dim=thought or None)
    click.echo()
    if reason is None:
        raise InfermuxError("The reply ended early.", "Retry.")
    if reason == "length":
        click.echo("(The reply filled the model's window.)", err=True)
    return {"role": "assistant", **said}


def _is_control(character: str) -> bool:
    return character < " " or "\x7f" <= character <= "\x9f"
