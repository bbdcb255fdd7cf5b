"""Everything that a plugin may import. These names keep working in later releases."""

from infermux.core.devices import Device, DeviceProbe
from infermux.core.engine import (
    Capabilities,
    Engine,
    MemoryEstimate,
    Model,
    Placement,
    TokenCounter,
    Variant,
    Weights,
)
from infermux.core.errors import (
    ContextLengthExceeded,
    EngineFailed,
    InfermuxError,
    InvalidModel,
    InvalidRequest,
    OutOfMemory,
    did_you_mean,
    quote,
)
from infermux.core.events import (
    Event,
    Finish,
    FinishReason,
    Logprob,
    ReasoningDelta,
    Started,
    TextDelta,
    ToolCall,
    Usage,
)
from infermux.core.paths import cache_dir
from infermux.core.request import (
    Feature,
    JsonFormat,
    Media,
    Message,
    Modality,
    Part,
    Reasoning,
    Request,
    Sampling,
    Text,
    Tool,
    ToolChoice,
    ToolResult,
    ToolUse,
)
from infermux.core.units import Duration, Size, Tokens
from infermux.hosting.child import call_in_child
from infermux.hosting.threads import Worker, engine_thread
from infermux.hosting.upstream import Upstream
from infermux.models.gguf_header import GgufHeader, read_header
from infermux.models.metadata import Metadata, read_metadata
from infermux.models.vocabulary import has_tokenizer_json
from infermux.prompting.counting import PromptCounter
from infermux.prompting.grammar import invalid_schema, json_grammar
from infermux.prompting.job import Job, JobQueue, Token
from infermux.prompting.sampler import Sampler
from infermux.prompting.stops import StopScanner
from infermux.prompting.token_model import TokenBackend, open_token_model
from infermux.prompting.tokenizer import JsonTokenizer, Tokenizer, Vocabulary, byte_alphabet
from infermux.sdk.hookspecs import hookimpl

__all__ = [
    "Capabilities",
    "ContextLengthExceeded",
    "Device",
    "DeviceProbe",
    "Duration",
    "Engine",
    "EngineFailed",
    "Event",
    "Feature",
    "Finish",
    "FinishReason",
    "GgufHeader",
    "InfermuxError",
    "InvalidModel",
    "InvalidRequest",
    "Job",
    "JobQueue",
    "JsonFormat",
    "JsonTokenizer",
    "Logprob",
    "Media",
    "MemoryEstimate",
    "Message",
    "Metadata",
    "Modality",
    "Model",
    "OutOfMemory",
    "Part",
    "Placement",
    "PromptCounter",
    "Reasoning",
    "ReasoningDelta",
    "Request",
    "Sampler",
    "Sampling",
    "Size",
    "Started",
    "StopScanner",
    "Text",
    "TextDelta",
    "Token",
    "TokenBackend",
    "TokenCounter",
    "Tokenizer",
    "Tokens",
    "Tool",
    "ToolCall",
    "ToolChoice",
    "ToolResult",
    "ToolUse",
    "Upstream",
    "Usage",
    "Variant",
    "Vocabulary",
    "Weights",
    "Worker",
    "byte_alphabet",
    "cache_dir",
    "call_in_child",
    "did_you_mean",
    "engine_thread",
    "has_tokenizer_json",
    "hookimpl",
    "invalid_schema",
    "json_grammar",
    "open_token_model",
    "quote",
    "read_header",
    "read_metadata",
]
