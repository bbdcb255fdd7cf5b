"""Ways to host an engine: on a thread of its own, or behind an OpenAI-style server."""
