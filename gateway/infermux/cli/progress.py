"""Showing a model's download while a command waits for the gateway."""

import sys
from collections.abc import Callable
from concurrent.futures import Future, wait
from threading import Thread
from typing import Any, TypeVar
from urllib.parse import quote

import rich_click as click

from infermux.cli.client import Client
from infermux.cli.display import plain
from infermux.core.errors import ConfigError, did_you_mean
from infermux.core.units import format_size

T = TypeVar("T")


def model_card(client: Client, model: str | None) -> Any:
    if model:
        return client.call(f"/v1/models/{quote(model, safe='')}")
    cards = client.call("/v1/models")["data"]
    if len(chosen := [card for card in cards if card["default"]] or cards) != 1:
        names = did_you_mean("", (card["id"] for card in cards))
        raise ConfigError("The gateway has no default model.", f"Give --model. {names}")
    return chosen[0]


def with_progress(client: Client, model: str, work: Callable[[], T]) -> T:
    """Run a call that fetches and loads a model. A command's own gateway draws its own bars."""
    from rich.console import Console
    from rich.text import Text

    if client.is_own:
        return work()
    done: Future[T] = Future()

    def run() -> None:
        try:
            done.set_result(work())
        except Exception as error:
            done.set_exception(error)

    Thread(target=run, daemon=True).start()
    console, said = Console(stderr=True), ""
    with console.status("") as status:
        while not wait([done], 0.5).done:
            line = f"Loading {plain(model)}"
            if progress := model_card(client, model)["download"]:
                sizes = " of ".join(format_size(progress[key]) for key in ("done", "total"))
                line = f"Downloading {plain(model)}: {sizes}"
            status.update(Text(line))
            if not sys.stderr.isatty() and line != said:
                click.echo(said := line, err=True)
    return done.result()
