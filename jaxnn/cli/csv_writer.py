"""CSV output in which no cell becomes a formula when a spreadsheet opens it."""

from collections.abc import Mapping
from itertools import compress

import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

_FORMULA_PATTERN = r"^(\s*[-+=@]|[\t\r])"
_NUMBER_PATTERN = r"^[-+]?(\d[\d.,]*|\.\d+)([eE][-+]?\d+)?$"
_NEEDS_QUOTES_PATTERN = r'[",;\t\r\n]'


def _format_column(values: ArrayLike) -> tuple[pa.Array, bool]:
    """Return the CSV cells of `values`, and whether any was escaped."""
    array = pa.array(values, from_pandas=True)
    text = array.cast("string").fill_null("")
    if pa.types.is_floating(array.type):
        return text, False
    is_number = pc.match_substring_regex(text, _NUMBER_PATTERN)
    is_formula = pc.and_not(pc.match_substring_regex(text, _FORMULA_PATTERN), is_number)
    text = pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)
    quoted_text = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    needs_quotes = pc.match_substring_regex(text, _NEEDS_QUOTES_PATTERN)
    return pc.if_else(needs_quotes, quoted_text, text), pc.any(is_formula).as_py()


def format_csv_rows(columns: Mapping[str, ArrayLike]) -> tuple[bytes, set[str]]:
    """Return UTF-8 lines, and the columns in which a formula was escaped with an apostrophe."""
    cell_columns, is_escaped = zip(*map(_format_column, columns.values()), strict=True)
    lines = pc.binary_join_element_wise(*cell_columns, ",")
    return "\n".join([*lines.to_pylist(), ""]).encode(), set(compress(columns, is_escaped))
