"""The `vllm` engine: safetensors models, on CUDA, ROCm, XPU or the CPU, on one machine or more."""

import asyncio
import json
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any, get_args

from infermux.sdk import (
    Build,
    Capabilities,
    Device,
    Engine,
    Feature,
    Launch,
    MemoryEstimate,
    Placement,
    Request,
    ServerEngine,
    ServerModel,
    Sleep,
    Variant,
    Workspace,
    as_arguments,
    hookimpl,
    operations_for,
    read_metadata,
)
from infermux.sdk.unstable import thinking_limit
from infermux_plugins.vllm.adapters import adapter_arguments, adapter_name, adapter_refusal
from infermux_plugins.vllm.builds import cuda_build
from infermux_plugins.vllm.environment import environment
from infermux_plugins.vllm.installation import built_for, refusal
from infermux_plugins.vllm.options import Options
from infermux_plugins.vllm.parsers import parsers_for
from infermux_plugins.vllm.resources import (
    ASLEEP_BYTES,
    HOST_BYTES,
    estimate,
    resources,
    weights_size,
)

_FORWARDED_FIELDS = (
    *("ignore_eos", "min_tokens", "stop_token_ids", "include_stop_str_in_output", "bad_words"),
    *("structured_outputs", "allowed_token_ids", "skip_special_tokens"),
)
_SLEEP_DEVICE_KINDS = ("cuda", "rocm", "intel-gpu")


class VllmModel(ServerModel):
    field_aliases = MappingProxyType({})
    takes_cache_salt = True

    def adapt(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        if body.get("top_p") == 0:
            body = body | {"top_p": 1, "temperature": 0}
        switches = body.get("chat_template_kwargs") or {}
        if switches.get("enable_thinking") is False:
            # Seed-OSS's parser reads `enable_thinking`, but its template reads `thinking_budget`.
            # vLLM gives a template only the variables that it reads, so others are unaffected.
            body = body | {"chat_template_kwargs": {"thinking_budget": 0} | switches}
        for message in body.get("messages", ()):
            if "reasoning_content" in message:
                message["reasoning"] = message["reasoning_content"]
        return body

    def thinking_fields(self, request: Request) -> dict[str, Any] | None:
        # vLLM refuses a budget unless it has a reasoning parser.
        has_parser = any(word.startswith("--reasoning-parser") for word in self.launch.args)
        if request.thinking_budget is None or not has_parser:
            return None
        limit = thinking_limit(request, request.max_tokens, "")
        return {} if limit is None else {"thinking_token_budget": limit}

    def model_for(self, request: Request) -> str:
        adapter = request.adapter
        return adapter_name(self.variant.adapters, adapter) if adapter else self.model

    async def sleep(self) -> None:
        await self.call("POST", f"{self.origin}/sleep?level=1")

    async def wake(self) -> None:
        await self.call("POST", f"{self.origin}/wake_up")


class VllmEngine(ServerEngine):
    name = "vllm"
    formats = ("safetensors",)
    options = Options
    model_class = VllmModel
    device_kinds = ("cuda", "rocm", "intel-gpu", "cpu")
    programs = (("vllm",),)
    not_on = MappingProxyType(
        {"windows": "vLLM has no Windows build. Run it under WSL2, and name its URL as `source`."}
    )
    install = "Run `infermux engines install vllm`"

    def builds(self, devices: Sequence[Device]) -> list[Build]:
        return [cuda_build(self.name, devices)]

    async def refuses(self, device: Device) -> str | None:
        program = self.program(Variant(model="", name="", options=Options()))
        return refusal(device.kind, await asyncio.to_thread(built_for, program))

    async def inspect(self, variant: Variant) -> Capabilities:
        assert variant.weights
        options: Options = variant.options
        built = await asyncio.to_thread(built_for, self.program(variant))
        metadata = await asyncio.to_thread(read_metadata, variant.weights)
        features: set[Feature] = set(get_args(Feature))
        if not (await asyncio.to_thread(parsers_for, variant, metadata)).tools:
            features.remove("tools")
        refusals = {kind: why for kind in self.device_kinds if (why := refusal(kind, built))}
        memory = estimate(variant, metadata)
        sleep = Sleep(
            kinds=_SLEEP_DEVICE_KINDS, per_device=ASLEEP_BYTES, host=weights_size(variant, metadata)
        )
        if options.ray:
            # Ray places the workers. What runs under the gateway is only the API server.
            memory = MemoryEstimate(fixed=HOST_BYTES)
            refusals = dict.fromkeys(
                _SLEEP_DEVICE_KINDS, "Ray chooses the cards. Remove `devices`."
            )
        return Capabilities(
            operations=operations_for(variant.task or metadata.operation),
            prompts=metadata.prompts,
            salts_cache=True,
            modalities=metadata.modalities,
            features=frozenset(features),
            context=metadata.context,
            memory=memory,
            spread="even",
            card_counts=tuple(n for n in range(1, 65) if (metadata.heads or 1) % n == 0),
            refusals=refusals,
            adapters={a: await asyncio.to_thread(adapter_refusal, a) for a in variant.adapters},
            sleep=sleep if options.sleeps else None,
            forward=frozenset((*_FORWARDED_FIELDS, *options.forward)),
        )

    async def launch(self, variant: Variant, placement: Placement, workspace: Workspace) -> Launch:
        assert variant.weights
        options: Options = variant.options
        metadata = await asyncio.to_thread(read_metadata, variant.weights)
        flags, env = await asyncio.to_thread(resources, variant, metadata, placement)
        on_socket = options.listen != "port"
        flags |= (
            {"--uds": workspace.socket}
            if on_socket
            else {"--host": "127.0.0.1", "--port": workspace.port}
        )
        flags |= {
            "--served-model-name": "model",
            "--max-model-len": min(placement.context or 2**31, metadata.context or 2**31),
            # With no list, vLLM would fetch media from anywhere. The gateway sends it only bytes.
            "--allowed-media-domains": "none.invalid",
        }
        switches = ["--enable-prompt-tokens-details", "--disable-uvicorn-access-log"]
        switches += await asyncio.to_thread(adapter_arguments, variant.adapters)
        task = variant.task or metadata.operation
        if task in ("embed", "rerank"):
            flags["--runner"] = "pooling"
        elif task == "generate":
            tools, reasoning = await asyncio.to_thread(parsers_for, variant, metadata)
            flags |= {"--tool-call-parser": tools, "--reasoning-parser": reasoning}
            switches += ["--enable-auto-tool-choice"] * bool(tools)
            if unwanted := metadata.modalities - (variant.modalities or metadata.modalities):
                flags["--limit-mm-per-prompt"] = json.dumps(dict.fromkeys(sorted(unwanted), 0))
        if variant.chat_template:
            flags["--chat-template"] = workspace.write("template.jinja", variant.chat_template)
        if options.sleeps and placement.devices[0].kind in _SLEEP_DEVICE_KINDS:
            switches.append("--enable-sleep-mode")
            env["VLLM_SERVER_DEV_MODE"] = "1"
        return Launch(
            args=["serve", str(variant.weights.path), *as_arguments(flags), *switches],
            env=environment(env, workspace.key),
            on_socket=on_socket,
        )


@hookimpl
def infermux_engines() -> list[Engine]:
    return [VllmEngine()]
