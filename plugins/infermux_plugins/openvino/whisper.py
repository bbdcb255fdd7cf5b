"""Transcription and translation with Whisper."""

import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from infermux.sdk import (
    InvalidRequest,
    Segment,
    TaskBackend,
    Tokenizer,
    Transcribe,
    Transcript,
    Translate,
    did_you_mean,
    quote,
    samples,
)
from infermux_plugins.openvino import voice_activity as vad
from infermux_plugins.openvino.voice_activity import SAMPLE_RATE, Detector, Samples

# Audio is transcribed in chunks, so that a long recording can be cancelled and never holds the GIL.
_CHUNK_SAMPLES = 120 * SAMPLE_RATE
# With the search for a pause added, a streamed chunk fits in Whisper's window of 30 s.
_STREAMED_CHUNK_SAMPLES = 20 * SAMPLE_RATE
_SEARCH_SAMPLES, _PAUSE_SAMPLES = 10 * SAMPLE_RATE, SAMPLE_RATE // 5
# Whisper detects the language poorly from less speech than this.
_MIN_LANGUAGE_SAMPLES = 5 * SAMPLE_RATE
# Half of the decoder's window, less its special tokens.
_MAX_PROMPT_TOKENS = 220
_MAX_PROMPT_CHARACTERS = 2**14


class WhisperBackend(TaskBackend):
    def __init__(
        self, pipeline: Any, tokenizer: Tokenizer, detector: Detector | None, *, times_words: bool
    ) -> None:
        self._pipeline = pipeline
        self._tokenizer = tokenizer
        self._detector = detector
        self._times_words = times_words

    def transcripts(self, task: Transcribe, abandoned: threading.Event) -> Iterator[Transcript]:
        config = self._config(task)
        chunk_size = _STREAMED_CHUNK_SAMPLES if task.streamed else _CHUNK_SAMPLES
        whole, language = samples(task.audio, SAMPLE_RATE), task.language
        if not self._detector:
            yield Transcript("", left_out=("voice_detection",))
        for first, end in vad.speech_spans(whole, self._detector or vad.by_loudness):
            for offset, audio in _chunks(whole[first:end], chunk_size):
                if config.is_multilingual and not task.language:
                    is_short = len(audio) < _MIN_LANGUAGE_SAMPLES
                    config.language = f"<|{language}|>" if language and is_short else None
                result = self._pipeline.generate(vad.amplified(audio).tolist(), config)
                start, length = first / SAMPLE_RATE + offset, len(audio) / SAMPLE_RATE
                segments = [_segment(one, one.text, start, length) for one in result.chunks or ()]
                words = [_segment(word, word.word, start, length) for word in result.words or ()]
                language = task.language or result.language.strip("<|>")
                yield Transcript("".join(part.text for part in segments), language, segments, words)

    def _config(self, task: Transcribe) -> Any:
        config = self._pipeline.get_generation_config()
        if task.words and not self._times_words:
            cause = "This export of the model gives no times for words on this device."
            raise InvalidRequest(cause, 'Ask for "segment".', param="timestamp_granularities")
        config.return_timestamps, config.word_timestamps = True, task.words
        known = [name.strip("<|>") for name in config.lang_to_id] or ["en"]
        if task.language not in (None, *known):
            cause = f"This model doesn't know the language {quote(task.language or '')}."
            raise InvalidRequest(cause, did_you_mean("", known), param="language")
        if config.is_multilingual:
            config.task = "translate" if isinstance(task, Translate) else "transcribe"
            config.language = task.language and f"<|{task.language}|>"
        if task.prompt:
            # Whisper would read "<|...|>" in the prompt as a special token.
            prompt = task.prompt.replace("<|", "< |")
            is_huge = len(prompt) > _MAX_PROMPT_CHARACTERS
            if is_huge or len(self._tokenizer.encode(prompt)) > _MAX_PROMPT_TOKENS:
                cause = f"`prompt` is longer than {_MAX_PROMPT_TOKENS} tokens."
                raise InvalidRequest(cause, "Shorten it.", param="prompt")
            config.initial_prompt = prompt
        if task.temperature:
            config.do_sample, config.temperature = True, task.temperature
        return config

    def close(self) -> None:
        self._pipeline = None


def _segment(part: Any, text: str, start: float, length: float) -> Segment:
    # A part that runs to the end of the audio has a negative `end_ts`.
    ends = part.start_ts, length if part.end_ts < 0 else part.end_ts
    first, last = (round(start + min(moment, length), 2) for moment in ends)
    return Segment(first, max(first, last), text)


def _chunks(audio: Samples, size: int) -> Iterator[tuple[float, Samples]]:
    """Yield each chunk's start in seconds and its samples, cut at a quiet moment after `size`."""
    start = 0
    while len(audio) - start > size + _SEARCH_SAMPLES:
        near = audio[start + size : start + size + _SEARCH_SAMPLES].reshape(-1, _PAUSE_SAMPLES)
        quietest = int(np.abs(near).sum(axis=1).argmin())
        end = start + size + quietest * _PAUSE_SAMPLES + _PAUSE_SAMPLES // 2
        yield start / SAMPLE_RATE, audio[start:end]
        start = end
    yield start / SAMPLE_RATE, audio[start:]
