"""Log set-up: readable on a terminal, JSON elsewhere."""

import json
import logging
import sys
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import structlog
from structlog.typing import EventDict


def _as_json(entry: Any, **options: Any) -> str:
    try:
        return msgspec.json.encode(entry).decode()
    except (TypeError, UnicodeError):
        return json.dumps(entry, **options)


class WarningCopier:
    """A step of the log that gives each warning and error to its `listener` too."""

    def __init__(self) -> None:
        self.listener: Callable[[Mapping[str, Any]], object] = len

    def __call__(self, _logger: object, _method: str, entry: EventDict) -> EventDict:
        if entry["level"] != "info":
            self.listener(entry)
        return entry


def configure_logging(*, quiet: bool = False) -> WarningCopier:
    copier = WarningCopier()
    steps: list[structlog.typing.Processor] = [structlog.processors.add_log_level, copier]
    if sys.stderr.isatty():
        steps += [
            structlog.processors.TimeStamper("%H:%M:%S", utc=False),
            # Values are quoted so that no text can forge a line, and tracebacks show no locals.
            structlog.dev.ConsoleRenderer(
                sort_keys=False,
                repr_native_str=True,
                exception_formatter=structlog.dev.plain_traceback,
            ),
        ]
    else:
        steps += [
            structlog.processors.TimeStamper("iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(_as_json),
        ]
    structlog.configure(
        processors=steps,
        wrapper_class=structlog.make_filtering_bound_logger(
            logging.CRITICAL if quiet else logging.INFO
        ),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    return copier
