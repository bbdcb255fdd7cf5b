"""An example of each thing that a plugin can add, around a toy: a book of canned replies."""

from infermux import sdk
from infermux_example.dialect import LINES
from infermux_example.engine import PhrasebookEngine
from infermux_example.format import PhrasebookFormat
from infermux_example.operation import LOOK_UP
from infermux_example.syntax import AtSigns


@sdk.hookimpl
def infermux_engines() -> list[sdk.Engine]:
    return [PhrasebookEngine()]


@sdk.hookimpl
def infermux_operations() -> list[sdk.OperationSpec]:
    return [LOOK_UP]


@sdk.hookimpl
def infermux_dialects() -> list[sdk.Dialect]:
    return [LINES]


@sdk.hookimpl
def infermux_tool_syntaxes() -> list[type[sdk.ToolSyntax]]:
    return [AtSigns]


@sdk.hookimpl
def infermux_formats() -> list[sdk.WeightsFormat]:
    return [PhrasebookFormat()]
