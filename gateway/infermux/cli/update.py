"""`infermux update`."""

import contextlib
from typing import Any

import rich_click as click

from infermux.cli.client import Client, client_options
from infermux.cli.display import plain, say
from infermux.cli.models import delete_newly_unused, paths_in_use
from infermux.cli.own_gateway import own_gateway
from infermux.cli.progress import with_progress
from infermux.cli.run import configured_or_added
from infermux.core.errors import InfermuxError
from infermux.core.units import format_size


@click.command()
@click.argument("model", required=False)
@click.option("--yes", "-y", is_flag=True, help="Update without asking.")
@click.option("--keep-weights", is_flag=True, help="Leave the old weights on disk.")
@client_options
def update(client: Client, model: str | None, yes: bool, keep_weights: bool) -> None:
    """Say what has changed on the hub for MODEL, or for every model, and offer to fetch it.

    The old weights stay in use until the new ones have loaded.
    """
    used, failed = set(), False
    with contextlib.ExitStack() as stack:
        if client.finds_gateway():
            gateway = client.with_admin_key()
        else:
            model, added = configured_or_added(client, model) if model else (None, {})
            gateway = stack.enter_context(own_gateway(client.config_file, added))
        if not (updates := gateway.call("updates", {"model": model})["updates"]):
            say(f"{model or 'The config'} has no weights from the hub, so nothing can be updated.")
        for found in updates:
            _describe(found)
            failed |= found["failed"]
            if found["files"] and (yes or _confirmed()):
                if client.is_local and not keep_weights:
                    used |= paths_in_use(client.config_file)
                failed |= not _apply(gateway, found)
    if used:
        delete_newly_unused(client.config_file, used, is_agreed=True, may_skip=True)
    raise SystemExit(failed)


def _describe(found: Any) -> None:
    label = f"{', '.join(found['models'])} ({found['source']})"
    if not found["files"]:
        say(f"{label}: {found['note'] or 'It is up to date.'}")
        return
    commits = f"{found['old_commit'][:7]} to {found['new_commit'][:7]}"
    say(f"{label} has changed, from commit {commits}:")
    for title in found["titles"]:
        say(f"  - {title}")
    for file in found["files"]:
        say(f"  {file['change']:8}{format_size(file['size']):>10}  {file['name']}")
    say(f"The download is {format_size(found['download_bytes'])}.")


def _confirmed() -> bool:
    with contextlib.suppress(click.Abort):
        if click.confirm("Update it?"):
            return True
    say("It stays as it is. With --yes, `infermux update` does not ask.")
    return False


def _apply(client: Client, found: Any) -> bool:
    body = {"source": found["source"], "commit": found["new_commit"]}
    try:
        with_progress(client, found["models"][0], lambda: client.call("update", body))
    except InfermuxError as error:
        click.echo(plain(f"error: {error} The old weights stay in use."), err=True)
        return False
    say(f"The new weights loaded, and {', '.join(found['models'])} now uses them.")
    return True
