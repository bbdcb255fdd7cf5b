"""The `infermux` command. Each subcommand imports what it needs, so that --help is quick."""

import sys

import rich_click as click

from infermux import __version__
from infermux.cli.bench import bench, tune
from infermux.cli.chat import chat
from infermux.cli.control import COMMANDS
from infermux.cli.doctor import doctor
from infermux.cli.engines import engines
from infermux.cli.importing import import_file
from infermux.cli.init import init
from infermux.cli.launch import launch
from infermux.cli.logs import logs
from infermux.cli.models import add, disk, rm
from infermux.cli.serve import serve
from infermux.cli.usage import usage
from infermux.cli.weights import convert, pull
from infermux.core.errors import ConfigError, InfermuxError
from infermux.system import console


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def cli() -> None:
    """One endpoint in front of every local inference engine."""


for command in (
    *(serve, init, import_file, doctor, engines, add, rm, pull, convert, disk),
    *(chat, launch, bench, tune, logs, usage, *COMMANDS),
):
    cli.add_command(command)


def main() -> None:
    console.prepare()
    try:
        cli(prog_name="infermux", windows_expand_args=False)
    except InfermuxError as error:
        click.echo(f"error: {error}", err=True)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
