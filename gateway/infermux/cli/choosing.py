"""The MODEL argument of the commands that work without a running gateway."""

import os
from typing import TYPE_CHECKING

import rich_click as click
from msgspec import structs

from infermux.system.processes import names_a_path

if TYPE_CHECKING:
    from infermux.config.schema import Config, VariantConfig

config_option = click.option("--config", "config_file", metavar="FILE", help="The config file.")
variant_option = click.option("--variant", help="One variant, by name.")


def chosen(config_file: str | None, model: str, variant: str | None) -> list["Config"]:
    """For each variant of a configured model, or for a source, a config with nothing else."""
    from pathlib import Path

    from infermux.catalog.names import Names
    from infermux.config.load import (
        ANY_HOST,
        find_config,
        load_config,
        parse_config,
        sources_config,
    )
    from infermux.core.errors import ConfigError, ModelNotFound, did_you_mean
    from infermux.observability.logs import configure_logging

    configure_logging()
    config = load_config(find_config(config_file), ANY_HOST)
    is_source = names_a_path(model) or os.path.exists(model)  # noqa: PTH110
    try:
        name = Names(config).find(model, wildcards=not is_source).model
    except ModelNotFound as error:
        if not is_source:
            raise ConfigError(error.cause, error.remedy) from None
        models = parse_config({"models": sources_config([model])}, "the command line").models
        config, name = structs.replace(config, models=models, base=Path.cwd()), next(iter(models))
    variants = config.models[name].variants
    if not (keys := [key for key, one in variants.items() if variant in (None, one.name)]):
        names = (one.name for one in variants.values())
        raise ConfigError(f"{name} has no variant {variant!r}.", did_you_mean(variant or "", names))
    alone = (
        structs.replace(config.models[name], variants={key: variants[key]}, preload=False)
        for key in keys
    )
    server = structs.replace(config.server, default_model=None)
    return [
        structs.replace(
            config, models={name: one}, presets={}, remotes={}, path=None, server=server
        )
        for one in alone
    ]


def only_variant(config: "Config") -> tuple[str, "VariantConfig"]:
    """Its model's name, and that model's variant."""
    ((name, model),) = config.models.items()
    return name, next(iter(model.variants.values()))


def changed(config: "Config", **keys: object) -> "Config":
    """`config`, with these keys of its one variant set."""
    ((name, model),) = config.models.items()
    variants = {key: structs.replace(variant, **keys) for key, variant in model.variants.items()}
    return structs.replace(config, models={name: structs.replace(model, variants=variants)})
