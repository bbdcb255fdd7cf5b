"""`infermux chat`, and the conversation that `infermux run` holds too."""

import base64
import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import rich_click as click

from infermux.cli.client import Client, client_options
from infermux.cli.display import plain
from infermux.cli.progress import model_card
from infermux.core.errors import ConfigError, InfermuxError

_HELP = '''\
Enter sends. For more lines, press Alt+Enter, or put the message between """ and """.
Ctrl-C stops a reply. Up recalls an earlier message.
/image FILE and /audio FILE attach one to your next message.
/new starts over. /quit, or Ctrl-D, ends the chat.'''

Json = dict[str, Any]


def chat_options(function: Callable[..., None]) -> Callable[..., None]:
    """Add the options that `talk` takes."""
    for option in (
        click.option("--no-history", is_flag=True, help="Do not save what you type."),
        click.option("--think/--no-think", default=None, help="Default: as the model does."),
        click.option("--audio", "sounds", multiple=True, metavar="FILE", help="Attach a sound."),
        click.option("--image", "images", multiple=True, metavar="FILE", help="Attach an image."),
        click.option("--system", help="A system message."),
    ):
        function = option(function)
    return function


@click.command()
@click.argument("prompt", required=False)
@click.option("--model", help="Default: the gateway's default model.")
@chat_options
@client_options
def chat(client: Client, prompt: str | None, model: str | None, **settings: Any) -> None:
    """Talk to a model on the running gateway. With a PROMPT, answer it and any piped input."""
    name = model_card(client, model)["id"]
    talk(client, name, None if prompt is None else with_piped_input(prompt), **settings)


def talk(
    client: Client,
    model: str,
    prompt: str | None,
    *,
    system: str | None,
    images: tuple[str, ...],
    sounds: tuple[str, ...],
    think: bool | None,
    no_history: bool,
) -> None:
    """Answer one `prompt`, or else hold a conversation."""
    preamble: list[Json] = [{"role": "system", "content": system}] if system else []
    attached = [_attachment("image", name) for name in images]
    attached += [_attachment("audio", name) for name in sounds]
    request: Json = {"model": model} | ({} if think is None else {"enable_thinking": think})
    if prompt is not None:
        _stream_reply(client, request | {"messages": [*preamble, _message(prompt, attached)]}, {})
        return
    # The line editor is slow to import, and a single prompt does not need it.
    from infermux.cli.typed_messages import typed_messages

    if sys.stdin.isatty():
        click.echo(f"Talking to {plain(model)}. /help lists the keys, and /quit ends.", err=True)
    history = preamble
    for text in typed_messages(keeps_history=not no_history):
        command, _, argument = text.partition(" ")
        try:
            # The second of each pair is Ollama's word.
            if command in ("/quit", "/bye"):
                return
            if command in ("/new", "/clear"):
                history, attached = preamble, []
            elif command in ("/help", "/?"):
                click.echo(_HELP, err=True)
            elif command in ("/image", "/audio"):
                attached.append(_attachment(command[1:], argument.strip().strip("'\"")))
            elif text:
                # A turn that fails is not added to the history, so the conversation can go on.
                asked, attached = [*history, _message(text, attached)], []
                history = [*asked, _reply_until_interrupted(client, request | {"messages": asked})]
        except InfermuxError as error:
            click.echo(f"error: {plain(error)}", err=True)


def with_piped_input(prompt: str) -> str:
    if not sys.stdin or sys.stdin.isatty():
        return prompt
    try:
        piped = sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").rstrip()
    except UnicodeDecodeError:
        cause = "The piped input is not UTF-8 text."
        raise ConfigError(cause, "Convert it, or attach a file with --image or --audio.") from None
    return "\n\n".join(filter(None, (prompt, piped)))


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


def _reply_until_interrupted(client: Client, request: Json) -> Json:
    """Return the assistant's message. After Ctrl-C, that has what was written until then."""
    reply: dict[str, str] = {}
    try:
        _stream_reply(client, request, reply)
    except KeyboardInterrupt:
        click.echo("(The reply was stopped.)", err=True)
        reply.setdefault("content", "[Stopped before any answer.]")
    return {"role": "assistant", "content": ""} | reply


def _stream_reply(client: Client, request: Json, reply: dict[str, str]) -> None:
    """Print the reply as it comes, and add each piece to its field of `reply`."""
    from infermux.cli.reply_printer import ReplyPrinter

    reason = None
    with (
        contextlib.closing(ReplyPrinter()) as printer,
        contextlib.closing(client.stream("/v1/chat/completions", request)) as chunks,
    ):
        for choice in (choice for chunk in chunks for choice in chunk["choices"]):
            reason = choice["finish_reason"] or reason
            for field, show in (
                ("reasoning_content", printer.reasoning),
                ("content", printer.text),
            ):
                if text := choice["delta"].get(field):
                    reply[field] = reply.get(field, "") + text
                    show(text)
    if reason is None:
        raise InfermuxError("The reply ended early.", "Retry.")
    if reason == "length":
        click.echo("(The reply reached its limit, or fell into a loop.)", err=True)
