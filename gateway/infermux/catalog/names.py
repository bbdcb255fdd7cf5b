"""From the name in a request to a model."""

import fnmatch
import re

from msgspec import Struct, structs

from infermux.config.presets import spellings
from infermux.config.schema import Config
from infermux.core.errors import InvalidRequest, ModelNotFound, did_you_mean, quote
from infermux.core.request import Defaults, Message, Request, Text

_MAX_NAME_LENGTH = 1024


class Route(Struct, frozen=True, kw_only=True):
    """The model that a name leads to, and the settings that the name adds to a request."""

    # A preset's name, or else the model's.
    name: str
    model: str
    aliases: tuple[str, ...] = ()
    system: str | None = None
    # These yield to the request's own settings, and override the variant's defaults.
    defaults: Defaults | None = None
    adapter: str | None = None

    def applied(self, request: Request) -> Request:
        if self.defaults:
            request = self.defaults.under(request)
        if self.adapter:
            request = structs.replace(request, adapter=self.adapter)
        messages = request.messages
        if self.system and messages and all(message.role != "system" for message in messages):
            system = Message("system", (Text(self.system),))
            request = structs.replace(request, messages=(system, *messages))
        return request


class Names:
    """Looks a name up among names, then aliases, sources and alias globs, ignoring case."""

    def __init__(self, config: Config) -> None:
        models = config.models
        self._default = config.server.default_model
        if self._default is None and len(models) == 1:
            self._default = next(iter(models))
        # Every model and preset, by its own name.
        self.routes = routes = {
            name: Route(name=name, model=name, aliases=model.aliases, system=model.system)
            for name, model in models.items()
        }
        self._exact = {name.casefold(): route for name, route in routes.items()}
        for name, preset in config.presets.items():
            if base := routes.get(preset.model) or self._named(preset.model):
                routes[name] = self._exact[name.casefold()] = Route(
                    name=name,
                    model=base.model,
                    aliases=preset.aliases,
                    system=base.system if preset.system is None else preset.system,
                    defaults=preset.defaults,
                    adapter=preset.adapter,
                )
        self._suggestions = list(routes)
        self._globs: list[tuple[re.Pattern[str], Route]] = []
        for route in routes.values():
            for alias in route.aliases:
                self._exact.setdefault(alias.casefold(), route)
                if re.search(r"[*?]", alias):
                    # Brackets are part of names such as "sonnet[1m]", not sets of characters.
                    pattern = fnmatch.translate(alias.casefold().replace("[", "[[]"))
                    self._globs.append((re.compile(pattern), route))
                else:
                    self._suggestions.append(alias)
        for name, model in models.items():
            for key, variant in model.variants.items():
                if variant.source and not key.startswith("remotes."):
                    self._exact.setdefault(variant.source.casefold(), routes[name])

    @property
    def default(self) -> str | None:
        route = self._named(self._default or "")
        return route.name if route else None

    def adapters_of(self, model: str) -> list[str]:
        """Return the adapters that a model's presets apply."""
        return [r.adapter for r in self.routes.values() if r.model == model and r.adapter]

    def find(self, asked: str, *, wildcards: bool = True) -> Route:
        if not (name := asked or self._default):
            raise InvalidRequest(
                "The request names no model.", did_you_mean("", self._suggestions), param="model"
            )
        if found := self._matching(name, wildcards=wildcards):
            return found
        raise ModelNotFound(
            f"There is no model named {quote(name)}.",
            did_you_mean(name, self._suggestions) or "Add one to the config.",
            param="model",
        )

    def has(self, name: str) -> bool:
        """Whether a name leads to a model, with or without ":latest"."""
        return any(self._matching(word, wildcards=True) for word in spellings(name))

    def _matching(self, name: str, *, wildcards: bool) -> Route | None:
        if len(name) > _MAX_NAME_LENGTH:
            return None
        if found := self._named(name):
            return found
        folded = name.casefold()
        for pattern, route in self._globs if wildcards else ():
            if pattern.match(folded) or pattern.match(folded.removesuffix(":latest")):
                return route
        return None

    def _named(self, name: str) -> Route | None:
        written, other = spellings(name)
        return self._exact.get(written) or self._exact.get(other)
