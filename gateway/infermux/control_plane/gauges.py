"""The samples of the metrics that are read at each scrape: some labels, and then a value."""

from collections.abc import Iterator

from infermux.config.access import account_of
from infermux.config.schema import Server
from infermux.fleet.fleet import Fleet
from infermux.observability.usage import UsageLog


def memory(fleet: Fleet) -> Iterator[tuple[str, str, int]]:
    pools = fleet.scheduler.ledger.pools
    own = ((known.device, known.budget) for known in fleet.inventory.known.values())
    borrowed = ((one.device, one.budget.budget) for one in fleet.peers.devices.values())
    for device, budget in (*own, *borrowed):
        yield device.id, "total", device.memory
        yield device.id, "budget", budget
        yield device.id, "reserved", pools[device.id].reserved if device.id in pools else 0
        if device.used is not None:
            yield device.id, "used", device.used
    for loan in fleet.scheduler.instances.keys() - fleet.model_instances():
        yield from ((name, "lent", size) for name, size in loan.claims.items())


def peers(fleet: Fleet) -> Iterator[tuple[str, int]]:
    return ((name, peer.problem is None) for name, peer in fleet.peers.by_name.items())


def allowances_left(server: Server, usage: UsageLog) -> Iterator[tuple[str, str, float]]:
    for key in (*server.api_keys, *server.admin_keys):
        if key.tokens_per_day is not None:
            used = usage.tokens_today(account_of(key))
            yield key.name, "tokens", max(key.tokens_per_day - used, 0)
        if key.spend_per_month is not None:
            spent = usage.spend_this_month(account_of(key))
            yield key.name, "money", max(key.spend_per_month - spent, 0)
