"""The OpenAPI document, made from the app's own routes.

Litestar's generator cannot see bodies that a route decodes itself, and its pages load scripts from
other sites. So each handler names its types in `opt`, and msgspec describes them.
"""

from typing import Any

import msgspec
from litestar import Litestar
from litestar.routes import HTTPRoute

from infermux import __version__
from infermux.api.dialects.chat.wire import ErrorBody


def openapi_document(app: Litestar) -> dict[str, Any]:
    components: dict[str, Any] = {}

    def json_of(kind: Any, prefix: str = "") -> dict[str, Any]:
        (schema,), found = msgspec.json.schema_components(
            [kind], ref_template=f"#/components/schemas/{prefix}{{name}}"
        )
        # Two dialects may each have a `Message`.
        if not prefix and any(components.get(name, one) != one for name, one in found.items()):
            return json_of(kind, f"{kind.__module__}.")
        components.update({prefix + name: one for name, one in found.items()})
        return {"application/json": {"schema": schema}}

    paths: dict[str, Any] = {}
    for route in app.routes:
        assert isinstance(route, HTTPRoute)
        for method, (handler, _) in route.route_handler_map.items():
            if method in ("OPTIONS", "HEAD"):
                continue
            reply = handler.opt.get("reply")
            content = json_of(reply) if reply else {"text/plain": {}}
            if stream_type := handler.opt.get("stream_type"):
                content[stream_type.partition(";")[0]] = {}
            operation: dict[str, Any] = {
                "summary": handler.fn.__doc__,
                "parameters": [
                    {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                    for name in route.path_parameters
                ],
                "responses": {
                    "200": {"description": "Success", "content": content},
                    "default": {"description": "An error", "content": json_of(ErrorBody)},
                },
            }
            if body := handler.opt.get("body"):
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
