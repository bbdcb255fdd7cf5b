"""What is done to the gateway while it serves. Each fault returns whether it took place."""

import asyncio
import contextlib
import signal

import psutil

from benchmarks.soak.scenarios import SUPERVISED
from benchmarks.soak.wire import Connection

_DESCRIPTORS = 256


async def kill_engine(subject, random):
    """Only the gateway's own descendants are ever signalled."""
    return await _kill_one(subject, random, _supervised(subject))


async def kill_supervisor(subject, random):
    return await _kill_one(subject, random, _reapers(subject))


def _reapers(subject):
    found = []
    for process in subject.children():
        with contextlib.suppress(psutil.Error):
            if any(word.endswith("reaper.py") for word in process.cmdline()):
                found.append(process)
    return found


def _supervised(subject):
    found = []
    for reaper in _reapers(subject):
        with contextlib.suppress(psutil.Error):
            found += reaper.children()
    return found


async def _kill_one(subject, random, processes):
    try:
        random.choice(processes).kill()
    except (IndexError, psutil.Error):
        return False
    # Requests restart it first. The load ends a back-off that would soon outlast the run, and
    # waiting for it keeps a slow machine from killing every engine before it has started.
    await asyncio.sleep(subject.scenario.fault_seconds)
    for model in SUPERVISED:
        await subject.post("/admin/load", model=model)
    return True


async def fail_loads(subject, random):
    """A real engine has no switch for this, so that run has a variant that can never load."""
    if flag := subject.scenario.load_flag:
        flag.touch()
    await subject.post("/admin/unload", model="backed", variant="first")
    answer = await subject.post("/admin/load", model="backed", variant="first")
    if flag:
        await asyncio.sleep(subject.scenario.fault_seconds)
        flag.unlink()
    return answer.is_error


async def unload(subject, random):
    loaded = (await subject.get("/admin/ps"))["instances"]
    if not loaded:
        return False
    return (await subject.post("/admin/unload", model=random.choice(loaded)["model"])).is_success


async def edit_config(subject, random):
    subject.write_config()
    if random.random() < 0.5:
        subject.popen.send_signal(signal.SIGHUP)
    else:
        (await subject.post("/admin/reload")).raise_for_status()
    return True


async def break_config(subject, random):
    subject.write_config(no_such_table={})
    return (await subject.post("/admin/reload")).is_error


async def flood(subject, random):
    """More connections than the gateway has descriptors for, once its limit has been lowered."""
    process, opened = subject.process, []
    limits = process.rlimit(psutil.RLIMIT_NOFILE)
    subject.floods += 1
    process.rlimit(psutil.RLIMIT_NOFILE, (_DESCRIPTORS, limits[1]))
    try:
        opened += (Connection(subject.port) for _ in range(2 * _DESCRIPTORS))
        await asyncio.gather(*(one.is_accepted() for one in opened))
        await asyncio.sleep(subject.scenario.fault_seconds / 2)
        # Each may have been answered, and then closed to make room for a later one.
        accepted = await asyncio.gather(*(one.is_accepted() for one in opened))
    finally:
        for connection in opened:
            connection.close()
        process.rlimit(psutil.RLIMIT_NOFILE, limits)
        subject.floods += 1
    return not all(accepted)


FAULTS = (kill_engine, kill_supervisor, fail_loads, unload, edit_config, break_config, flood)


async def inflict(subject, tally, random, finished):
    while True:
        for fault in random.sample(FAULTS, len(FAULTS)):
            await asyncio.sleep(subject.scenario.fault_seconds * random.uniform(0.5, 1.5))
            if finished():
                return
            tally.faults[fault.__name__] += await fault(subject, random)
