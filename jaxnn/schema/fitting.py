"""Fitting a schema to the training rows, and describing the result."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxnn.schema import parsing
from jaxnn.schema.cells import MAX_EXAMPLE_COUNT, Cells
from jaxnn.schema.column import Column
from jaxnn.schema.names import format_column_label, format_list
from jaxnn.schema.schema import ParsedRows, Schema, validate_finite
from jaxnn.schema.statistics import compute_statistics
from jaxnn.schema.table import Table
from jaxnn.schema.type_inference import Inference, infer_frame_columns

MAX_FEW_LEVELS = 32  # a column with more levels may be free text, and is not boolean
IDENTIFIER_RARE_FRACTION = 0.8  # a column with more rows in rare levels contributes almost nothing
FREE_TEXT_RARE_FRACTION = 0.3  # a column with more rows in rare levels may be free text
MIN_PHRASE_LENGTH, MIN_SENTENCE_LENGTH = 1.5, 5  # mean word counts of a cell
TEXT_SAMPLE_SIZE = 500
_WORD = re.compile(rf"[{parsing.UNSPACED_SCRIPT_RANGES}]|[^\s{parsing.UNSPACED_SCRIPT_RANGES}]+")
# The NumPy dtype kinds that `read_table` returns for each kind of column.
_DTYPE_KINDS = {"number": "iuf", "time": "iuf", "date": "M", "text": "OU", "raw": "OU"}


def fit_schema(table: Table) -> tuple[Schema, ParsedRows]:
    """Return the schema of `table`, and its parsed rows with any warnings for the user.

    The rows' `texts` has every column that resembles free text. Pass the useful ones to
    `enable_text_features`.
    """
    if table.names is None and (matrix := table.get_numeric_matrix()) is not None:
        columns, rows = [Column("number")] * table.column_count, ParsedRows(matrix)
    else:
        columns, rows = _fit_columns(table)
    statistics, texts = compute_statistics(validate_finite(rows.values, table.names), columns), {}
    for index, column in enumerate(columns):
        has_rare_levels = statistics.rare_fraction[index] > FREE_TEXT_RARE_FRACTION
        if has_rare_levels or len(column.levels) > MAX_FEW_LEVELS:
            strings = Cells(table.get_column(index)).to_strings()
            min_length = MIN_PHRASE_LENGTH if has_rare_levels else MIN_SENTENCE_LENGTH
            if _compute_mean_word_count(strings) >= min_length:
                texts[index] = strings
    return Schema(table.names, columns, statistics), replace(rows, texts=texts)


def enable_text_features(schema: Schema, indices: Collection[int]) -> Schema:
    """Return a schema in which the words of the columns at `indices` are features."""
    columns = [
        replace(column, has_text_features=True) if index in indices else column
        for index, column in enumerate(schema.columns)
    ]
    is_used = schema.statistics.is_used | [column.has_text_features for column in columns]
    return Schema(schema.names, columns, schema.statistics._replace(is_used=is_used))


def _compute_mean_word_count(strings: np.ndarray) -> float:
    sample = strings[:: len(strings) // TEXT_SAMPLE_SIZE + 1]
    return fmean([len(_WORD.findall(text)) for text in sample if text] or [0])


def _fit_columns(table: Table) -> tuple[list[Column], ParsedRows]:
    cells = {index: _get_cells(table, index) for index in range(table.column_count)}
    columns, notes, values = [], list[str](), np.empty((len(table), len(cells)), order="F")
    for index, inference in infer_frame_columns(cells, table.names).items():
        label = format_column_label(table.names, index)
        column, warnings = _resolve_invalid_cells(inference, cells[index].column, label)
        column = _fit_levels(column, cells[index]) if column.is_text else column
        values[:, index] = cells[index].to_values(column)
        columns.append(_fit_scale(column, values[:, index]))
        notes += warnings
    return columns, ParsedRows(values, notes)


def _get_cells(table: Table, index: int) -> Cells:
    """Return a column's cells, with the kind that its dtype or `read_table` has fixed."""
    array, known = table.get_column(index), table.file_columns.get(index, Column())
    arrow_type = getattr(array, "type", None) or getattr(array.dtype, "pyarrow_dtype", None)
    if isinstance(array, pd.Categorical) or isinstance(arrow_type, pa.DictionaryType):
        return Cells(array, replace(known, kind="text", is_declared=True))
    # `read_table` leaves boolean words and the strings in Parquet as text, for `fit` to infer.
    is_final = known.kind in _DTYPE_KINDS and (known.is_declared or not known.is_text)
    is_unchanged = is_final and array.dtype.kind in _DTYPE_KINDS[str(known.kind)]
    return Cells(array, known if is_unchanged else replace(known, kind=None, is_declared=False))


def _resolve_invalid_cells(
    inference: Inference, known: Column, label: str
) -> tuple[Column, Sequence[str]]:
    """Return the column and its warnings. A frame has no options that an error could refer to."""
    column, warnings, _, invalid_cells, ambiguous_cells = inference
    texts = [parsing.strip_cell(example.cell) or "" for example in invalid_cells]
    if ambiguous_cells:
        reason = f"the order of day, month and year is ambiguous in {ambiguous_cells[0]}"
    elif len(texts) >= MAX_EXAMPLE_COUNT:
        reason = f"among its {column.kind}s are {format_list(texts, 3)}"
    elif column.kind == "date" and (dates := [text for text in texts if re.search(r"\d", text)]):
        raise ValueError(f"The {label} holds dates; got {dates[0]!r}. Correct it, or make it None.")
    elif texts:
        return replace(column, missing_values=(*column.missing_values, *texts)), [
            f"{label} holds {column.kind}s, so {format_list(texts)} is read as missing",
            *warnings,
        ]
    else:  # a known column's warnings came from `read_table` already
        return (known, ()) if known.kind else (column, warnings)
    return replace(known, kind="text"), [f"{label} is read as text: {reason}"]


def _fit_levels(column: Column, cells: Cells) -> Column:
    """Return `column` with the levels that occur at least twice in `cells`, or as a boolean.

    Dropping singletons keeps identifiers out of the model file.
    """

    def get_level_name(cell: object) -> str:
        return "" if column.is_missing(cell) else parsing.strip_cell(cell) or ""

    names = cells.map_values(get_level_name, object)
    counts = pd.Series(names, dtype=object).value_counts(sort=False)
    if not column.is_declared and len(counts) <= MAX_FEW_LEVELS and _are_booleans(counts.index):
        return replace(column, kind="boolean", levels=tuple(filter(None, counts.index)))
    levels = counts[counts > 1].sort_values(ascending=False, kind="stable").index
    return replace(column, levels=tuple(level or None for level in levels), has_exact_decimals=True)


def _are_booleans(levels: Iterable[str]) -> bool:
    """Return whether `levels` are true and false in one language. T, Y and N together are not."""
    words = {parsing.fold_cell(s) or "" for s in levels if parsing.parse_cell(s).kind != "missing"}
    groups_by_language = (
        (words & {"1", *true_literals.split()}, words & {"0", *false_literals.split()})
        for true_literals, false_literals in parsing.BOOLEAN_LITERALS
    )
    return any(
        trues and falses and trues | falses == words for trues, falses in groups_by_language
    ) and not ({"t", "y"} <= words or {"f", "n"} <= words)


def _fit_scale(column: Column, values: np.ndarray) -> Column:
    """Record what the values imply for later cells: "yes", "12%" and dates with a time zone."""
    if column.kind not in ("number", "date") or not len(values := values[~np.isnan(values)]):
        return column
    if column.kind == "date":  # time zones matter only if there are times of day
        has_times = (values % parsing.SECONDS_PER_DAY).any()
        return replace(column, has_time_zone=bool(column.has_time_zone) if has_times else None)
    if column.has_percent_scale is None:
        is_mostly_above_one = 2 * np.count_nonzero(abs(values) > 1) > np.count_nonzero(values)
        column = replace(column, has_percent_scale=bool(is_mostly_above_one))
    is_binary = values.min() == 0 and values.max() == 1 and not (values % 1).any()
    is_boolean = is_binary and not (column.is_declared or column.symbol)
    return replace(column, kind="boolean") if is_boolean else column


def get_unused_reason(schema: Schema, index: int) -> str:
    """Return why a column contributes little or nothing, or "" if it is fully used."""
    statistics, column = schema.statistics, schema.columns[index]
    is_identifier = not column.levels or statistics.rare_fraction[index] > IDENTIFIER_RARE_FRACTION
    if column.is_text and is_identifier and not column.has_text_features:
        evidence = "most of its values are rare" if column.levels else "no value occurs twice"
        return f"{evidence}, as in an identifier or in free text with no predictive words"
    reason = "it is empty" if statistics.missing_fraction[index] == 1 else "it is constant"
    return "" if statistics.is_used[index] else reason


def get_unused_column_notes(schema: Schema) -> list[str]:
    """Return a note for each reason. Unnamed constants, such as blank pixels, are not reported."""
    statistics, groups = schema.statistics, defaultdict[tuple[bool, str], list[object]](list)
    is_unused = ~statistics.is_used if schema.names else statistics.missing_fraction == 1
    is_identifier = statistics.rare_fraction > IDENTIFIER_RARE_FRACTION
    for index in np.flatnonzero(is_unused | is_identifier).tolist():
        if reason := get_unused_reason(schema, index):
            groups[statistics.is_used[index], reason].append(
                schema.names[index] if schema.names else index
            )
    return [
        f"{'column' if len(names) == 1 else 'each of the columns'} {format_list(names, 20)} is "
        f"{'hardly' if is_used else 'not'} used: {reason}"
        for (is_used, reason), names in groups.items()
    ]


def describe_columns(schema: Schema) -> pd.DataFrame:
    """Return a frame with each column's kind, use, training values and missing values."""
    records = [
        {
            "kind": "words" if column.has_text_features else column.kind,
            "used": bool(schema.statistics.is_used[index]),
            "values": format_list(column.levels, 3)
            if column.is_text or column.levels or np.isnan(schema.statistics.minimum[index])
            else schema.format_range(index),
            "missing": ", ".join(column.missing_values),
            "reason": get_unused_reason(schema, index),
        }
        for index, column in enumerate(schema.columns)
    ]
    return pd.DataFrame(records, pd.Index(schema.names or range(len(records)), name="column"))
