"""From the name in a request to a model."""

import fnmatch
import re

from msgspec import Struct

from infermux.config.schema import Config
from infermux.core.errors import InvalidRequest, ModelNotFound, did_you_mean, quote
from infermux.core.request import Priority, Sampling

LONGEST_NAME = 1024


class Route(Struct, frozen=True):
    """Where a name leads, and what it brings to a request."""

    model: str
    # They come after the request's own settings, and before its variant's.
    defaults: Sampling | None = None
    priority: Priority = "normal"


class Names:
    """Names come first, then aliases, sources and alias globs. Letter case doesn't count."""

    def __init__(self, config: Config) -> None:
        models = config.models
        self._default = config.server.default_model
        if self._default is None and len(models) == 1:
            self._default = next(iter(models))
        self._public = list(models)
        routes = {name: Route(name) for name in models}
        self._exact = {name.casefold(): route for name, route in routes.items()}
        self._globs: list[tuple[re.Pattern[str], Route]] = []
        for name, model in models.items():
            for alias in model.aliases:
                self._exact.setdefault(alias.casefold(), routes[name])
                if re.search(r"[*?]", alias):
                    # Brackets are part of names such as "sonnet[1m]", not sets of characters.
                    pattern = fnmatch.translate(alias.casefold().replace("[", "[[]"))
                    self._globs.append((re.compile(pattern), routes[name]))
                else:
                    self._public.append(alias)
        for name, model in models.items():
            for key, variant in model.variants.items():
                if variant.source and not key.startswith("remotes."):
                    self._exact.setdefault(variant.source.casefold(), routes[name])

    @property
    def default(self) -> str | None:
        route = self._exact.get((self._default or "").casefold())
        return route.model if route else None

    def find(self, asked: str, *, wildcards: bool = True) -> Route:
        if not (name := asked or self._default):
            raise InvalidRequest(
                "The request names no model.", did_you_mean("", self._public), param="model"
            )
        if len(name) <= LONGEST_NAME:
            folded = name.casefold()
            if found := self._exact.get(folded):
                return found
            for pattern, route in self._globs if wildcards else ():
                if pattern.match(folded):
                    return route
        raise ModelNotFound(
            f"There is no model named {quote(name)}.",
            did_you_mean(name, self._public) or "Add one to the config.",
            param="model",
        )
