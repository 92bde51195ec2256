"""`jaxnn inspect`: show how a file is read."""

from argparse import Namespace
from typing import Any

import pandas as pd

import jaxnn
from jaxnn.cli import reading
from jaxnn.cli.console import print_notes, print_result
from jaxnn.evaluation.formatting import format_count, format_text_table

_LAYOUT_KEYS = ("format", "encoding", "delimiter", "sheet", "header", "decimal", "day_first")


def _describe_column(column: pd.Series, kind: str) -> dict[str, Any]:
    value_counts = column.value_counts()
    if kind in ("text", "raw", "boolean") or value_counts.empty:
        values = ", ".join(repr(str(value)[:20]) for value in value_counts.index[:3])
    elif kind == "date":
        values = f"{column.min()} to {column.max()}".replace(" 00:00:00", "")
    else:
        values = f"{column.min():.10g} to {column.max():.10g}"
    return {
        "name": column.name,
        "kind": kind,
        "missing": int(column.isna().sum()),
        "distinct": len(value_counts),
        "values": values,
    }


def run_command(args: Namespace) -> None:
    frame = jaxnn.read_table(args.data, **reading.get_reader_options(args))
    notes = reading.get_reader_notes(frame)
    attrs, frame.attrs = frame.attrs, {}  # pandas would copy them for each column.
    layout = {key: attrs[key] for key in _LAYOUT_KEYS if attrs.get(key) is not None}
    columns = [
        _describe_column(frame[name], kind)
        for name, kind in zip(frame, attrs["kinds"], strict=True)
    ]
    missing_count = sum(column["missing"] for column in columns)
    lines = [
        f"{format_count(len(frame), 'row')}, {format_count(len(columns), 'column')}, "
        + format_count(missing_count, "missing cell"),
        ", ".join(f"{key} {value!r}" for key, value in layout.items()),
        "",
        *format_text_table(columns),
    ]
    document = {"rows": len(frame), "missing_cells": missing_count, "columns": columns, **layout}
    print_notes(notes)
    print_result(lines, document | {"notes": notes} if args.json else None)
