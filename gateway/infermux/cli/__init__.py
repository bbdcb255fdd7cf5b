"""The `infermux` command. Each subcommand imports what it needs, so that --help is quick."""

import sys

import rich_click as click

from infermux import __version__
from infermux.cli.bench import bench, tune
from infermux.cli.chat import chat
from infermux.cli.control import COMMANDS
from infermux.cli.doctor import doctor
from infermux.cli.engines import engines
from infermux.cli.init import init
from infermux.cli.launch import launch
from infermux.cli.serve import serve
from infermux.cli.weights import convert, pull
from infermux.core.errors import ConfigError, InfermuxError


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def cli() -> None:
    """One endpoint in front of every local inference engine."""


for command in (serve, init, doctor, engines, pull, convert, chat, launch, bench, tune, *COMMANDS):
    cli.add_command(command)


def main() -> None:
    try:
        cli(prog_name="infermux")
    except InfermuxError as error:
        click.echo(f"error: {error}", err=True)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
