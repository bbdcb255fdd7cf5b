"""What each run serves, what its clients ask, and which answers are right."""

import functools
import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.soak import dialects, operations
from benchmarks.soak.engine import tokens
from tests import assets
from tests.assets import llama_cpp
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


def pick(random, weights):
    return random.choices(list(weights), list(weights.values()))[0]


class Scripted:
    """Eight models. Of the six on the CPU, one is pinned, and at most three others fit at once."""

    name = "scripted"
    apis = dict.fromkeys(dialects.PATHS, 7) | dict.fromkeys(operations.PATHS, 1)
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
            "pinned": echo(100, slots=8, pinned=True),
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
            "cpu": {"memory": "1300MiB"},
            "cuda:0": {"memory": "1000MiB", "assume_present": True},
        }
        return {"models": models, "devices": devices, "server": {"swap_grace": 0.05}}

    def question(self, random, client, api, *, long):
        if api in operations.PATHS:
            return self._task(random, api)
        weights = {"steady": 35, "edited": 15, "frail": 10, "backed": 10, "passing": 4}
        # If every client could ask for these, all would soon be waiting for a process to start.
        slow_to_start = dict.fromkeys(SUPERVISED, 100 * (client % 6 == 0))
        model = pick(random, weights | slow_to_start | {"unknown": 2})
        fates = {"finish": 98, "refuse": 1} | ({"fail": 2, "die": 0.5} if model == "frail" else {})
        fate, tag = pick(random, fates), f"{random.getrandbits(48):012x}"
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

    def _task(self, random, api):
        number = random.getrandbits(24)

        def accepts(text, whole):
            if api == "embeddings" and whole:
                first, second = json.loads(text)
                return abs(first / second - number) < 4
            return text == str(number) or not whole

        model = random.choice(("pinned", "pinned", "steady"))
        return Question(model, str(number), 0, accepts, frozenset({"ok"}))


WORDS = (
    *("apple", "bridge", "castle", "dragon", "forest", "garden", "guitar", "island", "jungle"),
    *("lemon", "mirror", "monkey", "ocean", "pencil", "piano", "rabbit", "river", "rocket"),
    *("silver", "spider", "tiger", "tomato", "violin", "window"),
)


class Real:
    """SmolLM2 on three engines, in and out of process, and MiniLM. About half of them fit."""

    name = "real"
    apis = dict.fromkeys(dialects.PATHS, 2) | {"embeddings": 1}
    clients = 8
    fault_seconds = 8
    stay_seconds = 3
    load_flag = None

    def __init__(self, folder):
        (folder / "home").mkdir(exist_ok=True)
        llama_cpp.install_into(folder / "home")
        self._gguf, self._ir = assets.smol_gguf(), assets.smol_ir()
        self._server, self._embedder = assets.llama_server(), assets.minilm_ir()
        # The first that each word was given.
        self._vectors = {}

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
            "embedder": {"source": self._embedder, "devices": ["cpu"], "threads": 1},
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
        model, word = pick(random, weights), random.choice(WORDS)
        if api == "embeddings":
            return Question(
                "embedder", word, 0, functools.partial(self._is_of, word), frozenset({"ok"})
            )
        prompt = f'The password is "{word}". Remember it: "{word}". What is the password?'
        if api == "completions":
            said = f'password is "{word}"'
            prompt = f'The {said}. I repeat, the {said}. Once more, the password is "'

        def accepts(text, whole):
            found = set(re.findall("[a-z]+", text.lower())).intersection(WORDS)
            return found == {word} if whole else found <= {word}

        outcomes = KILLED | {"ok"} if model in SUPERVISED else frozenset({"ok"})
        return Question(model, prompt, 16, accepts, outcomes)

    def _is_of(self, word, text, whole):
        if not whole:
            return True
        vector = np.array(json.loads(text))
        self._vectors.setdefault(word, vector)
        return [name for name, known in self._vectors.items() if known @ vector > 0.98] == [word]
