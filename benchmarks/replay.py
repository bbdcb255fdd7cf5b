"""How long a user waits for an agent's task on SmolLM3-3B as Q4_K_M, beside llama-server.

A main agent reads and edits a file, and hands three more to sub-agents, which work at once. The
model's own replies go into the history, and the tools' results and pauses are those of
replay_task.py. Every server gets the same chat template, since llama-server can neither parse nor
render a tool call with SmolLM3's own. Thoughts have a budget, which keeps the runs alike in length.
"""

import argparse
import functools
import json
import os
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx

from benchmarks import peers
from benchmarks import replay_task as task
from benchmarks.agent import NGRAMS, ONCE
from benchmarks.tables import print_table
from infermux.sdk import read_header
from tests import assets
from tests.assets import llama_cpp

RUNS = int(os.environ.get("RUNS", "1"))
SERVERS = ("infermux, llamacpp", "llama-server", "llama-server, tuned")
SETTINGS = {"temperature": 0.6, "top_p": 0.95, "max_tokens": 320, "parallel_tool_calls": False}
# llama-server is told to end a thought as infermux does. By default it confuses the model.
SETTINGS |= {"thinking_budget_tokens": 64, "reasoning_budget_message": "...\n"}
# What SmolLM3's template leaves out of a reply. llama-server learns the syntax from this.
WHOLE_REPLY = """
{%- set calls = namespace(text="") -%}
{%- for call in message.tool_calls or [] -%}
    {%- set written = '{"name": "' ~ call.function.name ~ '", "arguments": ' -%}
    {%- set written = written ~ (call.function.arguments | tojson) ~ "}" -%}
    {%- set calls.text = calls.text ~ "\\n<tool_call>\\n" ~ written ~ "\\n</tool_call>" -%}
{%- endfor -%}
{%- set content = content ~ calls.text -%}
{%- if loop.last and message.reasoning_content -%}
    {%- set content = "<think>\\n" ~ message.reasoning_content ~ "\\n</think>\\n" ~ content -%}
{%- endif -%}
"""


def write_template(model, path):
    source = read_header(model).get("tokenizer.chat_template")
    branch = '{%- elif message.role == "assistant" -%}'
    assert source.count(branch) == 1
    path.write_text(source.replace(branch, branch + WHOLE_REPLY))


def server_named(name, folder, port, model):
    write_template(model, template := folder / "template.jinja")
    if "infermux" in name:
        settings = {"chat_template": template}
        return peers.infermux_engine(folder, port, model, "llamacpp", settings=settings)
    drafts = NGRAMS if "tuned" in name else ()
    return peers.llama_server(folder, port, model, "--chat-template-file", template, *drafts)


class Agent:
    def __init__(self, http, system_prompt, tools, request):
        self._http, self._tools = http, tools
        self.messages = [
            {"role": "system", "content": system_prompt},
            {"role": "user", "content": request},
        ]
        self.waited_seconds = 0
        self.tokens = Counter()

    def reply(self):
        body = {"model": "a", "messages": self.messages, "tools": self._tools, **SETTINGS}
        began = time.perf_counter()
        answer = self._http.post("/v1/chat/completions", json=body).raise_for_status().json()
        self.waited_seconds += time.perf_counter() - began
        usage, message = answer["usage"], answer["choices"][0]["message"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        self.tokens["Prefilled"] += usage["prompt_tokens"] - cached
        self.tokens["Written"] += usage["completion_tokens"]
        print(json.dumps([round(time.perf_counter() - began), usage, message]), file=sys.stderr)
        self.messages.append(message | {"content": message["content"] or ""})
        return message["content"] or ""

    def hear(self, result):
        """Give the result to the last reply's first call, or as the user if it made none."""
        calls = self.messages[-1].get("tool_calls") or []
        results = [result, *["Not run: make one call at a time."] * len(calls)]
        self.messages += [
            {"role": "tool", "tool_call_id": call["id"], "content": text}
            for call, text in zip(calls, results, strict=False)
        ] or [{"role": "user", "content": result}]

    def work(self, steps):
        for step in steps:
            self.reply()
            time.sleep(step.seconds)
            self.hear(step.result)
        return self.reply()


def one_task(http):
    """The wait is the main agent's and the slowest sub-agent's, without the tools' pauses."""
    hello = {"model": "a", "messages": [{"role": "user", "content": "Hello."}], "max_tokens": 1}
    http.post("/v1/chat/completions", json=hello).raise_for_status()
    lead = Agent(http, task.MAIN_PROMPT, [*task.TOOLS, task.DELEGATE], task.MAIN_TASK)
    lead.work(task.MAIN_STEPS)
    helpers = [Agent(http, task.SUB_AGENT_PROMPT, task.TOOLS, job) for job in task.SUB_AGENTS]
    with ThreadPoolExecutor(len(helpers)) as pool:
        list(pool.map(Agent.work, helpers, task.SUB_AGENTS.values()))
    lead.hear("The three sub-agents have made their changes, and all the tests pass.")
    lead.reply()
    slowest = max(helper.waited_seconds for helper in helpers)
    return {
        "Total wait, s": lead.waited_seconds + slowest,
        "The main agent's, s": lead.waited_seconds,
        "The sub-agents', s": slowest,
        **sum((helper.tokens for helper in helpers), lead.tokens),
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("servers", nargs="*")
    llama_cpp.use_home()
    model = assets.smollm3_gguf("Q4_K_M")
    runs = {name: [] for name in parser.parse_args().servers or SERVERS}
    for name in [*runs] * RUNS:
        with (
            peers.started(functools.partial(server_named, name), model) as server,
            httpx.Client(base_url=server.url, headers=ONCE, timeout=1800, trust_env=False) as http,
        ):
            runs[name].append(one_task(http))
            if "infermux" in name:
                counts = http.get("/metrics").text.splitlines()
                shown = ("infermux_draft_tokens_total", "infermux_prefilled_ahead_tokens_total")
                print(
                    *(line for line in counts if line.startswith(shown)), sep="\n", file=sys.stderr
                )
        print(name, runs[name][-1], file=sys.stderr)
    print_table(
        {
            name: {column: statistics.mean(run[column] for run in done) for column in done[0]}
            for name, done in runs.items()
        }
    )


if __name__ == "__main__":
    main()
