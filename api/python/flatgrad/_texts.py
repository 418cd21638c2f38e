"""Lists of texts as tables, for a model that has a tokenizer."""

import json
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from flatgrad import _native

# Texts, rows such as (text, label), or records such as {"prompt": ..., "completion": ...}.
Texts: TypeAlias = Sequence[str] | Sequence[Sequence[Any]] | Sequence[Mapping[str, Any]]

_NAMES_DATA = re.compile(r"[^\n]{1,4000}\.(csv|tsv|txt|jsonl?|ndjson|np[yz]|safetensors)(\.gz)?")


def as_table(data: Any, *, may_be_paths: bool) -> Any:
    """Gives a table if `data` holds texts, and else `data` itself."""
    is_vector = getattr(data, "ndim", 0) == 1 and hasattr(data, "tolist")
    rows = (
        data.tolist() if is_vector and getattr(data.dtype, "kind", "") in ("O", "U", "T") else data
    )
    if not isinstance(rows, list | tuple) or not rows or not _holds_text(rows[0]):
        return data
    if all(isinstance(row, str) and _NAMES_DATA.fullmatch(row) for row in rows):
        if may_be_paths:
            return data
        # A server's texts come from strangers, so none may name a file to read.
        message = "a list of str is taken for texts. To name files, give pathlib.Path objects."
        warnings.warn(message, stacklevel=4)
    return _table(rows)


def cell(value: Any) -> str:
    """Gives the text that a file would hold."""
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and np.isnan(value)):
        return ""
    if isinstance(value, list | dict | np.ndarray):
        return json.dumps(value, default=list)
    return str(value)


def _holds_text(row: Any) -> bool:
    if isinstance(row, Mapping):
        values = list(row.values())
    else:
        values = list(row) if isinstance(row, list | tuple) else [row]
    # A batch of arrays may have its texts beside them.
    if any(getattr(value, "ndim", 0) > 0 for value in values):
        return False
    return any(isinstance(value, str) or _is_chat(value) for value in values)


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


def _table(rows: Sequence[Any]) -> _native.DataFrame:
    first = rows[0]
    kind: Any = (
        str if isinstance(first, str) else Mapping if isinstance(first, Mapping) else list | tuple
    )
    for number, row in enumerate(rows, 1):
        if not isinstance(row, kind) or (isinstance(row, list | tuple) and len(row) != len(first)):
            raise TypeError(f"row {number} is {row!r:.60}, which is unlike the first.")
    columns: list[tuple[str, Sequence[Any]]]
    if kind is str:
        columns = [("text", rows)]
    elif kind is Mapping:
        names = dict.fromkeys(name for row in rows for name in row)
        columns = [(str(name), [row.get(name) for row in rows]) for name in names]
    else:
        columns = [("", column) for column in zip(*rows, strict=True)]
    table, places = _native.DataFrame(), np.arange(len(rows))
    for name, values in columns:
        table.add_codes(name, places, list(map(cell, values)))
    return table
