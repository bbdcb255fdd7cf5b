"""Whisper's word errors and timing on quiet, noisy and gappy speech, which a Piper voice says.

Give the path of another release's `infermux` command to measure that one.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.tables import print_table
from tests import assets
from tests.engines import recordings
from tests.engines.test_speech import VOICE, hear, say, words
from tests.support import config_file, openai_client, serving

TEXTS = (
    "The weather is cold today. We should stay at home and make some tea.",
    "Please send the report to my office before the meeting on Friday.",
    "A small boat crossed the river while the town was still asleep.",
    "Turn left at the church, and the station is the second building on your right.",
    "She opened the window because the kitchen was full of smoke.",
    "Nobody knew why the lights had gone out so early that evening.",
)


def edit_distance(said, heard):
    row = list(range(len(heard) + 1))
    for number, word in enumerate(said, 1):
        above, row = row, [number]
        for at, other in enumerate(heard):
            row.append(min(above[at] + (word != other), above[at + 1] + 1, row[at] + 1))
    return row[-1]


def measure(client, speeches, condition):
    errors, lags = 0, []
    for text, speech in zip(TEXTS, speeches, strict=True):
        sound, start = condition(speech)
        heard = hear(client, sound, response_format="verbose_json")
        errors += edit_distance(words(text), words(heard.text))
        lags += [abs(segment.start - start) for segment in heard.segments[:1]]
    row = {"Word errors, %": 100 * errors / sum(len(words(text)) for text in TEXTS)}
    return row | {"Error of the start, s": statistics.mean(lags) if lags else float("nan")}


if __name__ == "__main__":
    command = sys.argv[1:] or (sys.executable, "-m", "infermux")
    with tempfile.TemporaryDirectory() as folder:
        config = config_file(Path(folder), {"voice": VOICE, "whisper": {"source": assets.WHISPER}})
        home = {"INFERMUX_HOME": str(assets.CACHE / "home")}
        with (
            serving("--config", config, command=command, env=home) as (gateway, _),
            openai_client(gateway) as client,
        ):
            sounds = (say(client, text, response_format="wav").content for text in TEXTS)
            speeches = list(map(recordings.samples_of, sounds))
            print_table(
                {
                    name: measure(client, speeches, made)
                    for name, made in recordings.CONDITIONS.items()
                }
            )
