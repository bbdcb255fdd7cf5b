"""Changing the models in a config file. Its comments stay, and nobody sees half of an edit."""

import contextlib
import difflib
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import tomli
import tomlkit

from infermux.config.load import Flags, load_config, parse_config, read_text
from infermux.config.presets import PRESET_KEYS, spellings
from infermux.config.schema import Config
from infermux.config.writing import model_text, toml_value
from infermux.core.errors import ConfigError, ModelNotFound, did_you_mean, quote
from infermux.core.paths import state_dir
from infermux.system import files

Table = dict[str, Any]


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
        if not existing or (existing != source and "from" not in tables[existing]):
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
        aliases = tables[name].get("aliases", [])
        words = {
            w.casefold() for w in (name, *([aliases] if isinstance(aliases, str) else aliases))
        }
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
            self._replace(heir, _merged(table, tables[heir]))
        self._change(lambda models: models.pop(name))
        if "models" not in tomli.loads(self.text):
            self.text = f"{self.text.rstrip()}\n\n[models]\n".lstrip()
        return name

    def _replace(self, name: str, table: Table) -> None:
        old = self.tables[name]

        def change(models: Any) -> None:
            for key in old.keys() - table.keys():
                del models[name][key]
            for key, value in table.items():
                if old.get(key) != value:
                    models[name].pop(key, None)
                    models[name][key] = toml_value(value)

        self._change(change)

    def _change(self, change: Callable[[Any], object]) -> None:
        document = tomlkit.parse(self.text)
        change(document["models"])
        bare = tomlkit.dumps(document)
        kept = _with_comments(self.text, bare)
        with contextlib.suppress(tomli.TOMLDecodeError):
            if tomli.loads(kept) == tomli.loads(bare):
                bare = kept
        self.text = bare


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


@contextlib.contextmanager
def editing(path: Path, flags: Flags, check: Callable[[Config], object]) -> Iterator[ConfigEdit]:
    """The file is made if need be, and is left alone unless the result passes `check`. Blocks."""
    real = Path(os.path.realpath(path))
    lock = state_dir("locks", hashlib.sha256(os.fsencode(real)).hexdigest()[:16])
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(lock):
            if exists := real.exists():
                load_config(path, flags)
            edit = ConfigEdit(read_text(real) if exists else "version = 1\n")
            yield edit
            check(parse_config(tomli.loads(edit.text), str(path), path.absolute().parent, flags))
            _write(real, edit.text, like_the_old=exists)
    except OSError as error:
        cause = f"{path} cannot be changed ({error.strerror})."
        raise ConfigError(cause, "Make it and its folder writable, or edit it by hand.") from None


def _write(path: Path, text: str, *, like_the_old: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    newline = "\r\n" if like_the_old and b"\r" in path.read_bytes() else "\n"
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".infermux-") as folder:
        with (partial := Path(folder, path.name)).open(
            "w", encoding="utf-8", newline=newline
        ) as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if like_the_old:
            # It may hold keys, and a service may read it through its group.
            files.copy_access(path, partial)
        files.replace(partial, path)
