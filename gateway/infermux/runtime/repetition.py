"""Noticing that a reply has fallen into a loop, which is exact repetition that nobody asked for.

A false alarm would cut a good reply short, so every doubtful case is left to run.
"""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from infermux.core.request import Message, Request, Text, ToolResult, ToolUse

_CHECK_EVERY_CHARACTERS = 128
_MAX_UNIT_CHARACTERS = 2000
# A sentence has this many different words, and this share of letters among its visible characters.
_MIN_WORDS, _MIN_LETTER_SHARE = 4, 0.8
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\d_]+")
_MIN_COPIES_IN_PROMPT = 3
# Words with which a user asks for repetition or for filler, in the most used languages.
_ASKS_TO_REPEAT = re.compile(
    r"repe[at]|rép[eé]t|repit|ripet|wiederhol|herhaal|powt[oó]rz|tekrar|ulang|lặp|повтор|كرر|दोहरा"
    r"|重复|重複|繰り返|반복|forever|endless|infinit|over and over|again and again|non-?stop|\bspam"
    r"|duplicat|identical|\bcopies|filler|placeholder|dummy|lorem|padding|mantra|\bchant",
    re.IGNORECASE,
)
# A count of 10 or more, in digits or in words, that is not part of a date, a version or a path.
_COUNT = re.compile(
    r"(?<![\d./:#_-])(?<![a-wyz])(?:\d[\d,]*\d|\d+k)(?![\d/_-]|[.:]\d)|[百千万萬백천]|\b(?:times"
    r"|dozens?|hundreds?|thousands?|millions?|\w+teen|twelve|(?:twen|thir|for|fif|six|seven|eigh"
    r"|nine)ty|veces|vezes|fois|volte|keer|razy|kez|kali|lần|раз|مرة|बार|\w*(?:t|d|g| )mal)\b",
    re.IGNORECASE,
)
# An instruction that holds for every later reply, wherever in the conversation it stands.
_STANDING_ORDER = re.compile(
    r"(?:\d\d|hundred|thousand) times|\bmin(?:Items|Length)\W+\d\d", re.IGNORECASE
)
# What agents add to a user's message by themselves.
_AGENT_NOTE = ("<system-reminder>", "<environment_context>")
_TABLE_OR_RECORD = re.compile(r'\||\w\t|[,;][^ \\]|": ')
_NOT_WORDS = re.compile(r"\\.|[^\w ]+")


class _Rule(NamedTuple):
    min_characters: int
    min_repeats: int


# Closing a thought takes nothing from the answer, so a thought needs less evidence.
_THOUGHT_RULE, _ANSWER_RULE = _Rule(1000, 4), _Rule(3000, 12)


class Loop(NamedTuple):
    """The last `length` characters of a text are `unit`, over and over."""

    unit: str
    length: int

    @property
    def surplus(self) -> int:
        """How many characters at the end can be removed, and leave the unit there once."""
        return (self.length // len(self.unit) - 1) * len(self.unit)


class LoopDetector:
    """Watches one reply. Its work and memory for each character do not grow with the reply."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._in_thought = False
        self._tail = self._unchecked = ""
        # The unit that was last left to run. It is not judged again while it goes on repeating.
        self._allowed_unit = ""

    def feed(self, text: str, *, in_thought: bool = False) -> Loop | None:
        """Take the reply's next text, and return the loop that the reply now ends in, if any."""
        if in_thought != self._in_thought:
            self._in_thought = in_thought
            self._tail = self._unchecked = self._allowed_unit = ""
        self._unchecked += text
        if len(self._unchecked) < _CHECK_EVERY_CHARACTERS:
            return None
        rule = _THOUGHT_RULE if in_thought else _ANSWER_RULE
        self._tail = (self._tail + self._unchecked)[-_MAX_UNIT_CHARACTERS * rule.min_repeats :]
        self._unchecked = ""
        if (loop := _repetition_ending(self._tail, rule)) is None:
            return None
        if len(loop.unit) == len(self._allowed_unit) and loop.unit in self._allowed_unit * 2:
            return None
        if _may_be_wanted(loop.unit, self._request, in_thought=in_thought):
            self._allowed_unit = loop.unit
            return None
        return loop


def _repetition_ending(text: str, rule: _Rule) -> Loop | None:
    length = rule.min_characters
    # In ordinary text, the last few words do not occur again nearby.
    if text.rfind(text[-48:], -_MAX_UNIT_CHARACTERS - 48, -1) < 0:
        return None
    while length <= len(text):
        window = text[-length:]
        # A text that repeats a unit contains its own start again, one unit further on.
        period = window.find(window[: length - length // rule.min_repeats], 1)
        if period > 0 and window[period:] == window[:-period]:
            return Loop(window[-period:], length)
        length *= 2
    return None


def _may_be_wanted(unit: str, request: Request, *, in_thought: bool) -> bool:
    is_prompt_unreadable = isinstance(request.prompt, tuple) or request.media()
    if is_prompt_unreadable or request.extra.get("ignore_eos") or request.extra.get("min_tokens"):
        return True
    if not (in_thought or _is_prose_or_blank(unit)):
        return True
    asked, given = _latest_request(request), "\n".join(_given_texts(request))
    if _ASKS_TO_REPEAT.search(asked) or _STANDING_ORDER.search(given):
        return True
    words = _longest_phrase(unit)
    if words and given.casefold().count(words) >= _MIN_COPIES_IN_PROMPT:
        return True
    return not in_thought and bool(_COUNT.search(asked) or (words and words in asked.casefold()))


def _is_prose_or_blank(unit: str) -> bool:
    """Rows, records, numbers and drawings may rightly repeat. Sentences and blank space do not."""
    text = unit.replace("\\n", "\n")
    if text.isspace():
        return True
    if _TABLE_OR_RECORD.search(text * 2):
        return False
    words = _WORD.findall(text * 2)[1:-1]
    is_list = 2 * (text * 2).count(",") > len(words)
    shown = "".join(text.split())
    has_few_symbols = sum(map(str.isalpha, shown)) >= _MIN_LETTER_SHARE * len(shown)
    return len(set(words)) >= _MIN_WORDS and has_few_symbols and not is_list


def _longest_phrase(unit: str) -> str:
    """Return words of the unit that escapes, quotes or line numbers around it would leave alone.

    A unit with no words gives its longest run of symbols, and a blank unit gives "".
    """
    text = unit.replace("\\n", "\n")
    worded = [phrase for phrase in _NOT_WORDS.split(unit * 3)[1:-1] if phrase.strip()]
    phrases = worded or (text * 3).split()[1:-1] or [text]
    return max((phrase.strip() for phrase in phrases), key=len).casefold()


def _latest_request(request: Request) -> str:
    """Return the text of the user's last two messages. The last may say only "go on"."""
    if isinstance(request.prompt, str):
        return request.prompt
    said = (_own_words(message) for message in request.messages if message.role == "user")
    return "\n".join([*filter(None, said)][-2:])


def _own_words(message: Message) -> str:
    texts = (part.text for part in message.parts if isinstance(part, Text))
    return "\n".join(text for text in texts if not text.lstrip().startswith(_AGENT_NOTE))


def _given_texts(request: Request) -> Iterator[str]:
    """Yield what the model might copy. Its own earlier prose may have been a loop too."""
    yield request.prefill
    if isinstance(request.prompt, str):
        yield request.prompt
    yield from (json.dumps(tool.parameters) for tool in request.tools)
    if request.response_format:
        yield json.dumps(request.response_format.schema)
    for message in request.messages:
        for part in message.parts:
            if isinstance(part, ToolResult):
                yield from (inner.text for inner in part.parts if isinstance(inner, Text))
            elif isinstance(part, ToolUse):
                yield part.arguments
            elif isinstance(part, Text) and message.role != "assistant":
                yield part.text
