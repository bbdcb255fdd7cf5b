"""Replies from LiteRT-LM, one at a time, each continuing the last one's conversation if it can."""

import contextlib
import secrets
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import litert_lm

from infermux.sdk import (
    MEDIA_MARK,
    ContextLengthExceeded,
    EngineFailed,
    InvalidRequest,
    Job,
    Media,
    MediaTokens,
    Sampling,
    SerialBackend,
    Weights,
    content_token,
    quote,
    samples,
)
from infermux.sdk.unstable import ReplyWriter
from infermux_plugins.litert.bundle import read_bundle
from infermux_plugins.litert.info import BundleInfo
from infermux_plugins.litert.messages import RAW_TEMPLATE, ChannelMarkers, media_marker, message
from infermux_plugins.litert.schemas import Constraint
from infermux_plugins.litert.tokenizer import BundleTokenizer

# The runtime's own default is 1, which never samples.
_DEFAULT_TOP_K = 64
# Gemma 4's sizes of media in tokens, which are the largest of any known bundle.
_IMAGE_TOKENS, _SAMPLES_PER_TOKEN, _MARKER_TOKENS = 280, 640, 5
_POLL_SECONDS = 0.05


@dataclass
class _Prepared:
    # The prompt, without the token that the runtime begins with.
    text: str
    constraint: Constraint | None


@dataclass
class _Session:
    conversation: Any
    # The settings that cannot change once a conversation is created.
    settings: tuple[object, ...]
    # What the KV cache holds, up to the token that ended the last reply.
    text: str = ""
    media: list[int] = field(default_factory=list)


class LiteRtBackend(SerialBackend[_Prepared]):
    def __init__(self, engine: Any, weights: Weights, info: BundleInfo, context: int) -> None:
        super().__init__()
        self._engine, self._info, self._context = engine, info, context
        bundle = read_bundle(weights.path)
        self._channels = bundle.channels
        self.tokenizer = BundleTokenizer(engine, weights, bundle)
        encoders = {"image": engine.vision_backend, "audio": engine.audio_backend}
        self._markers = {name: media_marker(engine, name) for name in encoders if encoders[name]}
        self._session: _Session | None = None

    def media_tokens(self, media: Media) -> MediaTokens:
        """Return an upper bound. The true count is known only after the prefill."""
        if media.modality == "image":
            size = self._info.image_tokens if self._info.image_tokens > 0 else _IMAGE_TOKENS
        else:
            size = len(samples(media)) // _SAMPLES_PER_TOKEN
        return MediaTokens([content_token(media)] * (size + _MARKER_TOKENS), size + _MARKER_TOKENS)

    def prepare(self, job: Job) -> _Prepared:
        job.ignored_settings = ("min_p",)
        if (job.sampling.repetition_penalty or 1) < 1:
            cause = "LiteRT-LM takes no `repetition_penalty` below 1."
            raise InvalidRequest(cause, "Raise it.", param="repetition_penalty")
        if not (text := job.text.removeprefix(self.tokenizer.opening)):
            raise InvalidRequest("The prompt is empty.", "Send some text.", param="prompt")
        # As text, a marker that a user wrote takes a token more or less.
        size = sum(len(self.tokenizer.encode(part)) for part in job.text.split(MEDIA_MARK))
        size += sum(token < 0 for token in job.tokens)
        if size >= self._context:
            raise ContextLengthExceeded.of(size, self._context)
        constraint = None if job.schema is None else Constraint(job.schema)
        job.max_tokens = min(job.max_tokens, self._context - size)
        return _Prepared(text, constraint)

    def serve(self, job: Job, prepared: _Prepared) -> None:
        reply = None
        try:
            session, pending = self._resume(job, prepared)
            reply = self._reply(job, prepared, session, pending)
        except RuntimeError as error:
            said = quote(str(error).partition("\n")[0], 300)
            raise EngineFailed(f"LiteRT-LM failed: {said}.", "Retry.") from None
        finally:
            # A conversation that was cancelled never answers again, and none can be rewound.
            if reply is None:
                self._close_session()
        if reply is not None:
            session.text = prepared.text + reply
            session.media = [content_token(item) for item in job.media]

    def _resume(self, job: Job, prepared: _Prepared) -> tuple[_Session, str]:
        """Return a session, reused if possible, and the text that it has yet to prefill."""
        sampling, session = job.sampling, self._session
        sampler = job.is_greedy, job.temperature, sampling.top_k, job.top_p
        settings = sampler, bool(prepared.constraint), job.cache_salt
        # A seed takes effect only in a new conversation.
        if session and session.settings == settings and sampling.seed is None:
            media = [content_token(item) for item in job.media[: len(session.media)]]
            for end in map(self.tokenizer.spell, self.tokenizer.vocabulary.ends):
                pending = prepared.text.removeprefix(session.text + end)
                if 0 < len(pending) < len(prepared.text) and media == session.media:
                    return session, pending
        self._close_session()
        guidance = litert_lm.LiteRtLmConstraintProviderType.LL_GUIDANCE
        constrained = litert_lm.ConstrainedDecodingConfig(enable=False, provider=guidance)
        conversation = self._engine.create_conversation(
            chat_template=RAW_TEMPLATE,
            automatic_tool_calling=False,
            filter_channel_content_from_kv_cache=False,
            sampler_config=self._sampler(job),
            constrained_decoding_config=constrained if prepared.constraint else None,
            # A drafter knows nothing of the grammar.
            enable_speculative_decoding=False if prepared.constraint else None,
        )
        # Natively, `enable` only adds Gemma's own tool grammar, which takes seconds to build and
        # refuses other vocabularies. The Python side insists on it before it passes a schema on.
        constrained.enable = True
        self._session = _Session(conversation, settings)
        return self._session, prepared.text

    def _sampler(self, job: Job) -> Any:
        sampling = job.sampling
        if job.is_greedy:
            return litert_lm.SamplerConfig(top_k=1, top_p=1.0, temperature=1.0, seed=0)
        top_k = sampling.top_k if sampling.top_k and sampling.top_k > 0 else _DEFAULT_TOP_K
        return litert_lm.SamplerConfig(
            top_k=min(top_k, self.tokenizer.vocabulary.size),
            top_p=job.top_p,
            temperature=job.temperature,
            seed=secrets.randbits(31) if sampling.seed is None else sampling.seed % 2**31,
        )

    def _reply(self, job: Job, prepared: _Prepared, session: _Session, pending: str) -> str | None:
        """Generate a reply. Returns its text, or None if the session cannot be continued."""
        conversation, constraint = session.conversation, prepared.constraint
        media = job.media[len(session.media) :]
        job.cached = conversation.token_count if session.text else 0
        chunks = conversation.send_message_async(
            message(pending, media, self._markers),
            max_output_tokens=job.max_tokens,
            repetition_penalty_config=_penalties(job.sampling),
            response_format=constraint and litert_lm.ResponseFormat.json(constraint.schema),
        )
        channels, reply = ChannelMarkers(self._channels, pending), ""
        writer = ReplyWriter(job, self.tokenizer)
        with self._cancel_when_unwanted(job, conversation):
            for text in filter(None, map(channels.text_of, chunks)):
                reply += text
                if not constraint or constraint.streams:
                    writer.write_text(constraint.restore(text) if constraint else text)
        if not self.wanted(job):
            return None
        total, last = conversation.token_count, conversation.get_benchmark_info()
        job.measured = job.cached + last.last_prefill_token_count
        if media:
            job.measured = total - last.last_decode_token_count
        written = total - job.measured
        cut = written >= job.max_tokens or total >= self._context
        if constraint and not cut:
            constraint.check(constraint.restore(reply))
        # A chunk may hold several tokens, and the last token has none.
        rest = constraint.restore(reply) if constraint and not constraint.streams else ""
        if rest or written > writer.num_tokens:
            writer.write_text(rest, written - writer.num_tokens)
        writer.end("length" if cut else "stop")
        whole = not (cut or constraint) and len(self.tokenizer.encode(reply)) + 1 == written
        return reply if whole else None

    @contextlib.contextmanager
    def _cancel_when_unwanted(self, job: Job, conversation: Any) -> Iterator[None]:
        """Cancel from another thread, since this one is blocked for as long as a prompt takes."""
        done = threading.Event()

        def watch() -> None:
            while not done.wait(_POLL_SECONDS):
                if not self.wanted(job):
                    conversation.cancel_process()

        watcher = threading.Thread(target=watch, name="infermux-litert-cancel", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()

    def _close_session(self) -> None:
        if self._session:
            self._session.conversation.close()
        self._session = None

    def close(self) -> None:
        self._close_session()
        self._engine.close()


def _penalties(sampling: Sampling) -> Any:
    names = ("repetition_penalty", "presence_penalty", "frequency_penalty")
    given = {name: value for name in names if (value := getattr(sampling, name))}
    return litert_lm.RepetitionPenaltyConfig(**given) if given else None
