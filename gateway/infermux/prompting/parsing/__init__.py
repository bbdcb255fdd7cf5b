"""Parses a model's streamed output into text, reasoning and tool calls."""

from infermux.prompting.parsing.parser import OutputParser

__all__ = ["OutputParser"]
