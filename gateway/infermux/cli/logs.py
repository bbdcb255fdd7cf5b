"""`infermux logs`."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import rich_click as click

from infermux.cli.client import Client, client_options
from infermux.cli.control import find_model
from infermux.cli.display import say

_POLL_SECONDS = 0.5


@click.command()
@click.argument("model", required=False)
@click.option("--follow", "-f", is_flag=True, help="Go on printing, until interrupted.")
@client_options
def logs(client: Client, model: str | None, follow: bool) -> None:
    """Print the latest loads and failures, and the engines' own output: all, or one MODEL's."""
    name = model and find_model(client, model)["model"]["name"]
    seen: dict[str, list[str]] = {}
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            for label, lines in _labelled_logs(client.call("logs"), name):
                for line in new_lines(seen.get(label, []), lines):
                    say(f"{label}: {line}")
                seen[label] = lines
            if not follow:
                return
            time.sleep(_POLL_SECONDS)


def _labelled_logs(report: Any, model: str | None) -> Iterator[tuple[str, list[str]]]:
    yield "gateway", [line for line in report["gateway"] if not model or f" {model}/" in line]
    outputs: dict[str, list[str]] = {}
    for log in reversed(report["engines"]):
        if model in (None, log["model"]):
            outputs.setdefault(f"{log['model']}/{log['variant']}", []).extend(log["lines"])
    yield from outputs.items()


def new_lines(before: list[str], now: list[str]) -> list[str]:
    """Return the lines added since `before`. Both lists are the tail of one log, so may overlap."""
    for start in range(len(before)):
        if before[start:] == now[: len(before) - start]:
            return now[len(before) - start :]
    return ["(some lines may have passed unseen)"] * bool(before and now) + now
