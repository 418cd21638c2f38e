"""The plain records that calls give back."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple


class ArrayType(NamedTuple):
    """Either is None where a model's input leaves it open, and a size of -1 is any size."""

    dtype: str | None
    shape: tuple[int, ...] | None


@dataclass(frozen=True)
class CheckReport:
    """Faults and warnings are as in `flatgrad check --json`, and str() gives the summary."""

    faults: list[dict[str, Any]]
    warnings: list[dict[str, Any]]
    text: str
    json: str

    def __str__(self) -> str:
        return self.text


def check_report(text: str, details: str) -> CheckReport:
    found = json.loads(details)
    return CheckReport(found["faults"], found["warnings"], text, details)
