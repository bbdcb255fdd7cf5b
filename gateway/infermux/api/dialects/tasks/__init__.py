"""The operations that have one answer, each with its route."""
