"""Finds stop strings in streamed text."""

from collections.abc import Iterable


class StopScanner:
    """Passes text on, holding back only what may yet become a stop string.

    The string that is completed first wins, so the result doesn't depend on how the text was cut.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.found: str | None = None

    def feed(self, text: str) -> str:
        """Return the text that is safe to show. Once `found` is set, the reply is over."""
        if not self._stops:
            return text
        if self.found is not None:
            return ""
        text = self._held + text
        hits = [(at + len(s), at, s) for s in self._stops if (at := text.find(s)) >= 0]
        if hits:
            _, safe, self.found = min(hits)
            self._held = ""
        else:
            safe = min(_partial_match_start(text, stop) for stop in self._stops)
            self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """Return the text that was held back. Call this when no more will come."""
        held, self._held = self._held, ""
        return held


def _partial_match_start(text: str, stop: str) -> int:
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
