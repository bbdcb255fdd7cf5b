"""Quiet, noisy and gappy recordings, made from clean speech."""

import io
import wave

import numpy as np

from infermux.media.transcoder import RATE, transcode


def samples_of(sound):
    return np.frombuffer(b"".join(transcode(sound, 600)), "<i2") / 32768


def wav(*channels):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((len(channels), 2, RATE, 0, "NONE", ""))
        sound.writeframes(
            (np.stack(channels, axis=1) * 32767).round().clip(-32768, 32767).astype("<i2").tobytes()
        )
    return file.getvalue()


def zeros(seconds):
    return np.zeros(int(seconds * RATE))


def hiss(seconds, decibels):
    return np.random.default_rng(0).normal(0, 10 ** (decibels / 20), int(seconds * RATE))


def peaking_at(speech, decibels):
    return speech * 10 ** (decibels / 20) / np.abs(speech).max()


def in_noise(speech, decibels_below):
    level = 20 * np.log10(speech.std()) - decibels_below
    return speech + np.resize(hiss(len(speech) / RATE, level), len(speech))


# Each takes speech, and gives a file and the second at which the speech starts in that.
CONDITIONS = {
    "Clean": lambda speech: (wav(speech), 0),
    "Peaking at -62 dBFS": lambda speech: (wav(peaking_at(speech, -62)), 0),
    "In noise 5 dB below it": lambda speech: (wav(in_noise(speech / 2, 5)), 0),
    "One channel inverted": lambda speech: (wav(speech, -speech), 0),
    "After 12 s of zeros": lambda speech: (wav(np.concatenate([zeros(12), speech])), 12),
    "Before 70 s of zeros": lambda speech: (wav(np.concatenate([speech, zeros(70)])), 0),
    "Between 20 s of hiss": lambda speech: (
        wav(np.concatenate([hiss(20, -50), speech, hiss(20, -50)])),
        20,
    ),
}
