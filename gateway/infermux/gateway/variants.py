"""A configured variant, joined to what the scheduler and the router know of it."""

from msgspec import structs

from infermux.catalog import Entry, Resolved
from infermux.config.schema import VariantConfig
from infermux.core.backoff import Backoff
from infermux.core.engine import MemoryEstimate
from infermux.hosting.server import ServerEngine
from infermux.scheduling.state import Policy, Shape, Unit

LOCAL_SLOTS, SERVER_SLOTS = 4, 64
# With no `context` in the config, the window is the largest that fits between these.
LEAST_CONTEXT, MOST_CONTEXT = 4096, 65_536
# Changing these keys doesn't load a variant again.
_LIVE_KEYS = ("name", "idle_timeout", "pinned", "replicas", "preload", "defaults")


class Served:
    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        # Made once the variant has been resolved.
        self.unit: Unit | None = None
        # Set by a request that failed here. Until it ends, other variants are tried first.
        self.cooling: Backoff | None = None
        self.retired = False
        # True if its last instance crashed, or lost its device.
        self.lost = False
        # Instances that died, and have not been replaced.
        self.deaths = 0

    def is_cooling(self, now: float) -> bool:
        return self.cooling is not None and now < self.cooling.until

    @property
    def is_unreachable(self) -> bool:
        """Whether it is a server elsewhere that could not be connected to."""
        if any(engine.device_kinds for engine in self.entry.engines):
            return False
        failed = self.cooling or (self.unit and self.unit.backoff)
        return bool(failed) and not (self.unit and self.unit.instances)

    def same_instance(self, config: VariantConfig) -> bool:
        """Whether an instance loaded for this variant would do for `config` too."""
        ours = self.entry.config
        return structs.replace(config, **{key: getattr(ours, key) for key in _LIVE_KEYS}) == ours


def policy_of(config: VariantConfig) -> Policy:
    return Policy(config.idle_timeout, config.pinned, config.replicas)


def shape_of(entry: Entry, resolved: Resolved, *, snapshots: bool, best_kind: str | None) -> Shape:
    """`best_kind` is the kind of device to try first, if the config lists none."""
    config, engine, capabilities = entry.config, resolved.engine, resolved.capabilities
    local = bool(engine.device_kinds)
    is_server = not local or isinstance(engine, ServerEngine)
    context = capabilities.context
    if local and resolved.variant.weights:
        context = min(context or LEAST_CONTEXT, MOST_CONTEXT)
    named = tuple(d for d in config.devices if d.partition(":")[0] in engine.device_kinds)
    devices = named or sorted(engine.device_kinds, key=lambda kind: kind != best_kind)
    memory = capabilities.memory
    if config.memory is not None:
        memory = MemoryEstimate(fixed=int(config.memory))
    return Shape(
        engine=engine.name,
        devices=tuple(d for d in devices if d.partition(":")[0] not in capabilities.refusals),
        named=bool(named),
        memory=memory,
        slots=config.slots or (SERVER_SLOTS if is_server else LOCAL_SLOTS),
        context=int(config.context or context or 0) or None,
        least_context=int(config.context or min(context or 0, LEAST_CONTEXT)),
        longest=capabilities.context if resolved.variant.weights else None,
        spread=capabilities.spread,
        device_count=config.device_count,
        card_counts=capabilities.card_counts,
        sleep=capabilities.sleep,
        own_program=entry.own_program,
        saves_state=snapshots and capabilities.saves_state,
    )
