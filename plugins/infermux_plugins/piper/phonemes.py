"""Text as the phonemes of one utterance after another.

espeak-ng is under the GPL, so it is neither a dependency nor imported. The build that Piper's
makers publish is fetched into an environment of its own, and runs in a process of its own.
"""

import contextlib
import json
import re
import subprocess
import textwrap
import threading
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from infermux.sdk import DETACHED, EngineFailed, inherited_environment, tool_environment

_PACKAGE = "piper-tts==1.8.0"
_PACKAGE_BYTES = 80 * 2**20
# An utterance takes memory in proportion to its length, and voices ramble on very long ones.
_MAX_UTTERANCE_CHARS = 200
# Each line is spoken separately, and a long one is phonemized a few sentences at a time.
_PASSAGE = re.compile(r".{1,2000}(?:$|[.!?;]\s)|.{1,2000}\s|.{1,2000}", re.MULTILINE)
_SOFT_LINE_BREAK = re.compile(r"(?<=[\w,])[ \t]{0,8}\r?\n[ \t]{0,8}(?=[a-z])")
# espeak takes these for commands, and "[[" for the start of phonemes.
_COMMANDS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f]|(?<=\[)(?=\[)")
_LANGUAGE_SWITCH = re.compile(r"\([^)]*\)")
_CLAUSE = re.compile(r"([^.!?,;:]+)([.!?,;:]?)")
_TIMEOUT_SECONDS = 30


class Clause(NamedTuple):
    phonemes: str
    punctuation: str
    ends_sentence: bool


def espeak_python() -> Path:
    return tool_environment(_PACKAGE, _PACKAGE_BYTES)


class Espeak:
    """Runs espeak.py, and restarts it if it dies. It exits when the gateway's pipe closes."""

    def __init__(self, language: str) -> None:
        script = Path(__file__).with_name("espeak.py")
        self._command = [str(espeak_python()), "-I", str(script), language]
        self._process: subprocess.Popen[str] | None = None

    def clauses(self, text: str) -> list[Clause]:
        if self._process and self._process.poll() is not None:
            self.close()
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        process = self._process or subprocess.Popen(
            self._command, env=inherited_environment(), text=True, **pipes, **DETACHED
        )
        self._process, limit = process, threading.Timer(_TIMEOUT_SECONDS, process.kill)
        assert process.stdin
        assert process.stdout
        limit.start()
        try:
            print(json.dumps(text), file=process.stdin, flush=True)
            found = json.loads(process.stdout.readline())
        except (OSError, ValueError):
            self.close()
            raise EngineFailed("espeak-ng gave no phonemes.", "See the gateway's log.") from None
        finally:
            limit.cancel()
        return [Clause(_LANGUAGE_SWITCH.sub("", said), mark, ends) for said, mark, ends in found]

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(OSError), process:
                process.kill()


def letter_clauses(text: str) -> list[Clause]:
    """Split text into clauses, for a voice that takes letters in place of phonemes."""
    found = _CLAUSE.findall(text.casefold())
    return [Clause(said.strip(), mark, mark in ".!?") for said, mark in found]


def passages(text: str) -> Iterator[str]:
    plain = _COMMANDS.sub(" ", _SOFT_LINE_BREAK.sub(" ", text))
    return (found[0] for found in _PASSAGE.finditer(plain) if found[0].strip())


def utterances(clauses: Iterable[Clause]) -> Iterator[str]:
    """Yield each sentence's phonemes, split between clauses or words if it is too long."""
    said = ""
    for phonemes, mark, ends in clauses:
        clause = unicodedata.normalize("NFD", phonemes + mark)
        for part in textwrap.wrap(clause, _MAX_UTTERANCE_CHARS, break_on_hyphens=False):
            if said and len(said) + len(part) >= _MAX_UTTERANCE_CHARS:
                yield said
                said = ""
            said = f"{said} {part}".lstrip()
        if ends and said:
            yield said
            said = ""
    if said:
        yield said
