"""Why a conversation's prompt was read again."""

import pytest

from infermux.core.events import Usage
from infermux.core.record import Record
from infermux.observability.misses import Misses
from infermux.testing import wait_until
from tests.api.support import function, ok, post, raw_gateway
from tests.prompting.support import say

RULES, TASK, NOTES = (f"hunter2 {word}. " * 40 for word in ("rules", "task", "notes"))
FIRST = [say("system", RULES), say("user", TASK), say("assistant", "Yes."), say("user", NOTES)]
MORE = [say("assistant", "Done."), say("user", "Go on.")]


@pytest.mark.parametrize(
    ("change", "between", "cause"),
    [
        ({}, False, None),
        ({"messages": [say("system", "Other."), say("user", "Talk.")] * 3}, False, None),
        ({"messages": [say("system", f"9:41 {RULES}"), *FIRST[1:], *MORE]}, False, "message 0"),
        ({"messages": [*FIRST[:2], say("assistant", "No."), FIRST[3], *MORE]}, False, "message 2"),
        ({"tools": [function("write")]}, False, "the tools changed"),
        ({"reasoning_effort": "high"}, False, "the thinking or template settings changed"),
        ({}, True, "nothing changed"),
    ],
)
@pytest.mark.downloads
def test_causes(tmp_path, change, between, cause):
    with raw_gateway(tmp_path) as (gateway, _):
        ok(post(gateway, messages=FIRST, tools=[function("read")]))
        if between:
            ok(post(gateway))
        second = post(gateway, **{"messages": FIRST + MORE, "tools": [function("read")]} | change)
        wait_until(lambda: gateway.metric("requests_total") == 2 + between)
        listing = gateway.http.get("/admin/cache-misses")
    assert "hunter2" not in listing.text
    assert len(ok(listing)) == bool(cause)
    for miss in listing.json():
        usage = second.json()["usage"]
        assert miss["cause"].startswith(cause)
        assert (miss["request"], miss["model"]) == (second.headers["x-request-id"], "m")
        assert miss["cached"] == usage["prompt_tokens_details"]["cached_tokens"]


def test_the_oldest_conversation_in_a_full_memory_can_go_on():
    misses = Misses()
    turns = [(0, 0, number) for number in range(1, 65)]
    for fingerprint in (*turns, (*turns[0], 99)):
        misses.note(Record(api="chat", fingerprint=fingerprint, usage=Usage(1000)))
    assert len(misses.recent) == 1
