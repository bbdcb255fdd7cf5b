"""Speech from a loaded Piper voice."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import openvino
from numpy.typing import NDArray

from infermux.sdk import (
    InvalidModel,
    InvalidRequest,
    Placement,
    Speak,
    Speech,
    TaskBackend,
    encode_speech,
    quote,
    release_memory,
)
from infermux_plugins.piper import phonemes
from infermux_plugins.piper.format import read_voice
from infermux_plugins.piper.options import Options

# A client that was written for OpenAI names one of these, and means any voice.
_OPENAI_VOICES = (
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable", "marin", "nova", "onyx"),
    *("sage", "shimmer", "verse", "default"),
)
_PAUSE_SECONDS = 0.2
_MAX_CACHED_KERNELS = 16
# Every utterance has a length of its own, so kernels that were kept would seldom be used again.
_SETTINGS = {"CPU_RUNTIME_CACHE_CAPACITY": "0", "INFERENCE_PRECISION_HINT": "f32"}


class Speaker(TaskBackend):
    def __init__(self, file: Path, name: str, options: Options, placement: Placement) -> None:
        self._voice, self._options = read_voice(file), options
        self._names = {*_OPENAI_VOICES, name.casefold(), file.stem.casefold()}
        clusters = sorted(map("".join, self._voice.vowel_clusters or ()), key=len, reverse=True)
        self._phoneme = re.compile("|".join([*map(re.escape, clusters), "."]))
        speaks = self._voice.phoneme_type == "espeak"
        self._espeak = phonemes.Espeak(self._voice.espeak.voice) if speaks else None
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(_MAX_CACHED_KERNELS))
        core = openvino.Core()
        core.set_property({"ENABLE_MMAP": False})
        try:
            model = core.compile_model(
                file, "CPU", _SETTINGS | {"INFERENCE_NUM_THREADS": placement.threads}
            )
        except RuntimeError as error:
            cause = f"OpenVINO could not load {file}: {quote(str(error)[-300:], 300)}."
            raise InvalidModel(cause, "Fetch the voice again.") from None
        self._inputs = {port.any_name for port in model.inputs}
        self._model, self._request = model, model.create_infer_request()

    def speech(self, task: Speak) -> Iterator[Speech]:
        speaker = self._speaker_id(task.voice)
        clauses = self._espeak.clauses if self._espeak else phonemes.letter_clauses
        passages = map(clauses, phonemes.passages(task.text))
        said = itertools.chain.from_iterable(map(phonemes.utterances, passages))
        # Punctuation alone is a pause.
        first = list(itertools.islice(said, 2)) or [""]
        parts = (self._synthesize(one, speaker) for one in itertools.chain(first, said))
        rate = self._voice.audio.sample_rate
        try:
            yield from encode_speech(
                parts, rate, task.format, speed=task.speed, whole=len(first) == 1
            )
        finally:
            # The model's buffers never shrink by themselves.
            self._model.release_memory()
            release_memory()

    def _speaker_id(self, name: str | None) -> int:
        voice = self._voice
        if name and (found := voice.speaker(name)) is not None:
            return found
        if name and name.casefold() not in self._names:
            remedy = f"{voice.choices(name)} Any of OpenAI's names, such as alloy, is the default."
            raise InvalidRequest(f"There is no voice {quote(name)}.", remedy, param="voice")
        chosen = voice.speaker(self._options.speaker or "")
        return voice.default_speaker_id if chosen is None else chosen

    def _synthesize(self, utterance: str, speaker: int) -> NDArray[np.float32]:
        voice, options = self._voice, self._options
        pause = np.zeros(int(voice.audio.sample_rate * _PAUSE_SECONDS), np.float32)
        if not utterance:
            return pause
        known = voice.phoneme_id_map
        marks = ["^", *filter(known.__contains__, self._phoneme.findall(utterance))]
        ids = [number for mark in marks for number in (*known[mark], *known["_"])] + known["$"]
        noise = voice.inference.noise_scale if options.noise_scale is None else options.noise_scale
        width = voice.inference.noise_w if options.noise_w is None else options.noise_w
        given = {
            "input": np.array([ids], np.int64),
            "input_lengths": np.array([len(ids)], np.int64),
            "scales": np.array([noise, voice.inference.length_scale, width], np.float32),
            "sid": np.array([speaker], np.int64),
        }
        sound = self._request.infer({name: given[name] for name in self._inputs})[0].ravel()
        # Normalize the peak: voices differ widely in loudness, and some exceed 1.
        sound = sound * (0.9 / max(float(np.abs(sound).max(initial=0)), 0.05))
        return np.concatenate([sound, pause])

    def close(self) -> None:
        self._model = self._request = None
        if self._espeak:
            self._espeak.close()
