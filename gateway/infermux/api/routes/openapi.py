"""The OpenAPI document, made from the app's own routes.

Litestar's generator cannot see bodies that we decode ourselves, and its pages load scripts from
other sites. So msgspec describes each handler's `payload` and return type, or its `opt`'s types.
"""

from types import NoneType
from typing import Any

import msgspec
from litestar import Litestar, Response
from litestar.routes import HTTPRoute

from infermux import __version__
from infermux.api.dialects.chat.wire import ErrorBody

_NOT_JSON = (str, bytes, None, NoneType)


def openapi_document(app: Litestar) -> dict[str, Any]:
    components: dict[str, Any] = {}

    def json_of(kind: Any, prefix: str = "") -> dict[str, Any]:
        template = f"#/components/schemas/{prefix}{{name}}"
        (schema,), found = msgspec.json.schema_components([kind], ref_template=template)
        # Two dialects may each have a `Message`.
        if not prefix and any(components.get(name, one) != one for name, one in found.items()):
            return json_of(kind, f"{kind.__module__}.")
        components.update({prefix + name: one for name, one in found.items()})
        return {"application/json": {"schema": schema}}

    paths: dict[str, Any] = {}
    for route in (route for route in app.routes if isinstance(route, HTTPRoute)):
        for method, (handler, _) in route.route_handler_map.items():
            if method in ("OPTIONS", "HEAD"):
                continue
            signature = handler.parsed_fn_signature
            returned = signature.return_type
            if returned.origin is Response:
                returned = returned.inner_types[0]
            reply = handler.opt.get("reply", returned.annotation)
            content = {"text/plain": {}} if reply in _NOT_JSON else json_of(reply)
            if stream_type := handler.opt.get("stream_type"):
                content[stream_type.partition(";")[0]] = {}
            operation: dict[str, Any] = {
                "summary": handler.summary or handler.fn.__doc__,
                "parameters": [
                    {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                    for name in route.path_parameters
                ],
                "responses": {
                    "200": {"description": "Success", "content": content},
                    "default": {"description": "An error", "content": json_of(ErrorBody)},
                },
            }
            payload = signature.parameters.get("payload")
            if body := handler.opt.get("body", payload and payload.annotation):
                operation["requestBody"] = {"required": True, "content": json_of(body)}
            if form := handler.opt.get("form"):
                fields = {"multipart/form-data": json_of(form)["application/json"]}
                operation["requestBody"] = {"required": True, "content": fields}
            paths.setdefault(route.path_format, {})[method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "infermux", "version": __version__},
        "paths": dict(sorted(paths.items())),
        "components": {"schemas": components},
    }
