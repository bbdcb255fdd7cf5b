"""Nothing in an earlier turn, or in a tool's result, ends a conversation."""

import base64
import re
import typing

import pytest
from anthropic.types.beta import BetaContentBlockParam
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import ChatCompletionContentPartParam
from openai.types.responses import ResponseInputItemParam
from typing_extensions import is_typeddict

from infermux.core.history import latest_turn_start
from infermux.runtime.upstream.request import request_body
from infermux.sdk import Capabilities, Media, ToolCall
from tests.api.support import CHAT, DIALECTS, HELLO, MESSAGES, RESPONSES, ok, post
from tests.support import EVERYTHING, error_of, image_part, picture, scripted

PNG = base64.b64encode(picture()).decode()
SCREENSHOT = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
PDF = {"type": "document", "source": {"type": "file", "file_id": "f"}, "title": "a.pdf"}
UNKNOWN = {"type": "hologram"}
REPLY = {"role": "assistant", "content": "Hi."}
BLIND = Capabilities(features=EVERYTHING.features)


@pytest.fixture(scope="module")
def served():
    with scripted(["Hi."], capabilities=BLIND) as found:
        yield found


def seen(served, path, **fields):
    """Post a request, and return the roles and the text of what the engine got."""
    gateway, engine = served
    ok(post(gateway, path, **fields))
    messages = request_body(engine.requests[-1], "")["messages"]
    return " ".join(message["role"] for message in messages), str(messages)


def turn(role, *blocks):
    return {"role": role, "content": list(blocks)}


def result(*blocks):
    return {"type": "tool_result", "tool_use_id": "c", "content": list(blocks)}


def conversation(path, *messages):
    return {"input" if path == RESPONSES else "messages": list(messages)}


@pytest.mark.parametrize(
    ("roles", "start"),
    [
        ("", 0),
        ("system user", 1),
        ("user assistant", 2),
        ("user assistant user user system", 2),
        ("user assistant system", 3),
        ("assistant tool", 2),
        ("assistant tool user", 3),
        ("assistant tool user user", 3),
        ("assistant tool system user", 3),
    ],
)
def test_where_the_latest_turn_starts(roles, start):
    assert latest_turn_start(roles.split()) == start


@pytest.mark.parametrize("path", DIALECTS)
@pytest.mark.parametrize("role", ["user", "system"])
def test_every_message_of_the_latest_turn_is_a_demand(served, path, role):
    first, last = turn("user", UNKNOWN), {"role": role, "content": "Be brief."}
    error_of(post(served[0], path, **conversation(path, first, last)), 400, "invalid_request")
    answered = post(served[0], path, **conversation(path, first, REPLY, last))
    assert answered.headers["x-infermux-left-out"] == "hologram"


@pytest.mark.parametrize("path", DIALECTS)
def test_a_system_prompt_is_not_part_of_the_users_turn(served, path):
    assert (
        "hologram" in seen(served, path, **conversation(path, turn("system", UNKNOWN), *HELLO))[1]
    )


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
def test_a_prefill_does_not_make_the_users_turn_history(served, path):
    messages = [turn("user", UNKNOWN), REPLY]
    reply = post(served[0], path, messages=messages, continue_final_message=True)
    error_of(reply, 400, "invalid_request")


@pytest.mark.parametrize("block", [PDF, UNKNOWN])
def test_only_the_message_straight_after_a_result_counts_as_part_of_it(served, block):
    ok(post(served[0], MESSAGES, messages=[turn("user", result()), turn("user", block)]))
    messages = [turn("user", result(), block), turn("user", block), *HELLO]
    message = error_of(post(served[0], MESSAGES, messages=messages), 400, "invalid_request")
    assert message.startswith("`messages[1]")


def test_a_result_of_any_type_in_the_last_message_is_history(served):
    found = result("walrus") | {"type": "mcp_tool_result"}
    assert "walrus" in seen(served, MESSAGES, messages=[turn("user", found)])[1]


@pytest.mark.parametrize("content", [{"ok": 41}, [{"ok": 41}], 41, [41], {"type": "x", "ok": 41}])
def test_a_result_may_be_any_json(served, content):
    assert "41" in seen(served, CHAT, messages=[*HELLO, {"role": "tool", "content": content}])[1]


def test_older_and_newer_kinds_of_call(served):
    custom = {"id": "c", "type": "custom", "custom": {"name": "patch", "input": "a diff"}}
    messages = [
        {"role": "Human", "content": "Go."},
        {"role": "assistant", "function_call": {"name": "old", "arguments": "{}"}},
        {"role": "function", "name": "old", "content": "Done."},
        {"role": "assistant", "tool_calls": [custom], "refusal": "Not that."},
    ]
    roles, text = seen(served, CHAT, messages=messages)
    assert roles == "user assistant tool assistant"
    assert all(word in text for word in ("'old'", "'patch'", "a diff", "Not that."))


def test_a_screenshot_for_a_model_that_cannot_see(served):
    text = seen(served, MESSAGES, messages=[*HELLO, turn("user", result(SCREENSHOT), PDF)])[1]
    assert "[An image was left out: this model takes none.]" in text
    assert "a.pdf" in text
    gateway = served[0]
    error_of(
        post(gateway, MESSAGES, messages=[turn("user", SCREENSHOT)]), 400, "unsupported_modality"
    )
    error_of(post(gateway, MESSAGES, messages=[turn("user", PDF)]), 400, "invalid_request")


def test_a_variant_that_can_see_is_preferred_to_a_note():
    variants = [{"engine": "scripted", "modalities": kinds} for kinds in (["text"], ["image"])]
    with scripted(["Hi."], config={"models": {"m": {"variants": variants}}}) as (gateway, engine):
        ok(post(gateway, MESSAGES, messages=[*HELLO, turn("user", result(SCREENSHOT))]))
    assert len(engine.requests[0].media()) == 1


def test_earlier_images_that_are_refused_broken_or_too_many_become_notes():
    wrong = [{"type": "image_url", "image_url": url} for url in ("data:;base64,AAAA", "file:///a")]
    earlier = [image_part("red"), image_part("blue"), *wrong]
    with scripted(["Hi."], config={"limits": {"media_items": 4}}) as (gateway, engine):
        seen = {"role": "assistant", "content": []}
        ok(post(gateway, messages=[turn("user", *earlier), seen, turn("user", image_part())]))
        error_of(post(gateway, messages=[turn("user", wrong[0])]), 400, "media_invalid")
    parts = [part for message in engine.requests[0].messages for part in message.parts]
    assert [isinstance(part, Media) for part in parts] == [False, True, False, False, True]


def test_a_cloud_models_search_is_a_call_and_its_result(served):
    found = {"type": "web_search_result", "title": "Oslo", "encrypted_content": "secret"}
    search = turn(
        "assistant",
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "norway"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [found]},
        {"type": "text", "text": "It is Oslo."},
    )
    roles, text = seen(served, MESSAGES, messages=[*HELLO, search, *HELLO])
    assert roles == "user assistant tool assistant user"
    assert ("norway" in text, text.count("Oslo"), "secret" in text) == (True, 2, False)


def test_codex_searches_for_tools_and_calls_what_it_found():
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    group = {"type": "namespace", "name": "git", "tools": [{"type": "function", "name": "log"}]}
    with scripted([ToolCall("c", "tool_search", '{"query": "log"}')]) as (gateway, engine):
        (call,) = ok(post(gateway, RESPONSES, tools=[search]))["output"]
        assert (call["type"], call["arguments"]) == ("tool_search_call", {"query": "log"})
        engine.script = [ToolCall("d", "git__log", "{}")]
        found = {"type": "tool_search_output", "call_id": "c", "tools": [group]}
        (used,) = ok(post(gateway, RESPONSES, tools=[search], input=[*HELLO, call, found]))[
            "output"
        ]
    assert (used["namespace"], used["name"]) == ("git", "log")
    assert [tool.deferred for tool in engine.requests[1].tools] == [False, True]


def test_a_text_file_is_read_and_a_lost_reference_is_a_note(served):
    data = "data:text/plain;base64," + base64.b64encode(b"walrus").decode()
    items = [{"id": "msg_gone"}, turn("user", {"type": "input_file", "file_data": data})]
    text = seen(served, RESPONSES, input=items)[1]
    assert "walrus" in text
    assert "lost_item" in text


def kinds_in(union):
    """The values of `type` among an official client's parameter types."""
    for member in typing.get_args(union):
        yield from kinds_in(member)
        if is_typeddict(member) and "type" in (hints := typing.get_type_hints(member)):
            yield from re.findall(r"'(\w+)'", str(hints["type"]))


KINDS = sorted(
    {
        *kinds_in(ResponseInputItemParam),
        *kinds_in(BetaContentBlockParam),
        *kinds_in(ChatCompletionContentPartParam),
        *("input_image", "input_file", "hologram", "hologram_call", "hologram_tool_result"),
    }
    - {"message", "compaction_trigger"}
)
FIELDS = st.sampled_from(
    [
        "id",
        "call_id",
        "tool_use_id",
        "name",
        "text",
        "content",
        "input",
        "output",
        "arguments",
        "source",
        "tools",
        "file",
        "image_url",
    ]
)
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1.5, "", "a", PNG]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(FIELDS, inner, max_size=3)
        | st.builds(
            lambda kind, rest: rest | {"type": kind},
            st.sampled_from(KINDS),
            st.dictionaries(FIELDS, inner, max_size=2),
        )
    ),
    max_leaves=6,
)
BLOCKS = st.builds(
    lambda kind, rest: rest | {"type": kind},
    st.sampled_from(KINDS),
    st.dictionaries(FIELDS, VALUES, max_size=4),
)


def histories(block):
    """The block in every place that is history, by dialect."""
    for role in ("system", "user", "assistant"):
        for path in DIALECTS:
            yield path, conversation(path, turn(role, block), REPLY, *HELLO)
    yield CHAT, {"messages": [*HELLO, turn("tool", block)]}
    yield CHAT, {"messages": [*HELLO, {"role": "assistant", "tool_calls": [block]}]}
    yield MESSAGES, {"messages": [*HELLO, turn("user", result(block), block)]}
    yield RESPONSES, {"input": [*HELLO, block]}
    yield (
        RESPONSES,
        {"input": [{"type": "function_call_output", "call_id": "c", "output": [block]}]},
    )


def test_the_clients_types_were_found():
    assert {"local_shell_call", "web_fetch_tool_result", "file", "compaction"} <= set(KINDS)


@settings(max_examples=300)
@given(BLOCKS, st.randoms(use_true_random=False))
def test_any_block_anywhere(served, block, chance):
    for path, fields in chance.sample(list(histories(block)), 3):
        ok(post(served[0], path, **fields))


def test_a_tools_rows_keep_their_ids(served):
    rows = {
        "role": "tool",
        "tool_call_id": "a",
        "content": [{"type": "row", "user_id": 9, "id": 77}],
    }
    assert "77" in seen(served, CHAT, messages=[*HELLO, rows])[1]


def test_words_without_a_role_are_no_reference(served):
    error_of(post(served[0], RESPONSES, input=[{"content": "Hello."}]), 400, "invalid_request")
