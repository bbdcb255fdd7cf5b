"""A format of weights: the word PHRASES, and then a JSON object of replies by question."""

from pathlib import Path

import msgspec

from infermux import sdk


class PhrasebookFormat(sdk.WeightsFormat):
    name = "phrasebook"
    suffix = ".phrases"
    magic = b"PHRASES"

    def check(self, weights: sdk.Weights) -> sdk.Weights:
        read_phrases(weights.path)
        return weights


def read_phrases(path: Path) -> dict[str, str]:
    data = path.read_bytes().removeprefix(PhrasebookFormat.magic)
    try:
        return msgspec.json.decode(data, type=dict[str, str])
    except ValueError as error:
        raise sdk.InvalidModel(f"{path} is damaged ({error}).", "Write it again.") from None
