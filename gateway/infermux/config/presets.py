"""Presets: the `[models.NAME]` tables that have `from`."""

from collections.abc import Callable, Iterator

from infermux.config.schema import ModelTable, Preset
from infermux.config.tables import Table, child_key, convert, key_error, without
from infermux.core.errors import did_you_mean
from infermux.core.request import Defaults

PRESET_KEYS = ("from", "aliases", "system", "defaults", "adapter")
# The keys that a copy of a model does not take from the original.
NOT_COPIED_KEYS = ("aliases", "preload", "pinned", "shares_with")


def spellings(name: str) -> tuple[str, str]:
    """The case-folded name, and the same with `:latest` added or removed. Both name one model."""
    folded = name.casefold()
    bare = folded.removesuffix(":latest")
    return folded, bare if bare != folded else f"{folded}:latest"


def copies_as_presets(tables: Table) -> Table:
    """Turn each copy into a preset of its `shares_with` model, where both would behave alike."""

    def load_settings(table: Table) -> Table:
        return without(table, (*NOT_COPIED_KEYS, "system", "defaults", "adapter"))

    def is_alike(copy: Table, base: Table) -> bool:
        # A preset inherits what it does not set, and its defaults come before a variant's own.
        own, inherited = copy.get("defaults", {}), base.get("defaults", {})
        same_defaults = own == inherited or (
            own.keys() >= inherited.keys() and "variants" not in base
        )
        same_adapter = "adapter" in copy or "adapter" not in base
        is_plain = not ({"preload", "pinned"} & copy.keys() or "shares_with" in base)
        return (
            load_settings(copy) == load_settings(base)
            and same_defaults
            and same_adapter
            and is_plain
        )

    found = dict(tables)
    for name, copy in tables.items():
        if (base := tables.get(copy.get("shares_with"))) and is_alike(copy, base):
            differing = (key for key in PRESET_KEYS if key in copy and copy[key] != base.get(key))
            found[name] = {"from": copy["shares_with"]} | {key: copy[key] for key in differing}
            found[name]["system"] = copy.get("system", "")
    return found


def build_presets(
    tables: dict[str, ModelTable],
    raw: Table,
    resolve_path: Callable[[str], str],
    *,
    has_remotes: bool,
) -> dict[str, Preset]:
    """Build the presets from `tables`, whose unconverted form is `raw`.

    With `has_remotes`, an unknown model is not an error, because a remote may list it later.
    """
    owners = {word.casefold(): name for name, t in tables.items() for word in (*t.aliases, name)}

    def lineage(name: str) -> Iterator[str]:
        """Yield the preset, each preset that it derives from, and last their model."""
        seen: dict[str, None] = {}
        while name in tables and (wanted := tables[name].base) is not None:
            key = child_key(child_key("models", name), "from")
            if name in seen:
                raise key_error(key, "the presets go round in a circle.", "Name a model.")
            seen[name] = None
            yield name
            found = next((owners[word] for word in spellings(wanted) if word in owners), None)
            if found is None and not has_remotes:
                others = (other for other in tables if other != name)
                raise key_error(key, f"no model is named {wanted!r}.", did_you_mean(wanted, others))
            name = wanted if found is None else found
        yield name

    presets = {}
    for name in (name for name, table in tables.items() if table.base is not None):
        for key in (key for key in raw[name] if key not in PRESET_KEYS):
            raise key_error(
                child_key(child_key("models", name), key),
                "a preset shares its model's loaded weights, and so cannot have this key.",
                "Move it to that model, or give this one a `source` in place of `from`.",
            )
        *chain, model = lineage(name)
        defaults: Table = {}
        for link in reversed(chain):
            defaults |= raw[link].get("defaults", {})
        systems = (tables[link].system for link in chain if tables[link].system is not None)
        adapter = next(filter(None, (tables[link].adapter for link in chain)), None)
        presets[name] = Preset(
            model=model,
            aliases=tables[name].aliases,
            system=next(systems, None),
            defaults=convert(defaults, Defaults),
            adapter=adapter and resolve_path(adapter),
        )
    return presets
