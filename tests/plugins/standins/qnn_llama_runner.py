"""A stand-in for ExecuTorch's qnn_llama_runner, with its flags, its limits and its output.

Its model has a token for each byte, and replies with whatever the test has left in state.json.
"""

import argparse
import json
import os
import struct
import sys
import time
from pathlib import Path

home = Path(sys.argv.pop(1))
flags = argparse.ArgumentParser(allow_abbrev=False)
flags.add_argument("--decoder_model_version", required=True, choices=["gemma4", "llama3", "qwen3"])
for name in ("model_path", "tokenizer_path", "tokenized_prompt"):
    flags.add_argument(f"--{name}", required=True)
flags.add_argument("--output_path", default="outputs.txt")
flags.add_argument("--seq_len", type=int, default=128)
flags.add_argument("--temperature", type=float, default=0)
flags.add_argument("--eval_mode", type=int, choices=[0, 1, 2], default=1)
flags.add_argument("--shared_buffer", action="store_true")
given = flags.parse_args()

for variable in ("LD_LIBRARY_PATH", "ADSP_LIBRARY_PATH"):
    assert Path(os.environ[variable], "libQnnHtp.so").is_file()
assert b"QnnBackend" in Path(given.model_path).read_bytes()
assert json.loads(Path(given.tokenizer_path).read_text())
tokens = [token for (token,) in struct.iter_unpack("<Q", Path(given.tokenized_prompt).read_bytes())]
assert 0 < len(tokens) < given.seq_len <= 2048, "sequence length exceeded"
with (home / "runs.jsonl").open("a") as runs:
    print(json.dumps(vars(given) | {"tokens": tokens, "pid": os.getpid()}), file=runs)

reply = json.loads((home / "state.json").read_text())["reply"]
if reply == "hang":
    time.sleep(600)
if reply == "crash":
    sys.exit("Failed to load the QNN context binary")
pieces = [*(bytes([byte]) for byte in reply.encode()), b"<|im_end|>"][: given.seq_len - len(tokens)]
Path(given.output_path).write_bytes(given.tokenized_prompt.encode() + b"".join(pieces))
counts = {"prompt_tokens": len(tokens), "generated_tokens": len(pieces) - 1}
print("PyTorchObserver", json.dumps(counts, separators=(",", ":")))
