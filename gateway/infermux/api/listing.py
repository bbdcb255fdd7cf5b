"""What /v1/models says about a model."""

import asyncio
import contextlib

from msgspec import Struct

from infermux.catalog import Entry
from infermux.gateway.service import Gateway
from infermux.scheduling.pool import placement

# A server that is down must not hold up the list.
LOOK_SECONDS = 3


class ModelCard(Struct, kw_only=True):
    id: str
    object: str = "model"
    # Null until the weights are here, unless the config gives it. Some agents take the first key
    # that looks like a context length, so no other may come before this one.
    context_length: int | None
    modalities: list[str]
    features: list[str]
    aliases: list[str]
    created: int
    owned_by: str = "infermux"


class ModelList(Struct):
    data: list[ModelCard]
    object: str = "list"


async def _look(entry: Entry) -> None:
    # A variant that is broken is listed as unknown. A request for it gets the reason.
    with contextlib.suppress(Exception):
        async with asyncio.timeout(LOOK_SECONDS):
            await entry.look()


async def model_card(gateway: Gateway, name: str) -> ModelCard:
    entries = gateway.catalog[name]
    await asyncio.gather(*map(_look, entries))
    known = [entry.resolved.capabilities for entry in entries if entry.resolved]
    windows = [
        placement(entry, entry.resolved).context if entry.resolved else entry.config.context
        for entry in entries
    ]
    modalities = {"text"}.union(*(capabilities.modalities for capabilities in known))
    return ModelCard(
        id=name,
        context_length=max((int(window) for window in windows if window), default=None),
        modalities=[kind for kind in ("text", "image", "audio") if kind in modalities],
        features=sorted({feature for capabilities in known for feature in capabilities.features}),
        aliases=list(gateway.config.models[name].aliases),
        created=gateway.started,
    )
