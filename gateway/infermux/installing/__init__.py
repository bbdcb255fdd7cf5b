"""Putting prebuilt engines in infermux's own folder. Only a command does this."""
