"""Converting a reader's cells to pandas frames."""

import os
import warnings
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxnn.files.reader import Reader
from jaxnn.runtime.process.thread_pool import open_thread_pool
from jaxnn.schema.cells import Array, Cells
from jaxnn.schema.column import Column
from jaxnn.schema.errors import TableWarning

_MAX_TIMESTAMP = np.datetime64("9999-12-31T23:59:59.999999")  # float64 seconds may round past it


def build_frames(reader: Reader, concatenate: bool) -> Iterator[pd.DataFrame]:
    """Warn, and yield one frame if `concatenate` and otherwise one for each block."""
    if reader.warnings:
        warnings.warn(
            TableWarning(*reader.warnings), skip_file_prefixes=(os.path.dirname(__file__),)
        )
    source, columns, rows = reader.source, list(reader.columns.values()), pd.RangeIndex(0)
    # An empty column without a name is omitted, unless positions identify the columns after it.
    filled = {i for i, profile in enumerate(reader.profiles) if profile.counts or profile.has_text}
    indices = [i for i in range(len(columns)) if i in filled or source.names[i] != ""]
    if source.metadata.get("header") is False and not reader.options.like:
        indices = indices[: 1 + max(filled, default=0)]
    attrs, stream = _build_attrs(reader, indices), reader.read_blocks(reader.get_numeric_indices())
    for blocks in [list(stream)] if concatenate else zip(stream):
        rows = pd.RangeIndex(rows.stop, rows.stop + sum(len(block[0]) for block in blocks))
        with open_thread_pool(reader.thread_count) as map_function:
            arrays = map_function(partial(_build_array, reader, columns, blocks), indices)
        frame = pd.DataFrame(dict(zip(attrs["columns"], arrays, strict=True)), rows, copy=False)
        frame.attrs = deepcopy(attrs)
        yield frame


def _build_attrs(reader: Reader, indices: list[int]) -> dict[str, Any]:
    """Describe the columns at `indices` in the JSON that `decode_column_attrs` reads."""
    names, columns = list(reader.columns), list(reader.columns.values())
    inferred = [c.to_json() for c, p in zip(columns, reader.profiles, strict=True) if p.counts]
    shared = {
        key: next((fields[key] for fields in inferred if key in fields), None)
        for key in ("decimal", "day_first")
    }
    details = {
        str(names[i]): replace(columns[i], kind=None, missing_values=()).to_json().items()
        - shared.items()
        for i in indices
    }
    return {
        **reader.source.metadata,
        **shared,
        "missing": reader.options.missing_values,
        "columns": [names[index] for index in indices],
        "kinds": [columns[index].kind for index in indices],
        "details": {name: dict(fields) for name, fields in details.items() if fields},
        "notes": reader.notes,
    }


def _build_array(
    reader: Reader, columns: list[Column], blocks: Sequence[list[Cells]], index: int
) -> Array:
    """Convert one column to a dtype that suits the whole file, whichever blocks these are."""
    column, profile = columns[index], reader.profiles[index]
    if column.is_text:
        strings = [block[index].to_text(raw=column.kind == "raw") for block in blocks]
        return pd.array(pa.chunked_array(strings), "str")
    parts = [block[index].to_numbers(column) for block in blocks]
    is_complete = profile.count_cells() == reader.row_count and not column.missing_numbers
    has_fractions = any(
        (column.decimal or ".") in f.marks
        or f.trait == "long"
        or f.kind == "time"
        or (f.symbol == "%" and column.has_percent_scale is False)
        for f in profile.counts
    )
    if column.kind == "number" and is_complete and not has_fractions:
        return np.concatenate(parts, dtype=np.int64, casting="unsafe")
    numbers = np.concatenate(parts)
    if column.kind == "date":
        return np.minimum((numbers * 1e6).round().astype("M8[us]"), _MAX_TIMESTAMP)
    if column.kind == "boolean" and np.isin(numbers[~np.isnan(numbers)], (0, 1)).all():
        return numbers.astype(bool) if is_complete else pd.array(numbers, "boolean")
    return numbers
