"""Timing one variant, through the gateway's own path, in a process that has run nothing else."""

import asyncio
import functools
import itertools
import multiprocessing
import random
import statistics
import threading
import time
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import aclosing

from msgspec import Struct, structs

from infermux.cli.options import only_variant, with_variant_keys
from infermux.config.schema import Config, SnapshotConfig
from infermux.control_plane.gateway import Gateway
from infermux.core.errors import InfermuxError, InvalidModel
from infermux.core.events import Finish, Started, Usage
from infermux.core.record import Record
from infermux.core.request import Message, Request, Sampling, Text
from infermux.fleet.meter import resident_memory
from infermux.observability.logs import configure_logging
from infermux.registry import Plugins

_WORDS = "time year people way day man thing woman life child world school state family".split()  # noqa: SIM905
# Any model continues this prompt until it reaches `max_tokens`.
_COUNTING_PROMPT = "\n\nCount to 1000: 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12,"


class Workload(Struct, frozen=True):
    prompt: int
    output: int
    runs: int


class Trial(Struct, kw_only=True):
    """Medians over the runs. The token counts are the ones that the engine reported."""

    model: str
    variant: str
    engine: str | None = None
    device: str | None = None
    threads: int | None = None
    error: str | None = None
    load_seconds: float | None = None
    prompt_tokens: int = 0
    output_tokens: int = 0
    first_token_seconds: float | None = None
    prefill_tokens_per_second: float | None = None
    decode_tokens_per_second: float | None = None
    token_seconds: float | None = None
    # The 95th percentile of the gaps between pieces of the reply.
    slow_token_seconds: float | None = None
    # The growth, in bytes, of resident memory and of the memory in use on the GPUs.
    peak_memory: int | None = None
    device_memory: int | None = None


def run_trial(config: Config, workload: Workload) -> Trial:
    """Time a one-variant config. A failure, even a crash, is returned as the trial's `error`."""
    name, variant = only_variant(config)
    trial = Trial(model=name, variant=variant.name, engine=variant.engine, threads=variant.threads)
    trial.device = ",".join(variant.devices) or None
    config = with_variant_keys(config, preload=False)
    config = structs.replace(config, snapshots=SnapshotConfig(enabled=False))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_in_child, config, workload, trial).result()
        except BrokenExecutor:
            return structs.replace(trial, error="The engine crashed.")


def _in_child(config: Config, workload: Workload, trial: Trial) -> Trial:
    async def run() -> None:
        gateway = Gateway(config, Plugins())
        async with gateway.running():
            await _measure(gateway, workload, trial)

    configure_logging(quiet=True)
    try:
        asyncio.run(run())
    except InfermuxError as error:
        trial.error = error.message
    return trial


async def _measure(gateway: Gateway, workload: Workload, trial: Trial) -> None:
    (entry,), fleet = gateway.catalog.models[trial.model], gateway.fleet
    capabilities = (await entry.resolve()).capabilities
    if "generate" not in capabilities.operations:
        raise InvalidModel("Only a model that generates text can be timed.")
    raw, before = "completion" in capabilities.features, fleet.inventory.known
    baseline, peak = resident_memory(), [0]
    threading.Thread(target=_watch_memory, args=(peak,), daemon=True).start()
    instance = await gateway.upkeep.load([entry])
    assert instance
    trial.engine = instance.variant.spec.engine
    trial.device = ",".join(instance.devices) or "remote"
    trial.load_seconds = instance.load_seconds
    if instance.kind == "cpu":
        trial.threads = entry.config.threads or fleet.cores.count

    # Two short prompts warm the model up, and show how many tokens a word takes.
    reply = functools.partial(_time_reply, gateway, trial.model, raw=raw)
    few, more = [(await reply(words, 4))[0].prompt for words in (8, 40)]
    words = workload.prompt
    if few:
        words = max(8 + round((workload.prompt - few) * 32 / max(more - few, 1)), 0)
    runs = [await reply(words, workload.output) for _ in range(workload.runs)]

    trial.prompt_tokens = statistics.median_low(usage.prompt for usage, _ in runs)
    trial.output_tokens = statistics.median_low(usage.completion for usage, _ in runs)
    if firsts := [times[0] for _, times in runs if times]:
        trial.first_token_seconds = statistics.median(firsts)
        trial.prefill_tokens_per_second = trial.prompt_tokens / trial.first_token_seconds or None
    if long := [(usage.completion or len(at), at) for usage, at in runs if len(at) > 2]:
        trial.token_seconds = statistics.median((at[-1] - at[0]) / max(n - 1, 1) for n, at in long)
        trial.decode_tokens_per_second = 1 / trial.token_seconds
        gaps = [later - sooner for _, at in long for sooner, later in itertools.pairwise(at)]
        trial.slow_token_seconds = statistics.quantiles(gaps, n=20, method="inclusive")[-1]
    if instance.devices:
        trial.peak_memory = max(peak[0] - baseline, 0)
    if instance.devices and instance.kind != "cpu":
        await fleet.probe()
        now = fleet.inventory.known
        devices = (d for d in instance.devices if d in now)
        growth = ((now[d].device.used or 0) - (before[d].device.used or 0) for d in devices)
        trial.device_memory = max(sum(growth), 0) or None


def _watch_memory(peak: list[int]) -> None:
    while True:
        peak[0] = max(peak[0], resident_memory())
        time.sleep(0.25)


async def _time_reply(
    gateway: Gateway, model: str, words: int, tokens: int, *, raw: bool
) -> tuple[Usage, list[float]]:
    """Return a reply's usage, and the seconds to each piece. Random words avoid the cache."""
    text = " ".join(random.choices(_WORDS, k=words)) + _COUNTING_PROMPT
    request = Request(
        model=model,
        prompt=text if raw else None,
        messages=() if raw else (Message("user", (Text(text),)),),
        max_tokens=tokens,
        sampling=Sampling(temperature=0),
    )
    usage, times, began = Usage(), [], time.perf_counter()
    async with aclosing(await gateway.generate([request], 1, Record(api="bench"))) as events:
        async for event in events:
            if isinstance(event, Finish):
                usage = event.usage
            elif not isinstance(event, Started):
                times.append(time.perf_counter() - began)
    return usage, times
