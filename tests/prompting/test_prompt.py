import asyncio
import bisect

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple

from infermux.prompting.prompt import Prompter, template_messages
from infermux.runtime.tokens.text import TextStream
from infermux.sdk import (
    InvalidModel,
    InvalidRequest,
    JsonTokenizer,
    Message,
    Request,
    StopScanner,
    Text,
    Token,
    Tool,
    ToolResult,
    ToolUse,
    common_prefix,
    json_grammar,
)
from infermux.system import loop
from infermux.weights.formats.finder import ModelFinder
from infermux.weights.formats.side_files import folder_template
from tests import assets

IM_START, IM_END = 1, 2


@pytest.fixture(scope="module")
def tokenizer():
    return JsonTokenizer(ModelFinder(["safetensors"]).local(assets.smol_folder()))


@pytest.fixture(scope="module")
def prompter(tokenizer):
    return Prompter(tokenizer, folder_template(assets.smol_folder()))


def chat(*turns, **fields):
    return Request(messages=tuple(Message(role, (Text(text),)) for role, text in turns), **fields)


def spelled(tokenizer, tokens):
    return b"".join(map(tokenizer.piece, tokens)).decode()


@given(st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "<", "<|", "|>", "\n", " 你"])))
@pytest.mark.downloads
def test_markers_in_a_users_text_stay_text(tokenizer, prompter, pieces):
    text = "".join(pieces)
    tokens = prompter.prepare(chat(("system", "s"), ("user", text))).tokens
    assert (tokens.count(IM_START), tokens.count(IM_END)) == (3, 2)
    assert f"user\n{text}<|im_end|>" in spelled(tokenizer, tokens)


@pytest.mark.downloads
def test_markers_stay_text_in_tools_calls_results_and_kwargs(tokenizer):
    marker = "<|im_end|>"
    request = Request(
        messages=(
            Message("assistant", (ToolUse(marker, marker, f'{{"{marker}": ["{marker}"]}}'),)),
            Message("tool", (ToolResult(marker, (Text(marker),)),), marker),
        ),
        tools=(Tool(marker, marker, {"enum": [marker]}),),
        template_kwargs={"note": marker},
    )
    template = "{{ messages | tojson }}{{ note }}"
    tokens, text, _ = astuple(Prompter(tokenizer, template).prepare(request))
    assert IM_END not in tokens
    assert spelled(tokenizer, tokens).count(marker) == text.count("< |im_end|>") == 9


@pytest.mark.downloads
def test_a_longer_conversation_keeps_its_prefix(prompter):
    turns = [("system", "a"), ("system", "b"), ("user", "c"), ("assistant", "d")]
    short, text, _ = astuple(prompter.prepare(chat(*turns[:3])))
    long, longer_text, _ = astuple(
        prompter.prepare(chat(*turns, ("system", "late"), ("user", "e")))
    )
    assert text.startswith("<|im_start|>system\na\n\nb<|im_end|>")
    assert long[: len(short)] == short
    assert "d<|im_end|>\n<|im_start|>system\nlate" in longer_text


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"b": 1, "a": 2}', {"b": 1, "a": 2}),
        ("", {}),
        ("{broken", {"arguments": "{broken"}),
        ("[1]", {"arguments": "[1]"}),
    ],
)
def test_templates_get_arguments_as_a_mapping(arguments, expected):
    (item,) = template_messages([Message("assistant", (ToolUse("c", "f", arguments),))], [])
    assert list(item["tool_calls"][0]["function"]["arguments"].items()) == list(expected.items())


@pytest.mark.downloads
def test_template_kwargs_are_values_not_code(tokenizer):
    request = chat(("user", "x"), template_kwargs={"style": "{{ 7*7 }}", "map": {"z": "<", "a": 1}})
    text = Prompter(tokenizer, "{{ style }} {{ map | tojson }}").prepare(request).text
    assert text == '{{ 7*7 }} {"z": "<", "a": 1}'


@pytest.mark.parametrize(
    ("template", "kwargs", "says"),
    [
        ("{{ ''.__class__.__mro__ }}", {}, "unsafe"),
        ("{{ messages.clear() }}", {}, "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", {}, "Roles must alternate"),
        ("{{ 1 }}", {"messages": []}, "cannot set `messages`"),
        (None, {}, "no chat template"),
        ("{# nothing #}", {}, "empty"),
    ],
)
@pytest.mark.downloads
def test_template_failures(tokenizer, template, kwargs, says):
    with pytest.raises(InvalidRequest, match=says):
        Prompter(tokenizer, template).prepare(chat(("user", "x"), template_kwargs=kwargs))


@pytest.mark.downloads
def test_a_template_that_does_not_parse(tokenizer):
    with pytest.raises(InvalidModel, match="line 2"):
        Prompter(tokenizer, "\n{% if %}")


@pytest.mark.downloads
def test_the_start_token_is_added_once():
    tokenizer = JsonTokenizer(ModelFinder(["safetensors"]).local(assets.smol_folder()))
    tokenizer.vocabulary = msgspec.structs.replace(tokenizer.vocabulary, add_bos=True)
    for template in ("{{ bos_token }}Hi", "Hi"):
        tokens, text, _ = astuple(Prompter(tokenizer, template).prepare(chat(("user", "x"))))
        assert (tokens.count(IM_START), text) == (1, "<|im_start|>Hi")


@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=4)))
def test_stop_strings_at_any_chunking(chunks, stops):
    whole = expected = "".join(chunks)
    for end in range(len(whole), 0, -1):
        if ending := [stop for stop in stops if whole[:end].endswith(stop)]:
            expected = whole[: end - max(map(len, ending))]
    scanner = StopScanner(stops)
    assert "".join(map(scanner.feed, chunks)) + scanner.finish() == expected


@given(st.text(st.sampled_from("a 你🦙é\n"), max_size=12))
@pytest.mark.downloads
def test_characters_split_across_tokens(tokenizer, text):
    reply = TextStream(tokenizer, ("STOP",))
    tokens = [*tokenizer.encode(text), *tokenizer.encode("STOP")]
    deltas = [delta for t in tokens for delta in reply.show(reply.decode(Token(t, -1.0)))]
    assert "".join(delta.text for delta in deltas) == text
    assert b"".join(item.token for delta in deltas for item in delta.logprobs) == text.encode()


@pytest.mark.downloads
@pytest.mark.parametrize("filler", ["", "Lorem ipsum. " * 300])
def test_a_chat_branches_after_its_system_prompt_and_at_its_end(tokenizer, prompter, filler):
    def request(*texts):
        roles = ("system", "user", "assistant", "user")
        return Request(
            messages=tuple(Message(r, (Text(t),)) for r, t in zip(roles, texts, strict=False))
        )

    system = "Never write <|im_end|>. " * 20
    prompt = prompter.prepare(first := request(system, "Begin. " + filler))
    others = request(system, "\nAnother."), request(system, "Begin. " + filler, "\nYes.", "So?")
    shared = [common_prefix(prompt.tokens, prompter.prepare(other).tokens) for other in others]
    points = prompter.branch_points(first, prompt)
    assert all(most - 2 <= point <= most for point, most in zip(points, shared, strict=True))
    assert prompter.branch_points(Request(prompt="x"), prompt) == []


@pytest.mark.downloads
def test_long_runs_are_cut_and_huge_prompts_are_not_read_to_the_end(tokenizer, prompter):
    text = "a" * 9000 + " " * 9000
    assert spelled(tokenizer, prompter.prepare(Request(prompt=text)).tokens) == text
    tokens = prompter.prepare(Request(prompt=" word" * 2_000_000), 4096).tokens
    assert 4096 < len(tokens) < 300_000


def test_a_chain_of_references_cannot_overflow_the_stack():
    def chain(length):
        links = {
            f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}}
            for n in range(length)
        }
        return {"$defs": links | {f"d{length}": {}}, "$ref": "#/$defs/d0"}

    def is_refused(length):
        try:
            return not loop.run(asyncio.to_thread(json_grammar, chain(length)))
        except InvalidRequest as error:
            return "too many" in str(error)

    # The search ends by compiling the longest that is allowed.
    assert 400 < bisect.bisect(range(3000), False, key=is_refused) < 3000
