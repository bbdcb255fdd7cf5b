"""The task that replay.py gives a main agent and its three sub-agents, and what their tools say."""

from typing import NamedTuple


class Step(NamedTuple):
    """What follows a reply: the seconds for which its tool runs, and the tool's result."""

    seconds: float
    result: str


def _tool(name, description, **parameters):
    properties = {key: {"type": "string", "description": text} for key, text in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


_PATH = "The file's path, from the root of the repository."
TOOLS = [
    _tool("read_file", "Read a text file, and return all of it.", path=_PATH),
    _tool(
        "edit_file",
        "Replace one piece of a file. The project's tests are run afterwards.",
        path=_PATH,
        old_text="The whole function as it is now, copied exactly from the file.",
        new_text="The whole function as it should be.",
    ),
    _tool(
        "search",
        "Find the lines that match a regular expression, with each one's path and number.",
        pattern="The regular expression.",
    ),
    _tool(
        "run",
        "Run a shell command in the root of the repository, and return what it printed.",
        command="The command line.",
    ),
]
DELEGATE = _tool(
    "delegate",
    "Give a task to one sub-agent for each file. They work at the same time, and report back.",
    files="The files' paths, separated by commas.",
    task="What to do in each file, in one sentence.",
)

_RULES = """
How to work:
- Think briefly, then make exactly one tool call. Wait for its result before the next one.
- Read a file before you change it. Never guess what a file holds.
- Change a file with edit_file, and give the whole function as old_text and as new_text.
- Make the smallest change that does the job, and keep the style of the code around it.
- Do not rename, reformat or reorder anything that the task does not mention.
- If a tool reports an error, read the error and correct the call. Do not repeat it unchanged.
- When the work is done, say what you changed in one or two sentences, and call no tool.

About this repository:
- It is the back end of a small shop, in Python 3.11, with no dependencies but pytest.
- The package is in shop/, and each module has its tests in tests/, under the same name.
- Money is always a whole number of cents. Never use a float for money.
- A function that is given a bad value raises ValueError, with a message that names the value.
- Public functions have a one-line docstring. Comments say why, and not what.
- Lines are at most 100 characters long, and strings have double quotes.
- Never delete a test or weaken it to make it pass, and never commit or push.
"""
MAIN_PROMPT = (
    "You are the lead coding agent in a repository. You change its code with the tools below."
    " When several files need the same change, hand them to sub-agents with delegate.\n" + _RULES
)
SUB_AGENT_PROMPT = (
    "You are a sub-agent. A lead agent has given you one change to make in one file, with the tools"
    " below. Nobody can answer your questions, so decide for yourself.\n" + _RULES
)

_PRICES = '''"""What an order costs."""


def subtotal(items):
    """Return the cost of the items, before any discount."""
    return sum(item.price * item.count for item in items)


def total(items, discount):
    """Return the cost of the items, less a discount in percent."""
    if not 0 <= discount <= 100:
        raise ValueError(f"bad discount: {discount}")
    amount = subtotal(items)
    return amount
'''
_CALLER = '''"""The shop's {thing}s."""

from shop.prices import total


def {thing}_number(order):
    """Return the number that is printed on the {thing}."""
    return f"{letter}-{{order.year}}-{{order.number:05d}}"


def {thing}_amount(order):
    """Return the amount of the {thing}, in cents."""
    if not order.items:
        raise ValueError(f"order {{order.number}} is empty")
    amount = total(order.items, 0)
    return amount + order.{fee}
'''
_CALLERS = {"invoice": "shipping", "quote": "handling", "receipt": "deposit"}
_READ_SECONDS, _TEST_SECONDS = 1, 10

MAIN_TASK = "total() in shop/prices.py ignores its discount. Read the file, and then fix it."
# The main agent's third reply starts the sub-agents, and its fourth is the last.
MAIN_STEPS = [
    Step(_READ_SECONDS, _PRICES),
    Step(
        _TEST_SECONDS,
        "The file was changed. 3 tests fail, because shop/invoices.py, shop/quotes.py and"
        " shop/receipts.py pass 0 to total() and not order.discount. Delegate those files.",
    ),
]
SUB_AGENTS = {
    f"{thing}_amount() in shop/{thing}s.py must pass order.discount to total(), and not 0."
    " Read the file, and then fix it.": [
        Step(_READ_SECONDS, _CALLER.format(thing=thing, letter=thing[0].upper(), fee=fee)),
        Step(_TEST_SECONDS, f"The file was changed. The tests in tests/test_{thing}s.py pass."),
    ]
    for thing, fee in _CALLERS.items()
}
