"""A block of one column's cells, parsed by Arrow if possible and otherwise once per value."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from math import isclose

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxnn.schema import arrow_parsing, parsing
from jaxnn.schema.arrow_parsing import PROBE_SIZE, find_first, parse_array
from jaxnn.schema.column import Column
from jaxnn.schema.parsing import ParsedCell, parse_cell

MAX_SMALL_ROW_COUNT = 64  # up to this size, Python is faster than calls into Arrow or pandas
MAX_EXAMPLE_COUNT = 4  # distinct cells kept for each format; fewer invalid cells count as errors

type Array = pa.Array | pa.ChunkedArray | np.ndarray | pd.api.extensions.ExtensionArray
_UNIFORM_PYTHON_TYPES: list[set[type]] = [{str}, {float}, {int}, {int, float}, {bool}]
# A parsed cell, its row index, and the number of cells of the same format that it represents.
type CellSample = tuple[ParsedCell, int, int]


class Cells:
    """The cells in `array`, which `column` parses. They may be strings, typed values or both."""

    def __init__(self, array: Array, column: Column = Column()) -> None:  # noqa: B008
        self.array, self.column = _convert_to_arrow(array), column

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, row_index: int) -> object:
        return self.to_objects(slice(row_index, row_index + 1))[0]

    @cached_property
    def _vectorized(self) -> tuple[np.ndarray, list[CellSample]] | None:
        """The numbers and a sample of each format, if Arrow parses them as `self.column` does."""
        is_small_text = isinstance(self.array, pa.StringArray) and len(self) <= MAX_SMALL_ROW_COUNT
        if is_small_text or not (result := parse_array(self.array, self.column.missing_values)):
            return None
        numbers, indices = result
        is_present, is_long = ~np.isnan(numbers), abs(numbers) >= parsing.MAX_EXACT_INTEGER
        first_index, *other_indices = (indices or [int(is_present.argmax())]) + find_first(is_long)
        first = parse_cell(self[first_index])
        probe_indices = [first_index]
        if self.column.date_format:  # it may fit only some cells, as %Y%m%d beside a placeholder 0
            distinct_indices = pd.Series(numbers).drop_duplicates().index
            probe_indices += distinct_indices[:PROBE_SIZE].tolist()
        custom_kinds = {self.column.parse_cell(self[index]).kind for index in probe_indices}
        has_custom_dates = first.kind == "date" and self.column.date_format
        if has_custom_dates or not custom_kinds <= {first.kind, "missing"}:
            return None
        samples = [
            (first, first_index, int(np.count_nonzero(is_present))),
            *((parse_cell(self[index]), index, 0) for index in other_indices),
        ]
        return numbers, samples if is_present.any() else []

    @cached_property
    def factorized(self) -> tuple[np.ndarray, pa.StringArray | np.ndarray]:
        """An index for each row, and the cells that it refers to, which may have duplicates."""
        if isinstance(self.array, pa.StringArray):
            encoded = pc.dictionary_encode(self.array, null_encoding="encode")
            return encoded.indices.to_numpy(), encoded.dictionary
        cells = self.to_objects() if isinstance(self.array, pa.Array) else self.array
        if len(self) > MAX_SMALL_ROW_COUNT:
            with suppress(TypeError, NotImplementedError):  # lists are not hashable
                indices, values = pd.factorize(cells)
                values_and_none = np.append(values.astype(object), np.array([None]))
                return np.where(indices < 0, len(values), indices), values_and_none
        return np.arange(len(self)), np.fromiter(cells, object)

    def map_values(self, function: Callable[[object], object], dtype: type) -> np.ndarray:
        """Return `function(cell)` for each row, calling it once for each distinct cell."""
        indices, values = self.factorized
        return np.array(list(map(function, values.tolist())), dtype)[indices]

    @cached_property
    def _parsed_cells(self) -> tuple[np.ndarray, list[ParsedCell]]:
        """`factorized`, parsed. In a large string array, most plain text shares one entry."""
        indices, values = self.factorized
        column = self.column
        is_large_text = isinstance(values, pa.Array) and len(values) > MAX_SMALL_ROW_COUNT
        has_custom_parser = column.date_format or column.is_declared
        if not is_large_text or has_custom_parser:
            return indices, list(map(column.parse_cell, values.tolist()))
        needs_parsing = arrow_parsing.find_non_text_cells(values, column.missing_values)
        needs_parsing[np.flatnonzero(~needs_parsing)[:MAX_EXAMPLE_COUNT]] = True  # as examples
        parsed = map(column.parse_cell, values.filter(needs_parsing).tolist())  # type: ignore[union-attr]
        entries = needs_parsing.cumsum() * needs_parsing
        return entries[indices], [parsing.TEXT_CELL, *parsed]

    def get_samples(self) -> list[CellSample]:
        """Return cells that cover every format in the block, except those that are missing."""
        if self._vectorized:
            return self._vectorized[1]
        indices, parsed_cells = self._parsed_cells
        counts = np.bincount(indices, minlength=len(parsed_cells))
        first_rows = np.full(len(parsed_cells), len(self))
        np.minimum.at(first_rows, indices, np.arange(len(self)))
        samples = zip(parsed_cells, first_rows.tolist(), counts.tolist(), strict=True)
        return [(cell, row, n) for cell, row, n in samples if n and cell.kind != "missing"]

    def to_objects(self, rows: slice = slice(None)) -> np.ndarray:
        """Return the cells as Python objects, without rounding."""
        array: pa.Array = self.array[rows]
        try:
            return np.fromiter(array.to_pylist() if isinstance(array, pa.Array) else array, object)
        except ValueError, OverflowError:  # outside the range of Python's datetime or timedelta
            return np.fromiter(array.to_numpy(zero_copy_only=False), object)

    def to_numbers(self, column: Column) -> np.ndarray:
        """Return the values in `column` as float64, with NaN for missing and invalid cells."""
        numbers, samples = self._vectorized or (np.empty(0), [])
        if column.has_percent_scale is False and any(cell.symbol == "%" for cell, _, _ in samples):
            numbers = numbers / 100
        # Arrow's numbers apply if `column` gives the same values to the sample cells.
        if not self._vectorized or not all(
            isclose(column.get_number(cell), numbers[row_index]) for cell, row_index, _ in samples
        ):
            indices, parsed_cells = self._parsed_cells
            numbers = np.array(list(map(column.get_number, parsed_cells)), float)[indices]
        missing = column.missing_numbers
        return np.where(np.isin(numbers, missing), np.nan, numbers) if missing else numbers

    def to_values(self, column: Column) -> np.ndarray:
        """Return level codes if `column` is text, and otherwise `to_numbers(column)`."""
        if not column.is_text:
            return self.to_numbers(column)
        return self.map_values(column.get_level_code, int)

    def to_text(self, raw: bool = False, trim: bool = True) -> pa.Array:
        """Return strings, with null for missing cells. If `raw`, only "" is missing."""
        if isinstance(self.array, pa.StringArray | pa.IntegerArray):
            strings = self.array.cast("string")
        else:
            indices, values = self.factorized
            texts = list(map(parsing.format_cell, values.tolist()))
            strings = pa.array(texts, pa.string()).take(indices)
        missing_values = ("",) if raw else (*parsing.MISSING_LITERALS, *self.column.missing_values)
        text = arrow_parsing.clean_strings(strings, missing_values, trim)
        is_normalized = raw or pc.all(pc.string_is_ascii(text)).as_py()
        return text if is_normalized else pc.utf8_normalize(text, "NFC")

    def to_strings(self) -> np.ndarray:
        """Return `to_text()` as Python strings, with "" for missing cells."""
        return self.to_text().fill_null("").to_numpy(zero_copy_only=False)


def _convert_to_arrow(array: Array) -> Array:
    """Return one Arrow chunk, with one type for each of strings, instants and times.

    Cells of mixed types, and a few Python objects, are returned unchanged.
    """
    match array:
        case pa.ChunkedArray():
            return _convert_to_arrow(
                array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
            )
        case pa.DictionaryArray():
            return _convert_to_arrow(array.dictionary).take(array.indices)
        case pa.LargeStringArray() | pa.StringViewArray():
            return array.cast(pa.string())
        case pa.TimestampArray() if array.type.tz:  # local times can overflow at the range's ends
            return array.view(pa.timestamp(array.type.unit, "UTC"))
        case pa.Time64Array() if array.type.unit == "ns":  # datetime.time has no nanoseconds
            return array.view(pa.duration("ns"))
        case pa.ExtensionArray() if array.type.extension_name == "pandas.period":
            return pa.array(pd.PeriodIndex(array.to_pandas()).to_timestamp())
        case pa.Array() | pd.Categorical() | pd.arrays.IntervalArray() | pd.arrays.SparseArray():
            return array
        case np.ndarray() if array.dtype == object and (
            len(array) <= MAX_SMALL_ROW_COUNT
            or set(map(type, array[pd.notna(array)])) not in _UNIFORM_PYTHON_TYPES
        ):
            return array
    with suppress(pa.ArrowException, OverflowError, UnicodeError):
        return _convert_to_arrow(pa.array(array, from_pandas=True))
    return array
