"""The routes of llama-server that editors use."""

from infermux.api.dialects.editors import infill, tokens
from infermux.api.dialects.sse import EVENT_STREAM
from infermux.core.dialect import Dialect, Endpoint

EDITORS = Dialect(
    name="editors",
    endpoints=(
        Endpoint(
            name="infill",
            path="/infill",
            summary="Fill in the text between a prefix and a suffix.",
            decode=infill.decode_infill,
            stream_type=EVENT_STREAM,
            body=infill.InfillBody,
            reply=infill.InfillReply,
        ),
        Endpoint(
            name="tokenize",
            path="/tokenize",
            summary="Turn text into a model's tokens.",
            decode=tokens.decode_tokenize,
            body=tokens.TokenizeBody,
            reply=tokens.TokenList,
        ),
        Endpoint(
            name="detokenize",
            path="/detokenize",
            summary="Turn a model's tokens into text.",
            decode=tokens.decode_detokenize,
            body=tokens.DetokenizeBody,
            reply=tokens.Content,
        ),
    ),
)
