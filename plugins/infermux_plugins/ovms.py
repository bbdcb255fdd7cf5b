"""The `ovms` engine: OpenVINO Model Server, 2026.2 or later."""

import asyncio
import contextlib
import json
import math
import os
import re
from collections.abc import AsyncGenerator
from pathlib import Path
from types import MappingProxyType
from typing import Any

from msgspec import field, structs

from infermux.sdk import (
    OS,
    Capabilities,
    ContextLengthExceeded,
    Engine,
    EngineFailed,
    Event,
    Feature,
    Finish,
    InfermuxError,
    InvalidModel,
    InvalidRequest,
    JsonTokenizer,
    Launch,
    MemoryEstimate,
    Metadata,
    Placement,
    PromptCounter,
    Request,
    ServerEngine,
    ServerModel,
    ServerOptions,
    StopScanner,
    TextDelta,
    Variant,
    Workspace,
    as_arguments,
    cache_dir,
    error_message,
    hookimpl,
    json_grammar,
    operations_for,
    our_masks,
    output_of,
    quote,
    read_metadata,
)
from infermux_plugins.openvino.memory import estimate, estimate_for_task
from infermux_plugins.openvino.options import Options as LibraryOptions
from infermux_plugins.openvino.support import device_name

_GIB = 2**30
_MAX_STOP_STRINGS = 4
_TOKENIZER = "openvino_tokenizer.xml"
# Memory is reserved for the recurrent state of this many sequences.
_RESERVED_SEQUENCES = 4
_TASKS = {
    "generate": "text_generation",
    "embed": "embeddings",
    "rerank": "rerank",
    "transcribe": "speech2text",
    "generate_image": "image_generation",
}
_VERSION = re.compile(r"OpenVINO Model Server (\d+)\.(\d+)")
# From this release on, OVMS detects its parsers from the template. A flag would override that.
_DETECTS_PARSERS_SINCE = (2026, 3)
# For earlier releases: (template markers, tool parser, reasoning parser). The first match wins.
_PARSERS = (
    (("<|channel|>",), "gptoss", "gptoss"),
    (("<|tool_call>",), "gemma4", "gemma4"),
    (("<function=", "<parameter="), "qwen3coder", None),
    (("<|tool_call_start|>",), "lfm2", None),
    (("keep_past_thinking",), "lfm2", None),
    (("functools",), "phi4", None),
    (("[TOOL_CALLS]", "[ARGS]"), "devstral", None),
    (("[TOOL_CALLS]",), "mistral", None),
    (("<|start_header_id|>", "ipython"), "llama3", None),
    (("<tool_call>",), "hermes3", None),
)
# Fields that other servers take and OVMS does not. A reply is still valid without them.
_UNKNOWN_FIELDS = ("parallel_tool_calls", "top_n")


class Options(ServerOptions, frozen=True, kw_only=True):
    target_device: str | None = None
    properties: dict[str, str | int | float | bool] = field(default_factory=dict)
    tool_parser: str | None = None
    reasoning_parser: str | None = None


class OvmsModel(ServerModel):
    field_aliases = MappingProxyType({})
    _counter = PromptCounter(JsonTokenizer)

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        if len(request.stop) > _MAX_STOP_STRINGS:
            cause = f"OVMS takes at most {_MAX_STOP_STRINGS} stop strings."
            raise InvalidRequest(cause, "Send fewer.", param="stop")
        if isinstance(request.prompt, tuple):
            raise InvalidRequest("OVMS takes no token ids.", "Send text.", param="prompt")
        if request.prefill:
            raise InvalidRequest("OVMS cannot continue a reply.", "End with the user's message.")
        if request.response_format:
            # OVMS would ignore a schema that it cannot compile.
            await asyncio.to_thread(json_grammar, request.response_format.schema)
        request = await self._fit_to_context(request)
        # OVMS always streams the stop string too.
        stops = StopScanner(request.stop)
        async with contextlib.aclosing(super().generate(request)) as events:
            async for event in events:
                if isinstance(event, TextDelta):
                    if text := stops.feed(event.text):
                        yield TextDelta(text)
                    continue
                if text := stops.finish():
                    yield TextDelta(text)
                if isinstance(event, Finish) and stops.found:
                    event = Finish("stop", event.usage, stops.found)
                yield event

    async def _fit_to_context(self, request: Request) -> Request:
        """Enforce the context that the cache was sized for. OVMS knows only the model's own."""
        if not self.context or request.modalities() != {"text"}:
            return request
        tokens = await self._counter.count(self.variant, request)
        if (room := self.context - tokens) < 1:
            raise ContextLengthExceeded.of(tokens, self.context)
        return structs.replace(request, max_tokens=min(request.max_tokens or room, room))

    def adapt(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        body = {k: v for k, v in body.items() if v is not None and k not in _UNKNOWN_FIELDS}
        if path == "/embeddings" and not all(isinstance(item, str) for item in body["input"]):
            raise InvalidRequest("OVMS takes no token ids.", "Send text.", param="input")
        if path == "/images/generations":
            return {("rng_seed" if k == "seed" else k): v for k, v in body.items()}
        if path in ("/audio/transcriptions", "/audio/translations"):
            return {k: v for k, v in body.items() if k not in ("prompt", "response_format")}
        if body.get("top_p") == 0 or body.get("min_p") == 1:
            body |= {"temperature": 0, "top_p": 1, "min_p": 0}
        if body.get("temperature", 0) > 2:
            cause = "OVMS takes a temperature of at most 2."
            raise InvalidRequest(cause, "Lower it.", param="temperature")
        if body.get("top_k") == 0:
            body["top_k"] = -1
        if "seed" in body:
            body["seed"] %= 2**32
        return body

    def error(self, status: int, body: bytes) -> InfermuxError:
        # OVMS answers 400 for any failure in its MediaPipe graph, whatever the cause.
        message = error_message(body)
        if "Mediapipe" in message and ("CL_" in message or "INVALID_ARGUMENT" not in message):
            return EngineFailed(f"OVMS failed: {quote(message[-500:], 500)}.", "Retry.")
        return super().error(400 if "INVALID_ARGUMENT" in message else status, body)


class OvmsEngine(ServerEngine):
    name = "ovms"
    formats = ("openvino", "diffusion")
    options = Options
    model_class = OvmsModel
    device_kinds = ("intel-gpu", "cpu", "npu")
    programs = (("ovms",),)
    install = "Unpack a release of OpenVINO Model Server and put its bin folder on PATH"

    async def inspect(self, variant: Variant) -> Capabilities:
        assert variant.weights
        options: Options = variant.options
        self.program(variant)
        if variant.chat_template:
            raise InvalidModel("OVMS takes only the model's template.", "Remove `chat_template`.")
        if options.listen == "socket":
            raise InvalidModel("OVMS cannot listen on a socket.", "Remove `options.listen`.")
        metadata = await asyncio.to_thread(read_metadata, variant.weights)
        if (task := variant.task or metadata.operation) not in _TASKS:
            raise InvalidModel(f"OVMS cannot {task}.", "Correct `task`, or use another engine.")
        if task in ("embed", "rerank") and not (variant.weights.path / _TOKENIZER).is_file():
            cause = f"OVMS needs {_TOKENIZER}, and {variant.weights.path} has none."
            raise InvalidModel(cause, "Export the model with `infermux convert --to openvino`.")
        memory = _estimate(variant, metadata)
        features: set[Feature] = {"completion", "response_format"}
        if options.tool_parser or "tool" in (metadata.chat_template or ""):
            features.add("tools")
        return Capabilities(
            operations=operations_for(task),
            prompts=metadata.prompts,
            # OVMS would ignore audio in a chat.
            modalities=metadata.modalities - ({"audio"} if task == "generate" else set()),
            features=frozenset(features),
            context=metadata.context,
            # OVMS sizes its KV cache in whole gigabytes.
            memory=structs.replace(
                memory, fixed=memory.fixed + _GIB * (task == "generate"), measurable=False
            ),
            forward=frozenset({"ignore_eos", *options.forward}),
        )

    async def launch(self, variant: Variant, placement: Placement, workspace: Workspace) -> Launch:
        assert variant.weights
        assert placement.context
        options: Options = variant.options
        metadata = await asyncio.to_thread(read_metadata, variant.weights)
        task, device = variant.task or metadata.operation, placement.devices[0]
        program = self.program(variant)
        # With the gateway's own masks, OVMS names the devices as the probe did.
        env = our_masks() | release_environment(program[0])
        flags: dict[str, Any] = {
            "--model_path": variant.weights.path,
            "--model_name": "model",
            "--task": _TASKS[task],
            "--target_device": options.target_device or device_name(device),
            "--rest_port": workspace.port,
            "--rest_bind_address": "127.0.0.1",
            "--grpc_bind_address": "127.0.0.1",
            "--cache_dir": cache_dir("ovms"),
            "--plugin_config": json.dumps(options.properties) if options.properties else None,
        }
        if task == "embed":
            flags["--pooling"] = metadata.pooling.upper()
        elif task == "generate":
            # A variant's own command may start a container, so don't run it for its version.
            detects = not options.command and await asyncio.to_thread(
                _detects_parsers, program, env | variant.env
            )
            tools, reasoning = (None, None) if detects else _parsers(metadata.chat_template or "")
            flags["--tool_parser"] = options.tool_parser or tools
            flags["--reasoning_parser"] = options.reasoning_parser or reasoning
            if device.kind == "npu":
                flags["--max_prompt_len"] = placement.context
            else:
                size = _estimate(variant, metadata).per_token * placement.context
                flags["--cache_size"] = max(math.ceil(size / _GIB), 1)
                flags["--max_num_seqs"] = placement.slots
        return Launch(
            args=as_arguments(flags),
            env=env | {"API_KEY": workspace.key},
            base_path="/v3",
            ready_path="/v2/models/model/ready",
        )


def _estimate(variant: Variant, metadata: Metadata) -> MemoryEstimate:
    """Estimate as for the OpenVINO library, except that OVMS always memory-maps the weights."""
    assert variant.weights
    library = LibraryOptions(properties={"ENABLE_MMAP": True} | variant.options.properties)
    if metadata.operation == "generate_image":
        return estimate_for_task(variant.weights, metadata, library)
    memory = estimate(variant.weights, metadata, library)
    return structs.replace(
        memory, fixed=memory.fixed + memory.per_slot * _RESERVED_SEQUENCES, per_slot=0
    )


def _detects_parsers(program: list[str], env: dict[str, str]) -> bool:
    """Whether this OVMS detects its own parsers. False if its version is unknown. Blocks."""
    try:
        found = _VERSION.search(output_of([*program, "--version"], env))
    except EngineFailed:
        return False
    return found is not None and (int(found[1]), int(found[2])) >= _DETECTS_PARSERS_SINCE


def _parsers(template: str) -> tuple[str | None, str | None]:
    found = (row[1:] for row in _PARSERS if all(marker in template for marker in row[0]))
    tools, reasoning = next(found, (None, None))
    return tools, reasoning or ("qwen3" if "<think>" in template else None)


def release_environment(program: str, system: str = OS) -> dict[str, str]:
    """Return the variables by which an unpacked release finds its libraries and its Python."""
    beside = Path(program).resolve().parent
    if system == "windows":
        # As its setupvars.bat does. `ServerEngine` puts the program's own folder on PATH.
        if not (home := beside / "python").is_dir():
            return {}
        folders = str(home), str(home / "Scripts"), os.environ.get("PATH", os.defpath)
        return {"PYTHONHOME": str(home), "PATH": os.pathsep.join(folders)}
    folder, found = beside.parent / "lib", {}
    unpacked = any(folder.glob("libopenvino.so*"))
    for name, own in (("LD_LIBRARY_PATH", folder), ("PYTHONPATH", folder / "python")):
        paths = [str(own)] * (unpacked and own.is_dir()) + [os.environ.get(name, "")]
        if any(paths):
            found[name] = os.pathsep.join(filter(None, paths))
    return found


@hookimpl
def infermux_engines() -> list[Engine]:
    return [OvmsEngine()]
