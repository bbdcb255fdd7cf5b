"""Finding speech in a recording with Silero's detector, since Whisper invents words elsewhere."""

from collections.abc import Callable, Iterator

import numpy as np
import openvino
import structlog
from numpy.typing import NDArray

from infermux.sdk import InfermuxError, tool_environment

Samples = NDArray[np.float32]
# Gives the chance that each frame of the samples is speech.
Detector = Callable[[Samples], Samples]

RATE = 16_000
# Its makers' wheel, of which only the model's file is used. It is under the MIT licence.
_PACKAGE, _PACKAGE_BYTES = "silero-vad==6.3", 30 * 2**20
_MODEL_FILE = "silero_vad_16k_sequence.onnx"
# The model takes each frame with the last samples of the one before.
_FRAME, _CONTEXT, _STATE_SHAPE = 512, 64, (1, 1, 128)
_FRAMES_PER_CALL = 256
# Speech needs one frame above the first chance, and lasts while the frames are above the second.
_BEGINS, _GOES_ON = 0.5, 0.2
_LEAD, _TAIL = RATE // 5, 2 * RATE // 5
# A shorter pause stays within its stretch of speech, so that Whisper has the context.
_LONG_PAUSE = 2 * RATE
# Quiet sound is amplified up to this peak, by at most 60 dB.
_USUAL_PEAK, _MOST_GAIN = 0.25, 1000

log = structlog.get_logger()


def load_detector() -> Detector | None:
    """None if its file is not here and cannot be fetched."""
    try:
        environment = tool_environment(_PACKAGE, _PACKAGE_BYTES).parent.parent
    except InfermuxError as error:
        log.warning("speech will be found by its loudness alone", reason=str(error))
        return None
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    model = openvino.Core().compile_model(next(environment.rglob(_MODEL_FILE)), "CPU", settings)
    request = model.create_infer_request()

    def chances(audio: Samples) -> Samples:
        state = dict.fromkeys("hc", np.zeros(_STATE_SHAPE, np.float32))
        found, step = [np.zeros(0, np.float32)], _FRAME * _FRAMES_PER_CALL
        for start in range(0, len(audio), step):
            block = amplified(audio[max(start - _CONTEXT, 0) : start + step])
            block = np.pad(block, (0 if start else _CONTEXT, 0))
            block = np.pad(block, (0, -(len(block) - _CONTEXT) % _FRAME))
            frames = np.lib.stride_tricks.sliding_window_view(block, _CONTEXT + _FRAME)[::_FRAME]
            outputs = request.infer({"input": np.ascontiguousarray(frames), **state})
            state = {"h": outputs["hn"], "c": outputs["cn"]}
            found.append(outputs["speech_probs"])
        return np.concatenate(found)

    return chances


def by_loudness(audio: Samples) -> Samples:
    """A detector that takes any sound above the last bits of a 16-bit sample for speech."""
    frames = np.pad(audio, (0, -len(audio) % _FRAME)).reshape(-1, _FRAME)
    return np.asarray(np.abs(frames).max(axis=1, initial=0) > 2**-12, np.float32)


def amplified(audio: Samples) -> Samples:
    peak = float(np.abs(audio).max(initial=0))
    return audio * np.float32(max(_USUAL_PEAK / max(peak, _USUAL_PEAK / _MOST_GAIN), 1))


def speech_spans(audio: Samples, detector: Detector) -> Iterator[tuple[int, int]]:
    """The first sample and the end of each stretch of speech, with a little room around it."""
    chances = detector(audio)
    edges = np.flatnonzero(np.diff(chances >= _GOES_ON, prepend=False, append=False))
    runs = [
        (a * _FRAME, b * _FRAME) for a, b in edges.reshape(-1, 2) if chances[a:b].max() >= _BEGINS
    ]
    first = 0
    for at, (_, end) in enumerate(runs):
        if at + 1 == len(runs) or runs[at + 1][0] - end > _LONG_PAUSE:
            yield int(max(runs[first][0] - _LEAD, 0)), int(min(end + _TAIL, len(audio)))
            first = at + 1
