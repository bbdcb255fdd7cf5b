"""What /v1/models says about a model."""

from datetime import UTC, datetime

from msgspec import Struct

from infermux.catalog.names import Route
from infermux.control_plane import reports
from infermux.control_plane.gateway import Gateway
from infermux.weights.sources.progress import Progress


class ModelCard(Struct, kw_only=True):
    id: str
    object: str = "model"
    # Null until the weights are downloaded, unless the config sets it. Some agents take the first
    # key that looks like a context length, so no such key may come before this one.
    context_length: int | None
    modalities: list[str]
    features: list[str]
    operations: list[str]
    aliases: list[str]
    # True if the model comes only from a remote's list. Other gateways do not rediscover it here.
    discovered: bool
    # Whether this model serves requests that name no model.
    default: bool
    download: Progress | None
    created: int
    owned_by: str = "infermux"
    # The request fields that a gateway in front of this one may forward.
    relays: tuple[str, ...] = ("cache_salt", "prompt_name")
    # Anthropic's clients read the fields from here on.
    type: str = "model"
    lifecycle: str = "active"
    max_input_tokens: int | None
    display_name: str
    created_at: datetime


class ModelList(Struct):
    data: list[ModelCard]
    first_id: str | None
    last_id: str | None
    has_more: bool = False
    object: str = "list"


async def model_card(gateway: Gateway, route: Route) -> ModelCard:
    name, discovered = route.name, gateway.config.models[route.model].discovered
    report = await reports.model(gateway, route.model)
    # An agent must not be told of a window or a modality that no device here can serve.
    variants = [v for v in report.variants if v.state != "unplaceable"] or report.variants
    modalities = {"text"}.union(*(variant.modalities for variant in variants))
    window = max((variant.context for variant in variants if variant.context), default=None)
    return ModelCard(
        id=name,
        context_length=window,
        max_input_tokens=window,
        modalities=[kind for kind in ("text", "image", "audio") if kind in modalities],
        features=sorted({feature for variant in variants for feature in variant.features}),
        operations=sorted({name for variant in variants for name in variant.operations}),
        aliases=list(route.aliases),
        discovered=discovered and name == route.model,
        default=gateway.catalog.names.default == name,
        download=next((v.download for v in report.variants if v.download), None),
        created=gateway.started,
        display_name=name,
        created_at=datetime.fromtimestamp(gateway.started, UTC),
    )
