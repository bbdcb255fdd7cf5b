"""What happened to one request."""

import contextlib
import fnmatch
import random
import re
import time
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from msgspec import Struct, field

from infermux.core.errors import InfermuxError, InvalidRequest
from infermux.core.events import LoopOutcome, Usage
from infermux.core.prices import Price
from infermux.core.request import Priority

Phase = Literal["media", "download", "conversion", "load", "queue", "prefill", "decode"]
LEFT_OUT_HEADER = "x-infermux-left-out"
_MAX_MESSAGE_CHARACTERS = 4000
_MAX_NAME_CHARACTERS = 200
_MAX_LEFT_OUT = 24
# Two waits of one phase with a shorter gap between them are merged.
_MERGE_GAP_SECONDS = 0.01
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
    # The default priority of the caller's requests, and the highest that they may ask for.
    priority: Priority = "normal"
    ceiling: Priority = "normal"
    # Whose prompt caches the caller uses, and whether the gateway has other tenants.
    tenant: str = ""
    among_others: bool = False
    # An admin's key, or with no keys a program on this machine.
    is_admin: bool = False
    # True if the gateway has other keys, which must be left their share of every limit.
    has_rivals: bool = False
    # True for a key with no limits, and for one that may use no model, as Prometheus's is.
    reads_all_metrics: bool = True
    # What the key's usage is stored under, and the limits on that usage.
    account: str = ""
    tokens_per_day: int | None = None
    spend_per_month: float | None = None
    # True for another gateway whose key has `lend_devices`.
    may_borrow: bool = False

    def told(self, error: InfermuxError, request_id: str = "") -> InfermuxError:
        """Return as much of an error as this caller may see."""
        return error if self.is_admin else error.for_guest(request_id)

    def may_use(self, model: str) -> bool:
        patterns = (pattern.casefold().replace("[", "[[]") for pattern in self.models)
        return any(fnmatch.fnmatchcase(model.casefold(), pattern) for pattern in patterns)


class Wait(NamedTuple):
    phase: Phase
    began: float
    ended: float


class Record(Struct, kw_only=True):
    """What is known of a request so far. It holds nothing of the prompt.

    Other modules read its fields, and report events through its methods. Times are on the
    monotonic clock.
    """

    api: str
    id: str = field(default_factory=new_request_id)
    caller: Caller = Caller()
    # The name that the client sent, and the model or preset that has that name.
    asked: str = ""
    model: str = ""
    # The operation's name in OpenTelemetry's conventions.
    operation: str = ""
    cache_salt: str = ""
    salted_by_caller: bool = False
    # False if the client sent `store: false`, so that nothing readable may reach the disk.
    may_store: bool = True
    priority: Priority = "normal"
    streamed: bool = False
    # Seconds that the model stays loaded afterwards, in place of `idle_timeout`. A dialect sets it.
    keep_alive: float | None = None
    variant: str = ""
    engine: str = ""
    device: str = ""
    # "ok", "cancelled" or an error code.
    outcome: str = "ok"
    message: str = ""
    usage: Usage = Usage()
    # What the client is not told of: a searching reply's earlier prompts.
    unreported_usage: Usage = Usage()
    # What engines reported, which counts if the request ends before the client is told of it.
    engines_usage: Usage = Usage()
    # What no engine reported, as for a cancelled reply.
    estimated_usage: Usage = Usage()
    # The serving variant's price, and what the request has cost so far on any variant.
    price: Price = Price()
    cost: float = 0
    loop: LoopOutcome | None = None
    choices: int = 1
    audio_seconds: float = 0
    # A hash of each part of the prompt, for explaining cache misses.
    fingerprint: tuple[int, ...] = ()
    # What the reply was made without, such as a kind of hosted tool. The client is told of each.
    left_out: list[str] = []
    # Headers to pass on to a server.
    relay: dict[str, str] = {}
    arrived: float = field(default_factory=time.monotonic)
    leased: float | None = None
    first_token: float | None = None
    # The reply's deltas so far, which stand in for its token count until it has ended.
    pieces: int = 0
    # The error code of each variant that was ruled out, or that failed.
    passed_over: dict[str, str] = {}
    # Whether the serving variant comes after one in `passed_over`.
    rerouted: bool = False
    # Time spent waiting for media, downloads, conversions and loads; not time in the queue.
    waits: list[Wait] = []
    # The wait in progress, and the ids of the variants that it is for.
    waiting_for: Phase | None = None
    awaited_variants: tuple[int, ...] = ()

    def received(self, priority: Priority, relay: dict[str, str], *, may_store: bool) -> None:
        self.priority, self.relay, self.may_store = priority, relay, may_store

    def prioritised(self, priority: Priority) -> None:
        self.priority = priority

    def decoded(self, *, streamed: bool, may_store: bool) -> None:
        self.streamed, self.may_store = streamed, self.may_store and may_store

    def asked_for(self, name: str, operation: str = "") -> None:
        self.asked = name[:_MAX_NAME_CHARACTERS].encode(errors="replace").decode()
        self.operation = operation

    def routed(self, model: str, *, may_keep_alive: bool) -> None:
        self.model = model
        if self.keep_alive is not None and not may_keep_alive:
            self.keep_alive = None
            self.leave_out("keep_alive")

    def salted(self, salt: str, *, by_caller: bool) -> None:
        self.cache_salt, self.salted_by_caller = salt, by_caller

    def pass_on(self, headers: Mapping[str, str]) -> None:
        self.relay.update(headers)

    def prepared(
        self, *, fingerprint: tuple[int, ...] = (), choices: int = 1, audio_seconds: float = 0
    ) -> None:
        self.fingerprint, self.choices, self.audio_seconds = fingerprint, choices, audio_seconds

    @contextlib.contextmanager
    def waiting(self, phase: Phase, variants: tuple[int, ...] = ()) -> Iterator[None]:
        self.waiting_for, self.awaited_variants = phase, variants
        try:
            yield
        finally:
            self.waiting_for, self.awaited_variants = None, ()

    def waited(self, phase: Phase, began: float, ended: float) -> None:
        # A request's choices wait side by side, and an overlap is counted once.
        last = self.waits[-1] if self.waits else None
        start = max(began, last.ended) if last else began
        if start < ended and self.leased is None:
            if last and last.phase == phase and start < last.ended + _MERGE_GAP_SECONDS:
                start = self.waits.pop().began
            self.waits.append(Wait(phase, start, ended))

    def ruled_out(self, variant: str, error: InfermuxError) -> None:
        self.passed_over[variant] = error.code

    def got_lease(
        self, variant: str, engine: str, device: str, price: Price, *, rerouted: bool
    ) -> None:
        self.price = price
        self.variant, self.engine, self.device, self.rerouted = variant, engine, device, rerouted
        self.leased = self.leased or time.monotonic()

    def produced_token(self, when: float) -> None:
        self.first_token = self.first_token or when

    def produced_piece(self) -> None:
        self.pieces += 1

    def used(self, usage: Usage) -> None:
        self.usage += usage

    def used_unreported(self, usage: Usage) -> None:
        self.unreported_usage += usage

    def used_by_engine(self, usage: Usage) -> None:
        self.engines_usage += usage

    def used_by_estimate(self, usage: Usage) -> None:
        self.estimated_usage += usage

    def billed(self, cost: float) -> None:
        self.cost += cost

    def looped(self, outcome: LoopOutcome) -> None:
        self.loop = outcome
        if outcome == "ended":
            # A server that is cut off reports no cached tokens, which is no cache miss.
            self.fingerprint = ()

    def abandoned(self) -> None:
        self.outcome = "cancelled"

    def failed(self, error: InfermuxError) -> None:
        self.outcome, self.message = error.code, self.redacted(error)

    def leave_out(self, kind: str) -> str:
        """Note something that the reply is made without. Returns the name that the client sees."""
        name = re.sub(r"\W", "?", kind[:40], flags=re.ASCII)
        listed = name if len(self.left_out) < _MAX_LEFT_OUT else "others"
        if name not in self.left_out and listed not in self.left_out:
            self.left_out.append(listed)
        return name

    def redacted(self, error: InfermuxError) -> str:
        """Return an error's text for logs, without quotations that may be from the prompt."""
        cause, remedy = (text[:_MAX_MESSAGE_CHARACTERS] for text in (error.cause, error.remedy))
        if isinstance(error, InvalidRequest) or self.leased is not None:
            # Once an engine has the request, even one quoted word of the cause may be the prompt.
            cause = _redact(cause, keep_names=self.leased is None)
            remedy = _redact(remedy, keep_names=True)
        return InfermuxError(cause, remedy).message[:_MAX_MESSAGE_CHARACTERS]

    @property
    def total_usage(self) -> Usage:
        told = self.usage + self.unreported_usage
        is_cut_short = self.outcome != "ok" and self.engines_usage != Usage()
        return (self.engines_usage if is_cut_short else told) + self.estimated_usage

    @property
    def has_failed(self) -> bool:
        return self.outcome not in ("ok", "cancelled")

    @property
    def load_seconds(self) -> float:
        return sum(wait.ended - wait.began for wait in self.waits if wait.phase == "load")

    @property
    def cache_is_contested(self) -> bool:
        """Whether another tenant's prompts may be in the cache of an engine that takes no salt."""
        return self.caller.among_others or self.salted_by_caller

    @property
    def phase(self) -> Phase:
        """Here "download" includes conversion, and "queue" a load. The fleet tells them apart."""
        if self.first_token:
            return "decode"
        return self.waiting_for or ("prefill" if self.leased else "queue")

    def phases(self, now: float) -> dict[str, float | None]:
        """Return the request's seconds in all, and in each phase that it reached."""
        spent = dict.fromkeys(("media", "download", "conversion", "load"), 0.0)
        for phase, began, ended in self.waits:
            spent[phase] += ended - began
        found = {
            "seconds": now - self.arrived,
            **{f"{phase}_seconds": seconds for phase, seconds in spent.items()},
            "queue_seconds": max((self.leased or now) - self.arrived - sum(spent.values()), 0),
            "prefill_seconds": self.leased and (self.first_token or now) - self.leased,
            "decode_seconds": self.first_token and now - self.first_token,
        }
        return {name: value and round(value, 3) for name, value in found.items()}


def _redact(text: str, *, keep_names: bool) -> str:
    def replacement(quoted: re.Match[str]) -> str:
        if keep_names and _NAME.fullmatch(quoted[0]):
            return quoted[0]
        return f"'... {known[0]} ...'" if (known := _DIAGNOSIS.search(quoted[0])) else "'...'"

    return _QUOTED.sub(replacement, text)
