"""One request's way to an engine: its media, the search for a variant, and dispatch."""
