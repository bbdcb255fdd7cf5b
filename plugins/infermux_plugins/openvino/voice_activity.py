"""Finding speech in a recording with Silero's detector, since Whisper invents words elsewhere."""

from collections.abc import Callable, Iterator

import numpy as np
import openvino
import structlog
from numpy.typing import NDArray

from infermux.sdk import InfermuxError, tool_environment

Samples = NDArray[np.float32]
# Returns the probability that each frame of the samples is speech.
Detector = Callable[[Samples], Samples]

SAMPLE_RATE = 16_000
# Silero's own wheel, under the MIT licence. Only its model file is used.
_PACKAGE, _PACKAGE_BYTES = "silero-vad==6.3", 30 * 2**20
_MODEL_FILE = "silero_vad_16k_sequence.onnx"
# In samples. The model takes each frame together with the end of the one before.
_FRAME, _CONTEXT = 512, 64
_STATE_SHAPE = (1, 1, 128)
_FRAMES_PER_CALL = 256
# Speech is a run of frames above the end threshold, with at least one above the start threshold.
_START_THRESHOLD, _END_THRESHOLD = 0.5, 0.2
_PAD_BEFORE, _PAD_AFTER = SAMPLE_RATE // 5, 2 * SAMPLE_RATE // 5
# A pause up to this long does not split a span of speech, so that Whisper has the context.
_MAX_PAUSE_SAMPLES = 2 * SAMPLE_RATE
# Quiet sound is amplified up to this peak, by at most 60 dB.
_TARGET_PEAK, _MAX_GAIN = 0.25, 1000

log = structlog.get_logger()


def load_detector() -> Detector | None:
    """Load Silero's detector. Return None if its file is not here and cannot be fetched."""
    try:
        environment = tool_environment(_PACKAGE, _PACKAGE_BYTES).parent.parent
    except InfermuxError as error:
        log.warning("speech will be found by its loudness alone", reason=str(error))
        return None
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    model = openvino.Core().compile_model(next(environment.rglob(_MODEL_FILE)), "CPU", settings)
    request = model.create_infer_request()

    def probabilities(audio: Samples) -> Samples:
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

    return probabilities


def by_loudness(audio: Samples) -> Samples:
    """Detect speech by loudness: any sound above the lowest bits of a 16-bit sample counts."""
    frames = np.pad(audio, (0, -len(audio) % _FRAME)).reshape(-1, _FRAME)
    return np.asarray(np.abs(frames).max(axis=1, initial=0) > 2**-12, np.float32)


def amplified(audio: Samples) -> Samples:
    peak = float(np.abs(audio).max(initial=0))
    return audio * np.float32(max(_TARGET_PEAK / max(peak, _TARGET_PEAK / _MAX_GAIN), 1))


def speech_spans(audio: Samples, detector: Detector) -> Iterator[tuple[int, int]]:
    """Yield the start and end, in samples, of each span of speech, with a little padding."""
    scores = detector(audio)
    edges = np.flatnonzero(np.diff(scores >= _END_THRESHOLD, prepend=False, append=False))
    frames = [(a, b) for a, b in edges.reshape(-1, 2) if scores[a:b].max() >= _START_THRESHOLD]
    runs = [(a * _FRAME, b * _FRAME) for a, b in frames]
    first = 0
    for at, (_, end) in enumerate(runs):
        if at + 1 == len(runs) or runs[at + 1][0] - end > _MAX_PAUSE_SAMPLES:
            yield int(max(runs[first][0] - _PAD_BEFORE, 0)), int(min(end + _PAD_AFTER, len(audio)))
            first = at + 1
