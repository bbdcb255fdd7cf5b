"""The core's own operations, dialects, syntaxes, formats and search, as a plugin like any other."""

from infermux.api.dialects.chat import CHAT
from infermux.api.dialects.editors import EDITORS
from infermux.api.dialects.messages import MESSAGES
from infermux.api.dialects.ollama import OLLAMA
from infermux.api.dialects.responses import responses_dialect
from infermux.api.dialects.tasks.embeddings import EMBED
from infermux.api.dialects.tasks.images import GENERATE_IMAGE
from infermux.api.dialects.tasks.rerank import RERANK
from infermux.api.dialects.tasks.speech import SPEAK
from infermux.api.dialects.tasks.transcriptions import TRANSCRIBE, TRANSLATE
from infermux.prompting.tool_syntaxes.deepseek import DeepSeek
from infermux.prompting.tool_syntaxes.framed import Apriel, Granite3, Lfm2
from infermux.prompting.tool_syntaxes.gemma import Gemma
from infermux.prompting.tool_syntaxes.harmony import Harmony
from infermux.prompting.tool_syntaxes.kimi import Kimi
from infermux.prompting.tool_syntaxes.llama import Llama
from infermux.prompting.tool_syntaxes.messages import Inkling, Muse
from infermux.prompting.tool_syntaxes.minimax import MiniMaxM3
from infermux.prompting.tool_syntaxes.mistral import Mistral
from infermux.prompting.tool_syntaxes.tool_call_tag import Glm, Hermes, QwenXml
from infermux.runtime.searxng import SearXng
from infermux.sdk import (
    Dialect,
    Finish,
    OperationSpec,
    Request,
    ToolSyntax,
    WeightsFormat,
    hookimpl,
)
from infermux.weights.formats.diffusion import DiffusionIr
from infermux.weights.formats.gguf import Gguf
from infermux.weights.formats.onnx import Onnx
from infermux.weights.formats.openvino import OpenVinoIr
from infermux.weights.formats.safetensors import Safetensors

# Generation answers with a stream of events, and its routes belong to the dialects.
GENERATE = OperationSpec(name="generate", task=Request, answer=Finish, title="chat")


@hookimpl
def infermux_operations() -> list[OperationSpec]:
    return [GENERATE, EMBED, RERANK, TRANSCRIBE, TRANSLATE, SPEAK, GENERATE_IMAGE]


@hookimpl
def infermux_dialects() -> list[Dialect]:
    return [CHAT, responses_dialect(), MESSAGES, OLLAMA, EDITORS]


@hookimpl
def infermux_tool_syntaxes() -> list[type[ToolSyntax]]:
    """The order matters: a chat template gets the first syntax that it matches."""
    return [
        *(Gemma, Harmony, DeepSeek, Kimi, Mistral, Glm, QwenXml, Hermes, Llama),
        *(Lfm2, Granite3, Apriel, Muse, Inkling, MiniMaxM3),
    ]


@hookimpl
def infermux_formats() -> list[WeightsFormat]:
    return [OpenVinoIr(), Gguf(), Onnx(), Safetensors(), DiffusionIr()]


@hookimpl
def infermux_search_providers() -> list[SearXng]:
    return [SearXng()]
