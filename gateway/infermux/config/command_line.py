"""Models that are named on the command line, by a short name or by a source."""

import os
from collections.abc import Iterable
from pathlib import Path

from infermux.config.load import literal, unused_name
from infermux.config.recommended import nearest_names, source_of_short_name
from infermux.config.tables import Table
from infermux.core.errors import ConfigError, InvalidModel, quote
from infermux.system.processes import names_a_path, shell_word
from infermux.weights.sources.source import model_suffixes, parse_source, short_name


def recommended_source(text: str) -> tuple[str, str] | None:
    """Return a short name's default name and its source. A file that exists beats a short name."""
    if not os.path.isfile(text) and (source := source_of_short_name(text)):  # noqa: PTH113
        return text.removesuffix(":latest"), source
    return None


def named_source(text: str, configured: Iterable[str] = ()) -> tuple[str, str]:
    """Return a model's default name and its source.

    The error for an unknown word suggests the nearest of the short names and of `configured`.
    """
    if recommended := recommended_source(text):
        return recommended
    if not (names_a_path(text) or os.path.exists(text) or text.endswith(model_suffixes())):  # noqa: PTH110
        words = shell_word(text.partition(":")[0])
        raise ConfigError(
            f"There is no model named {quote(text)}.",
            f"{nearest_names(text, configured)} `infermux search {words}` looks on the hub.",
        )
    try:
        return short_name(parse_source(text, Path.cwd())), text
    except InvalidModel as error:
        raise ConfigError(error.cause, error.remedy) from None


def sources_config(sources: Iterable[str]) -> Table:
    """The `models` table that serves each source under a short name."""
    models: Table = {}
    for name, source in map(named_source, sources):
        models[unused_name(name, models)] = {"source": literal(source), "preload": True}
    return models
