"""A Piper voice: an ONNX file, with its settings in NAME.onnx.json beside it."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from infermux.sdk import (
    InvalidModel,
    Listing,
    Metadata,
    Selection,
    Weights,
    WeightsFormat,
    did_you_mean,
    quote,
    read_json,
)
from infermux_plugins.piper.phonemes import espeak_python

# An ONNX file starts with its IR version, and then its producer or its graph.
_ONNX_START = re.compile(rb"\x08[\x03-\x1f][\x12\x3a].{5}[^{]", re.DOTALL)


class _Audio(Struct):
    sample_rate: Annotated[int, Meta(ge=1000, le=384_000)]


class _Espeak(Struct):
    voice: str = "en-us"


class _Inference(Struct):
    noise_scale: float = 0.667
    length_scale: float = 1.0
    noise_w: float = 0.8


class Voice(Struct):
    audio: _Audio
    phoneme_id_map: dict[str, list[int]]
    phoneme_type: str = "espeak"
    espeak: _Espeak = msgspec.field(default_factory=_Espeak)
    inference: _Inference = msgspec.field(default_factory=_Inference)
    num_speakers: int = 1
    speaker_id_map: dict[str, int] = {}
    default_speaker_id: int = 0
    # Vowels that newer voices take as one phoneme.
    vowel_clusters: list[list[str]] | None = None

    def speaker(self, name: str) -> int | None:
        """Return a speaker's id, given a name or a number."""
        known = {str(number): number for number in range(self.num_speakers)}
        known |= {key.casefold(): number for key, number in self.speaker_id_map.items()}
        return known.get(name.casefold())

    def choices(self, name: str) -> str:
        return did_you_mean(name, self.speaker_id_map) or "This voice has only one speaker."


def read_voice(model: Path) -> Voice:
    if not (file := model.with_name(f"{model.name}.json")).is_file():
        raise InvalidModel(
            f"{model} has no {file.name} beside it, as a Piper voice would.",
            "Fetch that file too. For an embedder or a reranker in ONNX, name its model's folder.",
        )
    try:
        voice = msgspec.convert(read_json(file), Voice)
    except msgspec.ValidationError as error:
        cause = f"{file} is not a Piper voice's settings ({error})."
        raise InvalidModel(cause, "Fetch it again.") from None
    # Some voices were saved with the name of an enum member.
    voice.phoneme_type = voice.phoneme_type.lower().removeprefix("phonemetype.")
    if voice.phoneme_type not in ("espeak", "text"):
        cause = f"{model.name} takes phonemes of the kind {quote(voice.phoneme_type)}."
        raise InvalidModel(
            cause, "Choose another voice, or name a server that runs it as a remote."
        )
    return voice


class PiperVoice(WeightsFormat):
    name = "piper"
    suffix = ".onnx"
    title = "Piper"
    rank = 15

    def recognizes(self, start: bytes) -> bool:
        return bool(_ONNX_START.match(start))

    def models(self, names: Iterable[str]) -> list[str]:
        listed = set(names)
        return [name for name in super().models(listed) if f"{name}.json" in listed]

    def select(self, listing: Listing) -> Selection | None:
        """A tag is a voice's whole name, since one repository holds hundreds."""
        voices = {PurePosixPath(name).stem: name for name in self.models(listing.names)}
        asked = (listing.tag or "").removesuffix(".onnx").casefold()
        for stem, name in voices.items():
            if stem.casefold() == asked or (not asked and (len(voices) == 1 or listing.folder)):
                return self.files_of(name, listing)
        if not voices:
            return None
        cause = f"has no voice named {quote(listing.tag)}" if listing.tag else "holds many voices"
        remedy = f'Name one, as in "{listing.where}:{min(voices)}". {did_you_mean(asked, voices)}'
        raise InvalidModel(f"{listing.where} {cause}.", remedy)

    def files_of(self, model: str, listing: Listing) -> Selection:
        return Selection(self.name, (model,), (f"{model}.json",))

    def fetch_tools(self) -> None:
        espeak_python()

    def metadata(self, weights: Weights) -> Metadata:
        return Metadata(architecture="vits", operation="speak")
