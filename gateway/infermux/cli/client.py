"""How commands reach a gateway, or stand in for one that isn't running."""

import asyncio
import contextlib
import functools
import json
from collections.abc import Awaitable, Callable, Generator
from typing import TYPE_CHECKING, Any

import rich_click as click

from infermux.cli.display import as_json_values, print_json
from infermux.cli.options import config_option, json_option
from infermux.core.errors import ConfigError, InfermuxError

if TYPE_CHECKING:
    import httpx

    from infermux.config.schema import Config, Server
    from infermux.control_plane.gateway import Gateway

LocalQuery = Callable[["Gateway"], Awaitable[object]]


class Client:
    def __init__(
        self, url: str | None, api_key: str | None, config_file: str | None, *, is_own: bool = False
    ) -> None:
        self._url = url
        self._api_key = api_key
        self.config_file = config_file
        # Whether the gateway runs inside this process, and whether it runs on this machine.
        self.is_own, self.is_local = is_own, is_own or not url

    @functools.cached_property
    def config(self) -> "Config":
        from infermux.config.load import find_config, load_config

        return load_config(find_config(self.config_file))

    @functools.cached_property
    def _server(self) -> "Server | None":
        """The config's `[server]` table, or None if --url names another gateway."""
        from infermux.config.load import find_config, load_server

        return None if self._url else load_server(find_config(self.config_file))

    @property
    def url(self) -> str:
        from infermux.config.schema import local_url

        if server := self._server:
            return local_url(server.host, server.port, tls=bool(server.tls_cert))
        url = (self._url or "").rstrip("/").removesuffix("/v1")
        return url if "://" in url else f"http://{url}"

    def key(self, *, admin: bool) -> str | None:
        """Return the key that the user gave, or else the config's first."""
        keys = self._server and (self._server.admin_keys if admin else self._server.api_keys)
        own = keys[0].key if keys else None
        # INFERMUX_API_KEY often holds an agent's ordinary key, which cannot open /admin.
        ordinary = self._server and any(k.key == self._api_key for k in self._server.api_keys)
        return own if own and admin and ordinary else self._api_key or own

    def with_admin_key(self) -> "Client":
        """Return a client that sends the admin key, if there is one, to the other routes too."""
        return Client(self._url, self.key(admin=True), self.config_file)

    def finds_gateway(self) -> bool:
        """Whether --url names a gateway, or one answers at the config's address."""
        import httpx

        if self._url:
            return True
        try:
            with self.http(admin=False) as http:
                return http.get("/", timeout=10).headers.get("request-id") is not None
        except httpx.HTTPError:
            return False

    def http(self, *, admin: bool) -> "httpx.Client":
        import ssl

        import httpx

        key, trust = self.key(admin=admin), ssl.create_default_context()
        if self._server and self._server.tls_cert:
            # Trust the config's own certificate, whatever host name it is for.
            trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            trust.check_hostname = False
            trust.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
            with contextlib.suppress(OSError):
                trust.load_verify_locations(self._server.tls_cert)
        return httpx.Client(
            base_url=self.url,
            headers={"authorization": f"Bearer {key}"} if key else {},
            # No read timeout, since a load may include a download.
            timeout=httpx.Timeout(10, read=None),
            verify=trust,
            trust_env=False,
        )

    def call(self, route: str, body: object = None, *, otherwise: LocalQuery | None = None) -> Any:
        """Call a route, and return its JSON. A `route` with no leading slash is under /admin.

        If no gateway is running, `otherwise` computes the answer in this process.
        """
        import httpx

        url, admin = self.url, not route.startswith("/")
        try:
            with self.http(admin=admin) as http:
                path = f"/admin/{route}" if admin else route
                response = http.request("GET" if body is None else "POST", path, json=body)
            answer = response.json()
            if response.status_code != 200:
                kind = ConfigError if response.status_code in (400, 404) else InfermuxError
                # In Ollama's API, an error is only its message.
                error = answer["error"]
                raise kind(error if isinstance(error, str) else error["message"])
        except httpx.ConnectError:
            if self._url or otherwise is None:
                raise InfermuxError(
                    f"No gateway answers at {url}.", "Start `infermux serve`, or give --url."
                ) from None
            click.echo(f"No gateway is running at {url}; this is what one would see.", err=True)
            return self.locally(otherwise)
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
            raise InfermuxError(
                f"{url} did not answer as infermux does ({type(error).__name__}).", "Check --url."
            ) from None
        return answer

    def stream(self, path: str, body: dict[str, Any]) -> Generator[Any, None, None]:
        """Yield the chunks of a streamed reply."""
        import httpx

        data = json.dumps(body | {"stream": True})
        try:
            with (
                self.http(admin=False) as http,
                http.stream("POST", path, content=data) as response,
            ):
                lines = response.iter_lines()
                if not response.is_success:
                    lines = iter([f"data: {response.read().decode()}"])
                for chunk in (json.loads(line[6:]) for line in lines if line.startswith("data: {")):
                    if "error" in chunk:
                        raise InfermuxError(chunk["error"]["message"])
                    yield chunk
        except (httpx.HTTPError, ValueError) as error:
            cause = f"The connection to {self.url} failed ({type(error).__name__})."
            raise InfermuxError(cause, "Check that the gateway is running.") from None

    def locally(self, ask: LocalQuery) -> Any:
        """Run `ask` on an idle gateway in this process, and return its answer as JSON values."""
        from infermux.control_plane.gateway import Gateway
        from infermux.observability.logs import configure_logging
        from infermux.registry import Plugins

        async def run() -> object:
            gateway = Gateway(self.config, Plugins())
            await gateway.fleet.probe()
            await gateway.reloads.discover()
            return await ask(gateway)

        configure_logging(quiet=True)
        return as_json_values(asyncio.run(run()))


def client_options(function: Callable[..., None]) -> Callable[..., None]:
    """Add the options that find a gateway, and pass the function a `Client` for them."""

    @click.option("--url", envvar="INFERMUX_URL", help="The gateway. Default: the config's.")
    @click.option("--api-key", envvar="INFERMUX_API_KEY", help="Default: the config's first.")
    @config_option
    @functools.wraps(function)
    def command(url: str | None, api_key: str | None, config_file: str | None, **own: Any) -> None:
        function(Client(url, api_key, config_file), **own)

    return command


def client_command(
    show: Callable[[Any], None], *, group: bool = False
) -> Callable[[Callable[..., Any]], click.Command]:
    """Make a command that gets a `Client`, and whose result goes to `show` or is printed as JSON.

    A `group` runs only when none of its subcommands is named.
    """

    def decorate(function: Callable[..., Any]) -> click.Command:
        @(click.group(invoke_without_command=True) if group else click.command())
        @client_options
        @json_option
        @functools.wraps(function)
        def command(client: Client, as_json: bool, **own: Any) -> None:
            if (context := click.get_current_context()) and context.invoked_subcommand:
                return
            answer = function(client, **own)
            if as_json:
                print_json(answer)
            else:
                show(answer)
            if answer.get("action") == "refuse":
                raise SystemExit(1)

        return command

    return decorate
