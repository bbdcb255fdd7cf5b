"""The `Gateway` object that joins every part, with its background work and admin reports."""
