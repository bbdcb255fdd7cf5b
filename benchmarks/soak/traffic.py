"""The clients, and their own tally of what happened."""

import asyncio
import contextlib
import json
from collections import Counter
from dataclasses import dataclass, field

import httptools

from benchmarks.soak import dialects, operations
from benchmarks.soak.scenarios import pick
from benchmarks.soak.subject import LEAVES, PATIENCE, STAYS
from benchmarks.soak.wire import Connection, Response

_MANNERS = {"plain": 91.5, "leaves": 8, "slow": 0.3, "stalls": 0.2}
_PRIORITIES = {"low": 15, "normal": 75, "high": 10}
PATHS = dialects.PATHS | operations.PATHS


@dataclass
class Tally:
    # Requests that were read to their end, by dialect and outcome, and those that were not.
    ended: Counter = field(default_factory=Counter)
    left: Counter = field(default_factory=Counter)
    tokens: Counter = field(default_factory=Counter)
    # The most tokens of replies that failed midway, which the gateway counts and no client is told.
    untold: Counter = field(default_factory=Counter)
    manners: Counter = field(default_factory=Counter)
    # Whole replies, by model.
    answered: Counter = field(default_factory=Counter)
    faults: Counter = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)

    @property
    def requests(self):
        return self.ended.total() + self.left.total()

    def outcomes(self):
        found = Counter()
        for (_, outcome), count in self.ended.items():
            found[outcome] += count
        return found


class Client:
    def __init__(self, subject, tally, random, number):
        self._subject, self._tally, self._random, self._number = subject, tally, random, number
        self._kept = None

    async def run(self, finished):
        try:
            while not finished():
                await self._one()
        finally:
            self._hang_up()

    def _hang_up(self):
        if self._kept:
            self._kept.close()
        self._kept = None

    async def _one(self):
        random, subject = self._random, self._subject
        api, manner, priority = (
            pick(random, one) for one in (subject.scenario.apis, _MANNERS, _PRIORITIES)
        )
        narrow, leaves = manner in ("slow", "stalls"), manner in ("leaves", "stalls")
        stream = narrow or random.random() < 0.6
        question = subject.scenario.question(random, self._number, api, long=narrow)
        if api in operations.PATHS:
            body, kind = operations.request_of(api, question.model, question.prompt)
        else:
            fields = dialects.body_of(api, question.model, question.prompt, question.limit, stream)
            body, kind = json.dumps(fields).encode(), "application/json"
        if narrow:
            self._hang_up()
        self._kept = self._kept or await self._connect(narrow)
        self._tally.manners[manner] += 1
        response = Response()
        try:
            await self._kept.send(
                PATHS[api], body, kind, subject.key(LEAVES if leaves else STAYS), priority
            )
            await self._read(response, manner)
            if response.status == 429 and subject.flooded_since(self._floods_at_connect):
                # The gateway closed this connection while it was idle, to make room for another.
                self._hang_up()
                return
            if api in operations.PATHS:
                self._judge(api, question, operations.reply_of(api, response), leaves)
            else:
                self._judge(api, question, dialects.reply_of(api, response, stream), leaves)
        except (OSError, ValueError, KeyError, httptools.HttpParserError) as error:
            self._tally.problems.append(f"{manner} {api} {body[:400]}: {error!r}")
        if manner != "plain" or not response.complete or response.is_followed:
            self._hang_up()

    async def _connect(self, narrow):
        """A client that leaves early could not tell whether its connection had been refused."""
        while True:
            floods = self._floods_at_connect = self._subject.floods
            connection = Connection(self._subject.port, narrow=narrow)
            if await connection.is_accepted(self._subject.key(STAYS)):
                return connection
            connection.close()
            if not self._subject.flooded_since(floods):
                self._tally.problems.append("a connection was refused, with no flood")
            await asyncio.sleep(0.05)

    async def _read(self, response, manner):
        stay = self._subject.scenario.stay_seconds
        if manner == "stalls":
            await asyncio.sleep(self._random.uniform(stay, 4 * stay))
        elif manner == "leaves":
            # Skewed towards zero, to land in every phase from queueing to the last token.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(stay * self._random.random() ** 3):
                    await self._kept.read(response)
        else:
            async with asyncio.timeout(PATIENCE):
                await self._kept.read(response, 0.005 * (manner == "slow"))

    def _judge(self, api, question, reply, leaves):
        tally, whole = self._tally, reply.outcome == "ok"
        if leaves:
            tally.left[api] += 1
        else:
            tally.ended[api, reply.outcome] += 1
            tally.tokens.update(prompt=reply.prompt, completion=reply.completion)
            if reply.outcome == "engine_failed":
                tally.untold.update(prompt=len(question.prompt) + 64, completion=4 * question.limit)
            tally.answered[question.model] += whole
        if reply.outcome not in question.outcomes and not (leaves and reply.outcome is None):
            raise ValueError(f"it ended as {reply.outcome}: {reply.message}")
        if not question.accepts(reply.text, whole):
            raise ValueError(f"these are not its tokens: {reply.text[:300]!r}")
