"""A reply is made from all that its client sent, or the client is told what was left out."""

import base64
import io

import av
import numpy as np
import pytest
from msgspec import structs
from PIL import Image

from infermux.media.transcoder import transcode
from infermux.sdk import Capabilities, Media, Text
from infermux.testing import run_gateway
from tests.api.support import AUDIO, CHAT, DIALECTS, IMAGES, SPEECH, ok, post
from tests.media.files import pdf_of
from tests.support import (
    EVERYTHING,
    error_of,
    http_server,
    image_part,
    picture,
    scripted,
    text_of,
    tone,
)

HEADER = "x-infermux-left-out"
TEXT_ONLY = structs.replace(EVERYTHING, modalities=frozenset({"text"}))
FULL_PAGE = "q 200 0 0 200 0 0 cm BI /W 1/H 1/BPC 8/CS/RGB/F/AHx ID ff0000> EI Q "
STAMP = "Received by the registry on 3 March, and filed under number 20-1234."


@pytest.fixture(scope="module")
def served():
    with scripted(["Hi."]) as both:
        yield both


def attached(data):
    return {"type": "file", "file": {"file_data": base64.b64encode(data).decode()}}


def linked(data):
    return {"type": "image_url", "image_url": {"url": base64.b64encode(data).decode()}}


def given(served, part):
    """The text and the images that the engine got for it, and what the client was told."""
    gateway, engine = served
    reply = gateway.chat([part]).raise_for_status()
    parts = engine.requests[-1].messages[0].parts
    images = [Image.open(io.BytesIO(one.data)) for one in parts if isinstance(one, Media)]
    text = "".join(one.text for one in parts if isinstance(one, Text))
    return text, [image.getpixel((0, 0)) for image in images], reply.headers.get(HEADER)


def frames(kind):
    first, *others = (Image.new("RGB", (8, 8), colour) for colour in ("red", "lime", "blue"))
    first.save(file := io.BytesIO(), kind, save_all=True, append_images=others)
    return file.getvalue()


@pytest.mark.parametrize("part", [linked, attached])
def test_every_page_of_a_tiff(served, part):
    assert given(served, part(frames("TIFF")))[1:] == (
        [(255, 0, 0), (0, 255, 0), (0, 0, 255)],
        None,
    )


@pytest.mark.parametrize("kind", ["GIF", "PNG"])
def test_an_animation_is_its_first_frame_and_the_client_is_told(served, kind):
    assert given(served, linked(frames(kind)))[1:] == ([(255, 0, 0)], "image_frames")


def test_a_jpeg_as_bare_base64_is_not_taken_for_a_path(served):
    Image.new("RGB", (8, 8), "white").save(file := io.BytesIO(), "JPEG")
    assert given(served, linked(file.getvalue()))[1:] == ([(255, 255, 255)], None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("state", "words"), [("Yes", "agrees: ticked"), ("Off", "agrees: not ticked")]
)
def test_every_value_of_a_form_and_every_comment(served, state, words):
    widget = "/Subtype/Widget/Rect[0 0 90 20]"
    fields = [
        f"{widget}/FT/Tx/T(name)/V(Zo\xeb Smith)",
        f"{widget}/FT/Btn/T(agrees)/V/{state}/AS/{state}",
        f"{widget}/FT/Ch/Ff 2097152/T(days)/Opt[(Mon)(Tue)(Wed)]/V[(Mon)(Wed)]",
        "/Subtype/Text/Rect[0 0 9 9]/Contents(Check the date.)",
    ]
    text, _, told = given(served, attached(pdf_of("", fields)))
    expected = ("name: Zo\xeb Smith", words, "days: Mon, Wed", "[Comment] Check the date.")
    assert ([one for one in expected if one not in text], told) == ([], None)


@pytest.mark.slow
def test_a_stamped_scan_is_shown_and_a_figure_that_is_not_is_named(served):
    stamp = f"BT /F 5 Tf 10 100 Td ({STAMP}) Tj ET"
    text, images, told = given(served, attached(scan := pdf_of(FULL_PAGE + stamp)))
    assert (STAMP in text, len(images), told) == (True, 1, None)
    figure = FULL_PAGE.replace("200", "80")
    assert given(served, attached(pdf_of(figure + stamp)))[1:] == ([], "pdf_images")
    with scripted(capabilities=TEXT_ONLY) as blind:
        assert given(blind, attached(scan))[1:] == ([], "image")


@pytest.mark.parametrize("role", ["user", "system"])
def test_the_users_latest_turn_may_be_several_messages(role):
    image, last = (
        {"role": "user", "content": [image_part()]},
        {"role": role, "content": "Be brief."},
    )
    with scripted(capabilities=TEXT_ONLY) as (gateway, _):
        error_of(gateway.chat(messages=[image, last]), 400, "unsupported_modality")
        answered = [image, {"role": "assistant", "content": "Red."}, last]
        for stream in (False, True):
            assert gateway.chat(messages=answered, stream=stream).headers[HEADER] == "image"


def test_a_gateway_passes_on_what_the_one_behind_it_left_out():
    history = [
        {"role": "user", "content": [image_part()]},
        {"role": "assistant", "content": "Red."},
    ]
    with scripted(capabilities=TEXT_ONLY) as (far, _):
        model = {"source": f"{far.url}/v1", "modalities": ["text", "image"]}
        with run_gateway({"models": {"m": model}}) as near:
            reply = near.chat(messages=[*history, {"role": "user", "content": "Sure?"}])
    assert reply.headers[HEADER] == "image"


@pytest.mark.parametrize("path", DIALECTS)
def test_a_hosted_tool_is_named_in_every_dialect_and_a_plain_request_has_no_header(served, path):
    tool = {"type": "web_search", "name": "web_search"}
    assert post(served[0], path, tools=[tool]).headers[HEADER] == "web_search"
    assert HEADER not in post(served[0], path).headers


def test_ollamas_context(served):
    def generate(**fields):
        return served[0].http.post(
            "/api/generate", json={"prompt": "Hi.", "stream": False} | fields
        )

    plain, seen = (
        ok(generate(images=some))["context"]
        for some in ([], [linked(picture())["image_url"]["url"]])
    )
    told = [generate(context=context).headers.get(HEADER) for context in (plain, seen, [1, 2, 3])]
    assert told == [None, "image", "context"]


def test_no_tokenizer_gets_more_than_its_window_could_take():
    able = Capabilities(operations=frozenset({"embed", "rerank"}), context=512)
    with scripted(capabilities=able) as (gateway, engine):
        text = "1,0," * 2**18
        error_of(post(gateway, "/v1/embeddings", input=text), 400, "context_length_exceeded")
        error_of(post(gateway, "/v1/rerank", query=text), 400, "context_length_exceeded")
        error_of(
            gateway.http.post("/tokenize", json={"content": text * 2}), 413, "request_too_large"
        )
        assert not engine.tasks
        reply = gateway.http.post("/api/embed", json={"input": [f"{text}a", f"{text}b"]})
        assert reply.headers[HEADER] == "end_of_input"
        assert list(map(len, engine.tasks[0].inputs)) == [64 * 512] * 2


def test_no_engine_gets_a_prompt_that_could_never_fit(served):
    gateway, engine = served
    ok(gateway.chat())
    before = len(engine.requests)
    error_of(gateway.chat("a" * 2**22), 400, "context_length_exceeded")
    assert len(engine.requests) == before


def test_only_ollamas_older_route_gives_the_vector_as_it_is(served):
    http, text = served[0].http, "aaabbbb"
    assert ok(http.post("/api/embeddings", json={"prompt": text}))["embedding"][:2] == [3, 4]
    assert ok(http.post("/api/embed", json={"input": text}))["embeddings"][0][:2] == pytest.approx(
        [0.6, 0.8]
    )


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"max_tokens": -1, "stop": []}),
        (CHAT, {"n_predict": -2, "stop": []}),
        ("/v1/completions", {"prompt": "a", "max_tokens": -1, "stop": []}),
        ("/api/chat", {"options": {"num_predict": -1, "stop": []}}),
    ],
)
def test_a_clients_off_beats_a_default(path, body):
    defaults = {"defaults": {"max_tokens": 12, "stop": ["word3"]}}
    models = {"m": {"engine": "scripted"} | defaults, "preset": {"from": "m"} | defaults}
    asked = {"model": "preset", "messages": [{"role": "user", "content": "a"}], "stream": False}
    with scripted(config={"models": models}) as (gateway, _):
        assert "word63" in gateway.http.post(path, json=asked | body).text
        assert text_of(gateway.chat(model="preset")) == "word0 word1 word2 "


@pytest.fixture
def server():
    """A gateway in front of a server that keeps each body, and replies from `answers`."""
    bodies = []
    answers = {
        "/v1/models": {"data": [{"id": "m"}]},
        "/v1/embeddings": {"data": [{"index": 0, "embedding": [1.0]}]},
        "/v1/rerank": {"results": [{"index": 0, "relevance_score": 5}]},
        "/v1/audio/voices?model=m": {"voices": ["af_heart"]},
        SPEECH: b"ID3 sound",
        IMAGES: {"data": [{"b64_json": base64.b64encode(picture()).decode()}]},
        AUDIO: {"text": "Hello."},
    }

    def answer(request):
        bodies.append(request.rfile.read(int(request.headers.get("content-length", 0))))
        request.answer(*((200, answers[request.path]) if request.path in answers else (404,)))

    with http_server(answer) as url:
        model = {"source": f"{url}/v1", "options": {"forward": ["wanted"]}}
        with run_gateway({"models": {"m": model}}) as gateway:
            yield gateway, bodies, answers


def heard(gateway, **fields):
    return gateway.http.post(AUDIO, files={"file": tone()}, data=fields)


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/rerank", SPEECH, IMAGES, AUDIO])
def test_forward_holds_for_every_operation_and_the_rest_is_named(server, path):
    gateway, bodies, _ = server
    fields = {"wanted": "tulip", "unwanted": "daisy", "user": "someone"}
    reply = heard(gateway, **fields) if path == AUDIO else post(gateway, path, **fields)
    assert (reply.status_code, reply.headers[HEADER]) == (200, "unwanted")
    assert (b"tulip" in bodies[-1], b"daisy" in bodies[-1]) == (True, False)


def test_a_servers_transcript_comes_whole(server):
    gateway, _, answers = server
    figures = {"avg_logprob": -0.3, "no_speech_prob": 0.1, "compression_ratio": 1.4, "speaker": "A"}
    segment = {"start": 0.5, "end": 1, "text": "Hello."} | figures
    words = [{"word": "Hello.", "start": 0.5, "end": 1, "probability": 0.9}]
    asked = {"response_format": "verbose_json", "timestamp_granularities[]": "word"}
    answers[AUDIO] = {
        "text": "Hello.",
        "segments": [segment],
        "words": words,
        "usage": {"seconds": 1},
    }
    whole = ok(heard(gateway, **asked))
    assert segment.items() <= whole["segments"][0].items()
    assert (whole["words"], whole["usage"]) == (words, {"seconds": 1})
    answers[AUDIO]["segments"] = None
    assert ok(heard(gateway, **asked))["words"] == words


def test_a_server_lists_its_own_voices(server):
    assert ok(server[0].http.get("/v1/audio/voices?model=m")) == {"voices": ["af_heart"]}


@pytest.mark.parametrize("sign", [1, -1])
def test_stereo_is_as_loud_with_one_channel_inverted(sign):
    left = (np.sin(np.arange(16_000) / 5) * 8000).astype("<i2")
    frame = av.AudioFrame.from_ndarray(np.stack([left, sign * left]), "s16p", "stereo")
    frame.sample_rate = 16_000
    with av.open(file := io.BytesIO(), "w", "wav") as container:
        stream = container.add_stream("pcm_s16le", 16_000, layout="stereo")
        container.mux([*stream.encode(frame), *stream.encode()])
    assert np.array_equal(np.frombuffer(b"".join(transcode(file.getvalue(), 9)), "<i2"), left)


def test_another_servers_sampler_is_named(served):
    assert served[0].chat(repeat_last_n=0, metadata={"a": "b"}).headers[HEADER] == "repeat_last_n"


@pytest.mark.slow
def test_stamped_scans_give_up_their_images_before_a_request_is_refused():
    scans = [attached(pdf_of(f"{FULL_PAGE}BT /F 5 Tf 9 9 Td ({n}{STAMP}) Tj ET")) for n in (1, 2)]
    with scripted(config={"limits": {"media_items": 1}}) as (gateway, engine):
        assert gateway.chat(scans).headers[HEADER] == "pdf_images"
    assert len(engine.requests[0].media()) == 1
