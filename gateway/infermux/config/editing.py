"""Edits the models in a config's text, keeping its comments and layout."""

import contextlib
import difflib
from collections.abc import Callable
from typing import Any

import tomli
import tomlkit

from infermux.config.presets import NOT_COPIED_KEYS, PRESET_KEYS, spellings
from infermux.config.statements import Statements
from infermux.config.tables import Table, without
from infermux.config.writing import model_text, toml_value
from infermux.core.errors import ConfigError, ModelNotFound, did_you_mean, quote

_SHARES = "shares_with"


class ConfigEdit:
    """Edits `text`. Values are written unescaped, so a `${...}` in one becomes a variable."""

    def __init__(self, text: str) -> None:
        self.text = text

    @property
    def tables(self) -> dict[str, Table]:
        return dict(tomli.loads(self.text).get("models", {}))

    def find(self, name: str) -> str | None:
        """The name of a model's table as the file spells it, or None if there is none."""
        names = {written.casefold(): written for written in self.tables}
        return next((names[word] for word in spellings(name) if word in names), None)

    def add(self, name: str, table: Table) -> None:
        if taken := self.find(name):
            raise ConfigError(f"The config already has {taken!r}.", "Choose another name.")
        appended = f"{self.text.rstrip()}\n\n{model_text(name, table)}".lstrip()
        try:
            tomli.loads(appended)
        except tomli.TOMLDecodeError:
            # `models` is an inline table, which TOML does not let a later heading extend.
            self._edit_with_tomlkit(lambda models: models.update({name: toml_value(table)}))
        else:
            self.text = appended

    def derive(self, name: str, base: str, keys: Table) -> None:
        """Define `name` as `base` plus these keys, without changing what other names mean."""
        tables, existing, source = self.tables, self.find(name), self.find(base)
        table = {"from": base} | keys
        if source and (source == existing or "from" in tables[source]):
            table = _merged(without(tables[source], ["aliases"]), keys)
        self._put(name, table, may_replace_model=existing == source)

    def copy(self, name: str, original: str) -> None:
        """Define `name` as a copy of `original`. Later changes to `original` do not affect it."""
        tables, table = self.tables, Table({"from": original})
        # The config has been checked, so its presets form no cycle.
        while "from" in table and (source := self._owner(table["from"])):
            own = without(table, ("from", _SHARES))
            kept = without(tables[source], NOT_COPIED_KEYS)
            table = _merged(kept, own) | {_SHARES: tables[source].get(_SHARES, source)}
        if "from" in table or table[_SHARES] == self.find(name):
            # The model comes from a remote and has no table, or the copy would share with itself.
            table.pop(_SHARES, None)
        self._put(name, table, may_replace_model=False)

    def _owner(self, name: str) -> str | None:
        """The name of the table that has this name or alias."""
        aliased = (
            n for n, t in self.tables.items() if _name_and_aliases(n, t) & set(spellings(name))
        )
        return self.find(name) or next(aliased, None)

    def _put(self, name: str, table: Table, *, may_replace_model: bool) -> None:
        """Add a table, or replace the preset or copy of that name."""
        tables, existing = self.tables, self.find(name)
        if not existing or not (may_replace_model or {"from", _SHARES} & tables[existing].keys()):
            self.add(name, table)
            return
        old = tables[existing]
        for preset in self._presets_of(existing):
            # Write into the preset what it inherited, so that it stays the same.
            kept = {key: old[key] for key in PRESET_KEYS if key in old and key != "aliases"}
            kept = ({} if "from" in old else {"system": ""}) | kept
            own = {k: v for k, v in tables[preset].items() if k != "from" or "from" not in old}
            self._replace(preset, _merged(kept, own))
        self._replace(existing, table | {k: v for k, v in old.items() if k == "aliases"})

    def _presets_of(self, name: str) -> list[str]:
        """The presets whose `from` names this table."""
        tables = self.tables
        words = _name_and_aliases(name, tables[name])
        return [n for n, t in tables.items() if words.intersection(spellings(t.get("from", "")))]

    def remove(self, asked: str) -> str:
        """Remove a model, and return its name. Its presets keep what they inherited from it."""
        tables = self.tables
        if (name := self.find(asked)) is None:
            cause = f"The config has no model named {quote(asked)}."
            raise ModelNotFound(cause, did_you_mean(asked, tables), param="model")
        table, presets = without(tables[name], ["aliases"]), self._presets_of(name)
        if len(presets) > 1 and "from" not in table:
            cause = f"The presets {', '.join(presets)} share the weights of {name}."
            raise ConfigError(cause, "Remove all but one of them first.")
        for preset in presets:
            del tables[preset]["from"]
            if "from" not in table:
                self._move(name, preset)
            self._replace(preset, _merged(table, tables[preset]))
        if name in self.tables:
            self._edit({name: None}, lambda lines: lines.remove(("models", name)))
        if "models" not in tomli.loads(self.text):
            self.text = f"{self.text.rstrip()}\n\n[models]\n".lstrip()
        return name

    def _move(self, name: str, preset: str) -> None:
        old, new = ("models", name), ("models", preset)
        self._edit({name: None, preset: self.tables[name]}, lambda lines: lines.move(old, new))

    def _replace(self, name: str, table: Table) -> None:
        old = self.tables[name]

        def change(lines: Statements) -> None:
            for key, value in table.items():
                if old.get(key) != value:
                    lines.set(("models", name), key, value)
            for key in old.keys() - table.keys():
                lines.remove(("models", name, key))

        self._edit({name: table}, change)

    def _edit(self, tables: dict[str, Table | None], change: Callable[[Statements], None]) -> None:
        """Set each model's table (None removes it) with `change`, or with tomlkit if that fails."""
        wanted = tomli.loads(self.text)
        wanted["models"] = {n: t for n, t in (self.tables | tables).items() if t is not None}
        change(lines := Statements(self.text))
        with contextlib.suppress(tomli.TOMLDecodeError):
            if {"models": {}} | tomli.loads(str(lines)) == wanted:
                self.text = str(lines)
                return

        # The models are written as inline tables, or with dotted keys.
        def rewrite(models: Any) -> None:
            for name, table in tables.items():
                del models[name]
                if table is not None:
                    models[name] = toml_value(table)

        self._edit_with_tomlkit(rewrite)

    def _edit_with_tomlkit(self, change: Callable[[Any], object]) -> None:
        document = tomlkit.parse(self.text)
        change(document["models"])
        bare = tomlkit.dumps(document)
        kept = _restore_comments(self.text, bare)
        with contextlib.suppress(tomli.TOMLDecodeError):
            if tomli.loads(kept) == tomli.loads(bare):
                bare = kept
        self.text = bare


def _name_and_aliases(name: str, table: Table) -> set[str]:
    aliases = table.get("aliases", [])
    aliases = [aliases] if isinstance(aliases, str) else aliases
    return {word.casefold() for word in (name, *aliases)}


def _merged(under: Table, over: Table) -> Table:
    defaults = under.get("defaults", {}) | over.get("defaults", {})
    return under | over | ({"defaults": defaults} if defaults else {})


def _restore_comments(before: str, after: str) -> str:
    """Put back the comments that tomlkit drops with a table, such as those above the next one."""
    old, new = before.splitlines(keepends=True), after.splitlines(keepends=True)
    lines: list[str] = []
    for kind, start, end, first, last in difflib.SequenceMatcher(None, old, new).get_opcodes():
        lines += new[first:last]
        kept = False
        for line in old[start:end] if kind != "equal" else ():
            if kept := line.lstrip().startswith("#") or (kept and not line.strip()):
                lines.append(line)
    return "".join(lines)
