"""Real agents keep going when the window fills, and use their own web search through the gateway.

The model is a script, whose text goes through SmolLM3's tokenizer and Qwen 3's template and parser.
"""

import itertools
import json
import random
import re

import pytest

from infermux.core.prefixes import common_prefix
from infermux.runtime.tokens.json_tokenizer import JsonTokenizer
from infermux.sdk import Weights
from infermux.testing import run_gateway
from tests import assets
from tests.assets import programs
from tests.heavy.agents import RECIPES, launch, launch_misinformed
from tests.heavy.namespace import offline
from tests.prompting.support import QWEN3
from tests.servers.raw import RawEngine, raw_variant
from tests.servers.searx import PAGES, running_searx

WINDOWS = dict.fromkeys(RECIPES, 32_768) | {"hermes": 65_536, "openclaw": 49_152}
WORDS = ["harbour", "lantern", "meadow", "pebble", "orchard", "kettle", "window", "river"]
SUMMARY = "The task is to read every note, in order. Some have been read."
ASKS_FOR_SUMMARY = re.compile(r"create a detailed summary|CONTEXT CHECKPOINT COMPACTION")


def tokenizer_folder():
    from huggingface_hub import hf_hub_download

    def make(folder):
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
            hf_hub_download(assets.SMOLLM3, name, local_dir=folder)

    return assets.cached("smollm3-tokenizer", make)


@pytest.fixture
def alone(request):
    needs = assets.agents, assets.llama_cpp_source, tokenizer_folder, programs.searx
    return offline(request, *needs)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def serving(folder, write, window, **config):
    (folder / "project").mkdir(exist_ok=True)
    weights = Weights(format="safetensors", path=tokenizer_folder(), files=())
    engine = RawEngine(write, JsonTokenizer(weights))
    variant = raw_variant(folder, assets.template(QWEN3), window)
    return run_gateway({"models": {"m": variant}, **config}, [engine])


class NoteReader:
    """A model that reads one note a turn. `turns` has its prompts, and None for each summary."""

    def __init__(self, agent, folder, count, words):
        self._agent, self._folder, self._count = agent, folder / "project", count
        self.turns, self.num_read = [], 0
        self._folder.mkdir()
        for number in range(count):
            lines = (
                random.Random(f"{number} {n}").choices(WORDS, k=10) for n in range(words // 10)
            )
            (self._folder / f"note{number}.txt").write_text("\n".join(map(" ".join, lines)))

    def __call__(self, job):
        _, tool, key = RECIPES[self._agent]
        last_message = job.text.rpartition("<|im_start|>user")[2]
        has_tool = f'"function": {{"name": "{tool}"' in job.text
        if not has_tool or ASKS_FOR_SUMMARY.search(last_message):
            self.turns += [None] * (self.num_read > 3)
            return SUMMARY
        self.turns.append(job.tokens)
        if self.num_read == self._count:
            return "All of the notes have been read."
        note, self.num_read = self._folder / f"note{self.num_read}.txt", self.num_read + 1
        value = f"cat {note}" if self._agent == "codex" else str(note)
        return f"<think>\nThe next note.\n</think>\n\n{call(tool, **{key: value})}"


@pytest.mark.parametrize("agent", RECIPES)
def test_200_turns_in_a_small_window(agent, tmp_path, alone):
    if not alone:
        return
    model = NoteReader(agent, tmp_path, 200, words=200)
    with serving(tmp_path, model, WINDOWS[agent]) as gateway:
        done = launch(gateway, tmp_path, agent, "Read every note, in order.")
        overflows = gateway.metric("requests_total", outcome="context_length_exceeded")
    assert "All of the notes have been read." in done.stdout
    pairs = [pair for pair in itertools.pairwise(model.turns) if all(pair)]
    twice = sum(len(before) - common_prefix(before, after) for before, after in pairs)
    prefilled = sum(len(after) - common_prefix(before, after) for before, after in pairs)
    summaries = model.turns.count(None)
    print(f"{agent}: {summaries} summaries, {overflows} overflows, {twice} of {prefilled} twice")
    assert 1 <= summaries <= 40
    # OpenClaw moves a note of its own to the end of every prompt.
    assert twice < (64 * len(pairs) if agent == "openclaw" else 0.02 * prefilled)


@pytest.mark.parametrize("agent", [agent for agent in RECIPES if agent != "codex"])
def test_a_full_window_makes_the_agent_compact_and_go_on(agent, tmp_path, alone):
    """Codex is left out, since it ends its turn on any error."""
    if not alone:
        return
    model = NoteReader(agent, tmp_path, 30, words=2000)
    with serving(tmp_path, model, 65_536) as gateway:
        done = launch_misinformed(gateway, tmp_path, agent, "Read every note, in order.")
        assert gateway.metric("requests_total", outcome="context_length_exceeded")
    assert "All of the notes have been read." in done.stdout
    assert None in model.turns


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_the_agents_own_web_search(agent, tmp_path, alone):
    if not alone:
        return
    url, _, fact = PAGES[0]

    def write(job):
        prompts.append(job.text)
        declared, _, history = job.text.partition("</tools>\n")
        if fact not in history:
            return call("WebSearch" if '"WebSearch"' in declared else "web_search", query="oslo")
        if agent == "codex" and "hello-again" not in history:
            return call("exec_command", cmd="echo hello-again")
        return f"{fact} See {url}."

    prompts = []
    more = ("--tools=WebSearch", "--allowedTools=WebSearch") if agent == "claude" else ()
    with (
        running_searx(tmp_path) as searx,
        serving(tmp_path, write, 65_536, search={"url": searx}) as gateway,
    ):
        done = launch(gateway, tmp_path, agent, "What is Oslo?", *more)
        assert gateway.metric("web_searches_total", outcome="ok") == 1
    assert fact in done.stdout
    # Claude Code hands the links to its main conversation, and Codex keeps the results in its own.
    assert all(page[0] in prompts[-1] for page in PAGES)
    assert agent == "claude" or "web search: oslo" in done.stderr
