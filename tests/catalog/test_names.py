from msgspec.structs import replace

from infermux.catalog.names import Names, Route
from infermux.config.load import parse_config
from infermux.core.request import Defaults
from infermux.sdk import Sampling
from tests.support import scripted, text_of


def test_a_routes_defaults_come_between_the_requests_and_the_variants(monkeypatch):
    find, defaults = Names.find, Defaults(temperature=0.2, top_k=2)
    monkeypatch.setattr(Names, "find", lambda *given: replace(find(*given), defaults=defaults))
    with scripted(variant={"defaults": {"top_k": 3, "seed": 3}}) as (gateway, engine):
        text_of(gateway.chat(temperature=0.1))
    assert engine.requests[0].sampling == Sampling(temperature=0.1, top_k=2, seed=3)


def test_every_name_of_a_model_has_its_route():
    names = Names(parse_config({"models": {"m": {"source": "a/b", "aliases": ["x", "y*"]}}}))
    assert {names.find(name) for name in ("", "M", "X", "yes", "A/B")} == {
        Route(name="m", model="m", aliases=("x", "y*"))
    }
