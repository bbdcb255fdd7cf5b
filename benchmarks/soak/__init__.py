"""A long run of mixed traffic and faults against a real gateway. Run it with `make soak`."""
