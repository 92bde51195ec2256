"""A graph input for each column, parsed as `predict` parses it as far as ONNX allows."""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxnn.schema import parsing
from jaxnn.schema.column import UNSEEN_CODE, Column
from jaxnn.serialization.onnx.graph import Graph

_INTEGER_PATTERN = "[0-9]{1,18}"  # Longer integers could overflow int64.
_STRING_LIMIT = "Only surrounding ASCII spaces are ignored, and the text must be in Unicode NFC."
# For each kind of input: the value to pass, and what `predict` accepts that the graph does not.
_INPUT_DESCRIPTIONS = {
    "number": ("the number", "Text such as '1,234.5' or '$12' is not parsed."),
    "boolean": ("1 or 0", "Words such as 'yes' are not parsed."),
    "date": ("seconds since 1970 in UTC", "Dates are not parsed."),
    "time": ("seconds, since midnight for a time of day", "Times are not parsed."),
    "words": ("a word such as 'true', 'no' or '1'", _STRING_LIMIT),
    "text": (
        "the level",
        f"{_STRING_LIMIT} A level such as a date or a price must keep its spelling, and so must "
        "levels that differ only in case or in leading zeros.",
    ),
}


def describe_input(column: Column) -> dict[str, object]:
    """Return the description of a column's input that goes in the model's metadata."""
    kind = "text" if column.is_text else "words" if column.levels else str(column.kind)
    value, limit = _INPUT_DESCRIPTIONS[kind]
    if kind == "number" and column.symbol == "%":
        value += f", where 12% is {12 if column.has_percent_scale else 0.12}"
    numeric_missing = ["NaN", *map(parsing.format_cell, column.missing_numbers)]
    missing = ["", *column.missing_values] if kind in ("text", "words") else numeric_missing
    return {"kind": column.kind, "pass": value, "missing": missing, "limit": limit}


def add_column_input(graph: Graph, name: str, column: Column, use_float64: bool) -> str:
    """Add an input, and return its numbers or level codes as float64, of shape (rows, 1)."""
    if column.is_text or column.levels:
        return _add_string_input(graph, name, column)
    dtype = np.float64 if use_float64 or column.kind == "date" else np.float32
    graph.add_input(name, dtype)
    values = name
    for number in column.missing_numbers:
        values = graph("Where", graph("Equal", values, dtype(number)), dtype(np.nan), values)
    return graph.cast(values, float)


def _iterate_spellings(levels: Sequence[str]) -> Iterator[str]:
    """Yield the spellings of `levels` that `predict` may recognize."""
    for level in levels:
        text = parsing.strip_cell(level) or ""
        variants = [level, text, text.lower(), text.upper(), text.title()]
        value = parsing.canonicalize_value(level)
        if isinstance(value, int | float) and parsing.parse_cell(level).kind != "time":
            variants += [str(parsing.format_cell(value)), str(float(value))]
        yield from variants
        # The graph lowercases only ASCII letters.
        yield from (variant.encode().lower().decode() for variant in variants)


def _add_string_input(graph: Graph, name: str, column: Column) -> str:
    """Add an input, and return the value of each string: exact, else stripped, else normalized."""
    words = filter(None, column.levels) if column.is_text else [*parsing.BOOLEAN_VALUES, "1", "0"]
    spellings = _iterate_spellings([*words, *column.missing_values, *parsing.MISSING_LITERALS])
    values = {spelling: column.convert_cell(spelling) for spelling in dict.fromkeys(spellings)}

    graph.add_input(name, object)
    # These operators fail if every string is empty, so one is appended and later sliced off.
    flattened = graph("Reshape", name, np.array([-1]))
    exact = graph("Concat", flattened, np.array(["x"], object), axis=0)
    stripped = graph(
        "Reshape", graph("StringSplit", exact, maxsplit=0, output_count=2), np.array([-1])
    )
    lowercased = graph("StringNormalizer", stripped, case_change_action="LOWER", locale="C")
    # A cast to int64 and back removes leading zeros.
    is_integer = graph("RegexFullMatch", stripped, pattern=_INTEGER_PATTERN)
    integers = graph.cast(graph("Where", is_integer, stripped, np.array("0", object)), np.int64)
    normalized = graph("Where", is_integer, graph.cast(integers, object), lowercased)

    result: str | float = float(UNSEEN_CODE) if column.is_text else np.nan
    for strings in normalized, stripped, exact:
        matches = graph(
            "LabelEncoder",
            strings,
            domain="ai.onnx.ml",
            default_float=np.inf,  # marks a string that matches no key
            keys_strings=list(values),
            values_floats=np.array(list(values.values()), float).tolist(),  # None becomes NaN
        )
        result = graph("Where", graph("IsInf", matches), result, matches)
    result = graph("Slice", result, np.array([0]), np.array([-1]))
    return graph.cast(graph("Unsqueeze", result, np.array([1])), float)
