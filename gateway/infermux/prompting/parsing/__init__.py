"""From a model's raw output to text, reasoning and tool calls, as it is written."""

from infermux.prompting.parsing.parser import OutputParser

__all__ = ["OutputParser"]
