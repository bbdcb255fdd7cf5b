"""What a simple plugin of any kind needs."""

from infermux.core.devices import Device, DeviceProbe
from infermux.core.dialect import (
    Dialect,
    Endpoint,
    GenerateCall,
    OperationSpec,
    TaskCall,
    Writer,
    parse_body,
)
from infermux.core.engine import Engine
from infermux.core.errors import (
    ContextLengthExceeded,
    EngineFailed,
    InfermuxError,
    InvalidModel,
    InvalidRequest,
    OutOfMemory,
)
from infermux.core.events import (
    Event,
    Finish,
    FinishReason,
    ReasoningDelta,
    Started,
    TextDelta,
    ToolCall,
    Usage,
)
from infermux.core.limits import Limits
from infermux.core.model import Model
from infermux.core.operations import Task
from infermux.core.placement import Placement
from infermux.core.record import Record
from infermux.core.request import (
    Feature,
    JsonFormat,
    Media,
    Message,
    Modality,
    Reasoning,
    Request,
    Sampling,
    Text,
    Tool,
    ToolChoice,
    ToolResult,
    ToolUse,
)
from infermux.core.variant import Capabilities, MemoryEstimate, Variant, Weights
from infermux.prompting.parsing.calls import read_name, read_object
from infermux.prompting.parsing.reply import ParsedCall
from infermux.prompting.parsing.scanner import Malformed, Read, Scanner
from infermux.prompting.parsing.syntax import ToolSyntax
from infermux.prompting.stops import StopScanner
from infermux.sdk.hookspecs import hookimpl
from infermux.weights.formats.base import WeightsFormat
from infermux.weights.formats.types import Metadata

__all__ = [
    "Capabilities",
    "ContextLengthExceeded",
    "Device",
    "DeviceProbe",
    "Dialect",
    "Endpoint",
    "Engine",
    "EngineFailed",
    "Event",
    "Feature",
    "Finish",
    "FinishReason",
    "GenerateCall",
    "InfermuxError",
    "InvalidModel",
    "InvalidRequest",
    "JsonFormat",
    "Limits",
    "Malformed",
    "Media",
    "MemoryEstimate",
    "Message",
    "Metadata",
    "Modality",
    "Model",
    "OperationSpec",
    "OutOfMemory",
    "ParsedCall",
    "Placement",
    "Read",
    "Reasoning",
    "ReasoningDelta",
    "Record",
    "Request",
    "Sampling",
    "Scanner",
    "Started",
    "StopScanner",
    "Task",
    "TaskCall",
    "Text",
    "TextDelta",
    "Tool",
    "ToolCall",
    "ToolChoice",
    "ToolResult",
    "ToolSyntax",
    "ToolUse",
    "Usage",
    "Variant",
    "Weights",
    "WeightsFormat",
    "Writer",
    "hookimpl",
    "parse_body",
    "read_name",
    "read_object",
]
