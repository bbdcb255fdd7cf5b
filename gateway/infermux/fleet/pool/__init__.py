"""Borrowing other gateways' devices, and lending this one's. docs/machines.md has the rules."""
