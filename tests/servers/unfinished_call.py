"""A plugin whose token-level engine begins a Gemma 4 tool call, and never ends it."""

from infermux import sdk
from tests.servers.raw import Backend, Bytes, RawEngine

TOKENS = Bytes().encode('<|tool_call>call:save{note:<|"|>Buy milk, eggs and')


class UnfinishedBackend(Backend):
    def run(self):
        while self.queue.wait():
            job = self.queue.waiting.popleft()
            for token in TOKENS:
                job.emit(sdk.Token(token))


class UnfinishedEngine(RawEngine):
    backend = UnfinishedBackend


@sdk.hookimpl
def infermux_engines():
    return [UnfinishedEngine(None)]
