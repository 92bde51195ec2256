"""Vectorized parsing of uniform columns, about a hundred times as fast as `parse_cell`.

These functions make no decisions. Type inference runs `parse_cell` on a few sample cells that cover
every format in the column, and the numbers are used only if they agree with those cells.
"""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxnn.schema import parsing
from jaxnn.schema.parsing import parse_cell

PROBE_SIZE = 32  # an operation that is slow to fail is first tried on this many cells
_TICKS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}

# The numbers, and the indices of any cells whose spelling may differ from that of the first value.
# The first index is that of the cell that excludes the most interpretations.
type ParsedArray = tuple[np.ndarray, list[int]]


def parse_array(array: object, missing_values: Sequence[str]) -> ParsedArray | None:
    """Parse typed values, or strings that all have one format. Return None for anything else."""
    match array:
        case pa.StringArray():
            return _parse_strings(array, missing_values)
        case pa.Date32Array() | pa.Date64Array():
            return parse_array(array.cast(pa.timestamp("s")), ())
        case pa.TimestampArray() | pa.DurationArray() | pa.Time32Array() | pa.Time64Array():
            ticks = _to_floats(array.view(f"int{array.type.bit_width}"))
            return ticks / _TICKS_PER_SECOND[array.type.unit], []
        case (
            pa.IntegerArray() | pa.FloatingPointArray() | pa.BooleanArray() | pa.Decimal32Array()
            | pa.Decimal64Array() | pa.Decimal128Array() | pa.Decimal256Array()
        ):  # fmt: skip
            return _to_floats(array), []
    return None


def _parse_strings(cells: pa.Array, missing_values: Sequence[str]) -> ParsedArray | None:
    """Parse numbers that share one format, or ISO 8601 dates."""
    if parse_cell(cells[0].as_py()).kind == "text" and not missing_values:
        return None
    if not missing_values and (parsed := _parse_plain_numbers(cells)):
        return parsed
    cells = clean_strings(cells, (*parsing.NON_TEXT_MISSING_LITERALS, *missing_values))
    first_cell = parse_cell(pc.first(cells).as_py())
    if first_cell.kind == "number":
        return _parse_plain_numbers(cells) or _parse_formatted_numbers(cells, first_cell.symbol)
    timestamp_type = pa.timestamp("us", "UTC" if first_cell.trait == "zoned" else None)
    timestamps = _try_cast(cells, timestamp_type) if first_cell.kind == "date" else None
    return parse_array(timestamps, ()) if timestamps else None


def infer_plain_number_type(cells: pa.ChunkedArray) -> pa.DataType | None:
    """Return the Arrow type of strings that are plain, unambiguous numbers, or else None."""
    strings = clean_strings(cells.combine_chunks(), parsing.NON_TEXT_MISSING_LITERALS)
    match _parse_plain_numbers(strings):
        case _, []:
            return pa.int64()
        case _, [index, *_] if not parse_cell(strings[index].as_py()).is_ambiguous:
            return pa.float64()
    return None


def _parse_plain_numbers(cells: pa.Array) -> ParsedArray | None:
    """Parse finite numbers in the syntax of `float`."""
    floats = _try_cast(cells, pa.float64())
    is_finite = floats and pc.all(pc.is_finite(floats)).as_py()
    return (_to_floats(floats), _find_spellings(cells, ",", "")) if is_finite else None


def _parse_formatted_numbers(cells: pa.Array, symbol: str) -> ParsedArray | None:
    """Parse numbers with a decimal comma, digit groups, `symbol` or parentheses for a minus."""
    for mark, other_mark in (".", ","), (",", "."):
        if not _find_mismatch(cells, mark, symbol):
            plain_cells, data = cells, cells.buffers()[2].to_pybytes()
            removals = dict.fromkeys([symbol, ")", *parsing.GROUP_SEPARATORS[mark]], "")
            for old, new in (removals | {"(": "-", mark: "."}).items():
                if old not in ("", new) and old.encode() in data:
                    plain_cells = pc.replace_substring(plain_cells, old, new)
            return _to_floats(plain_cells), _find_spellings(cells, other_mark, symbol)
    return None


def _find_spellings(cells: pa.Array, other_mark: str, symbol: str) -> list[int]:
    """Find a number that rules out `other_mark`, one with each separator, and one such as 007.

    Searching the array's bytes is many times as fast as a regular expression.
    """
    _, offset_buffer, data_buffer = cells.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(cells) + 1, 4 * cells.offset)
    data = data_buffer[offsets[0] : offsets[-1]].to_pybytes()
    starts = np.subtract(offsets, offsets[0], dtype=np.intp)
    positions = [position for position in map(data.find, b".,eE") if position >= 0]
    indices = (starts.searchsorted(positions, "right") - 1).tolist()
    if indices and parse_cell(cells[indices[0]].as_py()).is_ambiguous:
        indices = _find_mismatch(cells, other_mark, symbol) + indices
    is_padded = pc.and_(pc.greater_equal(cells, "00"), pc.less(cells, "0:"))  # ":" follows "9"
    return indices + pc.indices_nonzero(is_padded)[:1].to_pylist()


def _find_mismatch(cells: pa.Array, mark: str, symbol: str) -> list[int]:
    """Find the first cell that is not a number with this decimal mark and symbol."""
    space = " " if symbol.isalpha() else " ?"  # a currency code needs one
    digits, symbol = parsing.DIGIT_PATTERNS[mark].replace("e", "[eE]"), re.escape(symbol)
    amount = f"(?:{symbol}{space}{digits}|{digits}(?:{space}|\xa0){symbol})"
    pattern = rf"^(?:[+-]?{amount}|{symbol}{space}-{digits}|\({amount}\))$"
    masks = (pc.match_substring_regex(subset, pattern) for subset in (cells[:PROBE_SIZE], cells))
    return next(([pc.index(mask, False).as_py()] for mask in masks if mask.false_count), [])


def find_first(mask: np.ndarray) -> list[int]:
    """Return the index of the first true element in a list, which is empty if there is none."""
    return [int(mask.argmax())] if mask.any() else []


def find_non_text_cells(cells: pa.Array, missing_values: Sequence[str]) -> np.ndarray:
    """Return a mask that includes every cell that may parse as anything but plain text."""
    mask = pc.match_substring_regex(
        clean_strings(cells, missing_values), f"(?i)^(?:{parsing.NON_TEXT_PATTERN})$"
    )
    return mask.fill_null(True).to_numpy(zero_copy_only=False, writable=True)


def clean_strings(cells: pa.Array, missing_values: Sequence[str], trim: bool = True) -> pa.Array:
    """Remove surrounding whitespace if `trim`, and replace `missing_values` with null."""
    cells = pc.utf8_trim(cells, parsing.WHITESPACE) if trim else cells
    mask = pc.is_in(cells, pa.array(missing_values, cells.type))
    return pc.if_else(mask, None, cells) if mask.true_count else cells


def _try_cast(cells: pa.Array, arrow_type: pa.DataType) -> pa.Array | None:
    with suppress(pa.ArrowInvalid):
        cells[:PROBE_SIZE].cast(arrow_type)
        return cells.cast(arrow_type)
    return None


def _to_floats(array: pa.Array) -> np.ndarray:
    return array.cast("float64", safe=False).to_numpy(zero_copy_only=False)
