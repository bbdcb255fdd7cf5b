"""How each coding agent is pointed at a gateway, without touching the user's own config."""

import json
import math
import shlex
from collections.abc import Callable
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

from msgspec import Struct

KEY_VARIABLE = "INFERMUX_API_KEY"
# No timeout is shorter than this, which allows for a cold load and a long reply.
_MIN_TIMEOUT_SECONDS = 3600
# Claude Code compacts this far below its window, less its output cap.
_CLAUDE_BUFFER_TOKENS = 13_000
# Claude Code's auto mode checks an action with a prompt of about this size, in a fixed time.
_CLAUDE_CHECK_TOKENS, _CLAUDE_CHECK_SECONDS = 40_000, 60
_HERMES_SIDE_TASKS = ("approval", "compression", "title_generation", "vision", "web_extract")
# Pi lowers its output cap so that this much of the window always stays free.
_PI_MARGIN_TOKENS = 4096
# The window to assume for a server that doesn't report one.
DEFAULT_CONTEXT = 32_768

# An extension adds to the user's own providers, settings and history. Pi has no way to change a
# setting for one run, so the extension wraps the two methods that read those that must change.
_PI_EXTENSION = Template("""\
import * as agent from "@earendil-works/pi-coding-agent";
const settings = agent.SettingsManager?.prototype ?? {};
const own = settings.getCompactionSettings;
settings.getCompactionSettings = function (model) {
  return { ...own.call(this, model), ...(model?.provider === "infermux" && $limits) };
};
settings.getHttpIdleTimeoutMs = () => $wait;
export default (pi) => pi.registerProvider("infermux", $provider);
""")


class Target(Struct, frozen=True):
    url: str
    model: str
    context: int
    sees: bool
    # A folder for this agent that outlives the run, since some keep their history by their config.
    folder: Path
    workspace: Path = Path()
    # Prompt tokens a second, if that was measured.
    prefill_speed: float | None = None

    @property
    def output(self) -> int:
        """The reply's token limit, which agents subtract from the window before compacting."""
        return min(self.context // 4, 32_000)

    @property
    def timeout_seconds(self) -> int:
        """Time enough to prefill the whole window, which slows down as it fills."""
        prefill_seconds = self.context / self.prefill_speed if self.prefill_speed else 0
        return min(max(_MIN_TIMEOUT_SECONDS, round(4 * prefill_seconds)), 24 * 3600)

    @property
    def kept_tokens(self) -> int:
        """How much of the latest history an agent should keep as it is, when it compacts."""
        return min(self.context // 8, 20_000)

    @property
    def inputs(self) -> list[str]:
        return ["text", "image"] if self.sees else ["text"]


class Setup(Struct, frozen=True, kw_only=True):
    args: list[str] = []
    env: dict[str, str] = {}
    # File contents, by path. None holds the key: each names the variable that does.
    files: dict[Path, str] = {}
    # The variables that are given the key.
    key_variables: tuple[str, ...] = (KEY_VARIABLE,)
    # The user's own variables that would send the agent elsewhere.
    unset: tuple[str, ...] = ()
    # What the user should be told about these settings.
    notes: tuple[str, ...] = ()

    def script(self, command: list[str]) -> str:
        """Write the setup as shell commands, which name the key's variable and never the key."""
        lines = []
        for path, text in self.files.items():
            lines.append(f"mkdir -p {shlex.quote(str(path.parent))}")
            lines.append(f"cat > {shlex.quote(str(path))} <<'END'\n{text}END")
        if self.unset:
            lines.append(f"unset {' '.join(self.unset)}")
        lines += [f"export {name}={shlex.quote(value)}" for name, value in self.env.items()]
        lines += [f'export {name}="${{{KEY_VARIABLE}:-none}}"' for name in self.key_variables]
        return "\n".join([*lines, shlex.join(command)]).strip()


class Agent(NamedTuple):
    install: str
    # The smallest window with room for the agent's own prompt and some work.
    least_context: int
    setup: Callable[[Target], Setup]


def _json(value: Any) -> str:
    return json.dumps(value, indent=2) + "\n"


def _claude(target: Target) -> Setup:
    names = (f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ("HAIKU", "SONNET", "OPUS"))
    waits = ("CLAUDE_STREAM_IDLE_TIMEOUT_MS", "CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS")
    # The buffer has no setting, so a larger window is claimed to shrink it to a tenth of this one.
    surplus = max(_CLAUDE_BUFFER_TOKENS - target.context // 10, 0)
    env = {
        "ANTHROPIC_BASE_URL": target.url,
        **dict.fromkeys(("ANTHROPIC_MODEL", *names, "CLAUDE_CODE_SUBAGENT_MODEL"), target.model),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context + surplus),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.output),
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1",
        # Otherwise auto mode waits for the server's verdict on each action, and refuses them all.
        "CLAUDE_CODE_AUTO_MODE_SERVER": "0",
        **dict.fromkeys(("API_TIMEOUT_MS", *waits), str(target.timeout_seconds * 1000)),
    }
    permissions, notes = dict[str, str](), tuple[str, ...]()
    checked_tokens = min(target.context, (target.prefill_speed or math.inf) * _CLAUDE_CHECK_SECONDS)
    if checked_tokens < _CLAUDE_CHECK_TOKENS:
        permissions["disableAutoMode"] = "disable"
        notes = (
            f"Claude Code's auto mode is off. It needs a model that can read {_CLAUDE_CHECK_TOKENS}"
            f" tokens in {_CLAUDE_CHECK_SECONDS} s.",
        )
    clouds = (f"CLAUDE_CODE_USE_{name}" for name in ("BEDROCK", "VERTEX", "FOUNDRY"))
    # Variables in the user's settings file would win over the environment's, but not over these.
    settings = target.folder / "settings.json"
    return Setup(
        args=["--settings", str(settings)],
        env=env,
        files={settings: _json({"env": env, "permissions": permissions})},
        notes=notes,
        key_variables=("ANTHROPIC_AUTH_TOKEN",),
        unset=("ANTHROPIC_API_KEY", *clouds),
    )


def _codex(target: Target) -> Setup:
    provider = {
        "name": "infermux",
        "base_url": f"{target.url}/v1",
        "wire_api": "responses",
        "env_key": KEY_VARIABLE,
        "stream_idle_timeout_ms": target.timeout_seconds * 1000,
    }
    settings = {
        "model": target.model,
        "model_provider": "infermux",
        "model_context_window": target.context,
        # Codex does not recover from an overflow, so it must compact before there is one.
        "model_auto_compact_token_limit": target.context - target.output,
        "tool_output_token_limit": min(target.output // 2, 10_000),
        **{f"model_providers.infermux.{key}": value for key, value in provider.items()},
    }
    pairs = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items())
    return Setup(args=[word for pair in pairs for word in ("-c", pair)])


def _hermes(target: Target) -> Setup:
    model = {
        "provider": "custom",
        "base_url": f"{target.url}/v1",
        "default": target.model,
        "api_key": f"${{{KEY_VARIABLE}}}",
        "context_length": target.context,
        "max_tokens": target.output,
        "supports_vision": target.sees,
    }
    kinds = ("API", "API_CALL_STALE", "STREAM_READ", "STREAM_STALE")
    waits = (f"HERMES_{kind}_TIMEOUT" for kind in kinds)
    auxiliary = {task: {"timeout": target.timeout_seconds} for task in _HERMES_SIDE_TASKS}
    return Setup(
        env={"HERMES_HOME": str(target.folder)} | dict.fromkeys(waits, str(target.timeout_seconds)),
        # JSON is also YAML.
        files={target.folder / "config.yaml": _json({"model": model, "auxiliary": auxiliary})},
    )


def _provider(target: Target, key: str) -> dict[str, Any]:
    """Describe the gateway in Pi's format, which OpenClaw shares."""
    model = {"id": target.model, "name": target.model, "input": target.inputs}
    model_sizes = {"contextWindow": target.context, "maxTokens": target.output}
    return {
        "baseUrl": f"{target.url}/v1",
        "api": "openai-completions",
        "apiKey": key,
        "models": [model | model_sizes],
    }


def _openclaw(target: Target) -> Setup:
    provider = _provider(target, f"${{{KEY_VARIABLE}}}") | {
        "timeoutSeconds": target.timeout_seconds
    }
    defaults = {
        "model": {"primary": f"infermux/{target.model}"},
        "timeoutSeconds": target.timeout_seconds,
        "workspace": str(target.workspace),
        "skipBootstrap": True,
        "compaction": {
            "timeoutSeconds": target.timeout_seconds,
            "keepRecentTokens": target.kept_tokens,
            # Without this, a long run of tool calls lowers the output cap to 1 and never compacts.
            "midTurnPrecheck": {"enabled": True},
            # A summary that is not in the exact form that this checks for would end the task.
            "qualityGuard": {"enabled": False},
        },
    }
    config = {
        "gateway": {"mode": "local"},
        "update": {"checkOnStart": False},
        "models": {"providers": {"infermux": provider}},
        "agents": {"defaults": defaults},
        "tools": {"exec": {"reviewer": {"timeoutMs": target.timeout_seconds * 1000}}},
    }
    path = target.folder / "openclaw.json"
    env = {"OPENCLAW_STATE_DIR": str(target.folder), "OPENCLAW_CONFIG_PATH": str(path)}
    return Setup(env=env, files={path: _json(config)})


def _opencode(target: Target) -> Setup:
    model = {
        "limit": {"context": target.context, "output": target.output},
        "modalities": {"input": target.inputs, "output": ["text"]},
        "attachment": target.sees,
        "tool_call": True,
    }
    options = {"baseURL": f"{target.url}/v1", "apiKey": f"{{env:{KEY_VARIABLE}}}"}
    waits = ("timeout", "headerTimeout", "chunkTimeout")
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": options | dict.fromkeys(waits, target.timeout_seconds * 1000),
        "models": {target.model: model},
    }
    chosen = dict.fromkeys(("model", "small_model"), f"infermux/{target.model}")
    config = json.dumps({"provider": {"infermux": provider}, **chosen})
    return Setup(env={"OPENCODE_CONFIG_CONTENT": config})


def _pi(target: Target) -> Setup:
    provider = _provider(target, f"${KEY_VARIABLE}")
    provider["models"][0] |= {
        "reasoning": True,
        # Otherwise Pi sends nothing for "off", and a model that thinks by default goes on thinking.
        "thinkingLevelMap": {"off": "none"},
        "cost": dict.fromkeys(("input", "output", "cacheRead", "cacheWrite"), 0),
    }
    reserve = min(_PI_MARGIN_TOKENS + target.output // 2, target.context // 2)
    limits = {"reserveTokens": reserve, "keepRecentTokens": target.kept_tokens}
    script = _PI_EXTENSION.substitute(
        provider=json.dumps(provider), limits=json.dumps(limits), wait=target.timeout_seconds * 1000
    )
    path = target.folder / "infermux.js"
    return Setup(
        args=["--extension", str(path), "--provider", "infermux", "--model", target.model],
        files={path: script},
    )


# By the name of each agent's command.
AGENTS = {
    "claude": Agent("npm install -g @anthropic-ai/claude-code", 32_000, _claude),
    "codex": Agent("npm install -g @openai/codex", 32_000, _codex),
    "hermes": Agent("pip install hermes-agent", 64_000, _hermes),
    "openclaw": Agent("npm install -g openclaw", 48_000, _openclaw),
    "opencode": Agent("npm install -g opencode-ai", 24_000, _opencode),
    "pi": Agent("npm install -g @earendil-works/pi-coding-agent", 16_000, _pi),
}
