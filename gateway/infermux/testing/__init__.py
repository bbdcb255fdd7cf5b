"""Tools for testing plugins and clients. `infermux.testing.conformance` needs pytest."""

from infermux.testing.running import RunningGateway, run_gateway, wait_until
from infermux.testing.scripted import ScriptedEngine, ScriptedProbe

__all__ = ["RunningGateway", "ScriptedEngine", "ScriptedProbe", "run_gateway", "wait_until"]
