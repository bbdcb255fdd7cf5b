"""Where a conversation's history ends, and the user's latest turn starts."""

from collections.abc import Sequence


def latest_turn_start(roles: Sequence[str]) -> int:
    """Return the index of the first message of the user's latest turn, or `len(roles)` if none.

    The latest turn is the run of user and system messages at the end, from its first user message.
    What it holds must be honoured or refused. Everything before it is history, which an agent sends
    again with every request, and so must never cause an error.
    """
    start = len(roles)
    while start and roles[start - 1] in ("user", "system", "developer"):
        start -= 1
    # Some agents put a tool's images in a user message straight after the tool's result.
    if start and roles[start - 1] == "tool":
        start += 1
    return next((at for at in range(start, len(roles)) if roles[at] == "user"), len(roles))
