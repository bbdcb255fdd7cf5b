"""Which instance serves a request, and what is loaded and unloaded to make that so.

All but `runner` is a state machine with no I/O and no clock.
"""
