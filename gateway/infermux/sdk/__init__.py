"""Everything that a plugin may import. These names keep working in later releases."""

from infermux.core.devices import Device, DeviceProbe
from infermux.core.engine import (
    Capabilities,
    Discoverer,
    Engine,
    MemoryEstimate,
    Model,
    Placement,
    Sleep,
    Sleeper,
    SnapshotBudget,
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
    Shortcuts,
    Started,
    TextDelta,
    ToolCall,
    Usage,
)
from infermux.core.operations import (
    Embed,
    Embedder,
    Embeddings,
    Operation,
    Rerank,
    Reranker,
    Scores,
    Segment,
    Transcribe,
    Transcriber,
    Transcript,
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
from infermux.hosting.child import call_in_child, output_of
from infermux.hosting.environment import device_masks, our_masks
from infermux.hosting.server import Launch, ServerEngine, ServerModel, ServerOptions, as_arguments
from infermux.hosting.snapshots import SHORTEST_SNAPSHOT, Shelf, Snapshot, Snapshots, common_prefix
from infermux.hosting.supervisor import Site
from infermux.hosting.threads import Worker, engine_thread
from infermux.hosting.upstream import Upstream
from infermux.hosting.upstream_reply import error_message
from infermux.hosting.upstream_tasks import sigmoid
from infermux.media.arrays import content_token, encoder_pixels, pixels, samples
from infermux.models.formats import read_json
from infermux.models.gguf_header import GgufHeader, read_header
from infermux.models.litertlm import Bundle, read_bundle
from infermux.models.metadata import Metadata, read_metadata
from infermux.models.on_device import side_folder
from infermux.models.pte import Program, read_program
from infermux.models.vocabulary import has_tokenizer_json
from infermux.prompting.counting import PromptCounter
from infermux.prompting.grammar import invalid_schema, json_grammar, violation
from infermux.prompting.job import Job, JobQueue, Token
from infermux.prompting.parsing import OutputParser
from infermux.prompting.prompt import MEDIA_MARK
from infermux.prompting.sampler import Sampler
from infermux.prompting.serial import Choice, Choices, SerialBackend
from infermux.prompting.stops import StopScanner
from infermux.prompting.task_model import TaskBackend, open_task_model
from infermux.prompting.token_model import (
    MediaBackend,
    MediaTokens,
    ThreadSharer,
    TokenBackend,
    open_token_model,
)
from infermux.prompting.tokenizer import JsonTokenizer, Tokenizer, Vocabulary, byte_alphabet
from infermux.sdk.hookspecs import hookimpl

__all__ = [
    "MEDIA_MARK",
    "SHORTEST_SNAPSHOT",
    "Bundle",
    "Capabilities",
    "Choice",
    "Choices",
    "ContextLengthExceeded",
    "Device",
    "DeviceProbe",
    "Discoverer",
    "Duration",
    "Embed",
    "Embedder",
    "Embeddings",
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
    "Launch",
    "Logprob",
    "Media",
    "MediaBackend",
    "MediaTokens",
    "MemoryEstimate",
    "Message",
    "Metadata",
    "Modality",
    "Model",
    "Operation",
    "OutOfMemory",
    "OutputParser",
    "Part",
    "Placement",
    "Program",
    "PromptCounter",
    "Reasoning",
    "ReasoningDelta",
    "Request",
    "Rerank",
    "Reranker",
    "Sampler",
    "Sampling",
    "Scores",
    "Segment",
    "SerialBackend",
    "ServerEngine",
    "ServerModel",
    "ServerOptions",
    "Shelf",
    "Shortcuts",
    "Site",
    "Size",
    "Sleep",
    "Sleeper",
    "Snapshot",
    "SnapshotBudget",
    "Snapshots",
    "Started",
    "StopScanner",
    "TaskBackend",
    "Text",
    "TextDelta",
    "ThreadSharer",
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
    "Transcribe",
    "Transcriber",
    "Transcript",
    "Upstream",
    "Usage",
    "Variant",
    "Vocabulary",
    "Weights",
    "Worker",
    "as_arguments",
    "byte_alphabet",
    "cache_dir",
    "call_in_child",
    "common_prefix",
    "content_token",
    "device_masks",
    "did_you_mean",
    "encoder_pixels",
    "engine_thread",
    "error_message",
    "has_tokenizer_json",
    "hookimpl",
    "invalid_schema",
    "json_grammar",
    "open_task_model",
    "open_token_model",
    "our_masks",
    "output_of",
    "pixels",
    "quote",
    "read_bundle",
    "read_header",
    "read_json",
    "read_metadata",
    "read_program",
    "samples",
    "side_folder",
    "sigmoid",
    "violation",
]
