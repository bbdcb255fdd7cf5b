"""What every request passes: its connection, access control, its body, and the exchange."""
