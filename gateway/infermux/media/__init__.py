"""Fetches, checks and decodes images, audio, video and documents, and encodes speech."""
