"""Turns a request into a prompt, in which a user's text can never become a special token."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec import structs

from infermux.core.errors import InvalidRequest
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
from infermux.prompting.conversation.history import parse_arguments
from infermux.prompting.infill import INFILL_MARKERS
from infermux.prompting.parsing import OutputParser
from infermux.prompting.parsing.lookup import Syntaxes
from infermux.prompting.tokenizer import Tokenizer

# Inserted into any marker (a special token's text) that a user wrote. The prompt is cut at each
# seam before it is tokenized, so the marker is read as ordinary text. A seam is a lone surrogate,
# which no valid text contains.
SEAM = "\udfff"
# Placeholders for an image or a sound: in a prompt's text, and among its tokens.
MEDIA_MARK = "\udffc"
MEDIA_TOKEN = -1
_NUMBERED_MARK = re.compile(f"{MEDIA_MARK}(\\d+){MEDIA_MARK}")
_CUTS = re.compile(f"([{SEAM}{MEDIA_MARK}])")
_IS_MEDIA = re.compile(r"^[<\[].*(im(a?g)|audio|vision|video)", re.IGNORECASE)
# Some of llama.cpp's tokenizers recurse on each character of a word, and a long one overflows the
# stack. So an unbroken run is cut after this many characters.
_MAX_RUN_LENGTH = 4096
_LONG_RUN = re.compile(rf"(?<!\S)\S{{{_MAX_RUN_LENGTH},}}|(?<!\s)\s{{{_MAX_RUN_LENGTH},}}")
# Regular expressions and tokenizers hold the GIL, so a huge text is processed in chunks.
_HUGE_TEXT_LENGTH = 2**20
_CHUNK_LENGTH = 2**16
_WORD_GAP = re.compile(r"(?<=\w) \w")
_NO_WINDOW = 2**31
# The text of a stand-in turn. No real turn starts with this private-use character.
_STAND_IN_TEXT = "\ue000"
# Drafts are taken from no more of the calls' markup than this, since each request tokenizes it.
_MAX_MARKUP_RUNS = 256
_RESERVED = frozenset({"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"})


class Prompt(msgspec.Struct, frozen=True):
    tokens: list[int]
    # The prompt as text, for an engine that takes no tokens. Each marker that a user wrote is
    # broken up by a space.
    text: str
    media: tuple[Media, ...] = ()


class _MarkerGuard:
    """Puts a seam into every occurrence of `markers`, anywhere in a JSON value."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = {marker for marker in markers if len(marker.strip()) > 1}
        # One pattern for thousands of markers would be slow, so match only their first two
        # characters, and then look up each length that a marker with that start has.
        self._lengths: dict[str, set[int]] = {}
        for marker in self._markers:
            self._lengths.setdefault(marker[:2], set()).add(len(marker))
        starts = "|".join(f"{re.escape(s[0])}(?={re.escape(s[1])})" for s in self._lengths)
        self._starts = re.compile(starts or r"(?!)")

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str) and len(value) > _HUGE_TEXT_LENGTH:
            return self._guard_in_chunks(value)
        if isinstance(value, str):
            return self._starts.sub(self._add_seam, value)
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self(item) for item in value]
        return value

    def _guard_in_chunks(self, text: str) -> str:
        cuts = [0]
        for start in range(0, len(text), _CHUNK_LENGTH):
            # The pattern looks one character ahead.
            matches = self._starts.finditer(text, start, start + _CHUNK_LENGTH + 1)
            cuts += [match.end() for match in matches if self._add_seam(match) != match[0]]
        return SEAM.join(text[a:b] for a, b in itertools.pairwise([*cuts, len(text)]))

    def _add_seam(self, match: re.Match[str]) -> str:
        text, at = match.string, match.start()
        found = any(text[at : at + n] in self._markers for n in self._lengths[text[at : at + 2]])
        return match[0] + SEAM if found else match[0]


class Prompter:
    """Builds one model's prompts, with its tokenizer and its chat template."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str | None,
        parser: str | None = None,
        among: Syntaxes = (),
    ) -> None:
        self._tokenizer = tokenizer
        self.template = template or ""
        self._conversation = Conversation(template, parser, among) if template else None
        vocabulary = tokenizer.vocabulary
        markers = self._conversation.markers if self._conversation else ()
        markup = " ".join([self.template, *markers])
        used = {token for token in vocabulary.added if token in markup or _IS_MEDIA.search(token)}
        used |= vocabulary.added.intersection(INFILL_MARKERS)
        self._guard = _MarkerGuard(vocabulary.control | used)
        # Guards only control tokens: templates look for the model's own <think> in its past turns.
        self._guard_assistant = _MarkerGuard(vocabulary.control)
        self._token_variables = {
            name: "" if token is None else tokenizer.piece(token).decode(errors="replace")
            for name, token in (("bos_token", vocabulary.bos), ("eos_token", vocabulary.eos))
        }
        self._newline = tokenizer.encode("\n")
        self._bos = [vocabulary.bos] if vocabulary.add_bos and vocabulary.bos is not None else []

    def prepare(self, request: Request, window: int = _NO_WINDOW) -> Prompt:
        """Build the prompt. Tokenizing stops early if it is many times too long for `window`."""
        media: tuple[Media, ...] = ()
        if isinstance(request.prompt, tuple):
            tokens = list(request.prompt)
            text = self.detokenize(tokens, "prompt")
        else:
            text, media = self._render(request) if request.prompt is None else (request.prompt, ())
            tokens = self._encode(text, window)
            if self._lacks_bos(tokens):
                tokens[:0] = self._bos
                text = self._token_variables["bos_token"] + text
        if not tokens:
            raise InvalidRequest("The prompt is empty.", "Send some text.", param="prompt")
        return Prompt(tokens, text.replace(SEAM, " "), media)

    def counts(self, request: Request, window: int) -> Iterator[int]:
        """Yield token counts that add up to the prompt's length, without holding every token."""
        text = self._render(request)[0] if request.prompt is None else request.prompt
        if isinstance(text, tuple) or not text:
            yield len(self.prepare(request).tokens)
            return
        runs = self._token_runs(text, window)
        first = next(runs)
        yield self._lacks_bos(first) + len(first)
        yield from map(len, runs)

    def branch_points(self, request: Request, prompt: Prompt) -> list[int]:
        """Return how many of the prompt's tokens a new conversation, and the next turn, will share.

        Both are rendered to find out, since a template may drop reasoning from earlier turns.
        """
        if request.prompt is not None:
            return []
        system = itertools.takewhile(lambda message: message.role == "system", request.messages)
        reply, turn = (Message(role, (Text(_STAND_IN_TEXT),)) for role in ("assistant", "user"))
        # A BOS token that the template did not write was added by `prepare`.
        points, bos = [], self._token_variables["bos_token"]
        for messages in (*system, turn), (*request.messages, reply, turn):
            with contextlib.suppress(InvalidRequest):
                text, _ = self._render(structs.replace(request, messages=messages, prefill=""))
                written = prompt.text if text.startswith(bos) else prompt.text.removeprefix(bos)
                shared = common_prefix(text.replace(SEAM, " "), written)
                points.append(self._tokens_before(prompt, text[:shared], written[shared:]))
        return points

    def start_of_next_turn(self, request: Request) -> list[int]:
        """Return the prompt's tokens up to the tool results or the user's turn that must follow.

        The request ends with the model's reply, and has no media.
        """
        stand_in = (Text(_STAND_IN_TEXT),)
        calls = [part for part in request.messages[-1].parts if isinstance(part, ToolUse)]
        results = tuple(ToolResult(call.id, stand_in) for call in calls)
        turn = Message("tool", results) if results else Message("user", stand_in)
        try:
            text, _ = self._render(structs.replace(request, messages=(*request.messages, turn)))
        except InvalidRequest:
            return []
        # The last token might merge with what follows it.
        tokens = self._encode(text.rsplit(_STAND_IN_TEXT, len(calls) or 1)[0])[:-1]
        return [*self._bos, *tokens] if self._lacks_bos(tokens) else tokens

    def call_markup(self, request: Request) -> list[list[int]]:
        """Return the runs of tokens that a call to each tool has around its arguments' values."""
        if not (self._conversation and request.tools) or request.tool_choice.mode == "none":
            return []
        syntax = self._conversation.syntax(request.tools, "", self.template)
        runs: list[str] = []
        for tool in request.tools:
            names = tool.parameters.get("properties")
            arguments = dict.fromkeys(names if isinstance(names, dict) else (), _STAND_IN_TEXT)
            runs += syntax.write(tool.name, arguments).split(_STAND_IN_TEXT)
        return [self.continuation(run).tokens for run in dict.fromkeys(runs[:_MAX_MARKUP_RUNS])]

    def _tokens_before(self, prompt: Prompt, start: str, rest: str) -> int:
        """Count the tokens of `start`, except the last, which might merge with what follows."""
        if len(start) < len(rest):
            return max(len(self._encode(start)) - 1, 0)
        return max(len(prompt.tokens) - len(self._encode(SEAM + rest)) - 1, 0)

    def parser(self, request: Request, prompt: Prompt) -> OutputParser | None:
        """Create the parser for a chat's reply. A raw completion has none."""
        if request.prompt is not None or not self._conversation:
            return None
        tools = request.tools if request.tool_choice.mode != "none" else ()
        syntax, prefilled = self._conversation.syntax, bool(request.prefill)
        return OutputParser(syntax, tools, prompt.text, self.template, prefilled=prefilled)

    def tokenize(self, task: Tokenize) -> Tokenized:
        texts = task.texts if task.parse_special else map(self.guarded, task.texts)
        found = [self._encode(text) for text in texts]
        if task.add_special and self._bos:
            found[0][:0] = self._bos
        spelt = found if task.with_pieces else ()
        return Tokenized(found, [list(map(self._tokenizer.piece, tokens)) for tokens in spelt])

    def detokenize(self, tokens: Sequence[int], param: str = "tokens") -> str:
        self.check_tokens(tokens, param)
        return b"".join(map(self._tokenizer.piece, tokens)).decode(errors="replace")

    def guarded(self, text: str) -> str:
        return str(self._guard(text))

    def continuation(self, text: str) -> Prompt:
        """Return what to append to a prompt so that the reply begins with `text`, unguarded."""
        return Prompt(self._encode(SEAM + text), text.replace(SEAM, " "))

    def check_tokens(self, tokens: Iterable[int], param: str) -> None:
        size = self._tokenizer.vocabulary.size
        for token in tokens:
            if not 0 <= token < size:
                raise InvalidRequest(
                    f"`{param}` has token {token}, which this model does not.",
                    f"Use ids from 0 to {size - 1}.",
                    param=param,
                )

    def _lacks_bos(self, tokens: list[int]) -> bool:
        return bool(self._bos) and tokens[:1] != self._bos

    def _encode(self, text: str, window: int = _NO_WINDOW) -> list[int]:
        return list(itertools.chain.from_iterable(self._token_runs(text, window)))

    def _token_runs(self, text: str, window: int) -> Iterator[list[int]]:
        huge, count = len(text) > max(_HUGE_TEXT_LENGTH, 16 * window), 0
        for at, (cut, part) in enumerate(_segments(text)):
            if huge and count > window:
                return
            tokens = self._encode_after_cut(part) if at else self._tokenizer.encode(part)
            count += len(tokens)
            yield [MEDIA_TOKEN, *tokens] if cut == MEDIA_MARK else tokens

    def _encode_after_cut(self, text: str) -> list[int]:
        """Tokenize text behind a newline, which absorbs the space that SentencePiece prepends."""
        tokens = self._tokenizer.encode("\n" + text)
        separable = tokens[: len(self._newline)] == self._newline
        return tokens[len(self._newline) :] if separable else self._tokenizer.encode(text)

    def _guard_message(self, message: dict[str, Any]) -> dict[str, Any]:
        guard_content = self._guard_assistant if message["role"] == "assistant" else self._guard
        return {
            key: guard_content(value) if key == "content" else self._guard(value)
            for key, value in message.items()
        }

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
        messages = [self._guard_message(m) for m in template_messages(request.messages, media)]
        variables = self._guard(request.template_kwargs) | self._token_variables
        text = self._conversation.render(
            messages,
            self._guard([tool_definition(tool) for tool in request.tools if not tool.deferred]),
            variables | {"add_generation_prompt": True},
            request.thinking,
            request.reasoning_effort,
        )
        if request.prefill:
            parser = OutputParser(self._conversation.syntax, (), text, self.template)
            text += parser.answering("") + self._guard_assistant(request.prefill)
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


def _chunks(text: str) -> Iterator[str]:
    """Split a huge text just before spaces between words, where tokens part anyway."""
    start = 0
    while len(text) > _HUGE_TEXT_LENGTH and len(text) - start > 2 * _CHUNK_LENGTH:
        gap = _WORD_GAP.search(text, start + _CHUNK_LENGTH, start + 2 * _CHUNK_LENGTH)
        end = gap.start() if gap else start + 2 * _CHUNK_LENGTH
        yield text[start:end]
        start = end
    yield text[start:]


def _segments(text: str) -> Iterator[tuple[str, str]]:
    """Yield each segment that is tokenized separately, with the mark that precedes it, if any."""
    for chunk in _chunks(text):
        pieces = _CUTS.split(_LONG_RUN.sub(_cut_run, chunk))
        yield from zip(["", *pieces[1::2]], pieces[::2], strict=True)


def _cut_run(run: re.Match[str]) -> str:
    text = run[0]
    return SEAM.join(text[at : at + _MAX_RUN_LENGTH] for at in range(0, len(text), _MAX_RUN_LENGTH))


def template_messages(messages: Iterable[Message], media: list[Media]) -> list[dict[str, Any]]:
    """Convert messages to the dicts that templates read, and merge the leading system messages.

    Each image or sound is added to `media`, and its place in the text is marked with its number.
    """
    items: list[dict[str, Any]] = []
    for message in messages:
        item: dict[str, Any] = {"role": message.role, "content": _content(message.parts, media)}
        if message.name:
            item["name"] = message.name
        has_results = False
        for part in message.parts:
            match part:
                case Reasoning():
                    item["reasoning_content"] = item.get("reasoning_content", "") + part.text
                case ToolUse():
                    function = {"name": part.name, "arguments": parse_arguments(part.arguments)}
                    call = {"id": part.id, "type": "function", "function": function}
                    item.setdefault("tool_calls", []).append(call)
                case ToolResult():
                    has_results = True
                    result = {"role": "tool", "content": _content(part.parts, media)}
                    items.append(result | {"tool_call_id": part.call_id})
        if len(items) == 1 and items[0]["role"] == item["role"] == "system":
            items[0]["content"] += "\n\n" + item["content"]
        elif item["content"] or not has_results:
            items.append(item)
    return items


def _content(parts: Iterable[object], media: list[Media]) -> str:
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
