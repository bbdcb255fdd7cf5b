"""Safetensors to OpenVINO IR without torch: each architecture's graph is built here.

`python -m infermux.weights.convert.ir PRECISION FOLDER TARGET SHARD...` does it, in a process of
its own. PRECISION is `F32`, or `auto` for 8 bits where they do no harm.
"""
