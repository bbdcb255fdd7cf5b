"""The rest of the sdk: optional protocols, and what engines are built from."""

from infermux.core.builds import Build, installation
from infermux.core.dialect import CountCall, LoadCall, PieceWriter, Resource, StreamCall
from infermux.core.engine import Hosting
from infermux.core.errors import NoDevice, did_you_mean, quote
from infermux.core.events import GenerationStats, Logprob
from infermux.core.model import ServerAddress
from infermux.core.offload import Layer, Offload, Split
from infermux.core.operations import (
    Detokenize,
    Embed,
    Embeddings,
    GenerateImage,
    Images,
    Operation,
    Rerank,
    Scores,
    Segment,
    Speak,
    Speech,
    Tokenize,
    Tokenized,
    Transcribe,
    Transcript,
    Translate,
    operations_for,
)
from infermux.core.paths import cache_dir
from infermux.core.placement import SnapshotBudget
from infermux.core.prefixes import adapter_stamp, common_prefix, tagged
from infermux.core.request import Infill, Part, Priority
from infermux.core.units import Duration, Size, Tokens
from infermux.core.variant import Sleep
from infermux.media.arrays import content_token, encoder_pixels, pixels, samples
from infermux.media.speech import encode_speech
from infermux.prompting.grammar import invalid_schema, json_grammar, violation
from infermux.prompting.parsing import OutputParser
from infermux.prompting.parsing.calls import read_envelopes
from infermux.prompting.parsing.lookup import detect_syntax
from infermux.prompting.prompt import MEDIA_MARK
from infermux.prompting.schemas import anchored, subschemas
from infermux.prompting.tokenizer import Tokenizer, Vocabulary, byte_alphabet
from infermux.runtime.batching.batcher import Batcher
from infermux.runtime.batching.decoder import Decoder, Piece, Span
from infermux.runtime.batching.drafting import Proposer
from infermux.runtime.encoders import EncoderBackend
from infermux.runtime.process.environment import device_masks, our_masks
from infermux.runtime.process.oneshot import call_in_child, log_of, output_of
from infermux.runtime.process.server import (
    Launch,
    ServerEngine,
    ServerModel,
    ServerOptions,
    as_arguments,
)
from infermux.runtime.process.supervisor import Workspace
from infermux.runtime.snapshots.store import (
    SHORTEST_SNAPSHOT,
    ModelSnapshots,
    Snapshot,
    Snapshots,
)
from infermux.runtime.task_model import TaskBackend, open_task_model
from infermux.runtime.threads import Worker, engine_thread
from infermux.runtime.tokens.counting import PromptCounter
from infermux.runtime.tokens.job import Job, JobQueue, Token
from infermux.runtime.tokens.json_tokenizer import JsonTokenizer
from infermux.runtime.tokens.model import (
    MediaBackend,
    MediaTokens,
    ThreadSharer,
    TokenBackend,
    open_token_model,
)
from infermux.runtime.tokens.sampler import Sampler
from infermux.runtime.tokens.serial import SerialBackend
from infermux.runtime.tokens.step import StepSampler, StepSamplers
from infermux.runtime.upstream.model import Upstream
from infermux.runtime.upstream.reply import error_message
from infermux.runtime.upstream.request import request_body
from infermux.runtime.upstream.tasks import sigmoid
from infermux.sdk.protocols import Discoverer, Installable, Sleeper, TokenCounter
from infermux.system import OS
from infermux.system.allocator import release_memory
from infermux.system.environment import inherited as inherited_environment
from infermux.system.files import MAPPED_FILES_CAN_CHANGE, link
from infermux.system.processes import DETACHED, find_program
from infermux.system.sockets import LOOPBACK_INTERFACE, UNIX_SOCKETS
from infermux.weights.convert.tools import tool_environment
from infermux.weights.formats.embedding import Modules, read_modules
from infermux.weights.formats.flatbuffer import FlatTable
from infermux.weights.formats.gguf_files import not_a_model
from infermux.weights.formats.gguf_header import GgufHeader, read_header
from infermux.weights.formats.gguf_vocabulary import has_tokenizer_json
from infermux.weights.formats.openvino import QUICK_GRAPH
from infermux.weights.formats.side_files import (
    folder_sampling,
    folder_template,
    is_side_file,
    read_json,
    recommended_sampling,
)
from infermux.weights.formats.types import Listing, Selection, TokenizerSpec
from infermux.weights.metadata import read_metadata, side_folder
from infermux.weights.sizes import layer_caches

__all__ = [
    "DETACHED",
    "LOOPBACK_INTERFACE",
    "MAPPED_FILES_CAN_CHANGE",
    "MEDIA_MARK",
    "OS",
    "QUICK_GRAPH",
    "SHORTEST_SNAPSHOT",
    "UNIX_SOCKETS",
    "Batcher",
    "Build",
    "CountCall",
    "Decoder",
    "Detokenize",
    "Discoverer",
    "Duration",
    "Embed",
    "Embeddings",
    "EncoderBackend",
    "FlatTable",
    "GenerateImage",
    "GenerationStats",
    "GgufHeader",
    "Hosting",
    "Images",
    "Infill",
    "Installable",
    "Job",
    "JobQueue",
    "JsonTokenizer",
    "Launch",
    "Layer",
    "Listing",
    "LoadCall",
    "Logprob",
    "MediaBackend",
    "MediaTokens",
    "ModelSnapshots",
    "Modules",
    "NoDevice",
    "Offload",
    "Operation",
    "OutputParser",
    "Part",
    "Piece",
    "PieceWriter",
    "Priority",
    "PromptCounter",
    "Proposer",
    "Rerank",
    "Resource",
    "Sampler",
    "Scores",
    "Segment",
    "Selection",
    "SerialBackend",
    "ServerAddress",
    "ServerEngine",
    "ServerModel",
    "ServerOptions",
    "Size",
    "Sleep",
    "Sleeper",
    "Snapshot",
    "SnapshotBudget",
    "Snapshots",
    "Span",
    "Speak",
    "Speech",
    "Split",
    "StepSampler",
    "StepSamplers",
    "StreamCall",
    "TaskBackend",
    "ThreadSharer",
    "Token",
    "TokenBackend",
    "TokenCounter",
    "Tokenize",
    "Tokenized",
    "Tokenizer",
    "TokenizerSpec",
    "Tokens",
    "Transcribe",
    "Transcript",
    "Translate",
    "Upstream",
    "Vocabulary",
    "Worker",
    "Workspace",
    "adapter_stamp",
    "anchored",
    "as_arguments",
    "byte_alphabet",
    "cache_dir",
    "call_in_child",
    "common_prefix",
    "content_token",
    "detect_syntax",
    "device_masks",
    "did_you_mean",
    "encode_speech",
    "encoder_pixels",
    "engine_thread",
    "error_message",
    "find_program",
    "folder_sampling",
    "folder_template",
    "has_tokenizer_json",
    "inherited_environment",
    "installation",
    "invalid_schema",
    "is_side_file",
    "json_grammar",
    "layer_caches",
    "link",
    "log_of",
    "not_a_model",
    "open_task_model",
    "open_token_model",
    "operations_for",
    "our_masks",
    "output_of",
    "pixels",
    "quote",
    "read_envelopes",
    "read_header",
    "read_json",
    "read_metadata",
    "read_modules",
    "recommended_sampling",
    "release_memory",
    "request_body",
    "samples",
    "side_folder",
    "sigmoid",
    "subschemas",
    "tagged",
    "tool_environment",
    "violation",
]
