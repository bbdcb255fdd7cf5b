"""JSON schemas that LiteRT-LM can follow.

LiteRT-LM's grammar sees each token as the vocabulary spells it, not as its bytes. So it fails on
any literal with a space or a non-ASCII character, and lets a raw line break into a string.
"""

import json
import re
from typing import Any

from infermux.sdk import EngineFailed, json_grammar, quote, violation

# Keywords that hold fixed text, and those whose keys are names and whose values are schemas.
_LITERALS = ("const", "enum", "required")
_NAMED = ("$defs", "definitions", "patternProperties")
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')


class Constraint:
    """A schema with ASCII aliases for such literals. Raises if it cannot be enforced."""

    def __init__(self, schema: dict[str, Any]) -> None:
        json_grammar(schema)
        self._original = schema
        self._source = json.dumps(schema)
        self._aliases: dict[str, str] = {}
        self.schema = self._rewrite(schema) | {"x-guidance": {"whitespace_flexible": False}}
        json_grammar(self.schema)

    @property
    def streams(self) -> bool:
        """Whether `restore` can take the reply in pieces."""
        return not self._aliases

    def restore(self, text: str) -> str:
        # With no whitespace between values, a control character can only be inside a string.
        text = re.sub(r"[\x00-\x1f]", lambda found: json.dumps(found[0])[1:-1], text)
        meant = {json.dumps(a): json.dumps(t, ensure_ascii=False) for t, a in self._aliases.items()}
        return _STRING.sub(lambda found: meant.get(found[0], found[0]), text) if meant else text

    def check(self, reply: str) -> None:
        if reason := violation(self._original, reply):
            cause = f"LiteRT-LM's reply does not match the schema: {quote(reason)}."
            raise EngineFailed(cause, "Retry, or simplify the schema.")

    def _rewrite(self, schema: Any) -> Any:
        if isinstance(schema, list):
            return [self._rewrite(item) for item in schema]
        if not isinstance(schema, dict):
            return schema
        result = {}
        for key, value in schema.items():
            if key in _LITERALS:
                result[key] = self._alias(value)
            elif key in ("properties", *_NAMED) and isinstance(value, dict):
                result[key] = {
                    name if key in _NAMED else self._alias(name): self._rewrite(item)
                    for name, item in value.items()
                }
            else:
                result[key] = self._rewrite(value)
        return result

    def _alias(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._alias(item) for item in value]
        if isinstance(value, dict):
            return {self._alias(key): self._alias(item) for key, item in value.items()}
        if not isinstance(value, str) or re.fullmatch(r"[!-~]*", value):
            return value
        if value not in self._aliases:
            alias = re.sub(r"[^!-~]", lambda c: f"u{ord(c[0]):04x}", value.replace(" ", "_"))
            while alias in self._aliases.values() or json.dumps(alias) in self._source:
                alias += "_"
            self._aliases[value] = alias
        return self._aliases[value]
