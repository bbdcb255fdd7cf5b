"""How commands reach a gateway, or stand in for one that isn't running."""

import asyncio
import functools
import json
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import rich_click as click

from infermux.core.errors import ConfigError, InfermuxError

if TYPE_CHECKING:
    from infermux.config.schema import Config
    from infermux.gateway.service import Gateway

Local = Callable[["Gateway"], Awaitable[object]]


class Client:
    def __init__(self, url: str | None, api_key: str | None, config_file: str | None) -> None:
        self._url = url
        self._api_key = api_key
        self._config_file = config_file

    @functools.cached_property
    def config(self) -> "Config":
        from infermux.config.load import find_config, load_config

        return load_config(find_config(self._config_file))

    def call(self, route: str, body: object = None, *, otherwise: Local | None = None) -> Any:
        """An admin route's answer. With no gateway running, `otherwise` works it out here."""
        import httpx

        url = (self._url or self._configured_url()).rstrip("/").removesuffix("/v1")
        url = url if "://" in url else f"http://{url}"
        try:
            response = httpx.request(
                "GET" if body is None else "POST",
                f"{url}/admin/{route}",
                json=body,
                headers={"authorization": f"Bearer {self._api_key}"} if self._api_key else {},
                # A load takes as long as its download.
                timeout=httpx.Timeout(10, read=None),
                trust_env=False,
            )
            answer = response.json()
            if response.status_code != 200:
                message = answer["error"]["message"]
                raise (ConfigError if response.status_code in (400, 404) else InfermuxError)(
                    message
                )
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

    def locally(self, ask: Local) -> Any:
        """What an idle gateway with this config would answer."""
        import msgspec

        from infermux.gateway.service import Gateway
        from infermux.observability.logs import configure_logging
        from infermux.registry import Plugins

        async def run() -> object:
            gateway = Gateway(self.config, Plugins())
            await gateway.fleet.probe()
            await gateway.discover()
            return await ask(gateway)

        configure_logging(quiet=True)
        return msgspec.json.decode(msgspec.json.encode(asyncio.run(run())))

    def _configured_url(self) -> str:
        from infermux.config.load import find_config, load_server
        from infermux.config.schema import local_url

        server = load_server(find_config(self._config_file))
        return local_url(server.host, server.port)


def client_command(show: Callable[[Any], None]) -> Callable[[Callable[..., Any]], click.Command]:
    """A command whose function gets a `Client`, and whose result is shown or printed as JSON."""

    def decorate(function: Callable[..., Any]) -> click.Command:
        @click.command()
        @click.option("--url", envvar="INFERMUX_URL", help="The gateway. Default: the config's.")
        @click.option("--api-key", envvar="INFERMUX_API_KEY", help="Sent as a Bearer token.")
        @click.option("--config", "config_file", metavar="FILE", help="The config file.")
        @click.option("--json", "as_json", is_flag=True, help="Print JSON.")
        @functools.wraps(function)
        def command(
            url: str | None, api_key: str | None, config_file: str | None, as_json: bool, **own: Any
        ) -> None:
            answer = function(Client(url, api_key, config_file), **own)
            if as_json:
                click.echo(json.dumps(answer, indent=2))
            else:
                show(answer)
            if answer.get("action") == "refuse":
                raise SystemExit(1)

        return command

    return decorate
