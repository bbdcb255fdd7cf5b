"""Ways to host an engine: on a thread, in a supervised process, or behind a server elsewhere."""
