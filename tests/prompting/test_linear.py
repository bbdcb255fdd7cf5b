"""Work grows in step with the output. It is counted, because timings depend on the machine."""

import sys

import pytest

from infermux.prompting.parsing import OutputParser
from infermux.prompting.parsing.lookup import syntax_named
from infermux.prompting.parsing.scanner import Scanner
from tests.prompting.support import READ, SYNTAXES, parse

QWEN = "<tool_call><function=read><parameter=path>"
GEMMA = '<|tool_call>call:read{path:<|"|>'
HERMES = '<tool_call>{"name": "read", "arguments": {"path": '
# A family, the start of a reply, and what it then repeats.
SHAPES = [
    (None, "", "word <thin"),
    (None, "<think>", "a\n</thin"),
    ("hermes", "a", " "),
    ("hermes", "", "<tool_call>"),
    ("hermes", "", "<tool_call>{"),
    ("hermes", "", '<tool_call>{"name": "read"}</tool_call>'),
    ("hermes", "<think>", '<tool_call>{"name": "read"}</tool_call>'),
    ("hermes", HERMES + '"', '\\"'),
    ("hermes", HERMES, "["),
    ("hermes", HERMES + "[", "1, "),
    ("hermes", HERMES, "1"),
    ("gemma4", GEMMA, '<|"|> '),
    ("gemma4", GEMMA + '<|"|>', " "),
    ("gemma4", "", "<|channel>a<channel|>"),
    ("qwen-xml", QWEN, "</parameter></function>"),
    ("qwen-xml", QWEN, "</parameter><parameter=a"),
    ("qwen-xml", QWEN, "</parameter><parameter=path>"),
    ("glm", "<tool_call>read<arg_key>a</arg_key><arg_value>", "</arg_value><arg_key>b</arg_key>"),
    ("llama3", "[", "read(count=1), "),
    ("gpt-oss", "", "<|channel|>"),
    ("gpt-oss", "", "<|end|> "),
    *(
        (family, syntax_named(family)().opening("read", "") + '{"path": "', "x")
        for family in SYNTAXES
    ),
]


def work(family, pieces, monkeypatch):
    """Count the functions entered, and the characters that a scanner searched or copied."""
    steps = characters = 0
    feed, since = Scanner.feed, Scanner.since

    def counted_feed(scanner, text):
        nonlocal characters
        feed(scanner, text)
        characters += len(scanner._window)

    def counted_since(scanner, *span):
        nonlocal characters
        text = since(scanner, *span)
        characters += len(text)
        return text

    def step(frame, event, argument):
        nonlocal steps
        steps += 1

    parser = OutputParser(family, [READ])
    with monkeypatch.context() as patch:
        patch.setattr(Scanner, "feed", counted_feed)
        patch.setattr(Scanner, "since", counted_since)
        sys.setprofile(step)
        try:
            for piece in pieces:
                parser.feed(piece)
            parser.finish()
        finally:
            sys.setprofile(None)
    return steps, characters


@pytest.mark.parametrize(("family", "start", "unit"), SHAPES)
def test_four_times_the_text_is_four_times_the_work(family, start, unit, monkeypatch):
    short, long = (start + unit * (size // len(unit)) for size in (500, 2000))
    parse(family, [short])
    for cut in (list, lambda text: [text]):
        little, much = (work(family, cut(text), monkeypatch) for text in (short, long))
        assert all(more <= 4.5 * less for less, more in zip(little, much, strict=True))


@pytest.mark.slow
def test_a_megabyte_argument_one_character_at_a_time():
    value = "0123456789abcde\n" * 2**16
    text = f'{GEMMA}{value}<|"|>}}<tool_call|>'
    assert parse("gemma4", text) == [("read", {"path": value})]
