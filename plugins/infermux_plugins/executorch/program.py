"""What an ExecuTorch program (.pte) says about itself."""

import mmap
import struct
from pathlib import Path

from msgspec import Struct

from infermux.sdk import FlatTable, InvalidModel

MAGIC = b"ET12"
_EXTENDED_HEADER = b"eh00"
# Members of the schema's KernelTypes union.
_INT, _BOOL, _TENSOR, _INT_LIST = 2, 3, 5, 7


class Input(Struct, frozen=True):
    """A tensor that a method takes. The sizes of a dynamic one are upper bounds."""

    sizes: tuple[int, ...]
    dynamic: bool


class Program(Struct, frozen=True, kw_only=True):
    # The backends that the program was compiled for, such as "XnnpackBackend".
    delegates: frozenset[str]
    # The kernels that run outside those backends, such as "llama::update_cache".
    operators: frozenset[str]
    # The tensors that each computing method takes.
    methods: dict[str, tuple[Input, ...]]
    # What each of the other methods returns, such as "get_vocab_size".
    constants: dict[str, tuple[int, ...]]
    # The bytes that the largest method plans for activations and the KV cache.
    working_memory: int

    def constant(self, name: str) -> int | None:
        return next(iter(self.constants.get(name, ())), None)

    @property
    def context(self) -> int | None:
        """The limit on prompt plus reply. Older exports have one length for this and a step."""
        return self.constant("get_max_context_len") or self.constant("get_max_seq_len")


def read_program(path: Path) -> Program:
    with path.open("rb") as file:
        if file.read(8)[4:] != MAGIC:
            raise InvalidModel(f"{path} is not an ExecuTorch program.", "Fetch it again.")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                _check_size(data)
                return _parse_program(FlatTable(data))
            except (struct.error, TypeError, ValueError) as error:
                cause = f"{path} is truncated or damaged ({error})."
                raise InvalidModel(cause, "Fetch it again.") from None


def _check_size(data: mmap.mmap) -> None:
    if data[8:12] != _EXTENDED_HEADER:
        return
    program, base = (int.from_bytes(data[at : at + 8], "little") for at in (16, 24))
    ends = (
        base + part.number(0, "Uint64") + part.number(1, "Uint64")
        for part in FlatTable(data).tables(4)
    )
    if (needed := max([program, *ends])) > len(data):
        raise ValueError(f"it has {len(data)} bytes of {needed}")


def _parse_program(root: FlatTable) -> Program:
    delegates, operators, methods, constants, memory = set[str](), set[str](), {}, {}, 0
    for plan in root.tables(1):
        name = plan.text(0)
        operators.update(operator.text(0) for operator in plan.tables(6))
        delegates.update(delegate.text(0) for delegate in plan.tables(7))
        memory = max(memory, sum(plan.numbers(8, "Int64")))
        inputs, outputs = ([plan.item(2, at) for at in plan.numbers(f, "Int32")] for f in (3, 4))
        if inputs:
            tensors = (value.table(1) for value in inputs if value.number(0, "Uint8") == _TENSOR)
            methods[name] = tuple(
                Input(tuple(tensor.numbers(2, "Int32")), bool(tensor.number(8, "Int8")))
                for tensor in tensors
            )
        else:
            constants[name] = tuple(number for value in outputs for number in _numbers(plan, value))
    return Program(
        delegates=frozenset(delegates),
        operators=frozenset(operators),
        methods=methods,
        constants=constants,
        working_memory=memory,
    )


def _numbers(plan: FlatTable, value: FlatTable) -> list[int]:
    kind = value.number(0, "Uint8")
    if kind == _INT_LIST:
        # A list's items are indices of other values.
        indices = value.table(1).numbers(0, "Int64")
        return [plan.item(2, at).table(1).number(0, "Int64") for at in indices]
    if kind in (_INT, _BOOL):
        return [value.table(1).number(0, "Int64" if kind == _INT else "Uint8")]
    return []
