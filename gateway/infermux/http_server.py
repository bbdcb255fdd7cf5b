"""Serving the app on a socket."""

import contextlib
import errno
import functools
import math
import socket
import ssl
from collections.abc import Iterator

import uvicorn

from infermux.api.app import create_app
from infermux.api.http.connection import Connection
from infermux.api.http.socket_limits import SocketProtocol
from infermux.config.schema import Config, local_url
from infermux.control_plane.gateway import Gateway
from infermux.core.errors import ConfigError
from infermux.registry import Plugins
from infermux.system import descriptors


class Server(uvicorn.Server):
    """Binds its socket in `__init__`, so that a port in use is reported before any download."""

    def __init__(self, config: Config, plugins: Plugins) -> None:
        descriptors.raise_limit()
        app = create_app(config, plugins)
        self.gateway: Gateway = app.state.gateway
        _check_certificate(config)
        self.socket = _listen(config.server.host, config.server.port)
        drain = config.server.drain_timeout
        super().__init__(
            uvicorn.Config(
                app,
                http=functools.partial(Connection, lambda: self.gateway.config.limits),  # type: ignore[arg-type]
                ssl_certfile=config.server.tls_cert,
                ssl_keyfile=config.server.tls_key,
                ws=SocketProtocol,
                ws_max_size=int(config.limits.body),
                ws_per_message_deflate=False,
                lifespan="on",
                log_config=None,
                log_level="critical",
                access_log=False,
                server_header=False,
                proxy_headers=False,
                # Longer than clients keep idle connections, so that none is closed as it is reused.
                timeout_keep_alive=120,
                timeout_graceful_shutdown=None if math.isinf(drain) else math.ceil(drain),
            )
        )

    @property
    def url(self) -> str:
        return local_url(*self.socket.getsockname()[:2], tls=self.config.is_ssl)

    async def run_until_stopped(self) -> None:
        """Serve until `should_exit` is set, let requests finish, and unload every model."""
        with self.socket:
            await self.serve([self.socket])

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the caller. uvicorn would raise them again after a clean exit."""
        yield


def _check_certificate(config: Config) -> None:
    if cert := config.server.tls_cert:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(cert, config.server.tls_key, password="")
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"{config.origin}: server.tls_cert: it cannot be loaded with its key ({error}).",
                "Name PEM files that belong together, with no passphrase.",
            ) from None


def _listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda info: info[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        code = error.errno if isinstance(error, OSError) else None
        if code == errno.EADDRINUSE:
            raise ConfigError(
                f"Port {port} on {host} is already in use.",
                "Stop the program that has it, or choose another with --port or `server.port`.",
            ) from None
        if code == errno.EACCES:
            raise ConfigError(
                f"Port {port} needs more privileges.", "Choose one above 1023 with --port."
            ) from None
        raise ConfigError(
            f"{host!r} is not an address of this machine.",
            'Set --host or `server.host` to one that is, such as "127.0.0.1".',
        ) from None
