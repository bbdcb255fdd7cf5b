"""Ollama's routes that list and change models."""
