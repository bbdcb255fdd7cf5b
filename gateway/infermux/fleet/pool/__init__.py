"""Borrowing other gateways' devices, and lending this one's."""
