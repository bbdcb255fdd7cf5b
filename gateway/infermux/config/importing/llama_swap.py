"""llama-swap's config. Each of its models keeps its own command, on the `command` engine."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
import yaml
from msgspec import Struct, field

from infermux.config.access import is_loopback
from infermux.config.importing import Imported, go_yaml
from infermux.config.importing.abilities import modalities_of, task_of
from infermux.config.importing.ollama import carried
from infermux.core.errors import ConfigError, quote
from infermux.core.extras import ALL_FIELDS
from infermux.system.processes import names_a_path, split_command

Table = dict[str, Any]
_MACRO = re.compile(r"\$\{([\w.-]+)\}")
_LONGEST_COMMAND, _DEEPEST_MACRO = 2**17, 16
_MOST_SLOTS, _MOST_VALUES = 4096, 10_000
_WEIGHTS = (".gguf", ".safetensors", ".jinja", ".bin")
_ADVICE = {
    "groups": "the memory budget decides what runs together; see `memory` and `pinned`",
    "matrix": "the memory budget decides what runs together; see `memory` and `pinned`",
    "routing": "the memory budget decides what runs together; see `memory` and `pinned`",
    "startPort": "a free port is chosen at each start",
    "unlisted": "every model is listed; a key's `models` hides the others from it",
    "stripParams": "a client's own values are used",
}
# A model's keys that hold numbers or tables. Macros in the others are expanded as they are used.
_TYPED_KEYS = ("ttl", "healthCheckTimeout", "concurrencyLimit", "filters", "capabilities")
_OWN_NAMES = {"max_tokens": "num_predict", "repetition_penalty": "repeat_penalty"}


class _Model(Struct, rename="camel"):
    cmd: str
    cmd_stop: str = ""
    proxy: str = ""
    macros: dict[str, Any] = {}
    aliases: list[str] = []
    ttl: int = -1
    check_endpoint: str = "/health"
    health_check_timeout: int | None = None
    env: list[str] = []
    use_model_name: str = ""
    concurrency_limit: int = 0
    filters: dict[str, Any] = {}
    capabilities: dict[str, Any] = {}


class _Peer(Struct, rename="camel"):
    proxy: str
    models: list[str] = []
    api_key: str = ""


class _File(Struct, rename="camel"):
    models: dict[Any, Table | None] = {}
    macros: dict[str, Any] = {}
    global_ttl: int = field(default=0, name="globalTTL")
    health_check_timeout: int | None = None
    api_keys: list[str] = []
    hooks: Table = {}
    peers: dict[Any, Table | None] = {}


def from_llama_swap(text: str, folder: Path) -> Imported:
    """Its relative paths start at `folder`."""
    try:
        raw = go_yaml.load(text)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise ConfigError(
            f"not valid YAML: {' '.join(str(error).split())}.", "Correct it."
        ) from None
    if not isinstance(raw, dict) or not (raw.get("models") or raw.get("peers")):
        raise ConfigError(
            "it is neither a Modelfile with a FROM, nor a llama-swap config with `models`.",
            "Name one of those.",
        )
    found = Imported()
    shared = raw["macros"] if isinstance(raw.get("macros"), dict) else {}
    file = _read(_with_macros(raw, ("globalTTL", "healthCheckTimeout"), shared), _File, "", found)
    for name, given in file.models.items():
        own = (given or {}).get("macros")
        macros = file.macros | (own if isinstance(own, dict) else {}) | {"MODEL_ID": str(name)}
        model = _read(
            _with_macros(given or {}, _TYPED_KEYS, macros), _Model, f"models.{name}.", found
        )
        _Converter(str(name), model, file, folder, found).convert()
    for name, given in file.peers.items():
        _add_peer(_read(given or {}, _Peer, f"peers.{name}.", found), file, found)
    _mark(raw, file, found)
    _share_no_port(found)
    if file.models:
        found.left.append(
            "one model at a time, on every card (give each its `memory` and `devices`, or it counts"
            " as 1 GiB on one card until it has been measured)"
        )
    if file.api_keys:
        found.server["api_keys"] = [_expanded(key, file.macros) for key in file.api_keys]
        found.left.append("a key's use of /upstream (add `admin_keys`, or set `open_upstream`)")
    return found


def _read(raw: Table, kind: Any, where: str, found: Imported) -> Any:
    """Whatever else it has is listed."""
    given = {key: value for key, value in raw.items() if value is not None}
    for key in given:
        if key not in kind.__struct_encode_fields__:
            found.left.append(_advised(where, str(key)))
    try:
        known = {key: given[key] for key in kind.__struct_encode_fields__ if key in given}
        return msgspec.convert(known, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(
            f"{where.rstrip('.') or 'its top level'}: {error}.", "Correct it."
        ) from None


def _advised(where: str, key: str) -> str:
    return f"{where}{key} ({_ADVICE[key]})" if key in _ADVICE else where + key


def _with_macros(table: Table, keys: tuple[str, ...], macros: Table) -> Table:
    """A value that is one macro alone takes that macro's type."""
    left = _MOST_VALUES

    def expand(value: Any, depth: int = 0) -> Any:
        nonlocal left
        # YAML's anchors let a short file stand for a huge or an endless one.
        if (left := left - 1) < 0 or depth > _DEEPEST_MACRO:
            raise ConfigError("its macros refer to themselves, or grow too long.", "Simplify them.")
        if isinstance(value, dict):
            return {key: expand(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [expand(item, depth + 1) for item in value]
        if not (isinstance(value, str) and _MACRO.search(value)):
            return value
        whole = _MACRO.fullmatch(value)
        is_typed = whole and whole[1] in macros
        return (
            expand(macros[whole[1]], depth + 1) if whole and is_typed else _expanded(value, macros)
        )

    return table | {key: expand(table[key]) for key in keys if key in table}


def _expanded(text: str, macros: Table) -> str:
    """A variable stays one, so that no secret is printed."""

    def value(match: re.Match[str]) -> str:
        if (name := match[1]).startswith("env."):
            return match[0]
        if name not in macros:
            raise ConfigError(f"there is no macro {quote(name)}.", "Define it under `macros`.")
        return go_yaml.as_text(macros[name])

    for _ in range(_DEEPEST_MACRO):
        lines = (line for line in text.split("\n") if not line.lstrip().startswith("#"))
        text, before = _MACRO.sub(value, bare := "\n".join(lines)), bare
        if text == before:
            return text.replace("${env.", "${")
        if len(text) > _LONGEST_COMMAND:
            break
    raise ConfigError("its macros refer to themselves, or grow too long.", "Simplify them.")


class _Converter:
    def __init__(
        self, name: str, model: _Model, file: _File, folder: Path, found: Imported
    ) -> None:
        self._name, self._model, self._file = name, model, file
        self._folder, self._found = folder, found
        own = {"PORT": "{port}", "PID": "{pid}", "MODEL_ID": name}
        self._macros = file.macros | model.macros | own

    def convert(self) -> None:
        model, command = self._model, self._words(self._model.cmd)
        if secret := _after(command, "--api-key"):
            command = [re.sub(rf"(^|=){re.escape(secret)}$", r"\1{key}", word) for word in command]
            self._leave("--api-key (its server gets the gateway's own; give clients `api_keys`)")
        ttl = self._file.global_ttl if model.ttl < 0 else model.ttl
        variables = (self._text(pair).partition("=") for pair in model.env)
        able = {key: go_yaml.as_switch(value) for key, value in model.capabilities.items()}
        # A server's other operations and its tools are served without being declared.
        for key in sorted(able.keys() - {"in", "out", "tools", "reranker", "context"}):
            self._leave(f"capabilities.{key}")
        table = {
            "engine": "command",
            "aliases": [self._text(alias) for alias in model.aliases],
            "idle_timeout": ttl or "never",
            "slots": min(model.concurrency_limit, _MOST_SLOTS),
            "context": _window(command) or able.get("context"),
            "modalities": modalities_of(able, _after(command, "--mmproj", "-mm")),
            "task": task_of(able, command),
            "env": {name.strip(): value for name, _, value in variables},
            "defaults": self._defaults(model.filters.get("setParams"), "setParams"),
        }
        port, prefix = self._address(command)
        ready = self._text(model.check_endpoint.strip() or "/health")
        options = {
            "command": command,
            "stop_command": self._words(model.cmd_stop),
            "port": port,
            "forward": [ALL_FIELDS],
            "model": self._text(model.use_model_name),
            "base_path": prefix and f"{prefix}/v1",
            "ready_path": ready if ready == "none" else f"{prefix}/{ready.lstrip('/')}",
            "start_timeout": model.health_check_timeout or self._file.health_check_timeout,
        }
        self._found.models[self._name] = _set(table) | {"options": _set(options)}
        self._filters()

    def _text(self, text: str) -> str:
        return _expanded(text, self._macros)

    def _words(self, command: str) -> list[str]:
        try:
            words = split_command(
                re.sub(r"\\[^\S\n]*$", " ", self._text(command), flags=re.MULTILINE)
            )
        except ValueError as error:
            raise ConfigError(f"models.{self._name}: {error}.", "Correct its command.") from None
        return [
            self._placed(word) if at or names_a_path(word) else word
            for at, word in enumerate(words)
        ]

    def _placed(self, word: str) -> str:
        """Our servers start in a folder of their own, so a relative path would be lost."""
        if word.startswith("--") and "=" in word:
            flag, value = word.split("=", 1)
            return f"{flag}={self._placed(value)}"
        path = os.path.normpath(self._folder / word)
        like_a_path = names_a_path(word) or word.endswith((*_WEIGHTS, ".py"))
        is_there = like_a_path and word[0] != "/" and os.path.exists(path)  # noqa: PTH110
        return path if is_there or word.replace(os.sep, "/").startswith(("./", "../")) else word

    def _address(self, command: list[str]) -> tuple[int | None, str]:
        """Its fixed port, if it has one, and the path to its root."""
        proxy = self._text(self._model.proxy)
        try:
            url = urlsplit(proxy.replace("{port}", "0"))
            port = url.port
        except ValueError as error:
            raise ConfigError(f"models.{self._name}.proxy: {error}.", "Correct it.") from None
        if proxy and not (
            url.scheme == "http" and (is_loopback(url.hostname) or url.hostname == "0.0.0.0")
        ):
            self._leave(f"proxy {proxy} (a command's server is reached over HTTP at 127.0.0.1)")
        if not proxy and (named := _after(command, "--port")).isdecimal():
            port = int(named)
        return port or None, url.path.rstrip("/")

    def _defaults(self, given: object, key: str) -> Table:
        if not given:
            return {}
        if not isinstance(given, dict):
            raise ConfigError(f"models.{self._name}.filters.{key} is not a mapping.", "Correct it.")
        keys, left = carried(None, {_OWN_NAMES.get(k, str(k)): v for k, v in given.items()})
        for what in left:
            self._leave(f"filters.{key}: {what[:200]}")
        if keys:
            self._leave(f"filters.{key} overriding a client (they are `defaults`, which yield)")
        return dict(keys.get("defaults", {}))

    def _filters(self) -> None:
        filters, models = dict(self._model.filters), self._found.models
        filters.pop("setParams", None)
        by_id = filters.pop("setParamsByID", None)
        for written, given in by_id.items() if isinstance(by_id, dict) else ():
            name, defaults = self._text(str(written)), self._defaults(given, "setParamsByID")
            own = models[self._name]
            if name == self._name:
                own |= _set({"defaults": own.get("defaults", {}) | defaults})
            else:
                if name in own.get("aliases", ()):
                    own["aliases"].remove(name)
                models[name] = {"from": self._name} | _set({"defaults": defaults})
        self._found.left += [_advised(f"models.{self._name}.filters.", key) for key in filters]

    def _leave(self, what: str) -> None:
        self._found.left.append(f"models.{self._name}.{what}")


def _set(table: Table) -> Table:
    return {key: value for key, value in table.items() if value}


def _after(command: list[str], *flags: str) -> str:
    """The value that the last of these flags has."""
    words = [
        part for word in command for part in (word.split("=", 1) if word[:2] == "--" else [word])
    ]
    return ([value for flag, value in itertools.pairwise(words) if flag in flags] or [""])[-1]


def _window(command: list[str]) -> int | None:
    """llama-server divides its context among the slots that it is told to have."""
    context = _after(command, "-c", "--ctx-size", "--max-model-len")
    slots = "" if {"-kvu", "--kv-unified"} & set(command) else _after(command, "-np", "--parallel")
    share = max(int(slots), 1) if slots.isdecimal() else 1
    return int(context) // share if context.isdecimal() else None


def _add_peer(peer: _Peer, file: _File, found: Imported) -> None:
    source = _expanded(peer.proxy, file.macros).rstrip("/").removesuffix("/v1") + "/v1"
    for name in peer.models:
        options = _set({"model": name, "api_key": _expanded(peer.api_key, file.macros)})
        if name in found.models:
            found.left.append(f"{name} at {source} (another model has that name)")
        else:
            found.models[name] = {"source": source, "options": options}


def _mark(raw: Table, file: _File, found: Imported) -> None:
    """Preloads, and the members of groups that no other group unloads."""

    def tables(names: object, key: str) -> Iterator[Table]:
        for name in map(str, names if isinstance(names, list) else ()):
            owners = (t for n, t in found.models.items() if name in (n, *t.get("aliases", ())))
            if table := next(owners, None):
                yield found.models[table["from"]] if "from" in table else table
            else:
                found.left.append(f"{key}: {name} (there is no such model)")

    start = file.hooks.get("on_startup")
    for table in tables(isinstance(start, dict) and start.get("preload"), "hooks"):
        table["preload"] = True
    found.left += [f"hooks.{key}" for key in file.hooks if key != "on_startup"]
    groups = raw.get("groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        if isinstance(group, dict) and go_yaml.as_switch(group.get("persistent")):
            members = list(tables(group.get("members"), "groups"))
            # Those that take turns within their group must be able to leave.
            take_turns = go_yaml.as_switch(group.get("swap")) is not False
            for table in members if len(members) == 1 or not take_turns else ():
                table["pinned"] = True


def _share_no_port(found: Imported) -> None:
    """Models that took turns on one port may now run together."""
    servers = {name: table.get("options", {}) for name, table in found.models.items()}
    counts = Counter(options.get("port") for options in servers.values())
    for name, options in servers.items():
        if (port := options.get("port")) and counts[port] > 1:
            line = "\0".join(options["command"])
            freed = re.sub(rf"--port([\0=]){port}(?=\0|$)", r"--port\1{port}", line)
            if freed != line and str(port) not in freed:
                options["command"] = freed.split("\0")
                del options["port"]
            else:
                found.left.append(f"{name} sharing port {port} (put {{port}} in its command)")
