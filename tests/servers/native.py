"""A plugin whose engine crashes or hangs the way that a native library does."""

import contextlib
import faulthandler
import os
import time
from pathlib import Path

import msgspec

from infermux import sdk
from infermux.system.processes import limit_self
from infermux.testing import ScriptedEngine


def segfault():
    limit_self(memory=2**40, cpu_seconds=600)
    faulthandler._sigsegv()


def script(request):
    order = request.messages[-1].parts[0].text if request.messages else ""
    if order == "hang":
        time.sleep(600)
    yield f"{os.getpid()} "
    if order == "crash":
        yield 0.01
        segfault()
    if order == "env":
        yield os.environ.get("GREETING", "unset") + os.environ.get("SECRET", "")
        return
    for number in range(10**6 if order == "endless" else 40):
        yield 0.001
        yield f"word{number} "


class Options(msgspec.Struct):
    crash_if: str = ""


class Native(ScriptedEngine):
    options = Options

    async def count_tokens(self, variant, request):
        return os.getpid()

    @contextlib.asynccontextmanager
    async def open(self, variant, placement):
        if variant.options.crash_if and Path(variant.options.crash_if).exists():  # noqa: ASYNC240
            segfault()
        async with super().open(variant, placement) as model:
            yield model


@sdk.hookimpl
def infermux_engines():
    return [Native(script, name="native")]
