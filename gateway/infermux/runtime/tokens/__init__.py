"""A whole `Model`, around an engine that only turns tokens into more tokens."""
