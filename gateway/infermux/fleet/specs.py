"""What the scheduler is told of a variant."""

from infermux.catalog.entry import CatalogEntry
from infermux.config.schema import VariantConfig
from infermux.core.offload import Offload
from infermux.core.variant import MemoryEstimate, Variant
from infermux.isolation.engine import CHILD_BYTES
from infermux.scheduling.state import LoadSpec, Policy

LOCAL_SLOTS, SERVER_SLOTS = 4, 64
# With no `context` in the config, the window is the largest that fits between these.
_MIN_CONTEXT, _MAX_CONTEXT = 4096, 65_536
_TUNNEL_BYTES = 20 * 2**20


def policy_of(config: VariantConfig) -> Policy:
    # Two instances could not share a fixed port.
    replicas = 1 if config.options.get("port") else config.replicas
    return Policy(config.idle_timeout, config.pinned, replicas, bool(config.spill))


def spec_of(
    entry: CatalogEntry, variant: Variant, *, snapshots: bool, best_kind: str | None
) -> LoadSpec:
    """`best_kind` is the kind of device to try first, if the config lists none."""
    config, capabilities = entry.config, variant.capabilities
    engine = entry.resolver.engines[variant.engine]
    local = bool(engine.device_kinds)
    is_server = engine.hosting in ("server", "remote")
    context = capabilities.context
    if local and variant.weights:
        context = min(context or _MIN_CONTEXT, _MAX_CONTEXT)
    named = tuple(d for d in config.devices if d.partition(":")[0] in engine.device_kinds)
    devices = named or sorted(engine.device_kinds, key=lambda kind: kind != best_kind)
    memory = capabilities.memory
    if config.memory is not None:
        memory = MemoryEstimate(fixed=int(config.memory))
    offload = capabilities.offload if config.memory is None else None
    is_placed_by_user = named or config.device_count or entry.resolver.own_program
    can_borrow = engine.device_sharing and capabilities.spread != "none" and _is_free(offload)
    return LoadSpec(
        engine=engine.name,
        devices=tuple(d for d in devices if d.partition(":")[0] not in capabilities.refusals),
        named=bool(named),
        memory=memory,
        slots=config.slots or (SERVER_SLOTS if is_server else LOCAL_SLOTS),
        context=int(config.context or context or 0) or None,
        least_context=int(config.context or min(context or 0, _MIN_CONTEXT)),
        longest=capabilities.context if variant.weights else None,
        spread=capabilities.spread,
        device_count=config.device_count,
        card_counts=capabilities.card_counts,
        sleep=capabilities.sleep,
        own_program=entry.resolver.own_program,
        saves_state=snapshots and capabilities.saves_state,
        offload=offload,
        ordered=bool(named or best_kind),
        parallel=capabilities.parallel,
        may_borrow=bool(can_borrow and not is_placed_by_user),
        borrowing_bytes=_TUNNEL_BYTES + (0 if is_server else CHILD_BYTES),
    )


def _is_free(offload: Offload | None) -> bool:
    """Whether the model can be split, and none of the user's options says how."""
    if offload is None or offload.manual or offload.shares:
        return False
    return offload.gpu_layers is None and offload.cpu_experts is None
