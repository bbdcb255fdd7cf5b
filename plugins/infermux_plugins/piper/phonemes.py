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
from typing import Any

from infermux.sdk import DETACHED, EngineFailed, inherited_environment, tool_environment

_PACKAGE, _PACKAGE_BYTES = "piper-tts==1.8.0", 80 * 2**20
# An utterance takes memory in proportion to its length, and voices ramble on very long ones.
LONGEST = 200
# Each paragraph or line is said apart, and a long one is passed on a few sentences at a time.
_PASSAGE = re.compile(r".{1,2000}(?:$|[.!?;]\s)|.{1,2000}\s|.{1,2000}", re.MULTILINE)
_WRAPPED = re.compile(r"(?<=[\w,])[ \t]{0,8}\r?\n[ \t]{0,8}(?=[a-z])")
# espeak takes these for commands, and "[[" for the start of phonemes.
_COMMANDS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f]|(?<=\[)(?=\[)")
_LANGUAGE_SWITCH = re.compile(r"\([^)]*\)")
_CLAUSE = re.compile(r"([^.!?,;:]+)([.!?,;:]?)")
_SECONDS = 30

Clause = tuple[str, str, bool]


def espeak_python() -> Path:
    return tool_environment(_PACKAGE, _PACKAGE_BYTES)


class Espeak:
    """Its process ends with its input, and so with the gateway. One that dies is started again."""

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
        self._process, limit = process, threading.Timer(_SECONDS, process.kill)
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
        return [(_LANGUAGE_SWITCH.sub("", said), mark, ends) for said, mark, ends in found]

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(OSError), process:
                process.kill()


def spelt(text: str) -> list[Clause]:
    """For a voice that takes letters as they are."""
    found = _CLAUSE.findall(text.casefold())
    return [(said.strip(), mark, mark in ".!?") for said, mark in found]


def passages(text: str) -> Iterator[str]:
    plain = _COMMANDS.sub(" ", _WRAPPED.sub(" ", text))
    return (found[0] for found in _PASSAGE.finditer(plain) if found[0].strip())


def utterances(clauses: Iterable[Clause]) -> Iterator[str]:
    """Each sentence, or if it is too long, its clauses or its words."""
    said = ""
    for phonemes, mark, ends in clauses:
        clause = unicodedata.normalize("NFD", phonemes + mark)
        for part in textwrap.wrap(clause, LONGEST, break_on_hyphens=False):
            if said and len(said) + len(part) >= LONGEST:
                yield said
                said = ""
            said = f"{said} {part}".lstrip()
        if ends and said:
            yield said
            said = ""
    if said:
        yield said
