"""Talking to OpenAI-style servers."""
