"""Optional parts of `Engine` and `Model`, as types for a plugin's own annotations and tests."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from infermux.core.builds import Build
from infermux.core.devices import Device
from infermux.core.request import Request
from infermux.core.variant import Variant


@runtime_checkable
class TokenCounter(Protocol):
    async def count_tokens(self, variant: Variant, request: Request) -> int | None: ...


@runtime_checkable
class Discoverer(Protocol):
    async def discover(self, variant: Variant) -> list[str]: ...


@runtime_checkable
class Installable(Protocol):
    def builds(self, devices: Sequence[Device]) -> Sequence[Build]: ...


@runtime_checkable
class Sleeper(Protocol):
    async def sleep(self) -> None: ...

    async def wake(self) -> None: ...
