"""Windows: its own tests, and `make test-windows`, which runs the suite under Wine."""
