"""Keeping a model's idle work from slowing another model's requests."""

from collections.abc import Mapping

from infermux.core.model import Model
from infermux.scheduling.state import Instance


def share_idle_time(models: Mapping[Instance, Model]) -> None:
    """Tell each local model whether its devices are free. Called when a lease begins or ends."""
    working = [instance for instance in models if instance.leases and instance.devices]
    for instance, model in models.items():
        if instance.devices:
            in_use = {name for other in working if other is not instance for name in other.devices}
            model.use_idle_time(in_use.isdisjoint(instance.devices))
