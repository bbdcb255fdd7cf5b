"""Turns thinking on or off, and sets its effort, through whichever variables a template reads."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from infermux.core.thinking import EFFORT_VARIABLES

# The template variables that switch thinking, each with its values for on and off.
_SWITCHES: dict[str, tuple[object, object]] = {
    "enable_thinking": (True, False),
    "thinking": (True, False),
    "reasoning": (True, False),
    "thinking_mode": ("enabled", "disabled"),
    "thinking_budget": (-1, 0),
}
_RANKS = {"none": 0, "no_think": 0, "minimal": 2, "low": 3, "medium": 4, "high": 5}
_RANKS |= {"xhigh": 6, "max": 7}
# A template that prints the effort accepts any word, but its model knows only these levels.
_USUAL_LEVELS = ("low", "medium", "high")
_BOOLEANS = {"true": True, "false": False}


class ThinkingSwitches:
    def __init__(self, source: str, render: Callable[[Mapping[str, Any]], str]) -> None:
        self._switches = {}
        for name, values in _SWITCHES.items():
            if name in source:
                on, off = (render({name: value}) for value in values)
                if on and off and on != off:
                    self._switches[name] = values
        named = [level for level in _RANKS if re.search(f"[\"']{level}[\"']", source)]
        levels = [level for level in _RANKS if level in _USUAL_LEVELS or level in named]
        self._levels = {
            name: [level for level in levels if render({name: level})]
            for name in EFFORT_VARIABLES
            if name in source
        }

    def apply(
        self, variables: Mapping[str, Any], thinking: bool | None, effort: str | None
    ) -> dict[str, Any]:
        """Add the variables that set `thinking` and `effort`. The client's own variables win."""
        given = {
            name: _BOOLEANS.get(value.lower(), value) if isinstance(value, str) else value
            for name, value in variables.items()
        }
        # Either variable counts, since a client cannot know which one this template reads.
        for name in ("thinking", "enable_thinking"):
            if isinstance(value := given.get(name), bool):
                thinking = value
        rank = _RANKS.get(effort or "")
        if thinking is None and rank is not None:
            thinking = rank > 0
        if thinking is None:
            return given
        chosen = {name: on if thinking else off for name, (on, off) in self._switches.items()}
        if not thinking:
            rank = 0
        elif not rank:
            rank = None if self._switches else _RANKS["medium"]
        for name, levels in self._levels.items():
            if levels and rank is not None:
                # Take the nearest level that the template has. In a tie, the higher one wins.
                _, _, chosen[name] = min((abs(_RANKS[x] - rank), -_RANKS[x], x) for x in levels)
        return chosen | given
