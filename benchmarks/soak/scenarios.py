"""What each run serves, what its clients ask, and which answers are right."""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.soak.engine import tokens
from tests import assets
from tests.support import config_file

KILLED = frozenset({"engine_failed"})
# The models that have a process of their own, in either run.
SUPERVISED = ("apart", "server")


@dataclass
class Question:
    model: str
    prompt: str
    limit: int
    # Takes the text, and whether it is the whole reply.
    accepts: Callable[[str, bool], bool]
    # The only ways in which it may end.
    outcomes: frozenset[str]


def _pick(random, weights):
    return random.choices(list(weights), list(weights.values()))[0]


class Scripted:
    """Seven models. Of the five on the CPU, at most three fit at once."""

    name = "scripted"
    clients = 48
    fault_seconds = 0.6
    # How long a client that will leave stays, at most.
    stay_seconds = 0.25

    def __init__(self, folder):
        self.load_flag = folder / "loads-fail"
        self._inner = folder / "inner"
        self._inner.mkdir()
        config_file(self._inner, {"server": {"engine": "echo", "slots": 64}})

    def config(self, edition, environment):
        def echo(memory, device="cpu", **more):
            return {"engine": "echo", "memory": f"{memory}MiB", "devices": [device], **more}

        frail = {"options": {"fail_if": self.load_flag}}
        serve = [sys.executable, "-m", "infermux", "serve", "--port", "{port}", "--config"]
        models = {
            "steady": echo(300, slots=16, aliases=[f"edition-{edition}"]),
            "edited": echo(400, slots=8, context=2048 + edition % 2),
            "frail": echo(400, slots=8, **frail),
            "backed": {"variants": [echo(300, name="first", **frail), echo(500, name="second")]},
            "apart": echo(500, "cuda", slots=16, isolation="process"),
            "server": {
                "engine": "command",
                "memory": "500MiB",
                "devices": ["cuda"],
                "env": environment,
                "options": {"command": [*serve, self._inner / "config.toml"]},
            },
        }
        if edition % 3 != 2:
            models["passing"] = echo(300, idle_timeout=0.05)
        devices = {
            "cpu": {"memory": "1200MiB"},
            "cuda:0": {"memory": "1000MiB", "assume_present": True},
        }
        return {"models": models, "devices": devices, "server": {"swap_grace": 0.05}}

    def question(self, random, client, api, *, long):
        weights = {"steady": 35, "edited": 15, "frail": 10, "backed": 10, "passing": 4}
        # If every client could ask for these, all would soon be waiting for a process to start.
        slow_to_start = dict.fromkeys(SUPERVISED, 100 * (client % 6 == 0))
        model = _pick(random, weights | slow_to_start | {"unknown": 2})
        fates = {"finish": 98, "refuse": 1} | ({"fail": 2, "die": 0.5} if model == "frail" else {})
        fate, tag = _pick(random, fates), f"{random.getrandbits(48):012x}"
        count = 1200 if long else random.randint(1, 24)
        pause = 0 if long else random.choice((0, 0, 0.002))
        outcomes = {"finish": {"ok"}, "refuse": {"invalid_request"}}.get(fate, set())
        if model in ("frail", *SUPERVISED):
            outcomes |= KILLED
        elif model == "passing":
            outcomes |= {"model_not_found"}
        elif model == "unknown":
            outcomes = {"model_not_found"}
        right = "".join(tokens(model, tag, count))

        def accepts(text, whole):
            return text == right if whole else right.startswith(text)

        return Question(model, f"{tag} {count} {pause} {fate}", 1500, accepts, frozenset(outcomes))


WORDS = (
    *("apple", "bridge", "castle", "dragon", "forest", "garden", "guitar", "island", "jungle"),
    *("lemon", "mirror", "monkey", "ocean", "pencil", "piano", "rabbit", "river", "rocket"),
    *("silver", "spider", "tiger", "tomato", "violin", "window"),
)


class Real:
    """SmolLM2 on three engines, in and out of process, with room for about half of them."""

    name = "real"
    clients = 8
    fault_seconds = 8
    stay_seconds = 3
    load_flag = None

    def __init__(self, folder):
        self._gguf, self._ir = assets.smol_gguf(), assets.smol_ir()
        self._server = assets.llama_server()

    def config(self, edition, environment):
        def smol(engine, **more):
            source = self._ir if engine == "openvino" else self._gguf
            common = {"source": source, "context": 1024, "devices": ["cpu"], "threads": 1}
            return {"engine": engine, **common, **more}

        unloadable = smol("openvino", name="first", options={"properties": {"NO_SUCH_THING": 1}})
        models = {
            "llamacpp": smol("llamacpp", context=1024 + 256 * (edition % 2)),
            "openvino": smol("openvino", aliases=[f"edition-{edition}"]),
            "apart": smol("llamacpp", isolation="process"),
            "server": smol("llama-server", options={"command": [self._server]}),
            "backed": {"variants": [unloadable, smol("llamacpp", name="second")]},
        }
        return {
            "models": models,
            "devices": {"cpu": {"memory": "1400MiB"}},
            "server": {"swap_grace": 2},
        }

    def question(self, random, client, api, *, long):
        """The model must repeat a word, so a mixed-up cache shows as well as a mixed-up stream."""
        weights = {"llamacpp": 30, "openvino": 30, "apart": 20, "server": 15, "backed": 5}
        model, word = _pick(random, weights), random.choice(WORDS)
        prompt = f'The password is "{word}". Remember it: "{word}". What is the password?'
        if api == "completions":
            said = f'password is "{word}"'
            prompt = f'The {said}. I repeat, the {said}. Once more, the password is "'

        def accepts(text, whole):
            found = set(re.findall("[a-z]+", text.lower())).intersection(WORDS)
            return found == {word} if whole else found <= {word}

        outcomes = KILLED | {"ok"} if model in SUPERVISED else frozenset({"ok"})
        return Question(model, prompt, 16, accepts, outcomes)
