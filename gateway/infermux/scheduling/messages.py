"""The events that the scheduler takes, and the commands that it gives."""

from collections.abc import Sequence

from msgspec import Struct

from infermux.core.errors import InfermuxError
from infermux.scheduling.state import (
    DeviceBudget,
    Instance,
    LoadSpec,
    Policy,
    Reason,
    ScheduledVariant,
    Ticket,
)


class Arrived(Struct):
    ticket: Ticket


class Left(Struct):
    """The request is over, whether it was waiting or held a lease."""

    ticket: Ticket


class Committed(Struct):
    """The client has part of its reply, so the request can no longer start again."""

    ticket: Ticket


class Loaded(Struct):
    instance: Instance
    seconds: float


class Slept(Struct):
    instance: Instance


class Died(Struct):
    instance: Instance
    reason: str = ""


class Exited(Struct):
    """The instance's memory is free. `error` is why it did not load."""

    instance: Instance
    error: InfermuxError | None = None


class Measured(Struct):
    """The bytes that the instance really holds on its devices."""

    instance: Instance
    size: int


class Probed(Struct):
    devices: Sequence[DeviceBudget]


class Configured(Struct):
    variant: ScheduledVariant
    spec: LoadSpec
    policy: Policy


class Retired(Struct):
    variant: ScheduledVariant


class Unload(Struct):
    variant: ScheduledVariant


class BackoffCleared(Struct):
    """Someone asked for the variant by name, so its back-off ends."""

    variant: ScheduledVariant


class Tick(Struct):
    """`Scheduler.wake_at` has come."""


Event = (
    Arrived
    | Left
    | Committed
    | Loaded
    | Slept
    | Died
    | Exited
    | Measured
    | Probed
    | Configured
    | Retired
    | Unload
    | BackoffCleared
    | Tick
)


class Load(Struct):
    instance: Instance


class Stop(Struct):
    instance: Instance
    reason: Reason


class Doze(Struct):
    """Put it to sleep, and report `Slept`."""

    instance: Instance


class Wake(Struct):
    """Wake it, and report `Loaded`."""

    instance: Instance


class Grant(Struct):
    ticket: Ticket
    instance: Instance


class Refuse(Struct):
    ticket: Ticket
    reasons: dict[ScheduledVariant, InfermuxError]


class Preempt(Struct):
    """Have it leave, and queue again."""

    ticket: Ticket


Command = Load | Stop | Doze | Wake | Grant | Refuse | Preempt
