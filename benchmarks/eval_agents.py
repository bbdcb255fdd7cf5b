"""Whether a real agent fixes a failing test on SmolLM3-3B, through infermux and llama-server.

Every server gets the agent with the settings that `infermux launch` would give it. The agent runs
the model's shell commands, so it can write only to its task's folder, and reach only loopback.
"""

import argparse
import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import httpx

from benchmarks import eval_tasks, peers
from benchmarks.replay import write_template
from infermux.control_plane.agents import AGENTS, Target
from tests import assets
from tests.assets import llama_cpp, programs
from tests.heavy.agents import set_up

SERVERS = ("infermux", "llama-server")
# Each try's repository and the agent's output are left here, to be read afterwards.
RESULTS = assets.CACHE / "eval-agents"
# Where the agent sees its repository. The path is in its prompt, so it is the same for every try.
PROJECT = Path("/tmp/project")
# The counters of prompt tokens, and of those among them that were cached.
PROMPT_COUNTER = r'llamacpp:prompt_tokens_total|infermux_tokens_total\S*kind="prompt"\S*'
CACHED_COUNTER = r'infermux_tokens_total\S*kind="cached"\S*'
AHEAD_COUNTER = r"infermux_prefilled_ahead_tokens_total\S*"
WRITTEN_COUNTER = r'llamacpp:tokens_predicted_total|infermux_tokens_total\S*kind="completion"\S*'


def server_named(name, options, folder, port, model):
    context, budget = options.context, options.thinking_budget
    if name == "infermux":
        settings = {"context": context, "defaults": {"thinking_token_budget": budget}}
        return peers.infermux_engine(folder, port, model, "llamacpp", settings=settings)
    command = [llama_cpp.native_server(), "--model", model, "--alias", "a", "--ctx-size", context]
    command += ["--host", "127.0.0.1", "--port", port, "--offline", "--metrics"]
    # llama-server is told to end a thought as infermux does. By default it confuses the model.
    command += ["--reasoning-budget", budget, "--reasoning-budget-message", "...\n"]
    # With SmolLM3's own template, llama-server can neither parse nor render a tool call.
    write_template(model, template := folder / "template.jinja")
    return [*command, "--chat-template-file", template], {"LLAMA_CACHE": str(folder)}


def token_counts(http):
    text = http.get("/metrics").raise_for_status().text

    def total(counter):
        return sum(map(float, re.findall(rf"^(?:{counter}) (\S+)$", text, re.MULTILINE)))

    prefilled = total(PROMPT_COUNTER) - total(CACHED_COUNTER) + total(AHEAD_COUNTER)
    return prefilled, total(WRITTEN_COUNTER)


def sandboxed(folder, command, env, seconds):
    """Run a command in folder/project. Return whether it succeeded in time."""
    sandbox = [programs.bubblewrap(), "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
    sandbox += ["--tmpfs", "/tmp", "--bind", folder, folder, "--unshare-pid", "--die-with-parent"]
    sandbox += ["--bind", folder / "project", PROJECT, "--chdir", PROJECT]
    with (folder / "output").open("ab") as output:
        try:
            done = subprocess.run(
                [*sandbox, *command],
                env=env | {"PATH": assets.agents(), "HOME": str(folder / "home")},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=seconds,
            )
        except subprocess.TimeoutExpired:
            return False
    return done.returncode == 0


def passes_tests(folder, name):
    """Judge the fix by the task's own tests, whatever the agent did to them, and by hidden ones."""
    task = eval_tasks.TASKS[name]
    eval_tasks.write_tests(folder / "project", name, f"{task.cases}\n{task.hidden_cases}")
    return sandboxed(folder, ["python3", "-B", "-m", "unittest", f"test_{name}"], {}, 60)


def try_task(folder, url, name, options):
    """Return the agent's seconds, and whether it ended by itself."""
    shutil.rmtree(folder, ignore_errors=True)
    prompt = eval_tasks.write_repository(folder / "project", name)
    target = Target(url, "a", options.context, False, folder / "home", PROJECT)
    command, env = set_up(options.agent, target, prompt, *shlex.split(options.agent_args))
    began = time.perf_counter()
    has_ended = sandboxed(folder, command, env | {"PYTHONDONTWRITEBYTECODE": "1"}, options.seconds)
    return time.perf_counter() - began, has_ended


def evaluate(server_name, model, options):
    describe = functools.partial(server_named, server_name, options)
    with (
        peers.started(describe, model) as server,
        httpx.Client(base_url=server.url, timeout=600, trust_env=False) as http,
    ):
        hello = {"model": "a", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        http.post("/v1/chat/completions", json=hello).raise_for_status()
        for number, name in enumerate(options.tasks * options.tries):
            folder = RESULTS / re.sub(r"\W+", "-", f"{options.agent} {server_name} {number} {name}")
            before = token_counts(http)
            seconds, has_ended = try_task(folder, server.url, name, options)
            prefilled, written = (b - a for a, b in zip(before, token_counts(http), strict=True))
            outcome = "solved" if passes_tests(folder, name) else "failed"
            outcome += "" if has_ended else ", and did not end well"
            figures = " | ".join(f"{figure:,.0f}" for figure in (seconds, prefilled, written))
            print(f"| {server_name} | {name} | {outcome} | {figures} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="*", metavar="SERVER", help=f"of {SERVERS}")
    parser.add_argument("--agent", choices=AGENTS, default="pi")
    parser.add_argument(
        "--agent-args", default="", help="such as '--mode json', for all of Pi's steps"
    )
    parser.add_argument("--tasks", nargs="+", choices=eval_tasks.TASKS, default=[*eval_tasks.TASKS])
    parser.add_argument("--tries", type=int, default=2)
    parser.add_argument("--seconds", type=int, default=600, help="the limit for one try")
    parser.add_argument("--context", type=int, default=16_384)
    parser.add_argument("--thinking-budget", type=int, default=256, help="-1 for none")
    options = parser.parse_args()
    llama_cpp.use_home()
    model = assets.smollm3_gguf("Q4_K_M")
    if not os.environ.get("INFERMUX_TEST_ALONE"):
        assets.agents(), llama_cpp.native_server()
        offline = [programs.bubblewrap(), "--dev-bind", "/", "/", "--unshare-net"]
        command = [*offline, "--die-with-parent", sys.executable, "-m", __spec__.name]
        env = os.environ | {"INFERMUX_TEST_ALONE": "1", "HF_HUB_OFFLINE": "1"}
        sys.exit(subprocess.call([*command, *sys.argv[1:]], env=env))
    print("| Server | Task | Outcome | Seconds | Prefilled | Written |\n|---|---|---|---|---|---|")
    for server_name in options.servers or SERVERS:
        evaluate(server_name, model, options)
    print(f"\nThe agent's output for each try is in {RESULTS}.")


if __name__ == "__main__":
    main()
