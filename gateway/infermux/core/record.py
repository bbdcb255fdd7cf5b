"""What happened to one request."""

import fnmatch
import random
import re
import time
from collections.abc import Callable
from typing import Literal

from msgspec import Struct, field

from infermux.core.errors import InfermuxError, InvalidRequest
from infermux.core.events import Usage
from infermux.core.request import Priority

Phase = Literal["media", "download", "conversion", "load", "queue", "prefill", "decode"]
LEFT_OUT_HEADER = "x-infermux-left-out"
_LONGEST_MESSAGE, _MOMENT, _MOST_LEFT_OUT = 4000, 0.01, 24
_QUOTED = re.compile(r"""(?<![\w`])(['"])(?:\\.|(?!\1).)*(?:\1|$)""", re.DOTALL)
_NAME = re.compile(r""".[\w.:/@\[\]-]{0,40}['"]""")
_DIAGNOSIS = re.compile(
    r"(CUDA |HIP )?out of memory|(failed|unable) to (allocate|parse|decode|load|initialize)"
    r"|(CUDA|ROCm|Vulkan|NCCL|compute) error|device ?lost|context size has been exceeded"
    r"|segmentation fault|GGML_ASSERT|loading model|overloaded|timed out|not supported",
    re.IGNORECASE,
)


def new_request_id() -> str:
    return f"{random.getrandbits(96):024x}"


class Caller(Struct, frozen=True):
    """Who sent a request: the name of their key, which is empty if they gave none."""

    name: str = ""
    models: tuple[str, ...] = ("*",)
    # A hash of the key. An unnamed key's name is its position, which another may come to have.
    identity: bytes = b""
    # What its requests get unless they ask, and the most that they may ask for.
    priority: Priority = "normal"
    ceiling: Priority = "normal"
    # Whose caches it uses, and whether any caller may have others.
    tenant: str = ""
    among_others: bool = False
    # An admin's key, or with no keys a program on this machine.
    is_admin: bool = False
    # True if the gateway has other keys, which must be left their share of every limit.
    has_rivals: bool = False
    # True for a key with no limits, and for one that may use no model, as Prometheus's is.
    reads_all_metrics: bool = True

    def told(self, error: InfermuxError, request_id: str = "") -> InfermuxError:
        """As much of an error as this caller may see."""
        return error if self.is_admin else error.for_guest(request_id)

    def may_use(self, model: str) -> bool:
        patterns = (pattern.casefold().replace("[", "[[]") for pattern in self.models)
        return any(fnmatch.fnmatchcase(model.casefold(), pattern) for pattern in patterns)


class Record(Struct, kw_only=True):
    """Filled in as the request goes. It holds nothing of the prompt."""

    api: str
    id: str = field(default_factory=new_request_id)
    caller: Caller = Caller()
    # The name that it gave, and the model that has that name.
    asked: str = ""
    model: str = ""
    # As OpenTelemetry's conventions call it.
    operation: str = ""
    cache_salt: str = ""
    salted_by_caller: bool = False
    # False if the client sent `store: false`, so that nothing readable of it may reach the disk.
    may_store: bool = True
    priority: Priority = "normal"
    # Whether the client gets the reply as it is written.
    streamed: bool = False
    # How long its model is to stay loaded afterwards, in place of its `idle_timeout`.
    keep_alive: float | None = None
    variant: str = ""
    engine: str = ""
    device: str = ""
    # "ok", "cancelled" or an error code.
    outcome: str = "ok"
    message: str = ""
    usage: Usage = Usage()
    choices: int = 1
    audio_seconds: float = 0
    # A hash of each part of its prompt, and why an earlier turn's was prefilled again, if it was.
    fingerprint: tuple[int, ...] = ()
    cache_miss: str | None = None
    # What its reply was made without, such as a kind of hosted tool. The client is told of each.
    left_out: list[str] = []
    # Headers to pass on to a server.
    relay: dict[str, str] = {}
    # Moments on the monotonic clock.
    arrived: float = field(default_factory=time.monotonic)
    leased: float | None = None
    first_token: float | None = None
    # How much of the wait for a lease was its model loading.
    load_seconds: float = 0
    # The pieces of text so far, which stand in for its tokens until it has ended.
    pieces: int = 0
    # The error code of each variant that was ruled out, or that failed.
    passed_over: dict[str, str] = {}
    # Whether it was served, by a variant that came after one of those.
    rerouted: bool = False
    # What it waited for, but for its turn, and from when to when.
    waits: list[tuple[Phase, float, float]] = []
    # Tells what it is waiting for, while it is.
    waiting_for: Callable[[], Phase] | None = None
    # Ends it, while that is possible.
    cancel: Callable[[], object] | None = None

    def failed(self, error: InfermuxError) -> None:
        self.outcome, self.message = error.code, self.redacted(error)

    def redacted(self, error: InfermuxError) -> str:
        """For logs. What an error quotes of a request, or of its engine, may be the prompt."""

        def kept(quoted: re.Match[str]) -> str:
            ours = self.leased is None or quoted[0] in error.remedy
            if ours and _NAME.fullmatch(quoted[0]):
                return quoted[0]
            return f"'... {known[0]} ...'" if (known := _DIAGNOSIS.search(quoted[0])) else "'...'"

        message = error.message[:_LONGEST_MESSAGE]
        may_quote = isinstance(error, InvalidRequest) or self.leased is not None
        return _QUOTED.sub(kept, message) if may_quote else message

    def waited(self, phase: Phase, began: float, ended: float) -> None:
        # Its choices wait side by side.
        start = max(began, self.waits[-1][2]) if self.waits else began
        if start < ended and self.leased is None:
            if self.waits and self.waits[-1][0] == phase and start < self.waits[-1][2] + _MOMENT:
                start = self.waits.pop()[1]
            self.waits.append((phase, start, ended))
            self.load_seconds = sum(b - a for name, a, b in self.waits if name == "load")

    @property
    def cache_is_contested(self) -> bool:
        """Whether another tenant's prompts may be in the cache of an engine that takes no salt."""
        return self.caller.among_others or self.salted_by_caller

    @property
    def phase(self) -> Phase:
        if self.first_token:
            return "decode"
        return self.waiting_for() if self.waiting_for else "prefill" if self.leased else "queue"

    def leave_out(self, kind: str) -> str:
        """Note something that the reply is made without. Returns the name that the client sees."""
        name = re.sub(r"\W", "?", kind[:40], flags=re.ASCII)
        listed = name if len(self.left_out) < _MOST_LEFT_OUT else "others"
        if name not in self.left_out and listed not in self.left_out:
            self.left_out.append(listed)
        return name

    def phases(self, now: float) -> dict[str, float | None]:
        """The seconds in all, and in each phase that it reached."""
        spent = dict.fromkeys(("media", "download", "conversion", "load"), 0.0)
        for phase, began, ended in self.waits:
            spent[phase] += ended - began
        found = {
            "seconds": now - self.arrived,
            "media_seconds": spent["media"],
            "download_seconds": spent["download"],
            "conversion_seconds": spent["conversion"],
            "queue_seconds": max((self.leased or now) - self.arrived - sum(spent.values()), 0),
            "load_seconds": self.load_seconds,
            "prefill_seconds": self.leased and (self.first_token or now) - self.leased,
            "decode_seconds": self.first_token and now - self.first_token,
        }
        return {name: value and round(value, 3) for name, value in found.items()}
