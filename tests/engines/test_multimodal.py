"""Real models that see, hear, embed, rerank and transcribe."""

import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from infermux.testing import run_gateway
from tests import assets
from tests.engines.exact import EXACT_LLAMACPP, EXACT_OPENVINO
from tests.media.files import pdf, video
from tests.media.support import data_url
from tests.support import (
    QUESTION,
    audio_part,
    error_of,
    http_server,
    image_part,
    openai_client,
    picture,
    text_of,
    tone,
)

GREEDY = {"temperature": 0, "max_tokens": 12}
COLOUR = "What colour is this image?"


def ask(gateway, *parts, **fields):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return gateway.chat(messages=[{"role": "user", "content": content}], **GREEDY | fields)


def usage(response):
    found = response.json()["usage"]
    return found["prompt_tokens"], found["prompt_tokens_details"]["cached_tokens"]


def llama_server(source, **more):
    options = {"command": [str(assets.llama_server())]}
    return {"engine": "llama-server", "source": str(source), "options": options, **more}


def test_one_name_takes_text_to_one_model_and_pictures_to_another():
    variants = [
        {"name": "reads", "source": assets.SMOL, "context": 1024},
        {"name": "sees", "source": str(assets.smolvlm_gguf()), "context": 1024},
    ]
    media = {"allowed_domains": ["127.0.0.1"], "allowed_networks": ["127.0.0.1/32"]}
    with (
        http_server(lambda request: request.answer(200, picture(request.path[1:]))) as url,
        run_gateway({"models": {"m": {"variants": variants}}, "media": media}) as gateway,
    ):
        for colour in ("red", "blue"):
            linked = {"type": "image_url", "image_url": {"url": f"{url}/{colour}"}}
            for part in (image_part(colour), linked):
                seen = ask(gateway, part, COLOUR)
                assert re.findall("red|blue", text_of(seen).lower())[0] == colour
                assert seen.headers["x-infermux-variant"] == "sees"
            read = ask(gateway, QUESTION)
            assert ("Paris" in text_of(read), read.headers["x-infermux-variant"]) == (True, "reads")
        call = {"id": "c", "function": {"name": "look", "arguments": "{}"}}
        messages = [
            {"role": "user", "content": "Take a photo."},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": [image_part("green")]},
            {"role": "user", "content": COLOUR},
        ]
        assert "green" in text_of(gateway.chat(messages=messages, **GREEDY)).lower()
        assert gateway.metric("media_fetches_total", outcome="fetched") == 2


def test_llama_server_is_given_the_projector():
    with run_gateway(
        {"models": {"m": llama_server(assets.smolvlm_gguf(), context=1024)}}
    ) as gateway:
        # How it would begin a sentence of its own is a near tie.
        schema = {"name": "colour", "schema": {"enum": ["red", "green", "blue"]}}
        named = {"type": "json_schema", "json_schema": schema}
        seen = ask(gateway, image_part("blue"), COLOUR, response_format=named)
    assert (json.loads(text_of(seen)), usage(seen)[0] > 64) == ("blue", True)


def check_files(client):
    def answer(model, part, question):
        turn = {"role": "user", "content": [part, {"type": "text", "text": question}]}
        reply = client.chat.completions.create(
            model=model, messages=[turn], **GREEDY | {"max_tokens": 24}
        )
        return reply.choices[0].message.content.lower()

    # Given other shapes, it sees black too on llama-server.
    colours, square = re.compile(r"\b(?:red|green|blue)\b"), (64, 64)
    for colour in ("red", "blue"):
        photo = {
            "type": "image_url",
            "image_url": {"url": data_url(assets.heic(picture(colour, square)))},
        }
        assert colours.findall(answer("sees", photo, COLOUR))[:1] == [colour]
    for pair in (("red", "blue"), ("green", "red")):
        clip = {
            "type": "video_url",
            "video_url": {"url": data_url(video(*pair, size=square), "video/mp4")},
        }
        said = answer("sees", clip, "Which two colours are in the video?")
        assert set(colours.findall(said)) == set(pair)
    report = data_url(pdf("The name of the ship is Marigold."), "application/pdf")
    part = {"type": "file", "file": {"filename": "log.pdf", "file_data": report}}
    assert "marigold" in answer("reads", part, "What is the name of the ship?")


def test_a_photo_a_video_and_a_pdf():
    sees, reads = (
        {"source": str(s), "context": 1024} for s in (assets.smolvlm_gguf(), assets.SMOL)
    )
    with client_for(sees=sees, reads=reads) as (_, client):
        check_files(client)


SEEING = {
    "gemma4-llamacpp": (
        assets.tiny_gemma_with_projector,
        EXACT_LLAMACPP | {"swa_full": True, "batch": 1280},
    ),
    "gemma4-openvino": (assets.tiny_gemma_ir, EXACT_OPENVINO),
    "gemma3-openvino": (assets.tiny_gemma3_ir, EXACT_OPENVINO),
    "gemma3-plain": (assets.tiny_gemma3_ir, EXACT_OPENVINO | {"pipeline": "plain"}),
}


class TestTinyGemma:
    """Random weights: a reply means nothing, but changes if its prompt does."""

    @pytest.fixture(scope="class", params=SEEING)
    @classmethod
    def gateway(cls, request):
        source, options = SEEING[request.param]
        variant = {"source": str(source()), "context": 2048, "options": options}
        with run_gateway({"models": {"m": variant}}) as gateway:
            gateway.kind = request.param
            yield gateway

    def test_images_keep_their_places_and_are_told_apart(self, gateway):
        red, blue, words = image_part("red"), image_part("blue"), "Some words. " * 30
        prompts = [(words, red, "and", blue), (words, blue, "and", red), (words, "and", red, blue)]
        # Without the penalty, random weights repeat one token.
        varied = {"repetition_penalty": 100, "max_tokens": 8}
        replies = [ask(gateway, *parts, **varied) for parts in prompts]
        assert len({text_of(reply) for reply in replies}) == 3
        again = ask(gateway, *prompts[2], **varied)
        assert text_of(again) == text_of(replies[2])
        if "plain" not in gateway.kind:
            assert 64 <= usage(replies[1])[1] <= usage(ask(gateway, words))[0]
            assert usage(again)[1] > 0.9 * usage(again)[0]

    def test_odd_shapes_beside_other_requests(self, gateway):
        parts = [image_part("red", size) for size in ((1, 1), (9000, 1), (2, 700))] + ["Hi"] * 3
        with ThreadPoolExecutor(6) as pool:
            replies = list(pool.map(lambda part: ask(gateway, part, "<|image|>"), parts))
        assert [reply.status_code for reply in replies] == [200] * 6

    def test_images_count_towards_the_window(self, gateway):
        error_of(ask(gateway, *[image_part()] * 120), 400, "context_length_exceeded")

    def test_audio_is_heard_or_refused(self, gateway):
        if "llamacpp" not in gateway.kind:
            assert "audio" in error_of(ask(gateway, audio_part()), 400, "unsupported_modality")
            return
        clips = audio_part(200), audio_part(3000), audio_part(200, 35), audio_part(200, 0.001)
        replies = [ask(gateway, clip, "What is this?", logprobs=True) for clip in clips]
        assert len({str(reply.json()["choices"]) for reply in replies}) == 4
        assert usage(replies[2])[0] > usage(replies[0])[0] + 500


def test_audio_passes_over_an_engine_that_would_ignore_it():
    sources = assets.tiny_gemma_ir(), assets.tiny_gemma_with_projector()
    variants = [{"source": str(source)} for source in sources]
    with run_gateway({"models": {"m": {"variants": variants, "context": 1024}}}) as gateway:
        assert ask(gateway, audio_part(), "Hi").headers["x-infermux-engine"] == "llamacpp"


@contextlib.contextmanager
def client_for(**models):
    with run_gateway({"models": models}) as gateway, openai_client(gateway) as client:
        yield gateway, client


def test_embeddings_agree_across_engines():
    texts = ["A cat sits on the mat.", "A kitten lies on a rug.", "Interest rates rose 北京 again."]
    models = {
        "ir": {"source": str(assets.minilm_ir())},
        "gguf": {"source": str(assets.minilm_gguf())},
    }
    with client_for(**models, server=llama_server(assets.minilm_gguf())) as (gateway, client):
        found = {}
        for name in ("ir", "gguf", "server"):
            reply = client.embeddings.create(model=name, input=texts)
            found[name] = (
                np.array([item.embedding for item in reply.data]),
                reply.usage.prompt_tokens,
            )
            too_long = gateway.http.post(
                "/v1/embeddings", json={"model": name, "input": "a " * 600}
            )
            error_of(too_long, 400, "context_length_exceeded")
            assert "/v1/embeddings" in error_of(gateway.chat(model=name), 400, "invalid_request")
        ids = client.embeddings.create(model="ir", input=[101, 4937, 102]).data[0].embedding
        assert ids == client.embeddings.create(model="ir", input="cat").data[0].embedding
    vectors, tokens = found["ir"]
    assert vectors.shape == (3, 384)
    assert vectors[0] @ vectors[1] > 0.5 > 0.2 > vectors[0] @ vectors[2]
    for other, count in found.values():
        assert ((vectors * other).sum(axis=1) > 0.999).all()
        assert count == tokens


def test_reranking_200_documents():
    documents = [f"Product {number} ships in a cardboard box." for number in range(200)]
    documents[137] = "Paris is the capital and largest city of France."
    body = {"query": QUESTION, "documents": documents, "return_documents": True}
    with client_for(m={"source": str(assets.reranker_ir())}) as (gateway, _):
        best, second, *rest = gateway.http.post("/v1/rerank", json=body).json()["results"]
        too_long = gateway.http.post("/v1/rerank", json=body | {"documents": ["a", "b " * 600]})
    assert (best["index"], best["document"]["text"], len(rest)) == (137, documents[137], 198)
    assert best["relevance_score"] > 0.9 > 0.01 > second["relevance_score"]
    assert "documents[1]" in error_of(too_long, 400, "context_length_exceeded")


def test_whisper_transcribes_speech():
    speech = assets.speech().read_bytes()
    with client_for(m={"source": str(assets.whisper_ir())}) as (gateway, client):

        def transcribe(data=speech, **fields):
            return client.audio.transcriptions.create(model="m", file=("a.bin", data), **fields)

        assert "new york times" in transcribe(prompt="The moon.", language="en").text.lower()
        verbose = transcribe(response_format="verbose_json")
        assert (verbose.language, round(verbose.duration)) == ("en", 17)
        assert "moon" in verbose.text.lower()
        assert 0 <= verbose.segments[0].start < verbose.segments[-1].end <= verbose.duration + 0.01
        assert re.match(r"1\n00:00:0\d,\d{3} --> ", transcribe(response_format="srt"))
        assert transcribe(tone(0)).text == ""
        unknown = gateway.http.post(
            "/v1/audio/transcriptions", files={"file": speech}, data={"language": "xx"}
        )
        assert "'xx'" in error_of(unknown, 400, "invalid_request")
