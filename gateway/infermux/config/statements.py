"""A config's text as a list of statements, so that an edit leaves every other line as it was."""

from typing import Any, NamedTuple

import tomli

from infermux.config.writing import dotted, pair_lines

KeyPath = tuple[str, ...]


class Statement(NamedTuple):
    """A table's heading, a key with its value, a comment or a blank line."""

    text: str
    # The table that the statement is in, or that it opens.
    table: KeyPath
    # The first part of the statement's dotted key, if it sets one.
    key: str | None = None

    @property
    def is_heading(self) -> bool:
        return self.key is None and self.text.lstrip().startswith("[")

    def is_under(self, path: KeyPath) -> bool:
        """Whether the statement is at or below `path`. Comments and blank lines never are."""
        own = self.table if self.key is None else (*self.table, self.key)
        return (self.is_heading or self.key is not None) and own[: len(path)] == path


class Statements:
    """Edits assume that each model has a `[models.NAME]` heading. The caller checks the result."""

    def __init__(self, text: str) -> None:
        self._all: list[Statement] = []
        table: KeyPath = ()
        pending = ""
        for line in text.rstrip("\n").split("\n"):
            try:
                parsed = tomli.loads(pending := f"{pending}{line}\n")
            except tomli.TOMLDecodeError:
                # A string or an array goes on over several lines.
                continue
            if is_heading := pending.lstrip().startswith("["):
                table = _heading_path(parsed)
            key = None if is_heading else next(iter(parsed), None)
            self._all.append(Statement(pending, table, key))
            pending = ""

    def __str__(self) -> str:
        return "".join(statement.text for statement in self._all).rstrip("\n") + "\n"

    def remove(self, path: KeyPath) -> None:
        """Remove a key or table. Its comments stay, with a blank line before the next table."""
        kept: list[Statement] = []
        follows_removal = False
        for statement in self._all:
            if statement.is_under(path):
                follows_removal = True
                continue
            is_gap = not statement.text.strip() and not (kept and kept[-1].text.strip())
            if not (follows_removal and is_gap):
                kept.append(statement)
                follows_removal = False
        self._all = kept

    def set(self, table: KeyPath, key: str, value: object) -> None:
        """Set a key where it already is, or else after the table's last key."""
        own = [at for at, one in enumerate(self._all) if one.table == table and one.is_under(table)]
        old = [at for at in own if self._all[at].key == key]
        at = old[0] if old else max(own, default=len(self._all)) + 1
        marker = Statement("#\n", ())
        self._all.insert(at, marker)
        self.remove((*table, key))
        new = Statement("".join(f"{line}\n" for line in pair_lines(key, value)), table, key)
        self._all = [new if one is marker else one for one in self._all]

    def move(self, old: KeyPath, new: KeyPath) -> None:
        """Replace the table `new` with the table `old` and its subtables, renamed to `new`."""
        moved: list[Statement] = []
        for one in (one for one in self._all if one.is_under(old)):
            table, text = (*new, *one.table[len(old) :]), one.text
            if one.is_heading:
                depth = 2 if text.lstrip().startswith("[[") else 1
                text = f"{'[' * depth}{dotted(table)}{']' * depth}\n"
                moved += [Statement("\n", table)] * bool(moved)
            moved.append(Statement(text, table, one.key))
        self.remove(old)
        at = next((at for at, one in enumerate(self._all) if one.is_under(new)), len(self._all))
        self._all.insert(at, Statement("# placeholder\n", ()))
        self.remove(new)
        self._all[at : at + 1] = moved


def _heading_path(parsed: Any) -> KeyPath:
    """The keys of a heading, given the result of parsing that heading alone."""
    if not (parsed and isinstance(parsed, dict)):
        return ()
    ((key, inner),) = parsed.items()
    return (key, *_heading_path(inner))
