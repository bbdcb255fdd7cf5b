"""Safetensors to OpenVINO IR without torch: each architecture's graph is built here.

Run this package with `python -m` and the arguments `PRECISION FOLDER TARGET SHARD...`.
PRECISION is `F32`, or `auto` for 8 bits where they do no harm.
"""
