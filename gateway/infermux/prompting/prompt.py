"""From a request to a prompt, in which users' text can never become a marker."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec import structs

from infermux.core.errors import InvalidRequest
from infermux.core.jsontools import deeper_than
from infermux.core.operations import Tokenize, Tokenized
from infermux.core.prefixes import common_prefix
from infermux.core.request import (
    Media,
    Message,
    Reasoning,
    Request,
    Text,
    ToolResult,
    ToolUse,
    tool_definition,
)
from infermux.prompting.conversation import Conversation
from infermux.prompting.infill import MARKERS
from infermux.prompting.parsing import OutputParser
from infermux.prompting.parsing.lookup import Syntaxes
from infermux.prompting.tokenizer import Tokenizer

# Put inside any marker found in users' text. The prompt is cut here before it is tokenized, so the
# marker is read as its letters. It is half of a surrogate pair, which no valid text contains.
SEAM = "\udfff"
# Some of llama.cpp's tokenizers recurse on each character of a word, and a long one overflows the
# stack. So an unbroken run is cut every few thousand characters.
_RUN = 4096
_LONG_RUN = re.compile(rf"(?<!\S)\S{{{_RUN},}}|(?<!\s)\s{{{_RUN},}}")
_IS_MEDIA = re.compile(r"^[<\[].*(im(a?g)|audio|vision|video)", re.IGNORECASE)
_HUGE_TEXT, _STRETCH = 2**20, 2**16
_WORD_GAP = re.compile(r"(?<=\w) \w")
_DEEPEST_ARGUMENTS = 64
# Stands in a prompt's text for an image or a sound, and MEDIA_TOKEN does so among its tokens.
MEDIA_MARK, MEDIA_TOKEN = "\udffc", -1
_NUMBERED_MARK = re.compile(f"{MEDIA_MARK}(\\d+){MEDIA_MARK}")
_CUTS = re.compile(f"([{SEAM}{MEDIA_MARK}])")
# A turn that starts as no real one does.
_UNSEEN = "\ue000"
_RESERVED = frozenset({"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"})


class Prompt(msgspec.Struct, frozen=True):
    tokens: list[int]
    # The same, for an engine that takes nothing else. A marker that a user wrote is visibly broken
    # by a space.
    text: str
    media: tuple[Media, ...] = ()


class _Guard:
    """Puts a seam into each of `markers`, anywhere in a JSON value."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = {marker for marker in markers if len(marker.strip()) > 1}
        # Vocabularies have thousands of markers, too many for one pattern to be quick.
        self._lengths: dict[str, set[int]] = {}
        for marker in self._markers:
            self._lengths.setdefault(marker[:2], set()).add(len(marker))
        starts = "|".join(f"{re.escape(s[0])}(?={re.escape(s[1])})" for s in self._lengths)
        self._starts = re.compile(starts or r"(?!)")

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            return (
                self._starts.sub(self._seam, value)
                if len(value) <= _HUGE_TEXT
                else self._huge(value)
            )
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self(item) for item in value]
        return value

    def _huge(self, text: str) -> str:
        """A stretch at a time, since a pattern holds the interpreter's lock."""
        cuts = [0]
        for start in range(0, len(text), _STRETCH):
            # It looks one character ahead.
            matches = self._starts.finditer(text, start, start + _STRETCH + 1)
            cuts += [match.end() for match in matches if self._seam(match) != match[0]]
        return SEAM.join(text[a:b] for a, b in itertools.pairwise([*cuts, len(text)]))

    def _seam(self, match: re.Match[str]) -> str:
        text, at = match.string, match.start()
        found = any(text[at : at + n] in self._markers for n in self._lengths[text[at : at + 2]])
        return match[0] + SEAM if found else match[0]


class Prompter:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str | None,
        parser: str | None = None,
        among: Syntaxes = (),
    ) -> None:
        self._tokenizer = tokenizer
        self._template = template or ""
        self._conversation = Conversation(template, parser, among) if template else None
        vocabulary = tokenizer.vocabulary
        markup = " ".join(
            [self._template, *(self._conversation.markers if self._conversation else ())]
        )
        used = {token for token in vocabulary.added if token in markup or _IS_MEDIA.search(token)}
        used |= vocabulary.added.intersection(MARKERS)
        self._guard = _Guard(vocabulary.control | used)
        # The model wrote tokens like <think> itself, and templates look for them in its turns.
        self._guard_own = _Guard(vocabulary.control)
        self._names = {
            name: "" if token is None else tokenizer.piece(token).decode(errors="replace")
            for name, token in (("bos_token", vocabulary.bos), ("eos_token", vocabulary.eos))
        }
        self._newline = tokenizer.encode("\n")

    def prepare(self, request: Request, window: int = 2**31) -> Prompt:
        """Counting stops early for a prompt that is many times too long for `window`."""
        vocabulary = self._tokenizer.vocabulary
        media: tuple[Media, ...] = ()
        if isinstance(request.prompt, tuple):
            tokens = list(request.prompt)
            text = self.detokenize(tokens, "prompt")
        else:
            text, media = self._render(request) if request.prompt is None else (request.prompt, ())
            tokens = self._encode(text, window)
            if vocabulary.add_bos and vocabulary.bos is not None and tokens[:1] != [vocabulary.bos]:
                tokens.insert(0, vocabulary.bos)
                text = self._names["bos_token"] + text
        if not tokens:
            raise InvalidRequest("The prompt is empty.", "Send some text.", param="prompt")
        return Prompt(tokens, text.replace(SEAM, " "), media)

    def counts(self, request: Request, window: int) -> Iterator[int]:
        """These add up to as many tokens as `prepare` gives, which are never all held."""
        text = self._render(request)[0] if request.prompt is None else request.prompt
        if isinstance(text, tuple) or not text:
            yield len(self.prepare(request).tokens)
            return
        vocabulary, runs = self._tokenizer.vocabulary, self._token_runs(text, window)
        first = next(runs)
        lacks_bos = vocabulary.bos is not None and first[:1] != [vocabulary.bos]
        yield (vocabulary.add_bos and lacks_bos) + len(first)
        yield from map(len, runs)

    def branch_points(self, request: Request, prompt: Prompt) -> list[int]:
        """How many of a chat's tokens a new conversation will share, and the user's next turn.

        Only the template knows, so it is given each. It may drop reasoning from earlier turns.
        """
        if request.prompt is not None:
            return []
        system = itertools.takewhile(lambda message: message.role == "system", request.messages)
        reply, turn = (Message(role, (Text(_UNSEEN),)) for role in ("assistant", "user"))
        # A start token that the template did not write was put there by `prepare`.
        points, bos = [], self._names["bos_token"]
        for messages in (*system, turn), (*request.messages, reply, turn):
            with contextlib.suppress(InvalidRequest):
                text, _ = self._render(structs.replace(request, messages=messages, prefill=""))
                written = prompt.text if text.startswith(bos) else prompt.text.removeprefix(bos)
                shared = common_prefix(text.replace(SEAM, " "), written)
                points.append(self._tokens_before(prompt, text[:shared], written[shared:]))
        return points

    def _tokens_before(self, prompt: Prompt, start: str, rest: str) -> int:
        """The tokens of `start` but the last, which might join what follows it."""
        if len(start) < len(rest):
            return max(len(self._encode(start, 2**31)) - 1, 0)
        return max(len(prompt.tokens) - len(self._encode(SEAM + rest, 2**31)) - 1, 0)

    def parser(self, request: Request, prompt: Prompt) -> OutputParser | None:
        """A reader for the reply to a chat."""
        if request.prompt is not None or not self._conversation:
            return None
        tools = request.tools if request.tool_choice.mode != "none" else ()
        syntax, prefilled = self._conversation.syntax, bool(request.prefill)
        return OutputParser(syntax, tools, prompt.text, self._template, prefilled=prefilled)

    def tokenize(self, task: Tokenize) -> Tokenized:
        vocabulary = self._tokenizer.vocabulary
        texts = task.texts if task.parse_special else map(self.guarded, task.texts)
        found = [self._encode(text, 2**31) for text in texts]
        if task.add_special and vocabulary.add_bos and vocabulary.bos is not None:
            found[0].insert(0, vocabulary.bos)
        spelt = found if task.with_pieces else ()
        return Tokenized(found, [list(map(self._tokenizer.piece, tokens)) for tokens in spelt])

    def detokenize(self, tokens: Sequence[int], param: str = "tokens") -> str:
        self.check_tokens(tokens, param)
        return b"".join(map(self._tokenizer.piece, tokens)).decode(errors="replace")

    def guarded(self, text: str) -> str:
        return str(self._guard(text))

    def continuation(self, text: str) -> Prompt:
        """What to add to a prompt so that the reply begins with `text`, markers and all."""
        return Prompt(self._encode(SEAM + text, 2**31), text.replace(SEAM, " "))

    def check_tokens(self, tokens: Iterable[int], param: str) -> None:
        size = self._tokenizer.vocabulary.size
        for token in tokens:
            if not 0 <= token < size:
                raise InvalidRequest(
                    f"`{param}` has token {token}, which this model does not.",
                    f"Use ids from 0 to {size - 1}.",
                    param=param,
                )

    def _encode(self, text: str, window: int) -> list[int]:
        return list(itertools.chain.from_iterable(self._token_runs(text, window)))

    def _token_runs(self, text: str, window: int) -> Iterator[list[int]]:
        huge, count = len(text) > max(_HUGE_TEXT, 16 * window), 0
        for at, (cut, part) in enumerate(_parts(text)):
            if huge and count > window:
                return
            tokens = self._after_a_cut(part) if at else self._tokenizer.encode(part)
            count += len(tokens)
            yield [MEDIA_TOKEN, *tokens] if cut == MEDIA_MARK else tokens

    def _after_a_cut(self, text: str) -> list[int]:
        """SentencePiece puts a space before any text, so let a newline take it."""
        led = self._tokenizer.encode("\n" + text)
        whole = led[: len(self._newline)] == self._newline
        return led[len(self._newline) :] if whole else self._tokenizer.encode(text)

    def _render(self, request: Request) -> tuple[str, tuple[Media, ...]]:
        if self._conversation is None:
            raise InvalidRequest(
                "This model has no chat template.",
                "Use /v1/completions, or set `chat_template` for the model.",
            )
        if clash := _RESERVED & request.template_kwargs.keys():
            raise InvalidRequest(
                f"`chat_template_kwargs` cannot set `{min(clash)}`.",
                "Leave it out.",
                param="chat_template_kwargs",
            )
        media: list[Media] = []
        messages = [
            {
                key: (self._guard_own if _is_own(item, key) else self._guard)(value)
                for key, value in item.items()
            }
            for item in template_messages(request.messages, media)
        ]
        text = self._conversation.render(
            messages,
            self._guard([tool_definition(tool) for tool in request.tools if not tool.deferred]),
            self._guard(request.template_kwargs) | self._names | {"add_generation_prompt": True},
            request.thinking,
            request.reasoning_effort,
        )
        if request.prefill:
            parser = OutputParser(self._conversation.syntax, (), text, self._template)
            text += parser.answering("") + self._guard_own(request.prefill)
        if not media:
            return text, ()
        order = [int(number) for number in _NUMBERED_MARK.findall(text)]
        if sorted(order) != list(range(len(media))):
            raise InvalidRequest(
                "The model's chat template leaves out, or repeats, an image or a sound.",
                "Put it in a user's message.",
                param="messages",
            )
        return _NUMBERED_MARK.sub(MEDIA_MARK, text), tuple(media[number] for number in order)


def _is_own(item: dict[str, Any], key: str) -> bool:
    return item["role"] == "assistant" and key == "content"


def _stretches(text: str) -> Iterator[str]:
    """A huge text in parts, since a pattern or a tokenizer holds the interpreter's lock.

    Each ends just before a space between two words, where tokens part anyway.
    """
    start = 0
    while len(text) > _HUGE_TEXT and len(text) - start > 2 * _STRETCH:
        gap = _WORD_GAP.search(text, start + _STRETCH, start + 2 * _STRETCH)
        yield text[start : (start := gap.start() if gap else start + 2 * _STRETCH)]
    yield text[start:]


def _parts(text: str) -> Iterator[tuple[str, str]]:
    """What is tokenized apart, each after the mark that it was cut at."""
    for stretch in _stretches(text):
        pieces = _CUTS.split(_LONG_RUN.sub(lambda run: _cut(run[0], _RUN), stretch))
        yield from zip(["", *pieces[1::2]], pieces[::2], strict=True)


def _cut(text: str, size: int) -> str:
    return SEAM.join(text[start : start + size] for start in range(0, len(text), size))


def template_messages(messages: Iterable[Message], media: list[Media]) -> list[dict[str, Any]]:
    """Messages as chat templates read them. Leading system messages merge; later ones stay.

    Each image or sound is added to `media`, and its place in the text is marked with its number.
    """
    items: list[dict[str, Any]] = []
    called: dict[str, str] = {}
    for message in messages:
        item: dict[str, Any] = {"role": message.role, "content": _text(message.parts, media)}
        if message.name:
            item["name"] = message.name
        answers = False
        for part in message.parts:
            match part:
                case Reasoning():
                    item["reasoning_content"] = item.get("reasoning_content", "") + part.text
                case ToolUse():
                    called[part.id] = part.name
                    function = {"name": part.name, "arguments": parsed_arguments(part.arguments)}
                    call = {"id": part.id, "type": "function", "function": function}
                    item.setdefault("tool_calls", []).append(call)
                case ToolResult():
                    answers = True
                    result = {"role": "tool", "content": _text(part.parts, media)}
                    name = called.get(part.call_id, message.name or "")
                    items.append(result | {"tool_call_id": part.call_id, "name": name})
        if len(items) == 1 and items[0]["role"] == item["role"] == "system":
            items[0]["content"] += "\n\n" + item["content"]
        elif item["content"] or not answers:
            items.append(item)
    return items


def _text(parts: Iterable[object], media: list[Media]) -> str:
    pieces: list[str] = []
    after_text = False
    for part in parts:
        if isinstance(part, Text):
            pieces.append("\n" * after_text + part.text)
            after_text = True
        elif isinstance(part, Media):
            pieces.append(f"{MEDIA_MARK}{len(media)}{MEDIA_MARK}")
            media.append(part)
            after_text = False
    return "".join(pieces)


def parsed_arguments(text: str) -> dict[str, Any]:
    """Templates need a mapping. A broken call in the history must not end the conversation."""
    try:
        arguments = msgspec.json.decode(text.strip() or "{}", type=dict[str, Any])
    except (ValueError, RecursionError):
        return {"arguments": text}
    return {"arguments": text} if deeper_than(arguments, _DEEPEST_ARGUMENTS) else arguments
