"""Engines that are OpenAI-style servers, which the gateway starts and stops."""

import asyncio
import contextlib
import math
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from msgspec import Struct

from infermux.core.builds import installation
from infermux.core.engine import Engine, Hosting
from infermux.core.errors import InfermuxError, InvalidModel, did_you_mean, quote
from infermux.core.events import Event, Started
from infermux.core.operations import (
    Detokenize,
    Embed,
    Embeddings,
    GenerateImage,
    Images,
    Rerank,
    Scores,
    Speak,
    Speech,
    Tokenize,
    Tokenized,
    Transcribe,
    Transcript,
)
from infermux.core.placement import Placement
from infermux.core.request import Request
from infermux.core.units import Duration
from infermux.core.variant import Variant
from infermux.prompting.prompt import Prompter
from infermux.runtime.process.supervisor import Process, Workspace, private_workspace, supervise
from infermux.runtime.threads import in_background
from infermux.runtime.tokens.json_tokenizer import JsonTokenizer
from infermux.runtime.upstream.model import LOOKUP_SECONDS, Upstream
from infermux.system import sockets
from infermux.system.processes import find_program
from infermux.weights.metadata import read_metadata

M = TypeVar("M", bound="ServerModel")
_PLACEHOLDER = re.compile(r"\{([a-z_]+)\}")
_PLACEHOLDERS = (
    *("name", "folder", "port", "socket", "key", "key_file", "env_file"),
    *("model", "source", "context", "slots", "threads", "pid"),
)


class ServerOptions(Struct, frozen=True, kw_only=True):
    """The options that every `ServerEngine` has. Subclass this to add more."""

    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    stop_command: tuple[str, ...] = ()
    listen: Literal["socket", "port"] | None = None
    start_timeout: Duration = Duration(600)
    stop_timeout: Duration = Duration(10)
    forward: tuple[str, ...] = ()


class Launch(Struct, frozen=True, kw_only=True):
    """How to start a server, and where it will answer."""

    # The arguments between the program and the variant's own `args`.
    args: Sequence[str] = ()
    env: dict[str, str] = {}
    # The name that requests ask the server for.
    model: str = "model"
    # Whether the server listens on the workspace's socket rather than its port.
    on_socket: bool = False
    # The prefix of the OpenAI routes.
    base_path: str = "/v1"
    # A path that answers 200 once the model is loaded. If empty, any accepted connection will do.
    ready_path: str = "/health"


class ServerModel(Upstream):
    """A model in a supervised server. A subclass may add quirks, as with `Upstream`."""

    # True to ask the server to tokenize, even where the model's own files are at hand.
    has_tokenizer = False

    def __init__(
        self,
        launch: Launch,
        workspace: Workspace,
        process: Process,
        variant: Variant,
        placement: Placement,
    ) -> None:
        self.origin = (
            "http://localhost" if launch.on_socket else f"http://127.0.0.1:{workspace.port}"
        )
        super().__init__(
            self.origin + launch.base_path,
            launch.model,
            api_key=workspace.key,
            timeout=math.inf,
            socket=workspace.socket if launch.on_socket else None,
        )
        self.context = placement.context
        self.variant, self.launch = variant, launch
        self.process, self.process_log = process, process.log
        self.workspace = workspace
        self._prompter: Prompter | None = None

    async def ready(self) -> bool:
        try:
            async with asyncio.timeout(LOOKUP_SECONDS):
                if self.launch.ready_path:
                    await self.call("GET", self.origin + self.launch.ready_path)
                else:
                    await self._connect()
        except (InfermuxError, OSError):
            return False
        return True

    async def _connect(self) -> None:
        if self.address and self.address.socket:
            _, writer = await sockets.connect(self.address.socket)
        else:
            _, writer = await asyncio.open_connection("127.0.0.1", self.workspace.port)
        writer.close()

    async def died(self) -> str:
        return await self.process.died(self.variant.hang_timeout)

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        self.variant.check_adapter(request)
        async with self.process.working(), contextlib.aclosing(super().generate(request)) as events:
            async for event in events:
                if not isinstance(event, Started):
                    self.process.progressed()
                yield event

    def heard(self) -> None:
        self.process.progressed()

    async def embed(self, task: Embed) -> Embeddings:
        return await self.process.answer(super().embed(task))

    async def rerank(self, task: Rerank) -> Scores:
        return await self.process.answer(super().rerank(task))

    async def transcribe(self, task: Transcribe) -> Transcript:
        return await self.process.answer(super().transcribe(task))

    async def speak_stream(self, task: Speak) -> AsyncGenerator[Speech, None]:
        async with (
            self.process.working(),
            contextlib.aclosing(super().speak_stream(task)) as pieces,
        ):
            async for piece in pieces:
                yield piece

    async def generate_image(self, task: GenerateImage) -> Images:
        return await self.process.answer(super().generate_image(task))

    async def texts_to_tokens(self, task: Tokenize) -> Tokenized:
        if prompter := await self._local_tokenizer():
            return await in_background(lambda: prompter.tokenize(task))
        return await super().texts_to_tokens(task)

    async def tokens_to_text(self, task: Detokenize) -> str:
        if prompter := await self._local_tokenizer():
            return await in_background(lambda: prompter.detokenize(task.tokens))
        return await super().tokens_to_text(task)

    async def _local_tokenizer(self) -> Prompter | None:
        """Load the tokenizer in the model's files, or return None if the server must be asked."""
        if not (self._prompter or self.has_tokenizer) and (weights := self.variant.weights):
            with contextlib.suppress(InvalidModel):
                self._prompter = await in_background(lambda: Prompter(JsonTokenizer(weights), None))
        return self._prompter


class ServerEngine(Engine):
    """An engine that starts a server. Define `programs`, `install`, `inspect` and `launch`."""

    hosting: Hosting = "server"
    options: type[Struct] = ServerOptions
    model_class: type[ServerModel] = ServerModel
    # The commands that start the server, best first, and a sentence on how to install one.
    programs: tuple[tuple[str, ...], ...] = ()
    install = ""

    def unavailable(self) -> str | None:
        if not self.programs or self._managed() or self._find(None):
            return None
        return f"`{self.programs[0][0]}` is not on PATH. {self.install}, or set `options.command`."

    def program(self, variant: Variant) -> list[str]:
        """Return the start of the variant's command line, with its placeholders not yet filled."""
        options: ServerOptions = variant.options
        for word in (*options.command, *options.args, *options.stop_command):
            if unknown := set(_PLACEHOLDER.findall(word)) - set(_PLACEHOLDERS):
                cause = f"{quote(word)} has an unknown placeholder."
                raise InvalidModel(cause, did_you_mean(min(unknown), _PLACEHOLDERS))
        path = variant.env.get("PATH", os.environ.get("PATH", os.defpath))
        if variant.python:
            path = f"{variant.python.parent}{os.pathsep}{path}"
        if not options.command:
            named = variant.python or "PATH" in variant.env
            if found := (not named and self._managed()) or self._find(path):
                return found
            where = f"beside {variant.python}" if variant.python else "on PATH"
            raise InvalidModel(f"`{self.programs[0][0]}` is not {where}.", f"{self.install}.")
        first, *rest = options.command
        if not (whole := find_program(first, path)):
            cause = f"{quote(first)} is not a program that can be run."
            raise InvalidModel(cause, "Correct `options.command`.")
        return [whole, *rest]

    def _managed(self) -> list[str] | None:
        """Find the program from `infermux engines install`, which is preferred to PATH's."""
        found = installation(self.name)
        return self._find(str(found.program(self.name).parent)) if found else None

    def _find(self, path: str | None) -> list[str] | None:
        for first, *rest in self.programs:
            if whole := find_program(first, path):
                return [whole, *rest]
        return None

    async def launch(self, variant: Variant, placement: Placement, workspace: Workspace) -> Launch:
        raise NotImplementedError

    def open(
        self, variant: Variant, placement: Placement
    ) -> contextlib.AbstractAsyncContextManager[ServerModel]:
        return self._run_server(self.model_class, variant, placement)

    @contextlib.asynccontextmanager
    async def _run_server(
        self, model_class: type[M], variant: Variant, placement: Placement
    ) -> AsyncIterator[M]:
        options: ServerOptions = variant.options
        program = self.program(variant)
        with private_workspace() as workspace:
            launch = await self.launch(variant, placement, workspace)
            values = _placeholder_values(variant, placement, workspace)
            own = dict(zip(variant.env, _fill(variant.env.values(), values), strict=True))
            env = launch.env | own
            workspace.write("key", workspace.key)
            workspace.write("env", "".join(f"{name}={value}\n" for name, value in env.items()))
            # A server in another Python environment finds its tools beside its own program.
            path = env.get("PATH", os.environ.get("PATH", os.defpath))
            async with (
                supervise(
                    f"The {self.name} server",
                    [*_fill(program, values), *launch.args, *_fill(options.args, values)],
                    workspace,
                    env=env | {"PATH": f"{Path(program[0]).parent}{os.pathsep}{path}"},
                    stop_command=_fill(options.stop_command, values),
                    stop_timeout=options.stop_timeout,
                ) as process,
                model_class(launch, workspace, process, variant, placement) as model,
            ):
                await process.until_ready(model.ready, options.start_timeout)
                if variant.weights and "generate" in variant.capabilities.operations:
                    metadata = await asyncio.to_thread(read_metadata, variant.weights)
                    model.chat_template = variant.chat_template or metadata.chat_template
                yield model


def _placeholder_values(
    variant: Variant, placement: Placement, workspace: Workspace
) -> dict[str, Any]:
    """The values come from the config and the scheduler, never from a request."""
    return {
        "name": workspace.name,
        "folder": workspace.folder,
        "port": workspace.port,
        "socket": workspace.socket,
        "key": workspace.key,
        "key_file": workspace.folder / "key",
        "env_file": workspace.folder / "env",
        "model": variant.model,
        "source": variant.weights.path if variant.weights else variant.source,
        "context": placement.context or 0,
        "slots": placement.slots,
        "threads": placement.threads,
    }


def _fill(words: Iterable[str], values: dict[str, Any]) -> list[str]:
    return [_PLACEHOLDER.sub(lambda m: str(values.get(m[1], m[0])), word) for word in words]


def as_arguments(flags: Mapping[str, object]) -> list[str]:
    """Flatten flags and their values into a command line, skipping any whose value is None."""
    return [str(word) for pair in flags.items() if pair[1] is not None for word in pair]
