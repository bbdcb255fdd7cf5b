"""Engines and device probes that ship with infermux. They use only `infermux.sdk`."""
