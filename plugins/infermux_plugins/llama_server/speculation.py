"""llama-server's speculative decoding: whether a variant has it, and its flags."""

from typing import Any

from infermux.sdk import InvalidModel, InvalidRequest, Request, Variant
from infermux_plugins.llama_server.options import Options
from infermux_plugins.llamacpp.drafts import DraftKind, draft_kind

# A recurrent state is copied for each token that an MTP head may draft.
MTP_DRAFT_TOKENS = 3
_TYPES = {"model": "simple", "own-head": "mtp", "head": "mtp"}


def speculates(variant: Variant) -> bool:
    options: Options = variant.options
    return bool(variant.draft) if options.speculate is None else options.speculate


def check_logprobs(variant: Variant, request: Request) -> None:
    """Refuse logprobs under speculation: the server reports 0 for every token of a drafted step."""
    if request.logprobs is not None and (speculates(variant) or _user_sets_speculation(variant)):
        raise InvalidRequest(
            "llama-server gives wrong logprobs while it uses speculative decoding.",
            "Leave them out, set `options.speculate = false`, or use the llamacpp engine.",
            param="logprobs",
        )


def _user_sets_speculation(variant: Variant) -> bool:
    args = dict(zip(variant.options.args, [*variant.options.args[1:], ""], strict=False))
    kind = args.get("--spec-type", variant.env.get("LLAMA_ARG_SPEC_TYPE", "none"))
    return kind != "none" or "--spec-default" in args


def draft_kind_of(variant: Variant) -> DraftKind | None:
    return draft_kind(variant, unasked=True) if speculates(variant) else None


def speculation_flags(variant: Variant, usage: str | None) -> dict[str, Any]:
    """Build the speculation flags. `usage` is the program's --help text, if known. Blocks."""
    if not speculates(variant):
        return {}
    kind, flags = draft_kind_of(variant), dict[str, Any]()
    if variant.draft and kind != "own-head":
        flags["--model-draft"] = variant.draft.path
    if _user_sets_speculation(variant):
        return flags
    types = [f"draft-{_TYPES.get(kind, kind)}"] if kind else []
    if kind in ("own-head", "head"):
        flags["--spec-draft-n-max"] = MTP_DRAFT_TOKENS
    if variant.options.speculate:
        # The server's n-gram drafting never backs off, so require a match that is likely to go on.
        types.append("ngram-simple")
        flags |= {"--spec-ngram-simple-size-n": 8, "--spec-ngram-simple-size-m": 16}
    if unknown := [name for name in types if usage is not None and name not in usage]:
        cause = f"This llama-server has no {unknown[0]} speculation."
        raise InvalidModel(cause, "Update it, or remove `draft` and `options.speculate`.")
    return flags | {"--spec-type": ",".join(types)}
