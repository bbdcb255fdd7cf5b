"""Shell commands that point an agent or a client at a model, and an example of each request."""

import json
import shlex
from collections.abc import Callable, Collection
from pathlib import Path

from infermux.control_plane.agents import AGENTS, KEY_VARIABLE, Setup, Target

_QUESTION = "What is the capital of France?"
# The route and the fields of an example request for each operation, in order of preference.
EXAMPLES: dict[str, tuple[str, dict[str, object]]] = {
    "generate": ("chat/completions", {"messages": [{"role": "user", "content": _QUESTION}]}),
    "embed": ("embeddings", {"input": _QUESTION}),
    "rerank": ("rerank", {"query": _QUESTION, "documents": ["Rome is old.", "It is Paris."]}),
    "speak": ("audio/speech", {"input": _QUESTION}),
    "generate_image": ("images/generations", {"prompt": "A lighthouse at dusk"}),
    "transcribe": ("audio/transcriptions", {}),
}
_UNKNOWN_WINDOW = (
    "# An agent must be told the model's window, which is unknown.\n"
    "# Type it above, or load the model, or set its `context` in the config."
)


def curl_command(
    url: str, model: str, operation: str, *, key: str | None, quoted: Callable[[str], str]
) -> str:
    """`key` is the shell's expression for the key, and `quoted` quotes a word for that shell."""
    route, fields = EXAMPLES[operation]
    words = ["curl", quoted(f"{url}/v1/{route}")]
    words += ["-H", quoted("Content-Type: application/json")] * bool(fields)
    words += [f'-H "Authorization: Bearer {key}"'] * bool(key)
    if fields:
        words += ["-d", quoted(json.dumps({"model": model, **fields}))]
    else:
        words += ["--form-string", quoted(f"model={model}"), "-F file=@clip.wav"]
    return " ".join(words + ["-o speech.mp3"] * (operation == "speak"))


def client_scripts(
    url: str, model: str, operations: Collection[str], context: int | None, *, sees: bool
) -> dict[str, str]:
    """Return a script for each client that can use a model. With no `operations`, assume a chat."""
    operations, scripts = operations or ("generate",), {}
    if "generate" in operations:
        for name, agent in AGENTS.items():
            setup = agent.setup(Target(url, model, context or 0, sees, Path(".infermux", name)))
            scripts[name] = setup.script([name, *setup.args]) if context else _UNKNOWN_WINDOW
        scripts["Anthropic SDK"] = _sdk_script("ANTHROPIC", url)
        ollama = Setup(env={"OLLAMA_HOST": url}, key_variables=())
        scripts["ollama"] = ollama.script(["ollama", "run", model])
    key = f"${{{KEY_VARIABLE}:-none}}"
    for at, operation in enumerate(name for name in EXAMPLES if name in operations):
        label = f"curl, /v1/{EXAMPLES[operation][0]}" if at else "curl"
        scripts[label] = curl_command(url, model, operation, key=key, quoted=shlex.quote)
    # OpenAI's API has every operation but reranking.
    if set(operations) - {"rerank"}:
        scripts["OpenAI SDK"] = _sdk_script("OPENAI", f"{url}/v1")
    return scripts


def _sdk_script(prefix: str, base_url: str) -> str:
    variables = {f"{prefix}_BASE_URL": base_url}
    return Setup(env=variables, key_variables=(f"{prefix}_API_KEY",)).script([])
