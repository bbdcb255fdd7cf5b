"""Files and videos, from each dialect's request to the engine."""

import base64

import pytest
from msgspec import structs

from infermux.sdk import Text, ToolResult
from tests.api.support import CHAT, COUNT, DIALECTS, MESSAGES, RESPONSES, ok, post
from tests.media.files import SCAN, pdf, video
from tests.media.support import BLUE, RED, data_url
from tests.support import EVERYTHING, error_of, http_server, scripted

BLIND = structs.replace(EVERYTHING, modalities=frozenset({"text"}))
REPORT = "a.pdf\n[Page 1 of 1]\nSales rose."


def file(path, data):
    linked = isinstance(data, str)
    fields = {"file_url": data} if linked else {"file_data": data_url(data, "application/pdf")}
    if path == CHAT:
        return {"type": "file", "file": {"filename": "a.pdf", **fields}}
    if path == RESPONSES:
        return {"type": "input_file", "filename": "a.pdf", **fields}
    source = {"url": data} if linked else {"data": base64.b64encode(data).decode()}
    return {
        "type": "document",
        "title": "a.pdf",
        "source": {"type": "url" if linked else "base64", **source},
    }


def send(gateway, path, *turns):
    return post(gateway, path, **{"input" if path == RESPONSES else "messages": list(turns)})


def user(*content):
    return {"role": "user", "content": list(content)}


def result(path, part):
    if path == RESPONSES:
        return {"type": "function_call_output", "call_id": "c", "output": [part]}
    if path == MESSAGES:
        return user({"type": "tool_result", "tool_use_id": "c", "content": [part]})
    return {"role": "tool", "tool_call_id": "c", "content": [part]}


def seen(engine):
    parts = engine.requests[-1].messages[-1].parts
    parts = parts[0].parts if isinstance(parts[0], ToolResult) else parts
    return [part.text if isinstance(part, Text) else part.mime for part in parts]


@pytest.mark.parametrize("path", DIALECTS)
def test_a_text_model_is_given_a_pdfs_text(path):
    media = {"allowed_domains": ["127.0.0.1"], "allowed_networks": ["127.0.0.1"]}
    with (
        http_server(lambda request: request.answer(200, pdf("Sales rose."))) as url,
        scripted(capabilities=BLIND, config={"media": media}) as (gateway, engine),
    ):
        for part in (file(path, pdf("Sales rose.")), file(path, url)):
            for turn in (user(part), result(path, part)):
                ok(send(gateway, path, turn))
                assert seen(engine) == [REPORT]


@pytest.mark.parametrize("path", DIALECTS)
def test_a_bad_file_is_refused_only_in_the_latest_turn(path):
    part = file(path, pdf("Hi", locked=True))
    with scripted() as (gateway, engine):
        refused = send(gateway, path, user(part))
        assert (refused.status_code, "the PDF is encrypted" in refused.text) == (400, True)
        ok(send(gateway, path, result(path, part)))
    assert seen(engine) == ["a.pdf\n[A file was left out: it could not be loaded (media_invalid).]"]


def test_pages_with_no_text():
    mixed, scan = (user(file(CHAT, data)) for data in (pdf("Hi", SCAN), pdf(SCAN)))
    with scripted() as (gateway, engine):
        ok(send(gateway, CHAT, scan))
        assert seen(engine) == ["a.pdf\n[Page 1 of 1]", "image/jpeg"]
    with scripted(capabilities=BLIND) as (gateway, engine):
        ok(send(gateway, CHAT, mixed))
        assert seen(engine)[1] == "[An image was left out: this model takes none.]"
        assert "A PDF with no text" in error_of(
            send(gateway, CHAT, scan), 400, "unsupported_modality"
        )


@pytest.mark.parametrize(("path", "kind"), [(CHAT, "video_url"), (RESPONSES, "input_video")])
def test_a_video(path, kind):
    turn = user({"type": kind, "video_url": data_url(video(RED, BLUE), "video/mp4")})
    with scripted(config={"limits": {"media_items": 3}}) as (gateway, engine):
        ok(send(gateway, path, turn))
        assert seen(engine)[1:] == ["[At 0.5 s]", "image/jpeg", "[At 1.5 s]", "image/jpeg"]
        # Two have too many frames, so the earlier one gives way.
        ok(send(gateway, path, turn, {"role": "assistant", "content": "Red."}, turn))
        assert "A video was left out" in engine.requests[-1].messages[0].parts[0].text
    with scripted(capabilities=BLIND) as (gateway, _):
        assert "A video is" in error_of(send(gateway, path, turn), 400, "unsupported_modality")


def test_a_file_that_is_stored_elsewhere():
    with scripted() as (gateway, _):
        response = send(gateway, CHAT, user({"type": "file", "file": {"file_id": "file-1"}}))
    assert "`file_data`" in error_of(response, 400, "invalid_request")


def test_a_pdfs_text_is_counted():
    with scripted() as (gateway, _):
        counts = [
            ok(send(gateway, COUNT, user(file(MESSAGES, pdf(*["Sales rose again."] * pages)))))
            for pages in (1, 101)
        ]
    assert counts[1]["input_tokens"] - counts[0]["input_tokens"] > 500


def test_a_text_file_may_be_empty_and_is_not_counted_as_media():
    with scripted(config={"limits": {"media_items": 0}}) as (gateway, engine):
        ok(send(gateway, CHAT, user(file(CHAT, b""), file(CHAT, b"x = 1"))))
        assert [part.text for part in engine.requests[-1].messages[-1].parts] == [
            "a.pdf\n",
            "a.pdf\nx = 1",
        ]
