"""A plugin whose token-level engine takes three seconds to write a Gemma 4 tool call."""

import time

from infermux import sdk
from tests.servers.raw import Backend, RawEngine

NOTE = "word " * 12
CALL = f'<|tool_call>call:save{{note:<|"|>{NOTE}<|"|>}}<tool_call|>'


class SlowBackend(Backend):
    def run(self):
        while self.queue.wait():
            job, tokens = self.queue.waiting.popleft(), self.tokenizer.encode(CALL)
            for token in tokens:
                time.sleep(3 / len(tokens))
                job.emit(sdk.Token(token))
            job.finish("stop")


class SlowEngine(RawEngine):
    backend = SlowBackend


@sdk.hookimpl
def infermux_engines():
    return [SlowEngine(None)]
