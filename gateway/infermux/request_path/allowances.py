"""A key's tokens for the day and its money for the month.

A request in flight holds the most that it could use. Another may start only while some of the
allowance is neither spent nor held, so only the last request to start can overshoot.
"""

import asyncio
import datetime
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from infermux.catalog.entry import CatalogEntry
from infermux.core.errors import AllowanceSpent, Forbidden, InfermuxError
from infermux.core.operations import Embed, Rerank, Task
from infermux.core.record import Caller, Record
from infermux.core.request import Request
from infermux.observability.usage import UsageLog, today
from infermux.request_path.demands import max_prompt_tokens

# The most tokens that a model's own prompt and special tokens add to a text that it embeds.
_TASK_OVERHEAD_TOKENS = 128
# Takes a window, and gives the most tokens that a request can use with it.
TokenBound = Callable[[float], float]


class _InFlight:
    """What the requests of one account hold, by request id."""

    def __init__(self) -> None:
        self.tokens: dict[str, float] = {}
        self.money: dict[str, float] = {}
        # Set, and then replaced, whenever one of the requests ends or holds less.
        self.released = asyncio.Event()

    def wake(self) -> None:
        self.released.set()
        self.released = asyncio.Event()


class Hold:
    """One request's claim on its key's allowances."""

    def __init__(
        self,
        usage: UsageLog,
        in_flight: _InFlight,
        record: Record,
        bound: TokenBound,
        window: float,
    ) -> None:
        self._usage, self._in_flight, self._bound = usage, in_flight, bound
        self._most_tokens = bound(window)
        self._caller, self._id = record.caller, record.id

    def note_window(self, window: int | None) -> None:
        """Hold only what the request can use in the instance that it was given."""
        if self._id in (held := self._in_flight.tokens):
            before = held[self._id]
            held[self._id] = min(self._bound(window or math.inf), self._most_tokens)
            if held[self._id] < before:
                self._in_flight.wake()

    async def take_tokens(self) -> None:
        """Wait until the request may start. Raises if the day's tokens are spent."""
        if (limit := self._caller.tokens_per_day) is None:
            return
        held = self._in_flight.tokens
        while (left := limit - self._usage.tokens_today(self._caller.account)) > 0:
            if sum(held.values()) < left:
                held[self._id] = self._most_tokens
                return
            await self._in_flight.released.wait()
        tomorrow = today() + datetime.timedelta(days=1)
        raise _spent(f"its {limit:,} tokens for today", tomorrow, "tokens_per_day")

    def refusal(self, entry: CatalogEntry) -> InfermuxError | None:
        """Return an error if the variant has a price that this key's money may not pay."""
        if not entry.config.price.highest or self._caller.spend_per_month is None:
            return None
        if not self._most_tokens:
            cause = "This key has a `spend_per_month`, and this operation has no tokens to price."
            return Forbidden(cause, "Use a model that has no price, or another key.")
        if self._money_left() > 0:
            return None
        next_month = (today().replace(day=1) + datetime.timedelta(days=31)).replace(day=1)
        amount = (
            f"this month's allowance of {self._caller.spend_per_month:g} on variants with a price"
        )
        return _spent(amount, next_month, "spend_per_month")

    def take_money(self, entry: CatalogEntry) -> bool:
        """Hold what the request could cost on a variant. Returns False if it has to wait."""
        price, held = entry.config.price.highest, self._in_flight.money
        if not price or self._caller.spend_per_month is None:
            return True
        if not self._has_money():
            return False
        held[self._id] = max(held.get(self._id, 0), price * self._most_tokens)
        return True

    async def wait_for_money(self) -> None:
        """Wait until `take_money` would succeed, or the money is spent."""
        while self._money_left() > 0 and not self._has_money():
            await self._in_flight.released.wait()

    def _has_money(self) -> bool:
        held = self._in_flight.money
        return self._id in held or sum(held.values()) < self._money_left()

    def _money_left(self) -> float:
        limit = self._caller.spend_per_month
        spent = self._usage.spend_this_month(self._caller.account)
        return math.inf if limit is None else limit - spent


class Allowances:
    def __init__(self, usage: UsageLog) -> None:
        self._usage = usage
        self._in_flight: defaultdict[str, _InFlight] = defaultdict(_InFlight)

    async def admit(self, record: Record, bound: TokenBound, window: float = math.inf) -> Hold:
        """Wait until a request of a key with an allowance may start. `release` must follow."""
        await self._usage.restored.wait()
        hold = Hold(self._usage, self._in_flight[record.caller.account], record, bound, window)
        await hold.take_tokens()
        return hold

    def release(self, record: Record) -> None:
        """End a request's hold. Its real usage must be in the log by now."""
        if in_flight := self._in_flight.get(record.caller.account):
            held = in_flight.tokens.pop(record.id, None), in_flight.money.pop(record.id, None)
            if held != (None, None):
                in_flight.wake()


def has_allowance(caller: Caller) -> bool:
    return caller.tokens_per_day is not None or caller.spend_per_month is not None


def most_tokens_of_replies(requests: Sequence[Request], n: int, window: float) -> float:
    """The most tokens that `n` replies to each request can use, with their prompts."""
    total = 0.0
    for request in requests:
        # At worst, each byte of text is a token. Only an engine knows what media or files add.
        prompt = math.inf if request.media() or request.infill else 2 * max_prompt_tokens(request)
        rounds = request.web_search.max_uses + 3 if request.web_search else 1
        total += n * rounds * min(prompt + (request.max_tokens or math.inf), window)
    return total


def most_tokens_of_task(task: Task) -> int:
    def most(text: str | tuple[int, ...]) -> int:
        return _TASK_OVERHEAD_TOKENS + len(text.encode() if isinstance(text, str) else text)

    if isinstance(task, Embed):
        return sum(map(most, task.inputs))
    if isinstance(task, Rerank):
        return most(task.query) * len(task.documents) + sum(map(most, task.documents))
    return 0


def _spent(amount: str, renewal: datetime.date, setting: str) -> AllowanceSpent:
    renews = datetime.datetime.combine(renewal, datetime.time()).astimezone()
    error = AllowanceSpent(
        f"This key has spent {amount}. The allowance renews at {renews.isoformat()}.",
        f"Wait until then, or ask the gateway's admin to raise its `{setting}`.",
    )
    seconds = (renews - datetime.datetime.now().astimezone()).total_seconds()
    # OpenAI's and Anthropic's clients would otherwise retry a 429 at once.
    error.headers = {"retry-after": str(max(math.ceil(seconds), 1)), "x-should-retry": "false"}
    return error
