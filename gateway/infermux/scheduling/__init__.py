"""Loading variants and lending them to requests."""
