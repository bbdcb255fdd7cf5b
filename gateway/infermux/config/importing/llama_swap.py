"""Converts llama-swap's config. Each model keeps its own command, on the `command` engine."""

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
from infermux.config.tables import Table, non_empty
from infermux.core.errors import ConfigError, quote
from infermux.core.extras import ALL_FIELDS
from infermux.system.processes import names_a_path, split_command

_MACRO = re.compile(r"\$\{([\w.-]+)\}")
_MAX_COMMAND_LENGTH = 2**17
_MAX_MACRO_DEPTH = 16
_MAX_EXPANDED_VALUES = 10_000
_MAX_SLOTS = 4096
_FILE_SUFFIXES = (".gguf", ".safetensors", ".jinja", ".bin")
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
_OLLAMA_NAMES = {"max_tokens": "num_predict", "repetition_penalty": "repeat_penalty"}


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
    """Convert a llama-swap config whose relative paths start at `folder`."""
    try:
        raw = go_yaml.load(text)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise ConfigError(f"not valid YAML: {reason}.", "Correct it.") from None
    if not isinstance(raw, dict) or not (raw.get("models") or raw.get("peers")):
        raise ConfigError(
            "it is neither a Modelfile with a FROM, nor a llama-swap config with `models`.",
            "Name one of those.",
        )
    found = Imported()
    shared = raw["macros"] if isinstance(raw.get("macros"), dict) else {}
    expanded = _expand_keys(raw, ("globalTTL", "healthCheckTimeout"), shared)
    file = _parse(expanded, _File, "", found)
    for name, given in file.models.items():
        own = (given or {}).get("macros")
        macros = file.macros | (own if isinstance(own, dict) else {}) | {"MODEL_ID": str(name)}
        table = _expand_keys(given or {}, _TYPED_KEYS, macros)
        model = _parse(table, _Model, f"models.{name}.", found)
        _Converter(str(name), model, file, folder, found).convert()
    for name, given in file.peers.items():
        _add_peer(_parse(given or {}, _Peer, f"peers.{name}.", found), file, found)
    _mark_preloaded_and_pinned(raw, file, found)
    _unshare_ports(found)
    if file.models:
        found.left.append(
            "one model at a time, on every card (give each its `memory` and `devices`, or it counts"
            " as 1 GiB on one card until it has been measured)"
        )
    if file.api_keys:
        found.server["api_keys"] = [_expand_text(key, file.macros) for key in file.api_keys]
        found.left.append("a key's use of /upstream (add `admin_keys`, or set `open_upstream`)")
    return found


def _parse(raw: Table, kind: Any, where: str, found: Imported) -> Any:
    """Convert `raw` to the struct `kind`, and list its unknown keys in `found.left`."""
    given = {key: value for key, value in raw.items() if value is not None}
    for key in given:
        if key not in kind.__struct_encode_fields__:
            found.left.append(_with_advice(where, str(key)))
    try:
        known = {key: given[key] for key in kind.__struct_encode_fields__ if key in given}
        return msgspec.convert(known, kind, strict=False)
    except msgspec.ValidationError as error:
        table = where.rstrip(".") or "its top level"
        raise ConfigError(f"{table}: {error}.", "Correct it.") from None


def _with_advice(where: str, key: str) -> str:
    return f"{where}{key} ({_ADVICE[key]})" if key in _ADVICE else where + key


def _expand_keys(table: Table, keys: tuple[str, ...], macros: Table) -> Table:
    """Expand the macros under `keys`. A value that is exactly one macro takes that macro's type."""
    left = _MAX_EXPANDED_VALUES

    def expand(value: Any, depth: int = 0) -> Any:
        nonlocal left
        # YAML's anchors let a short file stand for a huge or an endless one.
        if (left := left - 1) < 0 or depth > _MAX_MACRO_DEPTH:
            raise ConfigError("its macros refer to themselves, or grow too long.", "Simplify them.")
        if isinstance(value, dict):
            return {key: expand(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [expand(item, depth + 1) for item in value]
        if not (isinstance(value, str) and _MACRO.search(value)):
            return value
        whole = _MACRO.fullmatch(value)
        if whole and whole[1] in macros:
            return expand(macros[whole[1]], depth + 1)
        return _expand_text(value, macros)

    return table | {key: expand(table[key]) for key in keys if key in table}


def _expand_text(text: str, macros: Table) -> str:
    """Expand the macros in text. `${env.X}` becomes `${X}`, so that no secret is printed."""

    def value(match: re.Match[str]) -> str:
        if (name := match[1]).startswith("env."):
            return match[0]
        if name not in macros:
            raise ConfigError(f"there is no macro {quote(name)}.", "Define it under `macros`.")
        return go_yaml.as_text(macros[name])

    for _ in range(_MAX_MACRO_DEPTH):
        lines = (line for line in text.split("\n") if not line.lstrip().startswith("#"))
        before = "\n".join(lines)
        text = _MACRO.sub(value, before)
        if text == before:
            return text.replace("${env.", "${")
        if len(text) > _MAX_COMMAND_LENGTH:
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
        model, command = self._model, self._split_command(self._model.cmd)
        if secret := _flag_value(command, "--api-key"):
            command = [re.sub(rf"(^|=){re.escape(secret)}$", r"\1{key}", word) for word in command]
            self._note_left_out(
                "--api-key (its server gets the gateway's own; give clients `api_keys`)"
            )
        ttl = self._file.global_ttl if model.ttl < 0 else model.ttl
        variables = (self._expand(pair).partition("=") for pair in model.env)
        capabilities = {key: go_yaml.as_bool(value) for key, value in model.capabilities.items()}
        # A server's other operations and its tools are served without being declared.
        for key in sorted(capabilities.keys() - {"in", "out", "tools", "reranker", "context"}):
            self._note_left_out(f"capabilities.{key}")
        table = {
            "engine": "command",
            "aliases": [self._expand(alias) for alias in model.aliases],
            "idle_timeout": ttl or "never",
            "slots": min(model.concurrency_limit, _MAX_SLOTS),
            "context": _window(command) or capabilities.get("context"),
            "modalities": modalities_of(capabilities, _flag_value(command, "--mmproj", "-mm")),
            "task": task_of(capabilities, command),
            "env": {name.strip(): value for name, _, value in variables},
            "defaults": self._defaults(model.filters.get("setParams"), "setParams"),
        }
        port, prefix = self._address(command)
        ready = self._expand(model.check_endpoint.strip() or "/health")
        options = {
            "command": command,
            "stop_command": self._split_command(model.cmd_stop),
            "port": port,
            "forward": [ALL_FIELDS],
            "model": self._expand(model.use_model_name),
            "base_path": prefix and f"{prefix}/v1",
            "ready_path": ready if ready == "none" else f"{prefix}/{ready.lstrip('/')}",
            "start_timeout": model.health_check_timeout or self._file.health_check_timeout,
        }
        self._found.models[self._name] = non_empty(table) | {"options": non_empty(options)}
        self._convert_filters()

    def _expand(self, text: str) -> str:
        return _expand_text(text, self._macros)

    def _split_command(self, command: str) -> list[str]:
        line = re.sub(r"\\[^\S\n]*$", " ", self._expand(command), flags=re.MULTILINE)
        try:
            words = split_command(line)
        except ValueError as error:
            raise ConfigError(f"models.{self._name}: {error}.", "Correct its command.") from None
        return [
            self._absolute(word) if at or names_a_path(word) else word
            for at, word in enumerate(words)
        ]

    def _absolute(self, word: str) -> str:
        """Make a word absolute if it is a relative path. A server starts in a folder of its own."""
        if word.startswith("--") and "=" in word:
            flag, value = word.split("=", 1)
            return f"{flag}={self._absolute(value)}"
        path = os.path.normpath(self._folder / word)
        like_a_path = names_a_path(word) or word.endswith((*_FILE_SUFFIXES, ".py"))
        is_there = like_a_path and word[0] != "/" and os.path.exists(path)  # noqa: PTH110
        return path if is_there or word.replace(os.sep, "/").startswith(("./", "../")) else word

    def _address(self, command: list[str]) -> tuple[int | None, str]:
        """The server's fixed port, if it has one, and the URL path of its root."""
        proxy = self._expand(self._model.proxy)
        try:
            url = urlsplit(proxy.replace("{port}", "0"))
            port = url.port
        except ValueError as error:
            raise ConfigError(f"models.{self._name}.proxy: {error}.", "Correct it.") from None
        if proxy and not (
            url.scheme == "http" and (is_loopback(url.hostname) or url.hostname == "0.0.0.0")
        ):
            self._note_left_out(
                f"proxy {proxy} (a command's server is reached over HTTP at 127.0.0.1)"
            )
        if not proxy and (named := _flag_value(command, "--port")).isdecimal():
            port = int(named)
        return port or None, url.path.rstrip("/")

    def _defaults(self, given: object, key: str) -> Table:
        if not given:
            return {}
        if not isinstance(given, dict):
            raise ConfigError(f"models.{self._name}.filters.{key} is not a mapping.", "Correct it.")
        keys, left = carried(None, {_OLLAMA_NAMES.get(k, str(k)): v for k, v in given.items()})
        for what in left:
            self._note_left_out(f"filters.{key}: {what[:200]}")
        if keys:
            self._note_left_out(
                f"filters.{key} overriding a client (they are `defaults`, which yield)"
            )
        return dict(keys.get("defaults", {}))

    def _convert_filters(self) -> None:
        filters, models = dict(self._model.filters), self._found.models
        filters.pop("setParams", None)
        by_id = filters.pop("setParamsByID", None)
        for written, given in by_id.items() if isinstance(by_id, dict) else ():
            name, defaults = self._expand(str(written)), self._defaults(given, "setParamsByID")
            own = models[self._name]
            if name == self._name:
                own |= non_empty({"defaults": own.get("defaults", {}) | defaults})
            else:
                if name in own.get("aliases", ()):
                    own["aliases"].remove(name)
                models[name] = {"from": self._name} | non_empty({"defaults": defaults})
        self._found.left += [_with_advice(f"models.{self._name}.filters.", key) for key in filters]

    def _note_left_out(self, what: str) -> None:
        self._found.left.append(f"models.{self._name}.{what}")


def _flag_value(command: list[str], *flags: str) -> str:
    """The value of the last of these flags in a command, or an empty string."""
    words = [
        part for word in command for part in (word.split("=", 1) if word[:2] == "--" else [word])
    ]
    return ([value for flag, value in itertools.pairwise(words) if flag in flags] or [""])[-1]


def _window(command: list[str]) -> int | None:
    """The context of one slot. llama-server divides its context among its slots."""
    context = _flag_value(command, "-c", "--ctx-size", "--max-model-len")
    slots = (
        "" if {"-kvu", "--kv-unified"} & set(command) else _flag_value(command, "-np", "--parallel")
    )
    share = max(int(slots), 1) if slots.isdecimal() else 1
    return int(context) // share if context.isdecimal() else None


def _add_peer(peer: _Peer, file: _File, found: Imported) -> None:
    source = _expand_text(peer.proxy, file.macros).rstrip("/").removesuffix("/v1") + "/v1"
    for name in peer.models:
        options = non_empty({"model": name, "api_key": _expand_text(peer.api_key, file.macros)})
        if name in found.models:
            found.left.append(f"{name} at {source} (another model has that name)")
        else:
            found.models[name] = {"source": source, "options": options}


def _mark_preloaded_and_pinned(raw: Table, file: _File, found: Imported) -> None:
    """Set `preload` from the start-up hook, and `pinned` from the persistent groups."""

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
        if isinstance(group, dict) and go_yaml.as_bool(group.get("persistent")):
            members = list(tables(group.get("members"), "groups"))
            # Members that swap within their group must stay evictable.
            take_turns = go_yaml.as_bool(group.get("swap")) is not False
            for table in members if len(members) == 1 or not take_turns else ():
                table["pinned"] = True


def _unshare_ports(found: Imported) -> None:
    """Replace a port that models share with `{port}`, since here they may run together."""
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
