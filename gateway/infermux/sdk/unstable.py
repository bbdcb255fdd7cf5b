"""Helpers for infermux's own plugins. Any plugin may use them, but any release may change them."""

from infermux.core.builds import (
    Archive,
    BuildMaker,
    BuildReport,
    BuildRequest,
    Installation,
)
from infermux.core.device_sharing import DeviceServer, DeviceSharing
from infermux.core.errors import ConfigError, DownloadFailed, SourceUnavailable
from infermux.core.extras import THINKING_BUDGET_FIELDS
from infermux.core.prefixes import UNSTORED_SALT, is_unstored
from infermux.core.thinking import thinking_limit
from infermux.core.variant import PlannedGguf
from infermux.core.web_search import SearchFailed, SearchProvider, SearchResult, SearchSettings
from infermux.prompting.template import ChatTemplate
from infermux.runtime.batching.lookup import DRAFT_INDEX_BYTES
from infermux.runtime.process.supervisor import Process, private_workspace, supervise
from infermux.runtime.tokens.step import ReplyWriter
from infermux.runtime.upstream.request import llama_server_budget
from infermux.system.environment import driver_variables, for_our_python
from infermux.system.processes import PROGRAM_SUFFIX
from infermux.weights.convert.conversion import Conversion, Converter
from infermux.weights.convert.llama_cpp import CONVERTER_SCRIPT, copy_converter
from infermux.weights.convert.source_package import FILE_NAME as SOURCE_PACKAGE_FILE
from infermux.weights.convert.source_package import VERSION as BINDING_VERSION
from infermux.weights.convert.source_package import source_package
from infermux.weights.convert.tools import converters_python
from infermux.weights.convert.tools import run as run_tool
from infermux.weights.disk import require_space
from infermux.weights.formats.finder import OtherFormat
from infermux.weights.formats.folder import has_plain_layers, operation_in
from infermux.weights.formats.side_files import compile_tokenizer, copy_side_files
from infermux.weights.sources.blobs import sha256_of
from infermux.weights.sources.progress import progress_bar
from infermux.weights.sources.proxies import client_for

__all__ = [
    "BINDING_VERSION",
    "CONVERTER_SCRIPT",
    "DRAFT_INDEX_BYTES",
    "PROGRAM_SUFFIX",
    "SOURCE_PACKAGE_FILE",
    "THINKING_BUDGET_FIELDS",
    "UNSTORED_SALT",
    "Archive",
    "BuildMaker",
    "BuildReport",
    "BuildRequest",
    "ChatTemplate",
    "ConfigError",
    "Conversion",
    "Converter",
    "DeviceServer",
    "DeviceSharing",
    "DownloadFailed",
    "Installation",
    "OtherFormat",
    "PlannedGguf",
    "Process",
    "ReplyWriter",
    "SearchFailed",
    "SearchProvider",
    "SearchResult",
    "SearchSettings",
    "SourceUnavailable",
    "client_for",
    "compile_tokenizer",
    "converters_python",
    "copy_converter",
    "copy_side_files",
    "driver_variables",
    "for_our_python",
    "has_plain_layers",
    "is_unstored",
    "llama_server_budget",
    "operation_in",
    "private_workspace",
    "progress_bar",
    "require_space",
    "run_tool",
    "sha256_of",
    "source_package",
    "supervise",
    "thinking_limit",
]
