"""The events that the scheduler takes, and the commands that it gives."""

from collections.abc import Mapping, Sequence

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
    """The request has ended, whether it was waiting or held a lease."""

    ticket: Ticket


class Committed(Struct):
    """The client has part of its reply, so the request cannot be preempted."""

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
    """The instance's memory is free. `error` is set if its load failed."""

    instance: Instance
    error: InfermuxError | None = None


class Measured(Struct):
    """The instance was measured to hold `size` bytes on its devices."""

    instance: Instance
    size: int


class Probed(Struct):
    devices: Sequence[DeviceBudget]
    # Why each gateway that should lend devices does not.
    peer_problems: Mapping[str, InfermuxError] = {}


class Recalled(Struct):
    """A lender wants back the devices that the instance has borrowed."""

    instance: Instance


class Paused(Struct):
    variant: ScheduledVariant
    is_paused: bool


class Configured(Struct):
    variant: ScheduledVariant
    spec: LoadSpec
    policy: Policy


class Retired(Struct):
    variant: ScheduledVariant


class Unload(Struct):
    variant: ScheduledVariant


class BackoffCleared(Struct):
    """Someone asked to load the variant, so its backoff ends."""

    variant: ScheduledVariant


class Tick(Struct):
    """The time `Scheduler.wake_at` has come."""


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
    | Recalled
    | Paused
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
    """Put the instance to sleep, and report `Slept`."""

    instance: Instance


class Wake(Struct):
    """Wake the instance, and report `Loaded`."""

    instance: Instance


class Grant(Struct):
    ticket: Ticket
    instance: Instance


class Refuse(Struct):
    ticket: Ticket
    reasons: dict[ScheduledVariant, InfermuxError]


class Preempt(Struct):
    """Stop the request, and queue it again."""

    ticket: Ticket


Command = Load | Stop | Doze | Wake | Grant | Refuse | Preempt
