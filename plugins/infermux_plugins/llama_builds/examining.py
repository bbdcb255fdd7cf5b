"""The test that a build must pass before anything uses it. The build runs in child processes."""

import asyncio
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec import structs

from infermux.sdk import (
    Device,
    EngineFailed,
    InfermuxError,
    Upstream,
    as_arguments,
    our_masks,
    output_of,
)
from infermux.sdk.unstable import (
    BuildReport,
    Installation,
    for_our_python,
    private_workspace,
    supervise,
)
from infermux_plugins.llama_builds import tiny_model
from infermux_plugins.llama_builds.binding import (
    is_pinned_commit,
    library_file,
    library_stamp,
    package_in,
)
from infermux_plugins.llama_builds.cards import seen_kinds
from infermux_plugins.llama_builds.pins import INSTALL, LIBRARY_ENGINE, SERVER_ENGINE, TAG
from infermux_plugins.llama_builds.program import ProgramInspector

# A driver may first have to compile the kernels for its card.
_START_TIMEOUT_SECONDS = 300
_COMPARED_TOKENS = 20
_REMEDY = "Install another build."


def examine(found: Installation, devices: Sequence[Device]) -> BuildReport:
    """Test a build on the CPU and on each device that it lists, and report on it. Blocks."""
    server = found.program("llama-server")
    if not server.is_file():
        raise EngineFailed(f"{found.build.label} has no {server.name} for this system.", _REMEDY)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        expected = tiny_model.write_model(model := Path(folder, "tiny.gguf"))
        try:
            report = asyncio.run(_examine_server(str(server), model, expected, devices))
        except InfermuxError as error:
            cause = f"{found.build.label} does not work on this machine. {error.cause}"
            raise EngineFailed(cause, _REMEDY) from None
        report = structs.replace(report, source=found.build.origin, engines=(SERVER_ENGINE,))
        return _with_binding(found, report, model, expected)


async def _examine_server(
    server: str, model: Path, expected: tiny_model.Array, devices: Sequence[Device]
) -> BuildReport:
    programs, masks = ProgramInspector(), our_masks()
    listed = await programs.devices([server], masks)
    report = await programs.report([server], masks)
    if "CPU" not in report.backends:
        raise EngineFailed("None of its CPU backends loads, so it was built for another CPU.")
    for name in ("none", *listed):
        logprobs = await _server_logprobs(server, model, name)
        if not logprobs or not _agree(list(logprobs.values()), expected[list(logprobs)]):
            where = listed.get(name, "the CPU")
            raise EngineFailed(f"It gives wrong logits for a test model on {where}.")
    return structs.replace(report, card_kinds=seen_kinds(devices, listed))


def _agree(found: Sequence[float], expected: tiny_model.Array) -> bool:
    return bool(np.allclose(np.array(found, float), expected, rtol=0, atol=tiny_model.TOLERANCE))


async def _server_logprobs(server: str, model: Path, device: str) -> dict[int, float]:
    """Run the test prompt on `device`, and return the top tokens' log probabilities by id."""
    with private_workspace() as workspace:
        flags = {"--model": model, "--device": device, "--gpu-layers": 0 if device == "none" else 9}
        flags |= {"--host": "127.0.0.1", "--port": workspace.port, "--ctx-size": 256}
        flags |= {"--parallel": 1, "--threads": 1, "--fit": "off"}
        command = [server, *as_arguments(flags), "--offline"]
        url, env = f"http://127.0.0.1:{workspace.port}", {"LLAMA_API_KEY": workspace.key}
        async with (
            supervise("llama-server", command, workspace, env=our_masks() | env) as process,
            Upstream(url, api_key=workspace.key, timeout=_START_TIMEOUT_SECONDS) as client,
        ):

            async def is_ready() -> bool:
                try:
                    return bool(await client.call("GET", f"{url}/health"))
                except InfermuxError:
                    return False

            await process.until_ready(is_ready, _START_TIMEOUT_SECONDS)
            body = {"prompt": tiny_model.PROMPT, "n_predict": 1, "n_probs": _COMPARED_TOKENS}
            body["temperature"] = 0
            reply = await process.answer(client.call("POST", f"{url}/completion", body))
    try:
        likeliest = json.loads(reply)["completion_probabilities"][0]["top_logprobs"]
        return {token["id"]: token["logprob"] for token in likeliest}
    except (ValueError, LookupError, TypeError):
        return {}


def _with_binding(
    found: Installation, report: BuildReport, model: Path, expected: tiny_model.Array
) -> BuildReport:
    """Add to the report whether the build can serve the `llamacpp` engine too."""
    libraries = found.program("llama-server").parent
    server_only = "It serves only as llama-server"
    if found.build.conda:
        return structs.replace(report, notes=(f"{server_only}: llamacpp needs {TAG}.",))
    if not library_file(libraries, "llama"):
        return structs.replace(report, notes=(f"{server_only}: it has no shared libllama.",))
    if not package_in(found).is_dir():
        note = f"{server_only}, since it lacks llamacpp's binding. Run {INSTALL} to fetch that."
        return structs.replace(report, notes=(note,), is_incomplete=True)
    if not (reason := _binding_mismatch(package_in(found), libraries, model, expected)):
        engines = SERVER_ENGINE, LIBRARY_ENGINE
        return structs.replace(report, engines=engines, stamp=library_stamp(libraries))
    mismatch = f"llamacpp's binding is for {TAG}, and does not match its library ({reason})"
    claims_to_match = found.build.version == TAG or is_pinned_commit(report.commit)
    # In their own folder, the user may have changed the pinned commit's code on purpose.
    if claims_to_match and not found.build.own_folder:
        cause = f"{found.build.label} is damaged, or is not what it claims to be: {mismatch}."
        raise EngineFailed(cause, _REMEDY)
    return structs.replace(report, notes=(f"{server_only}: {mismatch}.",))


def _binding_mismatch(
    package: Path, libraries: Path, model: Path, expected: tiny_model.Array
) -> str | None:
    """Run binding_check.py, and return why the binding does not work with these libraries."""
    program = sys.executable, "-P", "-m", f"{__package__}.binding_check"
    try:
        output = output_of([*program, *map(str, (package, libraries, model))], for_our_python())
    except EngineFailed as error:
        return error.cause.rstrip(".")
    result = json.loads(output.splitlines()[-1])
    if "problem" in result:
        return str(result["problem"]).rstrip(".") or "it failed"
    logprobs = tiny_model.log_softmax(np.array(result["logits"])).tolist()
    is_right = len(logprobs) == len(expected) and _agree(logprobs, expected)
    return None if is_right else "it gives wrong logits"
