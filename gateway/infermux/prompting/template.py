"""Chat templates, run in a sandbox with the helpers that Transformers gives them."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from infermux.core.errors import InvalidModel, InvalidRequest, quote


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and means nothing here."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replace Jinja's `tojson`, which sorts keys and escapes HTML, unlike any training data."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _with_breaks(template: nodes.Template) -> nodes.Template:
    """Add a `break` to each loop that does nothing once a flag is set.

    Many templates are written for a Jinja with no `break`, and scan to the end for every message.
    """
    for loop in template.find_all(nodes.For):
        if len(loop.body) != 1 or loop.else_ or not isinstance(loop.target, nodes.Name):
            continue
        flag = _skip_condition(loop.body[0])
        owner = flag.node if isinstance(flag, nodes.Getattr) else None
        # An attribute of the item, or of `loop`, may be false again for the next item.
        if isinstance(owner, nodes.Name) and owner.name not in ("loop", loop.target.name):
            loop.body.insert(0, nodes.If(flag, [nodes.Break()], [], []).set_lineno(loop.lineno))
    return template


def _skip_condition(statement: nodes.Node) -> nodes.Node | None:
    """Return the expression that, when true, makes the statement do nothing."""
    if not isinstance(statement, nodes.If):
        return None
    if not statement.body:
        return statement.test
    test = statement.test
    while isinstance(test, nodes.And):
        test = test.left
    has_no_else = not (statement.elif_ or statement.else_)
    return test.node if has_no_else and isinstance(test, nodes.Not) else None


class ChatTemplate:
    def __init__(self, source: str) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            self._template = environment.from_string(_with_breaks(environment.parse(source)))
        except jinja2.TemplateSyntaxError as error:
            raise InvalidModel(
                f"The chat template has an error on line {error.lineno}: {quote(str(error))}.",
                "Set `chat_template` to a file with a working one.",
            ) from None

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render(variables)
        except Exception as error:
            # A template is a program, and can fail in any way on a conversation it did not expect.
            raise InvalidRequest(
                f"The model's chat template refused this conversation: {quote(str(error))}.",
                "Change the messages, or set `chat_template` for the model.",
                param="messages",
            ) from None
