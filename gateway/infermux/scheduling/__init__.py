"""Decides which instance serves a request, and what is loaded and unloaded for it.

Except for `scheduler_loop`, this package is a state machine with no I/O and no clock.
"""
