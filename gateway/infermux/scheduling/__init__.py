"""Which instance serves a request, and what is loaded and unloaded to make that so.

All but `scheduler_loop` is a state machine with no I/O and no clock.
"""
