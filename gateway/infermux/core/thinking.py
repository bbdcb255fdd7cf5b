"""How many tokens a reply may spend on thinking."""

from infermux.core.request import NO_THINKING_BUDGET, Request

# The template variables that take a level of effort.
EFFORT_VARIABLES = ("reasoning_effort", "thinking_effort")
# The budget that an effort stands for, where the template has no levels. Higher efforts have none.
_EFFORT_BUDGETS = {"minimal": 256, "low": 1024, "medium": 4096, "high": 16_384}
_MAX_ANSWER_RESERVE = 4096
# A thought's markers count toward its limit, so it is closed this many tokens early.
THOUGHT_MARKER_TOKENS = 4
# Ends a thought that is cut in mid-sentence. Without it, a model may take the closing marker for
# part of the sentence: SmolLM3 then wrote a valid tool call a third as often.
TRAILING_OFF = "..."


def thinking_limit(request: Request, max_tokens: int | None, template: str) -> int | None:
    """Return the token of the reply by which its thoughts must be closed, or None for no limit.

    The limit is the request's budget, or else its effort's. It is lowered if need be, so that a
    third of `max_tokens` is left for the answer.
    """
    budget = request.thinking_budget
    if budget == NO_THINKING_BUDGET or request.prompt is not None:
        return None
    if budget is None and not any(name in template for name in EFFORT_VARIABLES):
        budget = _EFFORT_BUDGETS.get(request.reasoning_effort or "")
    if max_tokens is None:
        return budget
    before_answer = max_tokens - min(max_tokens // 3, _MAX_ANSWER_RESERVE)
    return before_answer if budget is None else min(budget, before_answer)
