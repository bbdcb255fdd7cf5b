"""Renders requests as prompts, parses a model's output, and compiles JSON schemas to grammars."""
