"""Whether an engine can run here, in the gateway's environment or in one installed for it."""

from pathlib import Path

from infermux.core.builds import installation
from infermux.core.engine import Engine
from infermux.system import OS


def own_python(engine: Engine) -> Path | None:
    """Return the Python of the environment that infermux installed for an in-process engine."""
    found = installation(engine.name) if engine.hosting in ("thread", "child") else None
    return found.program("python") if found and found.build.pip else None


def unsupported(engine: Engine) -> str | None:
    """Return why the engine does not exist on this operating system, if it does not."""
    return engine.not_on.get(OS)


def unavailable(engine: Engine) -> str | None:
    """Return why the engine can run in neither environment, if it cannot."""
    return unsupported(engine) or (None if own_python(engine) else engine.unavailable())
