"""Changing the models in a config's text. Its comments and its layout stay."""

import contextlib
import difflib
from collections.abc import Callable
from typing import Any

import tomli
import tomlkit

from infermux.config.presets import OWN_KEYS, PRESET_KEYS, spellings
from infermux.config.statements import Statements
from infermux.config.writing import model_text, toml_value
from infermux.core.errors import ConfigError, ModelNotFound, did_you_mean, quote

Table = dict[str, Any]
_SHARES = "shares_with"


class ConfigEdit:
    """Values are as the file writes them, so a `${...}` in one is a variable."""

    def __init__(self, text: str) -> None:
        self.text = text

    @property
    def tables(self) -> dict[str, Table]:
        return dict(tomli.loads(self.text).get("models", {}))

    def find(self, name: str) -> str | None:
        """A table's name as it is written."""
        names = {written.casefold(): written for written in self.tables}
        return next((names[word] for word in spellings(name) if word in names), None)

    def add(self, name: str, table: Table) -> None:
        if taken := self.find(name):
            raise ConfigError(f"The config already has {taken!r}.", "Choose another name.")
        appended = f"{self.text.rstrip()}\n\n{model_text(name, table)}".lstrip()
        try:
            tomli.loads(appended)
        except tomli.TOMLDecodeError:
            # `models` is an inline table, which nothing later can add to.
            self._change(lambda models: models.update({name: toml_value(table)}))
        else:
            self.text = appended

    def derive(self, name: str, base: str, keys: Table) -> None:
        """Make `name` a copy of `base` with these keys. No other name changes with it."""
        tables, existing, source = self.tables, self.find(name), self.find(base)
        table = {"from": base} | keys
        if source and (source == existing or "from" in tables[source]):
            table = _merged(_without_aliases(tables[source]), keys)
        self._put(name, table, may_replace_model=existing == source)

    def copy(self, name: str, original: str) -> None:
        """Make `name` what `original` is now. No later change to the original changes the copy."""
        tables, table = self.tables, Table({"from": original})
        # The config has been checked, so its presets form no circle.
        while "from" in table and (source := self._owner(table["from"])):
            own = {key: value for key, value in table.items() if key not in ("from", _SHARES)}
            kept = {key: value for key, value in tables[source].items() if key not in OWN_KEYS}
            table = _merged(kept, own) | {_SHARES: tables[source].get(_SHARES, source)}
        if "from" in table or table[_SHARES] == self.find(name):
            # Only a remote lists its model, or it would share with itself.
            table.pop(_SHARES, None)
        self._put(name, table, may_replace_model=False)

    def _owner(self, name: str) -> str | None:
        """The table that has this name or alias."""
        aliased = (n for n, t in self.tables.items() if _names(n, t) & set(spellings(name)))
        return self.find(name) or next(aliased, None)

    def _put(self, name: str, table: Table, *, may_replace_model: bool) -> None:
        """Add a table. One of that name is replaced if it is a preset or a copy."""
        tables, existing = self.tables, self.find(name)
        if not existing or not (may_replace_model or {"from", _SHARES} & tables[existing].keys()):
            self.add(name, table)
            return
        old = tables[existing]
        for heir in self._heirs(existing):
            # What it inherited becomes its own.
            kept = {key: old[key] for key in PRESET_KEYS if key in old and key != "aliases"}
            kept = ({} if "from" in old else {"system": ""}) | kept
            own = {k: v for k, v in tables[heir].items() if k != "from" or "from" not in old}
            self._replace(heir, _merged(kept, own))
        self._replace(existing, table | {k: v for k, v in old.items() if k == "aliases"})

    def _heirs(self, name: str) -> list[str]:
        tables = self.tables
        words = _names(name, tables[name])
        return [n for n, t in tables.items() if words.intersection(spellings(t.get("from", "")))]

    def remove(self, asked: str) -> str:
        """A preset of it takes over what it inherited, so that a copy outlives its original."""
        tables = self.tables
        if (name := self.find(asked)) is None:
            cause = f"The config has no model named {quote(asked)}."
            raise ModelNotFound(cause, did_you_mean(asked, tables), param="model")
        table, heirs = _without_aliases(tables[name]), self._heirs(name)
        if len(heirs) > 1 and "from" not in table:
            cause = f"The presets {', '.join(heirs)} share the weights of {name}."
            raise ConfigError(cause, "Remove all but one of them first.")
        for heir in heirs:
            del tables[heir]["from"]
            if "from" not in table:
                self._move(name, heir)
            self._replace(heir, _merged(table, tables[heir]))
        if name in self.tables:
            self._edit({name: None}, lambda lines: lines.remove(("models", name)))
        if "models" not in tomli.loads(self.text):
            self.text = f"{self.text.rstrip()}\n\n[models]\n".lstrip()
        return name

    def _move(self, name: str, heir: str) -> None:
        old, new = ("models", name), ("models", heir)
        self._edit({name: None, heir: self.tables[name]}, lambda lines: lines.move(old, new))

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
        """Give these models these tables, or remove them, by a `change` to single lines."""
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

        self._change(rewrite)

    def _change(self, change: Callable[[Any], object]) -> None:
        document = tomlkit.parse(self.text)
        change(document["models"])
        bare = tomlkit.dumps(document)
        kept = _with_comments(self.text, bare)
        with contextlib.suppress(tomli.TOMLDecodeError):
            if tomli.loads(kept) == tomli.loads(bare):
                bare = kept
        self.text = bare


def _names(name: str, table: Table) -> set[str]:
    aliases = table.get("aliases", [])
    return {
        word.casefold() for word in (name, *([aliases] if isinstance(aliases, str) else aliases))
    }


def _without_aliases(table: Table) -> Table:
    return {key: value for key, value in table.items() if key != "aliases"}


def _merged(under: Table, over: Table) -> Table:
    defaults = under.get("defaults", {}) | over.get("defaults", {})
    return under | over | ({"defaults": defaults} if defaults else {})


def _with_comments(before: str, after: str) -> str:
    """tomlkit drops a table's comments with it, and those above the next one are among them."""
    old, new = before.splitlines(keepends=True), after.splitlines(keepends=True)
    lines: list[str] = []
    for kind, start, end, first, last in difflib.SequenceMatcher(None, old, new).get_opcodes():
        lines += new[first:last]
        kept = False
        for line in old[start:end] if kind != "equal" else ():
            if kept := line.lstrip().startswith("#") or (kept and not line.strip()):
                lines.append(line)
    return "".join(lines)
