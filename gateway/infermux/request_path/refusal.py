"""The one error for a request that no variant could serve."""

from collections.abc import Mapping

from infermux.core.errors import AllowanceSpent, ContextLengthExceeded, InfermuxError


def combined(model: str, reasons: Mapping[str, InfermuxError]) -> InfermuxError:
    """List every variant with its reason, under the error code that tells a client most."""
    lead = min(reasons.values(), key=_order)
    if len(reasons) == 1 or lead.status == 429:
        return lead.fresh()
    error = _listed(model, lead, reasons)
    public = {variant: reason.for_guest() for variant, reason in reasons.items()}
    error.public_cause = str(_listed("this model", lead, public))
    return error


def _listed(model: str, lead: InfermuxError, reasons: Mapping[str, InfermuxError]) -> InfermuxError:
    listed = " ".join(f"[{variant}] {_brief(error)}" for variant, error in reasons.items())
    summary = f"No variant of {model} can serve this request. {listed}"
    if isinstance(lead, ContextLengthExceeded):
        # Agents read the first window that the message names.
        overflows = [e for e in reasons.values() if isinstance(e, ContextLengthExceeded)]
        return ContextLengthExceeded(str(max(overflows, key=lambda e: e.context)), summary)
    return type(lead)(summary, param=lead.param)


def _order(error: InfermuxError) -> int:
    """Rank errors that a retry may cure, a full queue or a fault, before a short window."""
    if isinstance(error, AllowanceSpent):
        # The key may still use a free variant, if that one's fault can be cured.
        return 4
    if error.status == 429:
        return 0
    if error.status >= 500 and error.code != "no_device":
        return 1
    return 2 if isinstance(error, ContextLengthExceeded) else 3 if error.status >= 500 else 5


def _brief(error: InfermuxError) -> str:
    """Reword a context overflow, whose usual phrases make agents compact their conversation."""
    if isinstance(error, ContextLengthExceeded):
        return f"Its window{f' of {error.context} tokens' if error.context else ''} is too small."
    return str(error)
