"""The `remote` engine: any OpenAI-style server that is already running."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated, Any, get_args

from msgspec import Meta, Struct

from infermux.sdk import (
    Capabilities,
    Duration,
    Engine,
    EngineFailed,
    Event,
    Feature,
    InfermuxError,
    InvalidModel,
    Modality,
    Model,
    Operation,
    Placement,
    Request,
    Upstream,
    Variant,
    did_you_mean,
    hookimpl,
    operations_for,
    quote,
)
from infermux.sdk.unstable import THINKING_BUDGET_FIELDS
from infermux_plugins.remote import ollama

# infermux, vLLM, LM Studio, llama-server and Docker each have their own key for the context length.
_CONTEXT_KEYS = (
    "context_length",
    "max_model_len",
    "loaded_context_length",
    "n_ctx",
    "context_window",
)
# The `owned_by` of the servers that take `cache_salt`.
_SALTING_SERVERS = ("vllm", "sglang")
_MAX_FAILED_CHECKS = 2


class Options(Struct, frozen=True):
    model: str | None = None
    api_key: Annotated[str, Meta(pattern=r"^[!-~]*\Z")] | None = None
    timeout: Duration = Duration(900)
    health_interval: Duration = Duration(10)
    forward: tuple[str, ...] = ()


class RemoteModel(Upstream):
    def __init__(self, variant: Variant) -> None:
        self._options: Options = variant.options
        # Set if the server is Ollama.
        self.ollama_info: ollama.OllamaModelInfo | None = None
        super().__init__(
            variant.source, api_key=self._options.api_key, timeout=self._options.timeout
        )

    def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        if self.ollama_info:
            return ollama.generate(self, self.ollama_info, request)
        return super().generate(request)

    def thinking_fields(self, request: Request) -> dict[str, Any] | None:
        """A name in `options.forward` says what this server calls a budget."""
        names = [name for name in THINKING_BUDGET_FIELDS if name in self._options.forward]
        if names and request.thinking_budget is not None:
            return {names[0]: request.thinking_budget}
        return super().thinking_fields(request)

    async def died(self) -> str:
        """Poll /models as a health check, and return the error once too many in a row fail."""
        failures = 0
        while True:
            await asyncio.sleep(min(max(self._options.health_interval, 0.01), 2**31))
            try:
                await self.get("/models")
                failures = 0
            except InfermuxError as error:
                failures = failures + 1 if error.status >= 500 else 0
                if failures == _MAX_FAILED_CHECKS:
                    return str(error)


class RemoteEngine(Engine):
    name = "remote"
    formats = ("url",)
    options = Options
    device_kinds = ()
    hosting = "remote"

    def __init__(self) -> None:
        super().__init__()
        # "URL model" for each model whose server was found to be Ollama.
        self._ollama_models: set[str] = set()

    async def inspect(self, variant: Variant) -> Capabilities:
        async with RemoteModel(variant) as server:
            card = await _find_model(server, variant)
            if info := await ollama.describe_model(server, card):
                self._ollama_models.add(f"{server.base_url} {card['id']}")
                return _ollama_capabilities(info, variant)
            self._ollama_models.discard(f"{server.base_url} {card['id']}")
        facts = dict(card)
        for nested in (card.get("meta"), card.get("dmr")):
            facts = (nested if isinstance(nested, dict) else {}) | facts
        windows = (facts.get(key) for key in _CONTEXT_KEYS)
        return Capabilities(
            operations=_known(facts.get("operations"), Operation) or operations_for(variant.task),
            modalities=variant.modalities or _known(facts.get("modalities"), Modality) | {"text"},
            features=_known(facts.get("features"), Feature) or frozenset(get_args(Feature)),
            context=next((n for n in windows if isinstance(n, int) and n > 0), None),
            forward=frozenset(variant.options.forward),
            adds_prompts=_relays(card, "prompt_name"),
            salts_cache=_relays(card, "cache_salt") or card.get("owned_by") in _SALTING_SERVERS,
        )

    async def discover(self, variant: Variant) -> list[str]:
        async with RemoteModel(variant) as server:
            cards = _cards(await server.get("/models"))
        # Gateways that discover each other would pass names back and forth for ever.
        return [name for name, card in cards.items() if card.get("discovered") is not True]

    @contextlib.asynccontextmanager
    async def open(self, variant: Variant, placement: Placement) -> AsyncIterator[Model]:
        async with RemoteModel(variant) as server:
            card = await _find_model(server, variant)
            server.model = card["id"]
            server.ollama_info = await ollama.describe_model(server, card)
            if not server.ollama_info and f"{server.base_url} {card['id']}" in self._ollama_models:
                # Through its OpenAI routes, Ollama would truncate a long prompt.
                raise EngineFailed("Ollama did not describe the model.", "Try again.")
            server.context, server.adds_prompts = placement.context, _relays(card, "prompt_name")
            server.takes_cache_salt = card.get("owned_by") in _SALTING_SERVERS
            if card.get("owned_by") == "llamacpp":
                await server.ask_for_template()
            yield server


def _ollama_capabilities(info: ollama.OllamaModelInfo, variant: Variant) -> Capabilities:
    features: set[Feature] = {"completion", "response_format", "logprobs", "top_logprobs"}
    return Capabilities(
        operations=frozenset({"embed" if "embedding" in info.capabilities else "generate"}),
        modalities=frozenset({"text", "image"} if "vision" in info.capabilities else {"text"}),
        features=frozenset(features | ({"tools"} if "tools" in info.capabilities else set())),
        context=info.context,
        forward=frozenset(variant.options.forward),
    )


def _relays(card: dict[str, Any], what: str) -> bool:
    """Whether the server is another infermux that passes on the field `what`."""
    return isinstance(listed := card.get("relays"), list) and what in listed


def _cards(listing: object) -> dict[str, dict[str, Any]]:
    data = listing.get("data") if isinstance(listing, dict) else None
    return {
        card["id"]: card
        for card in (data if isinstance(data, list) else ())
        if isinstance(card, dict) and isinstance(card.get("id"), str)
    }


def _known(listed: object, literal: Any) -> frozenset[Any]:
    return frozenset(v for v in get_args(literal) if isinstance(listed, list) and v in listed)


async def _find_model(server: Upstream, variant: Variant) -> dict[str, Any]:
    """Find the model in the server's list: by `options.model`, by name, or as the only one."""
    named: str | None = variant.options.model
    try:
        listing = await server.get("/models")
    except InvalidModel:
        # Not every server lists its models, and a chat request will show if the URL is wrong.
        if named:
            return {"id": named}
        raise
    cards = _cards(listing)
    if named:
        # A server may answer to more names than it lists, as Ollama does without ":latest".
        return (cards.get(named) or cards.get(f"{named}:latest") or {}) | {"id": named}
    if variant.model in cards or len(cards) == 1:
        return cards.get(variant.model) or next(iter(cards.values()))
    raise InvalidModel(
        f"{variant.source} lists {len(cards)} models, and none is named {quote(variant.model)}.",
        f"Set `options.model`. {did_you_mean(variant.model, cards)}",
    )


@hookimpl
def infermux_engines() -> list[Engine]:
    return [RemoteEngine()]
