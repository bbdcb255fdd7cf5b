"""Warnings for valid configs that may rely on a default of an earlier release."""

from collections.abc import Iterator
from pathlib import Path

from infermux.config.schema import Config, VariantConfig
from infermux.config.tables import child_key
from infermux.weights.sources.source import UrlSource, parse_source


def changed_defaults(config: Config) -> Iterator[str]:
    """Yield a warning for each fallback remote whose `spill` is not set."""
    advice = "Set `spill = true` to use it when they are busy too, or `spill = false`."
    for model in config.models.values():
        for key, variant in list(model.variants.items())[1:]:
            if _is_remote(variant) and variant.spill is None:
                yield f"{key} is used only when the variants above it cannot serve. {advice}"
    prefixes = set()
    for name, remote in config.remotes.items():
        if remote.prefix in prefixes and remote.spill is None:
            key = child_key("remotes", name)
            yield f"{key} is used only when the remotes above it cannot serve a model. {advice}"
        prefixes.add(remote.prefix)


def _is_remote(variant: VariantConfig) -> bool:
    if variant.engine:
        return variant.engine == "remote"
    return isinstance(parse_source(variant.source, Path()), UrlSource)
