"""pandas's DataFrames as tables. Only a program that has one has imported pandas."""

import sys
import unicodedata
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from flatgrad import _native
from flatgrad._arguments import path_list
from flatgrad._texts import cell

DataFrame: TypeAlias = Any  # pandas.DataFrame


def is_frame(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame)


def as_option(data: Any) -> Any:
    """Gives the value of the option "data" for a DataFrame or for paths."""
    if isinstance(data, _native.DataFrame):
        return data
    if is_frame(data):
        return native_frame(data)
    if isinstance(data, Mapping) or hasattr(data, "iloc"):
        kind = type(data).__name__
        raise TypeError(f"a table is a DataFrame or a path, not a {kind}. One row is frame[:1].")
    return path_list(data)


def columns_named(frame: DataFrame, names: list[str]) -> DataFrame:
    """Gives a copy of those columns, with the frame's index."""
    found = [_name_of(label).strip() for label in frame.columns]
    return frame.iloc[:, [found.index(name) for name in names if name in found]].copy()


def _name_of(label: Any) -> str:
    name = " ".join(map(str, label)) if isinstance(label, tuple) else str(label)
    return unicodedata.normalize("NFC", name)


def native_frame(frame: DataFrame) -> _native.DataFrame:
    """Shares the columns of numbers. Any other becomes the texts that a CSV file would hold."""
    table = _native.DataFrame()
    for label, column in frame.items():
        name, kind = _name_of(label), column.dtype.kind
        if kind == "m":
            table.add_numbers(name, column.dt.total_seconds().to_numpy(np.float64, na_value=np.nan))
        elif kind in "iuf" and isinstance(column.dtype, np.dtype):
            table.add_numbers(name, column.to_numpy())
        elif kind == "f":
            table.add_numbers(name, column.to_numpy(np.float64, na_value=np.nan))
        else:  # Also integers with gaps, since floats could round those.
            holds_chats = name in ("messages", "conversations", "prompt", "completion")
            try:
                codes, distinct = (
                    column.map(cell, "ignore") if holds_chats else column
                ).factorize()
            except TypeError as error:
                raise TypeError(f'column "{name}" holds no numbers or text: {error}.') from None
            table.add_codes(name, codes, _texts(distinct))
    return table


def _texts(values: Any) -> list[str]:
    if values.dtype.kind != "M":
        return list(map(str, values.tolist()))
    times = np.asarray(values, "datetime64[us]")  # In UTC, if they have a zone.
    texts: list[str] = np.datetime_as_string(times, unit="auto").tolist()
    return texts
