"""Counts what one run of a compiled program does, from the compiler's text."""

import collections
import dataclasses
import re
from collections.abc import Iterator

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ *(?:ROOT )?%?[\w.-]+ = (.*?) ([a-z][a-z-]*)\((.*)$", re.MULTILINE)
_CALLED = re.compile(
    r"\b(?:calls|to_apply|body|true_computation|false_computation|branch_computations)=(\{[^}]*\}|[^, ]+)"
)
_CONDITION = re.compile(r"\bcondition=([^, ]+)")
_TRIP_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_TARGET = re.compile(r'custom_call_target="([^"]*)"')
_COLLECTIVE = re.compile(r"(all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?")
_CONTROL_FLOW = ("while", "conditional", "call", "async-start")
_WITHOUT_WORK = (
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "after-all",
    "add-dependency",
    "opt-barrier",
)


@dataclasses.dataclass(kw_only=True)
class Counts:
    """What is in a loop of known length counts once a turn. Other loops, and every branch, count once."""

    kernels: int = 0  # fusions, copies and calls of libraries; a long sort may take several launches
    sorts: collections.Counter[tuple[int, ...]] = dataclasses.field(default_factory=collections.Counter)
    collectives: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    # At each of these three, a GPU waits for the host.
    open_loops: int = 0  # their end depends on the data
    conditionals: int = 0
    callbacks: int = 0


@dataclasses.dataclass(frozen=True)
class _Instruction:
    shape: str
    operation: str
    rest: str  # operands and attributes

    @property
    def target(self) -> str:
        """The function that a custom call calls, in lower case."""
        return match[1].lower() if (match := _TARGET.search(self.rest)) else ""

    @property
    def trip_count(self) -> int | None:
        return int(match[1]) if (match := _TRIP_COUNT.search(self.rest)) else None

    @property
    def first_array(self) -> tuple[int, ...]:
        sizes = self.shape.partition("[")[2].partition("]")[0]
        return tuple(int(size) for size in sizes.split(",") if size)

    @property
    def called(self) -> list[str]:
        """The computations that it runs. A loop of known length is run without its condition."""
        lists = _CALLED.findall(self.rest) + (
            _CONDITION.findall(self.rest) if self.trip_count is None else []
        )
        return [name for names in lists for name in re.findall(r"[\w.-]+", names)]


def count(text: str) -> Counts:
    """`text` is from `Compiled.as_text()`. Sorts are counted by their shape on one device."""
    counts = Counts()
    for instruction, times, is_fused in _executed(text):
        operation = instruction.operation
        if operation == "sort" or "sort" in instruction.target:
            counts.sorts[instruction.first_array] += times
        if collective := _COLLECTIVE.fullmatch(operation):
            counts.collectives[collective[1]] += times
        elif operation == "while" and instruction.trip_count is None:
            counts.open_loops += times
        elif operation == "conditional":
            counts.conditionals += times
        elif "callback" in instruction.target:
            counts.callbacks += times
        elif not (is_fused or operation in _CONTROL_FLOW + _WITHOUT_WORK or operation.endswith("-done")):
            counts.kernels += times
    return counts


def _executed(text: str) -> Iterator[tuple[_Instruction, int, bool]]:
    """Each instruction that the program reaches, how often, and whether it is part of a fusion."""
    computations = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in computations}

    def walk(name: str, times: int, is_fused: bool) -> Iterator[tuple[_Instruction, int, bool]]:
        for parts in _INSTRUCTION.findall(bodies[name]):
            instruction = _Instruction(*parts)
            yield instruction, times, is_fused
            if instruction.operation in (*_CONTROL_FLOW, "fusion"):
                turns = 1 if instruction.trip_count is None else instruction.trip_count
                for called in instruction.called:
                    yield from walk(called, times * turns, is_fused or instruction.operation == "fusion")

    (entry,) = (name for is_entry, name, _ in computations if is_entry)
    return walk(entry, 1, False)
