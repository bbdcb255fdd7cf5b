"""Weights formats: selecting a model's files, validating them, and reading their metadata."""
