"""The routes that use a model. Plugins register each, and an `Exchange` does the rest."""

from litestar import post
from litestar.handlers import HTTPRouteHandler
from litestar.response.base import ASGIResponse

from infermux.api.http.body import BodyBudget
from infermux.api.http.exchange import Exchange
from infermux.core.dialect import Endpoint
from infermux.service.gateway import Gateway


def inference_routes(gateway: Gateway, bodies: BodyBudget) -> list[HTTPRouteHandler]:
    def route(endpoint: Endpoint) -> HTTPRouteHandler:
        async def handle() -> ASGIResponse:
            return Exchange(gateway, endpoint, bodies)

        handle.__doc__ = endpoint.summary
        described = {"form" if endpoint.form else "body": endpoint.body, "reply": endpoint.reply}
        return post(endpoint.path, opt=described, stream_type=endpoint.stream_type)(handle)

    return [route(endpoint) for endpoint in gateway.plugins.endpoints.values()]
