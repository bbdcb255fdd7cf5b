"""The client for OpenAI-style servers."""
