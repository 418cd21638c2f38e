"""A run that another engine has made, as the debugger takes it. See runtime/debug/recorded.h."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from flatgrad import _native
from flatgrad._results import CheckReport, check_report

NO_ARRAY = -1


class Origin(NamedTuple):
    source: str = ""  # "FILE:LINE".
    module: str = ""
    code: str = ""


class Summary(NamedTuple):
    """All but the counts leave out what is not finite."""

    least: float = 0.0
    most: float = 0.0
    norm: float = 0.0
    zeros: int = 0
    non_finite: int = 0


class Flat(IntEnum):
    """Where an activation passes no gradient, as in ops/language/op.h."""

    UNSTATED = 0
    AT_ZERO = 1
    NEAR_ZERO_AND_ONE = 2
    NEAR_MINUS_ONE_AND_ONE = 3


@dataclass
class Array:
    name: str
    dtype: str
    shape: Sequence[int]
    summary: Summary
    gradient_of: int = NO_ARRAY
    gradient: int = NO_ARRAY


class Departure(NamedTuple):
    input: int
    words: str
    pattern: str = ""
    element: int | None = None
    got: float = 0.0
    expected: float = 0.0


@dataclass
class Call:
    name: str
    op: str
    origin: Origin
    inputs: list[int]
    outputs: list[int]
    carries: list[bool]
    flat: Flat = Flat.UNSTATED
    writes_infinity: bool = False
    is_judged: bool = False
    right: list[int] = field(default_factory=list)
    departures: list[Departure] = field(default_factory=list)


class Backward(NamedTuple):
    call: int
    is_sum: bool
    inputs: list[int]
    outputs: list[int]


@dataclass
class RecordedRun:
    arrays: list[Array] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    backward: list[Backward] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    wrt: list[int] = field(default_factory=list)
    is_whole: bool = True

    def fetch(self, array: int) -> Any:
        """The elements of one of the arrays."""
        raise NotImplementedError

    def run(self, call: int, wanted: list[bool], operands: list[Any]) -> list[Any]:
        """A call's results for these operands or, if any are wanted, its partner's gradients."""
        raise NotImplementedError

    def check(self, title: str = "", page: bytes = b"") -> CheckReport:
        return check_report(*_native.check_recorded(self, title, page))
