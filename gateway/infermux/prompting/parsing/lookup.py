"""Finds a tool syntax by its name, or by a chat template."""

import re
from collections.abc import Sequence

from infermux.core.errors import ConfigError, did_you_mean, quote
from infermux.core.installed import installed_plugins
from infermux.prompting.parsing.syntax import ToolSyntax

# The syntaxes to choose from. Empty means those of the installed plugins.
Syntaxes = Sequence[type[ToolSyntax]]


def detect_syntax(template: str, among: Syntaxes = ()) -> type[ToolSyntax] | None:
    for syntax in _or_installed(among):
        if any(all(re.search(sign, template) for sign in row) for row in syntax.signs):
            return syntax
    return None


def syntax_named(name: str | None, among: Syntaxes = ()) -> type[ToolSyntax]:
    """Find a syntax by name. None gives the base syntax, which has reasoning and no calls."""
    if name is None:
        return ToolSyntax
    known = {syntax.name: syntax for syntax in _or_installed(among)}
    if name not in known:
        raise ConfigError(f"There is no parser {quote(name)}.", did_you_mean(name, known))
    return known[name]


def _or_installed(among: Syntaxes) -> Syntaxes:
    return among or installed_plugins().tool_syntaxes
