"""The `infermux` command. Each subcommand imports what it needs, so that --help is quick."""

import sys
from typing import Any

import rich_click as click

from infermux import __version__
from infermux.cli import control
from infermux.cli.bench import bench, tune
from infermux.cli.chat import chat
from infermux.cli.doctor import doctor
from infermux.cli.engines import engines
from infermux.cli.importing import import_file
from infermux.cli.init import init
from infermux.cli.launch import launch
from infermux.cli.logs import logs
from infermux.cli.models import add, disk, rm
from infermux.cli.run import run
from infermux.cli.search import search
from infermux.cli.serve import serve
from infermux.cli.update import update
from infermux.cli.usage import usage
from infermux.cli.weights import convert, pull
from infermux.core.errors import ConfigError, InfermuxError
from infermux.system import console

_COMMANDS_BY_TASK = {
    "Use a model": (run, serve, launch, chat),
    "Get and keep models": (search, pull, add, control.list_models, control.show, update, rm, disk),
    "Watch and control a gateway": (
        *(control.ps, control.models, control.load, control.stop, control.unload),
        *(control.explain, logs, usage),
    ),
    "Set up this machine": (init, import_file, control.check, doctor, engines, control.devices),
    "Convert and measure": (convert, bench, tune),
}
# What to type in place of other programs' commands, which are too far from ours to be guessed.
_SYNONYMS = {
    **dict.fromkeys(("remove", "delete"), "rm MODEL"),
    **dict.fromkeys(("create", "cp"), "add MODEL --name NAME"),
    **dict.fromkeys(("download", "get"), "pull MODEL"),
    "ls": "list",
    "start": "serve",
    "status": "ps",
    "upgrade": "update",
    "install": "engines install NAME",
    "help": "--help",
    "version": "--version",
}


class _Commands(click.RichGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if (meant := _SYNONYMS.get(args[0].lower())) and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}. Did you mean `infermux {meant}`?")
        return super().resolve_command(ctx, args)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
    panels=[
        click.RichCommandPanel(task, commands=[str(command.name) for command in commands])
        for task, commands in _COMMANDS_BY_TASK.items()
    ],
)
@click.version_option(__version__)
def cli() -> None:
    """One endpoint in front of every local inference engine.

    To begin, run `infermux run smollm3`. `infermux COMMAND --help` describes each command.
    """


for commands in _COMMANDS_BY_TASK.values():
    for command in commands:
        cli.add_command(command)


def main() -> None:
    console.prepare()
    try:
        cli(prog_name="infermux", windows_expand_args=False)
    except InfermuxError as error:
        click.echo(f"error: {error}", err=True)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
