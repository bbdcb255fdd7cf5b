"""Which variants may serve a request, and why the others may not. No I/O."""
