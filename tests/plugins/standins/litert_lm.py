"""A stand-in for litert-lm-api, for what no model or device at hand can run.

The heavy tests compare its signatures with the real package's. Its model has a token for each
byte, and plays `replies`: lists of text, or of `(channel, text)`.
"""

import enum
import json
import re
import threading
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

replies, engines = [], []
MEDIA_TOKENS = 100
LogSeverity = enum.IntEnum("LogSeverity", {"ERROR": 4})
LiteRtLmModality = enum.IntEnum("LiteRtLmModality", {"TEXT": 0, "VISION": 1, "AUDIO": 2})
LiteRtLmConstraintProviderType = enum.IntEnum("LiteRtLmConstraintProviderType", {"LL_GUIDANCE": 1})


def set_min_log_severity(severity):
    assert severity in LogSeverity


class Backend:
    @dataclass(kw_only=True)
    class CPU:
        thread_count: int | None = None

    @dataclass(kw_only=True)
    class GPU:
        pass

    @dataclass(kw_only=True)
    class NPU:
        litert_dispatch_lib_dir: str | None = None


@dataclass
class SamplerConfig:
    top_k: int | None = None
    top_p: float | None = None
    temperature: float | None = None
    seed: int | None = None


@dataclass
class RepetitionPenaltyConfig:
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None


@dataclass
class ConstrainedDecodingConfig:
    enable: bool = True
    provider: LiteRtLmConstraintProviderType | None = None


@dataclass
class ResponseFormat:
    schema_or_pattern: str

    @classmethod
    def json(cls, schema):
        return cls(json.dumps(schema))


class Message:
    def __init__(self, chunk):
        self.channels, self._text = ({}, chunk) if isinstance(chunk, str) else (dict([chunk]), "")

    def __str__(self):
        return self._text


class ModelInfo:
    def __init__(self, model_path):
        data = Path(model_path).read_bytes()
        self._graphs = graphs = json.loads(data.rpartition(b"\n")[2])
        self.max_context_tokens = graphs.get("context", 2048)
        self.is_dynamic_context = self.max_context_tokens > 4096
        self.max_vision_token_budget = -1
        self.input_modalities = SimpleNamespace(
            vision=b"vision_encoder" in data, audio=b"audio_encoder" in data
        )
        self.llm = SimpleNamespace(has_speculative_decoding_support=lambda: b"mtp_drafter" in data)

    def supported_backends_for_modality(self, modality):
        return self._graphs.get(modality.name, ["cpu", "gpu"])

    def __enter__(self):
        return self

    def __exit__(self, exc_type, exc_val, exc_tb):
        pass


class Engine:
    def __init__(
        self,
        model_path,
        backend,
        max_num_tokens=None,
        cache_dir=None,
        vision_backend=None,
        audio_backend=None,
        enable_benchmark=False,
        **kwargs,
    ):
        info = ModelInfo(model_path)
        self.enable_speculative_decoding = kwargs.pop("enable_speculative_decoding", None)
        assert not kwargs and enable_benchmark and max_num_tokens <= info.max_context_tokens
        if self.enable_speculative_decoding and not info.llm.has_speculative_decoding_support():
            raise RuntimeError("Failed to create LiteRT-LM engine")
        self.backend, self.vision_backend = backend, vision_backend
        self.audio_backend = audio_backend
        self.bos_token_id, self.eos_token_ids = 256, [[257], [46, 257]]
        self.conversations, self.closed = [], False
        engines.append(self)

    def tokenize(self, text):
        """As SentencePiece does, it finds user-defined tokens, and not the control token 256."""
        known = {"<turn|>": 257, "<|turn>": 258}
        parts = re.split(r"(<turn\|>|<\|turn>)", text.partition("\0")[0])
        return [t for part in parts for t in ([known[part]] if part in known else part.encode())]

    def create_conversation(
        self,
        *,
        automatic_tool_calling=True,
        filter_channel_content_from_kv_cache=None,
        sampler_config=None,
        constrained_decoding_config=None,
        chat_template=None,
        enable_speculative_decoding=None,
    ):
        assert not automatic_tool_calling
        if constrained_decoding_config and constrained_decoding_config.enable:
            raise RuntimeError("Failed to create conversation")
        self.conversations.append(Conversation(self))
        self.conversations[-1].settings = SimpleNamespace(**locals())
        return self.conversations[-1]

    def close(self):
        self.closed = True


class Conversation:
    def __init__(self, engine):
        self._engine, self._cancelled = engine, threading.Event()
        self.sent, self.token_count, self.closed = [], 0, False

    def render_message_to_string(self, message):
        return "".join(part.get("text") or f"<|{part['type']}|>" for part in message["content"])

    def send_message_async(
        self,
        message,
        *,
        repetition_penalty_config=None,
        max_output_tokens=None,
        response_format=None,
    ):
        assert not (self.closed or self._cancelled.is_set())
        assert not response_format or self.settings.constrained_decoding_config.enable
        self.sent.append(SimpleNamespace(**locals()))
        text, *media = message["content"]
        wanted = re.findall(r"<\|(image|audio)\|>|<start_of_image>", text["text"])
        if wanted != [item["type"] for item in media]:
            raise RuntimeError(
                "INVALID_ARGUMENT: Provided less images than expected in the prompt."
            )
        read = len(self._engine.tokenize(text["text"])) + MEDIA_TOKENS * len(media)
        read, written = read + (not self.token_count), 0
        for chunk in replies.pop(0) if replies else ["Hello", "."]:
            if chunk == "hang":
                self._cancelled.wait(300)
                return
            written += len((chunk if isinstance(chunk, str) else chunk[1]).encode())
            yield Message(chunk)
        written = min(written + 1, max_output_tokens)
        self.token_count += read + written
        self._last = SimpleNamespace(last_prefill_token_count=read, last_decode_token_count=written)

    def get_benchmark_info(self):
        return self._last

    def cancel_process(self):
        self._cancelled.set()

    def close(self):
        self.closed = True

    def __enter__(self):
        return self

    def __exit__(self, exc_type, exc_val, exc_tb):
        self.close()
