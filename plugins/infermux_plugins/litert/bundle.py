"""What a LiteRT-LM bundle (.litertlm) says about itself, and the tokenizer in it."""

import contextlib
import json
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct

from infermux.sdk import FlatTable, InvalidModel, Modality
from infermux_plugins.litert.protos import parse

MAGIC = b"LITERTLM"
_HEADER_START = 32
# Kinds of section, and the member of the schema's VData union that is a string.
_SENTENCEPIECE, _METADATA, _TOKENIZER_JSON, _STRING = 4, 5, 6, 9
_MAX_SECTION_BYTES = 2**28
_ENCODERS: dict[str, Modality] = {
    "tf_lite_vision_encoder": "image",
    "tf_lite_audio_encoder_hw": "audio",
}
# Some bundles' templates read a tool's result only as a part with a name and a response.
_RESULTS_AS_PARTS = """\
{%- set reshaped = namespace(messages=[]) -%}
{%- for m in messages -%}
{%- if m.role == "tool" -%}
{%- set text = m.content if m.content is string else m.content[0].text -%}
{%- set m = dict(m, content=[{"type": "tool_response", "name": m.name, "response": text}]) -%}
{%- endif -%}
{%- set reshaped.messages = reshaped.messages + [m] -%}
{%- endfor -%}
{%- set messages = reshaped.messages -%}
"""


class Section(NamedTuple):
    kind: int
    start: int
    end: int


class SentencePiece(NamedTuple):
    text: str
    kind: int


class Bundle(Struct, frozen=True, kw_only=True):
    path: Path
    sections: tuple[Section, ...]
    architecture: str
    modalities: frozenset[Modality]
    chat_template: str | None
    sampling: dict[str, float | int | None]
    # The start and end markers of each channel, such as reasoning, which the runtime strips.
    channels: dict[str, tuple[str, str]]

    def tokenizer_json(self) -> str | None:
        with _reporting_damage(self.path):
            if not (packed := _section(self.path, self.sections, _TOKENIZER_JSON)):
                return None
            return zlib.decompressobj().decompress(packed[8:], _MAX_SECTION_BYTES).decode()

    def pieces(self) -> list[SentencePiece]:
        """Return the vocabulary of a bundle that has no `tokenizer_json`."""
        with _reporting_damage(self.path):
            model = parse("SentencePiece", _section(self.path, self.sections, _SENTENCEPIECE))
            return [SentencePiece(piece.text.decode(), piece.kind or 1) for piece in model.pieces]


@contextlib.contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (struct.error, TypeError, ValueError, zlib.error) as error:
        cause = f"{path} is truncated or damaged ({error})."
        raise InvalidModel(cause, "Fetch it again.") from None


def read_bundle(path: Path) -> Bundle:
    with path.open("rb") as file, _reporting_damage(path):
        start = file.read(_HEADER_START)
        if not start.startswith(MAGIC):
            raise InvalidModel(f"{path} is not a LiteRT-LM bundle.", "Fetch it again.")
        end = int.from_bytes(start[24:], "little")
        if not _HEADER_START < end <= _MAX_SECTION_BYTES:
            raise ValueError("its header has an impossible size")
        tables = list(FlatTable(file.read(end - _HEADER_START)).table(1).tables(0))
        sections = tuple(
            Section(table.number(3, "Uint8"), table.number(1, "Uint64"), table.number(2, "Uint64"))
            for table in tables
        )
        if (needed := max(section.end for section in sections)) > (size := path.stat().st_size):
            raise ValueError(f"it has {size} bytes of {needed}")
        parts = {
            pair.table(2).text(0).lower()
            for table in tables
            for pair in table.tables(0)
            if pair.text(0) == "model_type" and pair.number(1, "Uint8") == _STRING
        }
        if not any(section.kind == _METADATA for section in sections):
            cause = f"{path} holds no language model."
            raise InvalidModel(cause, "Choose a bundle that generates text.")
        metadata = parse("Metadata", _section(path, sections, _METADATA))
        # Rounding drops the spurious digits of a float32.
        sampler = {name: round(value, 6) for name, value in _fields(metadata.sampler).items()}
        channels = {c.name.decode(): (c.start.decode(), c.end.decode()) for c in metadata.channels}
        return Bundle(
            path=path,
            sections=sections,
            architecture=next(iter(_fields(metadata.model_type)), ""),
            modalities=frozenset({"text", *(_ENCODERS[part] for part in parts & _ENCODERS.keys())}),
            chat_template=_chat_template(metadata),
            sampling={name: sampler.get(name) for name in ("top_k", "top_p", "temperature")},
            channels=channels,
        )


def _section(path: Path, sections: tuple[Section, ...], kind: int) -> bytes:
    if not (found := next((section for section in sections if section.kind == kind), None)):
        return b""
    if not 0 <= found.end - found.start <= _MAX_SECTION_BYTES:
        raise ValueError("a section has an impossible size")
    with path.open("rb") as file:
        file.seek(found.start)
        return file.read(found.end - found.start)


def _fields(message: Any) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields()}


def _chat_template(metadata: Any) -> str | None:
    if source := bytes(metadata.template).decode():
        as_parts = re.search(r"""\bitem(\.response\b|\[['"]response['"]\])""", source)
        return _RESULTS_AS_PARTS + source if as_parts else source
    # Older bundles have only the text that goes before and after each role's turn.
    roles = _fields(metadata.roles)
    affixes = {role: [each.prefix.decode(), each.suffix.decode()] for role, each in roles.items()}
    if not affixes.keys() >= {"user", "assistant"}:
        return None
    return (
        f"{{%- set affixes = {json.dumps(affixes, ensure_ascii=False)} -%}}"
        "{%- for m in messages if m.role in affixes -%}"
        "{{- affixes[m.role][0] + m.content + affixes[m.role][1] -}}"
        "{%- endfor -%}"
        "{{- affixes.assistant[0] if add_generation_prompt else '' -}}"
    )
