"""A QNN program on an attached phone, through the user's own `qnn_llama_runner`.

The runner loads the model for each reply, and writes the reply to a file once it is whole. The
prompt reaches it as a file of token ids, so no user's text is ever on a command line.
"""

import contextlib
import re
import secrets
import shlex
import struct
import tempfile
from pathlib import Path

from infermux.sdk import (
    Device,
    EngineFailed,
    InvalidModel,
    InvalidRequest,
    Job,
    JsonTokenizer,
    Sampling,
    SerialBackend,
    Weights,
    as_arguments,
    read_metadata,
    side_folder,
)
from infermux.sdk.unstable import ReplyWriter
from infermux_plugins.executorch.adb import Abandoned, Phone
from infermux_plugins.executorch.options import Options
from infermux_plugins.executorch.program import read_program

ROOT = "/data/local/tmp/infermux"
_PROMPT, _REPLY = "prompt.tokens", "reply.txt"
_LOAD_TIMEOUT_SECONDS, _TOKEN_TIMEOUT_SECONDS = 300, 1
# The runner's name for each architecture in a config.json.
_DECODER_VERSIONS = {
    "gemma": "gemma",
    "gemma2": "gemma2",
    "gemma3": "gemma3",
    "gemma4": "gemma4",
    "qwen2": "qwen2_5",
    "qwen3": "qwen3",
    "phi3": "phi_4_mini",
    "smollm3": "smollm3",
}


class PhoneBackend(SerialBackend[None]):
    def __init__(self, weights: Weights, options: Options, device: Device) -> None:
        super().__init__()
        runner, libraries = _find_runner(options)
        version = options.decoder_model_version or _decoder_version(weights)
        hybrid = "prefill_forward" in read_program(weights.path).methods
        self.tokenizer = JsonTokenizer(weights)
        self._phone = phone = Phone(device.id.partition(":")[2])
        self._runtime = phone.install([runner, *libraries], ROOT)
        model = phone.install([*weights.files, side_folder(weights) / "tokenizer.json"], ROOT)
        flags = {
            "--decoder_model_version": version,
            "--model_path": f"{model}/{weights.path.name}",
            "--tokenizer_path": f"{model}/tokenizer.json",
            "--tokenized_prompt": _PROMPT,
            "--output_path": _REPLY,
            "--eval_mode": int(options.eval_mode == "hybrid" if options.eval_mode else hybrid),
        }
        self._command = [f"{self._runtime}/{runner.name}", *as_arguments(flags)]
        self._command += ["--shared_buffer"] * options.shared_buffer
        phone.shell(shlex.join(["chmod", "755", self._command[0]]))

    def prepare(self, job: Job) -> None:
        job.ignored_settings = [
            name for name in Sampling.__struct_fields__ if name != "temperature"
        ]
        if job.schema is not None:
            raise InvalidRequest(
                "The model did not make the call that was required, and a phone cannot force one.",
                'Set `tool_choice` to "auto" and leave `strict` out, or use another variant.',
                param="tool_choice",
            )

    def serve(self, job: Job, prepared: None) -> None:
        folder = f"{ROOT}/reply-{secrets.token_hex(8)}"
        try:
            self._phone.shell(f"mkdir -m 700 {folder}")
            report = self._run(job, folder)
            written = self._phone.shell(f"cat {folder}/{_REPLY}")
        except Abandoned:
            return
        finally:
            # The runner may outlive adb. If the phone has gone, the probe will say so.
            with contextlib.suppress(EngineFailed):
                kill = f"grep -qs {_PROMPT} /proc/$pid/cmdline && kill -9 $pid"
                self._phone.shell(f"pid=$(cat {folder}/pid); {kill}; rm -rf {folder}")
        # The runner echoes the prompt, which is the name of the token file.
        self._deliver(job, written.decode(errors="replace").removeprefix(_PROMPT), report)

    def _run(self, job: Job, folder: str) -> str:
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, _PROMPT)
            file.write_bytes(struct.pack(f"<{len(job.tokens)}Q", *job.tokens))
            self._phone.push(file, f"{folder}/{_PROMPT}")
        length = len(job.tokens) + job.max_tokens
        flags = {"--seq_len": length, "--temperature": 0.0 if job.is_greedy else job.temperature}
        script = (
            f"cd {folder} && echo $$ > pid && "
            f"export LD_LIBRARY_PATH={self._runtime} ADSP_LIBRARY_PATH={self._runtime} && "
            f"exec {shlex.join([*self._command, *as_arguments(flags)])}"
        )
        seconds = _LOAD_TIMEOUT_SECONDS + _TOKEN_TIMEOUT_SECONDS * length
        return self._phone.shell(script, seconds, lambda: self.wanted(job)).decode(errors="replace")

    def _deliver(self, job: Job, text: str, report: str) -> None:
        ends = (self.tokenizer.piece(token) for token in self.tokenizer.vocabulary.ends)
        places = (text.find(end.decode(errors="replace")) for end in ends if end)
        end = min((at for at in places if at >= 0), default=None)
        # The runner's count leaves out the token that the prompt itself yields.
        counted = re.search(r'"generated_tokens":\s*(\d+)', report)
        count = int(counted[1]) + 1 if counted else len(self.tokenizer.encode(text))
        reply = ReplyWriter(job, self.tokenizer)
        reply.write_text(text[:end], count)
        reply.end(None if end is None else "stop")

    def close(self) -> None:
        """The files stay on the phone, for the next load."""


def _find_runner(options: Options) -> tuple[Path, list[Path]]:
    """Return the configured runner and its libraries. One that came with a model is never run."""
    remedy = (
        "Set `options.runner` to the full path of a qnn_llama_runner built for Android, and "
        "`options.libraries` to the folder of its QNN libraries."
    )
    if not options.runner:
        raise InvalidModel("A phone needs a runner, which infermux does not ship.", remedy)
    runner = Path(options.runner).expanduser()
    if not (runner.is_absolute() and runner.is_file()):
        raise InvalidModel(f"{runner} is not the full path of a file.", remedy)
    folder = Path(options.libraries).expanduser() if options.libraries else runner.parent
    if not (folder.is_absolute() and (libraries := sorted(folder.glob("*.so")))):
        raise InvalidModel(f"{folder} is not the full path of a folder of .so files.", remedy)
    return runner, libraries


def _decoder_version(weights: Weights) -> str:
    if version := _DECODER_VERSIONS.get(read_metadata(weights).architecture.removesuffix("_text")):
        return version
    named = re.search(r"gemma[-_]?([234])(?![0-9a-z])", weights.path.name.lower())
    if not named:
        cause = f"The runner must be told what kind of model {weights.path.name} is."
        raise InvalidModel(cause, 'Set `options.decoder_model_version`, as in "llama3".')
    return f"gemma{named[1]}"
