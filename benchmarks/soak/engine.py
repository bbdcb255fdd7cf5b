"""The plugin that the scripted run serves. Each token names its model, request and position."""

import asyncio
import contextlib
import io
from pathlib import Path
from typing import get_args

import msgspec
from PIL import Image

from infermux import sdk
from infermux.testing import ScriptedEngine


def tokens(model, tag, count):
    return [f"{model}/{tag}/{position} " for position in range(count)]


class Options(msgspec.Struct):
    # Loads fail while this file exists.
    fail_if: str = ""


class Echo(sdk.Model):
    """Its prompt is a tag, a number of tokens, the pause between them, and a fate."""

    def __init__(self, name):
        self._name = name
        self._dead = asyncio.Event()

    async def died(self):
        await self._dead.wait()
        return "a prompt told it to"

    async def generate(self, request):
        words = (request.prompt or request.messages[-1].parts[0].text).split()
        tag, count, pause, fate = words
        if fate == "refuse":
            raise sdk.InvalidRequest("The prompt asked to be refused.")
        yield sdk.Started()
        for position, token in enumerate(tokens(self._name, tag, int(count))):
            await asyncio.sleep(float(pause))
            if fate != "finish" and position == int(count) // 2:
                if fate == "die":
                    self._dead.set()
                raise sdk.EngineFailed("The prompt asked for a failure.")
            if self._dead.is_set():
                raise sdk.EngineFailed("The model has died.")
            yield sdk.TextDelta(token)
        yield sdk.Finish("stop", sdk.Usage(len(words), int(count)))

    async def embed(self, task):
        return sdk.Embeddings([[float(task.inputs[0]), 1.0]], 1)

    async def rerank(self, task):
        return sdk.Scores([int(task.query) / 2**24], 1)

    async def transcribe(self, task):
        return sdk.Transcript(task.prompt)

    translate = transcribe

    async def speak_stream(self, task):
        for digit in task.text:
            await asyncio.sleep(0)
            yield sdk.Speech(digit.encode())

    async def generate_image(self, task):
        Image.new("RGB", (8, 8), tuple(int(task.prompt).to_bytes(3))).save(
            file := io.BytesIO(), "PNG"
        )
        return sdk.Images([file.getvalue()])


class EchoEngine(ScriptedEngine):
    options = Options

    @contextlib.asynccontextmanager
    async def open(self, variant, placement):
        await asyncio.sleep(0.01)
        if (flag := variant.options.fail_if) and await asyncio.to_thread(Path(flag).exists):
            raise sdk.EngineFailed("The load was told to fail.")
        yield Echo(variant.model)


@sdk.hookimpl
def infermux_engines():
    able = sdk.Capabilities(
        context=4096,
        features=frozenset(get_args(sdk.Feature)),
        operations=frozenset(get_args(sdk.Operation)),
        modalities=frozenset({"text", "audio"}),
    )
    return [EchoEngine(name="echo", capabilities=able, device_kinds=("cuda", "cpu"))]
