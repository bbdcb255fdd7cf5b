"""Saved KV caches, which spare a prompt's prefill after a swap or a restart."""
