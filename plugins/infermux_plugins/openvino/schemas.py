"""Making sure that OpenVINO can follow a schema, before it is put in a batch.

OpenVINO compiles a schema with xgrammar inside a step, where a bad one fails every request in the
batch, and can corrupt the heap: OpenVINO then frees what the others' samplers are still using.
xgrammar also ignores some keywords without an error.
"""

import copy
import json
import math
import re
import tempfile
import threading
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

from infermux.sdk import (
    InvalidRequest,
    anchored,
    byte_alphabet,
    invalid_schema,
    json_grammar,
    quote,
    subschemas,
    violation,
)
from infermux_plugins.openvino.support import native_message

_CANARY_WIDTH = 32
# xgrammar unrolls each repeat while the whole batch waits. A higher upper bound is not compiled,
# and is checked only on the finished reply.
_MAX_REPEATS = 1024
# The most that a schema's compiled `maxLength` values add up to. Each character takes about 10 ms.
_MAX_TOTAL_LENGTH = 256
_REPEATS = re.compile(r"(\))?\{(\d+)(?:,(\d*))?\}")


class SchemaChecker:
    """Tries each schema on a canary model of a few kilobytes, where a failure harms no request."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._canary: Any = None
        self._passed: set[int] = set()

    def check(self, schema: dict[str, Any]) -> None:
        text = json.dumps(schema, ensure_ascii=False)
        if hash(text) in self._passed:
            return
        json_grammar(schema)
        for part in subschemas(schema):
            if keyword := _ignored_keyword(part):
                raise invalid_schema(f"the openvino engine ignores {keyword}")
        config = genai.GenerationConfig(max_new_tokens=1)
        config.structured_output_config = output_config(schema)
        with self._lock:
            self._canary = self._canary or _load_canary()
            try:
                self._canary.generate([openvino.Tensor(np.zeros((1, 1), np.int64))], [config])
            except RuntimeError as error:
                raise invalid_schema(native_message(error).strip("'\"")) from None
            if len(self._passed) > 4096:
                self._passed.clear()
            self._passed.add(hash(text))

    def close(self) -> None:
        self._canary = None


def output_config(schema: dict[str, Any]) -> Any:
    return genai.StructuredOutputConfig(json_schema=for_xgrammar(schema))


def for_xgrammar(schema: dict[str, Any]) -> str:
    """Return the schema as JSON, without the upper bounds that are too slow to compile."""
    schema, total = anchored(schema), 0
    limited = [p for p in subschemas(schema) if isinstance(p.get("maxLength"), int | float)]
    for part in sorted(limited, key=lambda part: part["maxLength"]):
        if (total := total + part["maxLength"]) > _MAX_TOTAL_LENGTH:
            del part["maxLength"]
    for part in subschemas(schema):
        if _is_huge(part.get("maxItems")):
            del part["maxItems"]
        # xgrammar requires a key only if `properties` lists it too.
        if isinstance(required := part.get("required"), list):
            extra = part.get("additionalProperties", True)
            for key in required:
                part.setdefault("properties", {}).setdefault(key, extra)
    return json.dumps(schema, ensure_ascii=False)


def without_ignored(schema: dict[str, Any]) -> dict[str, Any]:
    schema = copy.deepcopy(schema)
    for part in subschemas(schema):
        while keyword := _ignored_keyword(part):
            value = part.pop(keyword.split()[0])
            if keyword.startswith("allOf"):
                part["allOf"] = value[:1]
    return schema


def _is_huge(count: object) -> bool:
    return isinstance(count, int | float) and count > _MAX_REPEATS


def _ignored_keyword(schema: dict[str, Any]) -> str | None:
    if "multipleOf" in schema:
        return "multipleOf"
    for keyword in ("minLength", "minItems"):
        if _is_huge(schema.get(keyword)):
            return f"{keyword} above {_MAX_REPEATS}"
    counts = [
        (bool(group), float(high or low))
        for group, low, high in _REPEATS.findall(str(schema.get("pattern")))
    ]
    nested = math.prod(count for of_group, count in counts if of_group)
    if _is_huge(nested * max((count for of_group, count in counts if not of_group), default=1)):
        return f"pattern with over {_MAX_REPEATS} repeats"
    if isinstance(parts := schema.get("allOf"), list) and len(parts) > 1:
        return "allOf with several schemas"
    rules = [key for key in ("pattern", "minLength", "maxLength") if key in schema]
    if isinstance(schema.get("pattern"), str) and len(rules) > 1:
        return f"{rules[1]} beside a pattern"
    return None


def mismatch(schema: dict[str, Any], reply: bytes) -> InvalidRequest | None:
    """Return an error if a finished reply breaks its schema, as by a keyword that was ignored."""
    if (problem := violation(schema, reply.decode(errors="replace"))) is None:
        return None
    return InvalidRequest(
        f"The openvino engine could not hold its reply to the schema: {quote(problem)}.",
        "Simplify the schema, or use the llamacpp engine.",
        param="response_format",
    )


def _load_canary() -> Any:
    import gguf

    letters = byte_alphabet()
    tokens = [*letters, *("a" + letter for letter in letters[33:64]), "<|end|>"]
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "canary.gguf")
        writer = gguf.GGUFWriter(path, "llama")
        sizes = {"block_count": 1, "context_length": 64, "embedding_length": _CANARY_WIDTH}
        sizes |= {"attention.head_count": 1, "attention.head_count_kv": 1}
        for key, value in sizes.items():
            writer.add_uint32(f"llama.{key}", value)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list(tokens)
        writer.add_token_types([1] * (len(tokens) - 1) + [3])
        writer.add_token_merges([f"a {token[1]}" for token in tokens[256:-1]])
        writer.add_eos_token_id(len(tokens) - 1)
        writer.add_tensor("token_embd.weight", np.ones((len(tokens), _CANARY_WIDTH), np.float16))
        for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
            writer.add_tensor(f"{name}.weight", np.ones(_CANARY_WIDTH, np.float32))
        for name in matrices:
            writer.add_tensor(f"blk.0.{name}.weight", np.eye(_CANARY_WIDTH, dtype=np.float16))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        scheduler = genai.SchedulerConfig()
        scheduler.num_kv_blocks = 4
        properties = {"INFERENCE_NUM_THREADS": 1}
        return genai.ContinuousBatchingPipeline(path, scheduler, "CPU", properties)
