"""Asking in each dialect, and reading what comes back as a client would."""

import json
from dataclasses import dataclass

PATHS = {
    "chat": "/v1/chat/completions",
    "completions": "/v1/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
    "ollama_chat": "/api/chat",
    "ollama_generate": "/api/generate",
}


@dataclass
class Reply:
    text: str = ""
    # "ok" or an error code, once the dialect has marked the end.
    outcome: str | None = None
    message: str = ""
    prompt: int = 0
    completion: int = 0


def body_of(api, model, prompt, limit, stream):
    body = {"model": model, "stream": stream, "temperature": 0}
    if api.startswith("ollama"):
        said = {"messages": [{"role": "user", "content": prompt}]}
        options = {"num_predict": limit, "temperature": body.pop("temperature")}
        return body | {"options": options} | (said if api == "ollama_chat" else {"prompt": prompt})
    if api == "responses":
        return body | {"input": prompt, "max_output_tokens": limit}
    body["max_tokens"] = limit
    if stream and api != "messages":
        body["stream_options"] = {"include_usage": True}
    if api == "completions":
        return body | {"prompt": prompt}
    return body | {"messages": [{"role": "user", "content": prompt}]}


def reply_of(api, response, stream):
    """What a response says, as far as it has come."""
    if api.startswith("ollama"):
        return _ollama(response)
    reply, read = Reply(), _READERS[api]
    if stream and response.status == 200:
        for event in response.body.split(b"\n\n")[:-1]:
            if data := event.partition(b"data: ")[2]:
                if reply.outcome and (api, data) == ("responses", b"[DONE]"):
                    continue
                if reply.outcome:
                    raise ValueError(f"an event followed the end: {bytes(data)}")
                if data == b"[DONE]":
                    reply.outcome = "ok"
                elif not failed(reply, item := json.loads(data)):
                    read(reply, item)
    elif response.complete:
        if failed(reply, item := json.loads(response.body)) == (response.status == 200):
            raise ValueError(f"status {response.status} came with {item}")
        if response.status == 200:
            read(reply, item)
            reply.outcome = "ok"
    return reply


def failed(reply, item):
    if error := item.get("response", item).get("error"):
        reply.outcome, reply.message = error["code"], error["message"]
    return bool(error)


def _ollama(response):
    """Its errors have no code. The gateway's counters show whether this guesses them right."""
    reply, lines = Reply(), response.body.split(b"\n")
    for item in map(json.loads, filter(None, lines if response.complete else lines[:-1])):
        if reply.outcome:
            raise ValueError(f"a line followed the end: {item}")
        if message := item.get("error"):
            codes = {400: "invalid_request", 404: "model_not_found"}
            reply.outcome, reply.message = codes.get(response.status, "engine_failed"), message
            continue
        reply.text += item["message"]["content"] if "message" in item else item["response"]
        if item["done"]:
            reply.outcome = "ok"
            reply.prompt, reply.completion = item["prompt_eval_count"], item["eval_count"]
    return reply


def _chat(reply, item):
    for choice in item["choices"]:
        message = choice.get("delta") or choice.get("message") or {}
        reply.text += choice.get("text") or message.get("content") or ""
    if usage := item.get("usage"):
        reply.prompt, reply.completion = usage["prompt_tokens"], usage["completion_tokens"]


def _responses(reply, item):
    kind = item.get("type")
    if kind is None:
        reply.text = "".join(part["text"] for out in item["output"] for part in out["content"])
    elif kind == "response.output_text.delta":
        reply.text += item["delta"]
    elif kind in ("response.completed", "response.incomplete"):
        reply.outcome = "ok"
    if usage := item.get("response", item).get("usage"):
        reply.prompt, reply.completion = usage["input_tokens"], usage["output_tokens"]


def _messages(reply, item):
    if item["type"] == "message":
        reply.text = "".join(block["text"] for block in item["content"])
    elif item["type"] == "content_block_delta":
        reply.text += item["delta"].get("text", "")
    elif item["type"] == "message_stop":
        reply.outcome = "ok"
    if usage := item.get("usage"):
        reply.prompt = usage["input_tokens"] + usage["cache_read_input_tokens"]
        reply.completion = usage["output_tokens"]


_READERS = {"chat": _chat, "completions": _chat, "responses": _responses, "messages": _messages}
