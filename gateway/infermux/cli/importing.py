"""`infermux import`."""

import re
import sys
from pathlib import Path

import rich_click as click

from infermux.cli.display import plain
from infermux.cli.options import config_option
from infermux.core.errors import ConfigError, InfermuxError

_MAX_FILE_BYTES = 2**20


@click.command("import")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--name", help="For a Modelfile. Default: from its own name, or its folder's.")
@config_option
def import_file(file: Path, name: str | None, config_file: str | None) -> None:
    """Print the config for FILE: a llama-swap config, or an Ollama Modelfile."""
    from infermux.catalog.names import Names
    from infermux.config.importing.llama_swap import from_llama_swap
    from infermux.config.importing.modelfile import from_modelfile, is_modelfile
    from infermux.config.load import ANY_HOST, find_config, load_config, read_text
    from infermux.config.writing import model_text, table_text

    def is_served(model: str) -> bool:
        try:
            Names(load_config(find_config(config_file), ANY_HOST)).find(model, wildcards=False)
        except InfermuxError:
            return False
        return True

    folder = file.absolute().parent
    try:
        if file.stat().st_size > _MAX_FILE_BYTES:
            raise ConfigError("it is over 1 MiB.", "For weights, run `infermux add`.")
        text = read_text(file)
        if is_modelfile(text) and file.suffix.lower() not in (".yaml", ".yml"):
            stem = re.sub(r"(?i)[._-]?modelfile[._-]?|\.txt$", "", file.name)
            found = from_modelfile(text, name or stem or folder.name or "model", folder, is_served)
        else:
            found = from_llama_swap(text, folder)
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}.", "Check its permissions.") from None
    except ConfigError as error:
        raise ConfigError(f"{file}: {error.cause}", error.remedy) from None
    left = [f"Not carried over: {plain(what)}" for what in dict.fromkeys(found.left)]
    parts = ["".join(f"# {line}\n" for line in left)] if left else []
    parts += [table_text("server", found.server)] if found.server else []
    parts += [model_text(model, table) for model, table in found.models.items()]
    click.echo("\n".join(parts), nl=False)
    if not sys.stdout.isatty():
        for line in left:
            click.echo(line, err=True)
