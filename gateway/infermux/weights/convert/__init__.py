"""Converting weights to another format."""
