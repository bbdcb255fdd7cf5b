"""Options for a test that compares two replies.

By default an engine rounds differently with the CPU, the size of a batch and what is cached. That
is enough to decide a near tie between two tokens, and small models have many.
"""

EXACT_LLAMACPP = {"kv_type": "f32", "flash_attention": False}
EXACT_OPENVINO = {"properties": {"KV_CACHE_PRECISION": "f32", "INFERENCE_PRECISION_HINT": "f32"}}
