"""Options that commands share, and the MODEL argument of those that need no running gateway."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import rich_click as click
from msgspec import structs

from infermux.core.errors import ConfigError, ModelNotFound, did_you_mean
from infermux.system.processes import names_a_path

if TYPE_CHECKING:
    from infermux.config.schema import Config, VariantConfig

config_option = click.option("--config", "config_file", metavar="FILE", help="The config file.")
variant_option = click.option("--variant", help="One variant, by name.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def variant_configs(config_file: str | None, model: str, variant: str | None) -> list["Config"]:
    """Return a one-variant config for each variant of `model`: a configured name, or a source."""
    from infermux.catalog.names import Names
    from infermux.config import load
    from infermux.config.command_line import named_source
    from infermux.config.recommended import source_of_short_name
    from infermux.observability.logs import configure_logging

    configure_logging()
    config = load.load_config(load.find_config(config_file), load.ANY_HOST)
    names = Names(config)
    is_source = names_a_path(model) or os.path.exists(model)  # noqa: PTH110
    try:
        name = names.find(model, wildcards=not (is_source or source_of_short_name(model))).model
    except ModelNotFound:
        name, source = named_source(model, names.routes)
        tables = {"models": {name: {"source": load.literal(source)}}}
        models = load.parse_config(tables, "the command line").models
        config = structs.replace(config, models=models, base=Path.cwd())
    variants = config.models[name].variants
    if not (keys := [key for key, one in variants.items() if variant in (None, one.name)]):
        known = (one.name for one in variants.values())
        raise ConfigError(f"{name} has no variant {variant!r}.", did_you_mean(variant or "", known))
    server = structs.replace(config.server, default_model=None)
    bare = structs.replace(config, presets={}, remotes={}, path=None, server=server)
    singles = (
        structs.replace(config.models[name], variants={key: variants[key]}, preload=False)
        for key in keys
    )
    return [structs.replace(bare, models={name: single}) for single in singles]


def only_variant(config: "Config") -> tuple[str, "VariantConfig"]:
    """Return the model's name and the variant of a one-variant config."""
    ((name, model),) = config.models.items()
    return name, next(iter(model.variants.values()))


def with_variant_keys(config: "Config", **keys: object) -> "Config":
    """Copy a one-variant config, with these keys set on the variant."""
    ((name, model),) = config.models.items()
    variants = {key: structs.replace(variant, **keys) for key, variant in model.variants.items()}
    return structs.replace(config, models={name: structs.replace(model, variants=variants)})
