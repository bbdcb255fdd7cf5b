"""Printing a reply as it comes: rendered from Markdown on a terminal, and otherwise as it is."""

import re
import sys

import rich_click as click
from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import SegmentLines

from infermux.cli.display import plain

# Control characters, except for tab and newline.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class ReplyPrinter:
    """Reasoning goes to standard error, so that a pipe gets only the answer."""

    def __init__(self) -> None:
        self._markdown = _MarkdownStream() if sys.stdout.isatty() else None
        self._is_reasoning = False

    def reasoning(self, text: str) -> None:
        self._is_reasoning = True
        click.secho(_escaped(text), nl=False, err=True, dim=True)

    def text(self, text: str) -> None:
        self._end_reasoning()
        if self._markdown:
            self._markdown.add(_escaped(text))
        else:
            click.echo(_escaped(text), nl=False)

    def close(self) -> None:
        self._end_reasoning()
        if self._markdown:
            self._markdown.close()
        click.echo()

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            self._is_reasoning = False
            click.echo("\n" * sys.stderr.isatty(), err=True)


def _escaped(text: str) -> str:
    return _CONTROL.sub(lambda found: plain(found[0]), text)


class _MarkdownStream:
    """Prints each block once it is whole, and redraws only the block that is being written."""

    def __init__(self) -> None:
        self._console = Console()
        self._unfinished = ""
        self._live = Live(self, console=self._console, transient=True, refresh_per_second=10)

    def add(self, text: str) -> None:
        self._live.start()
        self._unfinished += text
        if "\n" not in text:
            return
        # A line that has not ended may yet turn out to continue the block before it.
        *lines, rest = self._unfinished.split("\n")
        blocks = [t.map for t in _parser().parse("\n".join(lines)) if t.level == 0 and t.map]
        if len(blocks) > 1:
            start = blocks[-1][0]
            self._unfinished = "\n".join([*lines[start:], rest])
            self._console.print(_rendered("\n".join(lines[:start])), "")

    def close(self) -> None:
        self._live.stop()
        self._console.print(_rendered(self._unfinished))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """Only the end of a tall block is drawn, since what has scrolled away cannot be redrawn."""
        lines = console.render_lines(_rendered(self._unfinished), options, pad=False)
        yield SegmentLines(lines[-max(console.height - 2, 1) :], new_lines=True)


def _parser() -> MarkdownIt:
    # rich would drop HTML and the definitions of links, so they are left as text.
    parser = MarkdownIt("commonmark", {"html": False}).disable(["reference", "image"])
    return parser.enable(["table", "strikethrough"])


def _rendered(text: str) -> Markdown:
    """A link's address is shown, so that its text cannot hide where it leads."""
    markdown = Markdown("", code_theme="ansi_dark", hyperlinks=False)
    markdown.parsed = _parser().parse(text)
    for token in (child for block in markdown.parsed for child in block.children or ()):
        if token.type == "softbreak":
            token.type = "hardbreak"
    return markdown
