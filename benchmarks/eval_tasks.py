"""The repositories that eval_agents.py gives to an agent. Each has one bug, and a failing test."""

from typing import NamedTuple

PROMPT = (
    "A test in {tests} fails because of a bug in {module}. Read both files, fix the bug in "
    "{module}, and run `python3 -m unittest` to check. Do not change the tests."
)


class Task(NamedTuple):
    source: str
    # The test cases that the agent sees, and more that only the judge runs.
    cases: str
    hidden_cases: str


TASKS = {
    "temperature": Task(
        """\
def to_fahrenheit(celsius):
    return celsius * 9 / 5 + 23


def to_kelvin(celsius):
    return celsius + 273.15
""",
        """\
    def test_water_freezes_at_32(self):
        self.assertEqual(temperature.to_fahrenheit(0), 32)
""",
        """\
    def test_others(self):
        self.assertEqual(temperature.to_fahrenheit(100), 212)
        self.assertEqual(temperature.to_kelvin(0), 273.15)
""",
    ),
    "basket": Task(
        """\
def total(items):
    \"\"\"Return the cost of a list of (price, quantity) pairs.\"\"\"
    cost = 0
    for price, quantity in items:
        cost = price * quantity
    return cost
""",
        """\
    def test_two_items(self):
        self.assertEqual(basket.total([(2, 3), (5, 1)]), 11)
""",
        """\
    def test_others(self):
        self.assertEqual(basket.total([]), 0)
        self.assertEqual(basket.total([(1, 1), (2, 2), (3, 3)]), 14)
""",
    ),
    "pages": Task(
        """\
def page(rows, number, size):
    \"\"\"Return one page of rows. The first page is number 1.\"\"\"
    start = number * size
    return rows[start : start + size]


def count_pages(rows, size):
    return (len(rows) + size - 1) // size
""",
        """\
    def test_the_first_page(self):
        self.assertEqual(pages.page([1, 2, 3, 4, 5], 1, 2), [1, 2])
""",
        """\
    def test_others(self):
        self.assertEqual(pages.page([1, 2, 3, 4, 5], 3, 2), [5])
        self.assertEqual(pages.count_pages([1, 2, 3], 2), 2)
""",
    ),
}


def write_tests(folder, name, cases):
    head = f"import unittest\n\nimport {name}\n\n\nclass Tests(unittest.TestCase):\n"
    (folder / f"test_{name}.py").write_text(head + cases)


def write_repository(folder, name):
    """Write a task's files, and return the prompt for it."""
    folder.mkdir(parents=True)
    (folder / f"{name}.py").write_text(TASKS[name].source)
    write_tests(folder, name, TASKS[name].cases)
    return PROMPT.format(module=f"{name}.py", tests=f"test_{name}.py")
