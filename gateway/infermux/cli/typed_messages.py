"""Reading a chat's messages: from a line editor on a terminal, and otherwise a line at a time."""

import contextlib
import sys
from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from infermux.core.paths import state_dir
from infermux.system import files

_QUOTES = '"""'


def typed_messages(*, keeps_history: bool) -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from map(str.strip, sys.stdin)
        return
    session: PromptSession[str] = PromptSession(
        "> ",
        multiline=True,
        prompt_continuation=". ",
        key_bindings=_key_bindings(),
        history=_saved_history() if keeps_history else InMemoryHistory(),
    )
    while True:
        try:
            text = session.prompt().strip()
        except KeyboardInterrupt:
            print("Press Ctrl-D, or type /quit, to end the chat.", file=sys.stderr)
        except EOFError:
            return
        else:
            yield text[3:-3].strip("\n") if _is_quoted(text) else text


def _is_quoted(text: str) -> bool:
    return text.startswith(_QUOTES) and text[3:].endswith(_QUOTES)


def _key_bindings() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def send_or_continue(event: KeyPressEvent) -> None:
        text = event.current_buffer.text.strip()
        if text.startswith(_QUOTES) and _QUOTES not in text[3:]:
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


class _SavedHistory(FileHistory):
    """A full disk costs the history, and not the chat."""

    def store_string(self, string: str) -> None:
        with contextlib.suppress(OSError):
            super().store_string(string)


def _saved_history() -> History:
    try:
        files.make_private(folder := state_dir("chat-history"))
    except OSError:
        return InMemoryHistory()
    return _SavedHistory(folder / "v1")
