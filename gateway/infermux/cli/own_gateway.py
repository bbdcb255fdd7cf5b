"""A gateway inside a command's own process, for when none is running.

It listens on a free port of loopback, with a random key, so that no other program comes to depend
on it. Its engines' processes are supervised as ever, and so end however the command does.
"""

import contextlib
import os
import secrets
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from msgspec import structs

from infermux.cli.client import Client
from infermux.core.errors import InfermuxError

if TYPE_CHECKING:
    from infermux.config.schema import Config


@contextlib.contextmanager
def own_gateway(config_file: str | None, added: Mapping[str, str]) -> Iterator[Client]:
    """Serve the config's models and the `added` sources, by name. None is preloaded."""
    from infermux.http_server import Server
    from infermux.observability.logs import configure_logging
    from infermux.registry import Plugins
    from infermux.system import loop
    from infermux.system.allocator import tune_for_serving

    configure_logging(quiet=True)
    key = secrets.token_hex(24)
    server = Server(_private_config(config_file, added, key), Plugins())
    tune_for_serving()
    url = server.url
    thread = threading.Thread(target=lambda: loop.run(server.run_until_stopped()), daemon=True)
    thread.start()
    try:
        while not server.gateway.upkeep.settled.is_set():
            thread.join(0.02)
            if not thread.is_alive():
                raise InfermuxError("The gateway did not start.", "`infermux serve` says why.")
        try:
            yield Client(url, key, config_file, is_own=True)
        finally:
            server.should_exit = True
        thread.join()
    except KeyboardInterrupt:
        # Python would wait for a load, and for the hub client's threads, which cannot be stopped.
        sys.stdout.flush()
        print(file=sys.stderr, flush=True)
        os._exit(130)
    except Exception:
        server.should_exit = True
        thread.join()
        raise


def _private_config(config_file: str | None, added: Mapping[str, str], key: str) -> "Config":
    from infermux.config.load import find_config, literal, load_config, parse_config

    # With this cache group, the key shares the saved conversations of callers that have no key.
    admin = {"name": "command line", "key": key, "cache_group": ""}
    server = {"host": "127.0.0.1", "port": 0, "tls_cert": None, "tls_key": None, "drain_timeout": 1}
    server |= {"api_keys": [], "admin_keys": [admin], "allow_anonymous": False}
    config = load_config(find_config(config_file), {"server": server | {"public_metrics": False}})
    tables = {name: {"source": literal(source)} for name, source in added.items()}
    models = parse_config({"models": tables}, "the command line").models
    for name, model in config.models.items():
        variants = {key: structs.replace(one, preload=False) for key, one in model.variants.items()}
        models[name] = structs.replace(model, preload=False, variants=variants)
    return structs.replace(config, path=None, models=models)
