"""Finding, reading and checking a config."""

import contextlib
import json
import os
import re
from collections.abc import Iterable
from importlib import metadata, resources
from pathlib import Path
from typing import Any

import tomli
from msgspec import structs

from infermux.config.access import checked_access, keys_as_tables
from infermux.config.presets import build_presets, copies_as_presets, spellings
from infermux.config.schema import (
    Config,
    ConfigFile,
    DeviceConfig,
    FileVersion,
    ModelConfig,
    ModelTable,
    RemoteConfig,
    Server,
    VariantConfig,
)
from infermux.config.tables import Table, child_key, convert, key_error, without
from infermux.config.watch import stamp_of
from infermux.core.devices import CPU
from infermux.core.errors import ConfigError, did_you_mean
from infermux.core.paths import user_config
from infermux.media.policy import MediaPolicy
from infermux.system.processes import names_a_path, split_command

Flags = dict[str, Table]
# Flags for a command that listens on no port, so that a public `host` needs no API key.
ANY_HOST: Flags = {"server": {"allow_anonymous": True}}
_ESCAPES = {
    ord(char): f"\\{letter}" for char, letter in zip("\b\t\n\f\r\x1b", "btnfre", strict=True)
}
_SECRET = re.compile("key|token|secret|password", re.IGNORECASE)
_MODEL_KEYS = ("aliases", "variants", "preload", "system", "open_upstream", "shares_with")
_VARIABLE = re.compile(r"\$(\$?)\{(\w+)(?::-([^}]*))?\}")
_REFERENCE = re.compile(r"\$\{\w+(?::-[^}]*)?\}")


def find_config(given: str | None) -> Path | None:
    """Find the config: the given path, else $INFERMUX_CONFIG, else the user's own file.

    The working folder is never searched, because a config can run programs.
    """
    if named := given or os.environ.get("INFERMUX_CONFIG"):
        return Path(named).expanduser()
    return user_config() if user_config().is_file() else None


def load_config(path: Path | None, flags: Flags | None = None) -> Config:
    """Read a config file, or the built-in config for None. `flags` override its tables."""
    if path is None:
        text = resources.files("infermux.config").joinpath("default.toml").read_text("utf-8")
        return parse_config(tomli.loads(text), "the built-in config", flags=flags)
    version = FileVersion(stamp_of(path))
    try:
        raw = tomli.loads(read_text(path))
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}.", "Check the path.") from None
    except ConfigError as error:
        raise ConfigError(f"{path}: {error.cause}", error.remedy) from None
    except RecursionError:
        raise ConfigError(f"{path}: its tables nest too deeply.", "Flatten them.") from None
    except tomli.TOMLDecodeError as error:
        raise ConfigError(f"{path}: not valid TOML: {error}.", _syntax_remedy(error)) from None
    config = parse_config(raw, str(path), path.absolute().parent, flags)
    return structs.replace(config, path=path.absolute(), file_version=version)


def load_server(path: Path | None) -> Server:
    """Read the `[server]` settings that a client needs, even if the rest of the file is invalid.

    The gateway may still be running on an earlier, valid version of the file.
    """
    try:
        return load_config(path, ANY_HOST).server
    except ConfigError:
        if path is None or not path.is_file():
            raise
        table: Table = {}
        with contextlib.suppress(ValueError, RecursionError, ConfigError):
            table = tomli.loads(read_text(path))
        if not table:
            raise
        server = table.get("server")
        wanted = ("host", "port", "api_keys", "admin_keys", "tls_cert")
        connection = {k: server[k] for k in wanted if isinstance(server, dict) and k in server}
        return parse_config(
            {"server": connection}, str(path), path.absolute().parent, ANY_HOST
        ).server


def parse_config(
    raw: Table,
    origin: str = "config",
    base: Path | None = None,
    flags: Flags | None = None,
) -> Config:
    base = base or Path.cwd()
    try:
        if isinstance(version := raw.get("version"), int) and version > 1:
            raise key_error("version", "this file is for a later release.", "Upgrade infermux.")
        raw = _expand_variables(raw, "")
        for name, values in (flags or {}).items():
            if isinstance(given := raw.get(name, {}), dict):
                raw[name] = given | values
        file = convert(raw | {"server": keys_as_tables(raw.get("server", {}))}, ConfigFile)
        if any(table.shares_with for table in file.models.values()):
            raw["models"] = copies_as_presets(raw["models"])
            tables = convert(raw["models"], dict[str, ModelTable], "models")
            file = structs.replace(file, models=tables)
        cert = file.server.tls_cert and _resolve_path(file.server.tls_cert, base)
        key = file.server.tls_key and _resolve_path(file.server.tls_key, base)
        server = structs.replace(checked_access(file.server), tls_cert=cert, tls_key=key)
        models = {
            name: ModelConfig(
                aliases=table.aliases,
                preload=table.preload,
                variants=_parse_variants(raw["models"][name], child_key("models", name), base),
                system=table.system,
                open_upstream=table.open_upstream,
            )
            for name, table in file.models.items()
            if table.base is None
        }
        _check_names(file.models, None if file.remotes else file.server.default_model)
        presets = build_presets(
            file.models,
            raw.get("models", {}),
            lambda written: _resolve_path(written, base),
            has_remotes=bool(file.remotes),
        )
        devices = _parse_devices(file.devices, _peer_names(file.remotes))
        if file.tracing.endpoint and not _can_trace():
            remedy = "Install infermux[tracing]."
            raise key_error("tracing.endpoint", "OpenTelemetry's SDK is not installed.", remedy)
        paths = tuple(path and _resolve_path(path, base) for path in file.media.allowed_local_paths)
        media = structs.replace(file.media, allowed_local_paths=paths)
        MediaPolicy(media)  # Raises if the settings are invalid.
    except ConfigError as error:
        raise ConfigError(f"{origin}: {error.cause}", error.remedy) from None
    return Config(
        origin=origin,
        base=base,
        flags=flags or {},
        server=server,
        limits=file.limits,
        media=media,
        snapshots=file.snapshots,
        devices=devices,
        models=models,
        remotes=file.remotes,
        presets=presets,
        emptied=raw.get("models") == {},
        tracing=file.tracing,
        search=file.search,
        pool=file.pool,
    )


def _can_trace() -> bool:
    return any(metadata.distributions(name="opentelemetry-exporter-otlp-proto-http"))


def read_text(path: Path) -> str:
    """Read a UTF-8, UTF-16 or UTF-32 file, with any line endings."""
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line} is not UTF-8.", "Save the file as UTF-8.") from None
    return re.sub(r"\r?\r\n|\r", "\n", text)


def _syntax_remedy(error: tomli.TOMLDecodeError) -> str:
    line = error.doc.split("\n")[error.lineno - 1]
    if re.search("[\u2018\u2019\u201c\u201d\u00a0]", line):
        return "Replace the curly quotes or non-breaking spaces on that line with plain ones."
    if "\\" in line:
        found = re.search(r'"([^"\']*\\[^"\']*)"', line)
        return _backslash_remedy(found[1] if found and not _SECRET.search(line) else "")
    return 'Correct that line. Text, sizes and durations go in "quotes", and a key appears once.'


def _backslash_remedy(path: str) -> str:
    return "Put a path with backslashes in 'single quotes'" + (f": '{path}'." if path else ".")


def _check_escapes(written: str) -> str:
    r"""Return a path, or raise if TOML read its backslashes as escapes, as in "C:\new\a.gguf"."""
    if (typed := written.strip().translate(_ESCAPES)) != written.strip():
        cause = f'the backslashes of the path "{typed}" were read as escapes.'
        raise ConfigError(cause, _backslash_remedy(typed))
    return written


def literal(value: Any) -> Any:
    """Escape each `${NAME}` in a value, so that a config does not expand it."""
    if isinstance(value, dict):
        return {name: literal(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [literal(item) for item in value]
    return _REFERENCE.sub(r"$\g<0>", value) if isinstance(value, str) else value


def _expand_variables(value: Any, key: str) -> Any:
    def variable(match: re.Match[str]) -> str:
        escaped, name, default = match.groups()
        if escaped:
            return match[0][1:]
        found = os.environ.get(name)
        if found is None and default is None:
            cause = f"the environment variable {name} is not set."
            default_too = f", or give a default: ${{{name}:-value}}" * (not _SECRET.search(name))
            raise key_error(key, cause, f"Set it{default_too}.")
        return found or default or ""

    if isinstance(value, dict):
        return {name: _expand_variables(item, child_key(key, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_expand_variables(item, f"{key}[{index}]") for index, item in enumerate(value)]
    return _VARIABLE.sub(variable, value) if isinstance(value, str) else value


def _parse_variants(table: Table, key: str, base: Path) -> dict[str, VariantConfig]:
    shared = without(table, _MODEL_KEYS)
    listed = table.get("variants")
    listed = [listed] if isinstance(listed, dict) else listed
    tables = {f"{key}.variants[{index}]": own for index, own in enumerate(listed or ())}
    variants: dict[str, VariantConfig] = {}
    for here, own in (tables or {key: {}}).items():
        merged = shared | own
        for name in ("defaults", "options", "env"):
            merged[name] = shared.get(name, {}) | own.get(name, {})
        variant = convert(merged, VariantConfig, here)
        taken = [other.name for other in variants.values()]
        if variant.name in taken:
            raise key_error(f"{here}.name", "another variant has this name.", "Rename one.")
        variants[here] = structs.replace(
            variant,
            name=variant.name or unused_name(variant.engine or "default", taken),
            source=_check_escapes(variant.source).strip(),
            draft=variant.draft and _check_escapes(variant.draft),
            projector=variant.projector and _resolve_path(variant.projector, base),
            adapter=_resolve_path(variant.adapter, base) if variant.adapter else None,
            env=_check_env(variant.env, f"{here}.env"),
            python=variant.python and _resolve_program(variant.python, base),
            options=_parse_commands(variant.options, base),
            devices=tuple(_parse_device(name, f"{here}.devices") for name in variant.devices),
            chat_template=_read_template(variant.chat_template, f"{here}.chat_template", base),
        )
    return variants


def _check_env(given: dict[str, str | int | float], key: str) -> dict[str, str | int | float]:
    for name, value in given.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or re.search("[\0\n]", str(value)):
            cause = "this cannot be a variable."
            raise key_error(child_key(key, name), cause, 'Write NAME = "one line".')
    return given


def _resolve_path(written: str, base: Path) -> str:
    # Unlike `Path.expanduser`, this does not raise for an unknown ~user.
    return str(base / os.path.expanduser(_check_escapes(written)))  # noqa: PTH111


def _resolve_program(written: str, base: Path) -> str:
    """Resolve a program's path from the config's folder. A bare name is left for PATH."""
    return _resolve_path(written, base) if names_a_path(_check_escapes(written)) else written


def _parse_commands(options: Table, base: Path) -> Table:
    """Turn the command options into argument lists. No shell ever reads them."""
    options = dict(options)
    for name in ("command", "stop_command", "args"):
        if isinstance(words := options.get(name), str):
            with contextlib.suppress(ValueError):
                words = split_command(words)
        if isinstance(words, list):
            # A number in a list of arguments is easily left unquoted.
            options[name] = words = [str(w) if type(w) in (int, float) else w for w in words]
            if name != "args" and words and isinstance(words[0], str):
                words[0] = _resolve_program(words[0], base)
    return options


def _parse_device(written: str, key: str) -> str:
    """Normalize a device's kind or id. Plugins add kinds, so the catalog checks that it exists."""
    name = re.fullmatch(r"([a-z][a-z0-9-]*)(:[\w.:-]+)?", written.strip(), re.IGNORECASE | re.ASCII)
    if not name or (name[2] and name[1].lower() == CPU):
        raise key_error(key, f"{written!r} is not a device.", 'Write it like "cpu" or "cuda:0".')
    return name[1].lower() + (name[2] or "")


def _peer_names(remotes: dict[str, RemoteConfig]) -> list[str]:
    """Return the remotes that devices are borrowed from. Each name becomes part of devices' ids."""
    names = [name for name, remote in remotes.items() if remote.borrow_devices]
    for name in names:
        if not re.fullmatch(r"[\w.-]+", name):
            cause = "with `borrow_devices`, a name has only letters, digits, dots and dashes."
            raise key_error(child_key("remotes", name), cause, "Rename it.")
    return names


def _parse_devices(tables: dict[str, DeviceConfig], peers: list[str]) -> dict[str, DeviceConfig]:
    devices = {}
    for written, table in tables.items():
        key = child_key("devices", written)
        peer, slash, own = written.strip().rpartition("/")
        if slash and (peer not in peers or table.assume_present):
            cause = "a borrowed device begins with a remote's name, and cannot be assumed."
            raise key_error(key, cause, "Name a remote that has `borrow_devices = true`.")
        own = _parse_device(own, key)
        name = peer + slash + own
        if name in devices:
            raise key_error(key, "this device is listed twice.", "Merge the tables.")
        if own != CPU and ":" not in own:
            raise key_error(key, "this is not one device.", f'Write [devices."{name}:0"].')
        if table.assume_present and table.memory is None:
            raise key_error(f"{key}.memory", "an assumed device needs a size.", "Add it.")
        devices[name] = table
    return devices


def unused_name(name: str, taken: Iterable[str]) -> str:
    used = {other.casefold() for other in taken}
    options = (name, *(f"{name}-{number}" for number in range(2, len(used) + 2)))
    return next(option for option in options if option.casefold() not in used)


def _read_template(given: str | None, key: str, base: Path) -> str | None:
    if not given or "{{" in given or "{%" in given:
        return given
    try:
        return read_text(base / Path(_check_escapes(given)).expanduser())
    except (OSError, ValueError, RuntimeError, ConfigError) as error:
        cause = f"{given!r} cannot be read ({getattr(error, 'strerror', error)})."
        raise key_error(key, cause, "Give a Jinja file, or the template itself.") from None


def _check_names(models: dict[str, ModelTable], default: str | None) -> None:
    owners: dict[str, str] = {}
    for name, model in models.items():
        key = child_key("models", name)
        for word in (name, *model.aliases):
            if not word.strip() or not word.isprintable():
                raise key_error(key, f"{word!r} cannot be a name.", "Use printable text.")
            if (owner := owners.setdefault(word.casefold(), name)) != name:
                cause = f"{word!r} also names {owner!r}, and case doesn't count."
                raise key_error(key, cause, "Rename one.")
    if default is not None and owners.keys().isdisjoint(spellings(default)):
        cause = f"no model is named {default!r}."
        raise key_error("server.default_model", cause, did_you_mean(default, models))
