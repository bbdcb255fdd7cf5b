"""How the six real coding agents are run: once, with an empty home, and with telemetry off."""

import shlex
import subprocess
import sys

from infermux.control_plane.agents import AGENTS, Target
from tests import assets

KEY = "agent-key"
QUIET = {
    **dict.fromkeys(("PI_OFFLINE", "PI_SKIP_VERSION_CHECK", "HERMES_DISABLE_LAZY_INSTALLS"), "1"),
    **dict.fromkeys(("OPENCLAW_NO_AUTO_UPDATE", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER"), "1"),
    **{
        f"OPENCODE_DISABLE_{name}": "1"
        for name in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS")
    },
    "PI_TELEMETRY": "0",
    "DO_NOT_TRACK": "1",
}
CODEX = "-c check_for_update_on_startup=false -c analytics.enabled=false -c feedback.enabled=false "
CODEX += "-c features.plugins=false exec --skip-git-repo-check --sandbox danger-full-access"
# Each agent's arguments before the prompt, and its tool for reading a file with that tool's key.
RECIPES = {
    "claude": ("-p", "Read", "file_path"),
    "codex": (CODEX, "exec_command", "cmd"),
    "hermes": ("chat --max-turns 999 -Q -q", "read_file", "path"),
    "openclaw": ("agent --local --agent main --message", "read", "path"),
    "opencode": ("run", "read", "filePath"),
    "pi": ("-p", "read", "path"),
}


def _run(command, folder, env):
    (folder / "home").mkdir(exist_ok=True)
    return subprocess.run(
        command,
        env=QUIET | env | {"PATH": assets.agents(), "HOME": str(folder / "home")},
        cwd=folder / "project",
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=1200,
    )


def launch(gateway, folder, agent, prompt, *more):
    command = [sys.executable, "-m", "infermux", "launch", agent, "--url", gateway.url, "--"]
    command += [*more, *shlex.split(RECIPES[agent][0]), prompt]
    done = _run(command, folder, {"INFERMUX_API_KEY": KEY})
    assert done.returncode == 0, (done.stdout + done.stderr)[-3000:]
    return done


def set_up(agent, target, prompt, *more):
    """Write the files that `launch` would for a target, and return its command and variables."""
    setup = AGENTS[agent].setup(target)
    target.folder.mkdir(exist_ok=True)
    for path, text in setup.files.items():
        path.write_text(text)
    command = [agent, *setup.args, *more, *shlex.split(RECIPES[agent][0]), prompt]
    return command, QUIET | setup.env | dict.fromkeys(setup.key_variables, KEY)


def launch_misinformed(gateway, folder, agent, prompt):
    """Run an agent that believes its window to be far larger than it is.

    The exit status is not checked, since opencode reports even an error that it recovered from.
    """
    target = Target(gateway.url, "m", 400_000, False, folder / "home", folder / "project")
    command, env = set_up(agent, target, prompt)
    return _run(command, folder, env)
