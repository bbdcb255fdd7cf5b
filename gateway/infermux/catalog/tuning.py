"""What `infermux tune` found to be fastest, for the variants that leave the choice open."""

from msgspec import Struct, structs

from infermux.config.schema import Config, VariantConfig
from infermux.core.availability import unavailable
from infermux.core.json_store import JsonStore, hash_key
from infermux.core.paths import state_dir
from infermux.registry import Plugins

VERSION = 1


class Winner(Struct, frozen=True):
    engine: str
    # A kind of device.
    device: str
    threads: int | None = None


def tuning() -> JsonStore[Winner]:
    return JsonStore(state_dir("tuning.json"), VERSION, "winners", Winner)


def tuning_key(config: Config, variant: VariantConfig) -> str:
    """Hash the variant's source and its own settings. A change to either discards the winner."""
    path = config.base / variant.source
    try:
        source = str(path.resolve(strict=True)) if variant.source else ""
    except (OSError, ValueError):
        source = variant.source
    facts = source, variant.engine, variant.devices, variant.threads, variant.options
    return hash_key(repr(facts))


def tuned(config: Config, plugins: Plugins) -> tuple[Config, dict[tuple[str, str], str]]:
    """Return `config` with the winners' engines and threads, and their device kinds by variant."""
    winners, kinds, models = tuning().entries, {}, dict(config.models)
    for name, model in config.models.items() if winners else ():
        variants = dict(model.variants)
        for key, variant in model.variants.items():
            winner = winners.get(tuning_key(config, variant))
            engine = plugins.engines.get(winner.engine) if winner else None
            if winner and engine and (variant.engine or not unavailable(engine)):
                threads = variant.threads or winner.threads
                variants[key] = structs.replace(variant, engine=winner.engine, threads=threads)
                kinds[name, variant.name] = winner.device
        models[name] = structs.replace(model, variants=variants)
    return structs.replace(config, models=models), kinds
