"""The columns of a fitted model, and the parsing of new rows according to them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from jaxnn.schema.cells import MAX_SMALL_ROW_COUNT, Cells
from jaxnn.schema.column import UNSEEN_CODE, Column
from jaxnn.schema.errors import InfiniteValueError
from jaxnn.schema.names import format_column_label
from jaxnn.schema.statistics import ColumnStatistics
from jaxnn.schema.table import Matrix, Table
from jaxnn.schema.type_inference import describe_format_changes, infer_frame_columns


@dataclass(frozen=True)
class ParsedRows:
    """Rows as numbers: dates and times are seconds, and levels are codes."""

    values: Matrix
    notes: Sequence[str] = ()  # warnings for the user
    texts: Mapping[int, np.ndarray] = field(default_factory=dict)  # free text, by column index

    def __len__(self) -> int:
        return self.values.shape[0]

    def __getitem__(self, selection: slice | np.ndarray) -> ParsedRows:
        texts = {index: strings[selection] for index, strings in self.texts.items()}
        return replace(self, values=self.values[selection], texts=texts)


def concatenate_rows(blocks: Sequence[ParsedRows]) -> ParsedRows:
    """Concatenate blocks of rows. The result is sparse if any block is."""
    matrices = [block.values for block in blocks]
    values = (
        sparse.vstack(list(map(sparse.csr_array, matrices)), "csr")
        if any(map(sparse.issparse, matrices))
        else np.concatenate(matrices)
    )
    texts = {i: np.concatenate([block.texts[i] for block in blocks]) for i in blocks[0].texts}
    return ParsedRows(values, texts=texts)


@dataclass(frozen=True, eq=False)
class Schema:
    names: list[str] | None
    columns: list[Column]
    statistics: ColumnStatistics

    @cached_property
    def text_feature_indices(self) -> list[int]:
        return [index for index, column in enumerate(self.columns) if column.has_text_features]

    @cached_property
    def _used_indices(self) -> list[int]:
        return np.flatnonzero(self.statistics.is_used).tolist()

    @cached_property
    def _accepts_floats(self) -> bool:
        return all(column.accepts_floats for column in self.columns)

    def format_range(self, index: int) -> str:
        """Format the range of a column in training, with its unit."""
        column = self.columns[index]
        bounds = self.statistics.minimum[index], self.statistics.maximum[index]
        if column.kind == "date":
            dates = (str(np.datetime64(int(bound), "s")) for bound in bounds)
            return " to ".join(date.removesuffix("T00:00:00") for date in dates)
        is_percent = column.symbol == "%" and column.has_percent_scale
        unit = " s" if column.kind == "time" else "%" if is_percent else ""
        return " to ".join(f"{bound:.6g}{unit}" for bound in bounds)

    def parse_table(self, table: Table) -> ParsedRows:
        """Parse a table that has this schema's columns, in order."""
        rows = self._parse_unchanged(table) or self._parse_with_inference(table)
        # `read_table` removes symbols and time zones from the cells, and records them in attrs.
        for index, original in table.file_columns.items():
            column, label = self.columns[index], format_column_label(self.names, index)
            if (original.symbol or original.has_time_zone) and not column.is_text:
                notes = describe_format_changes(
                    label,
                    column,
                    symbols=[original.symbol or ""],
                    zones={True} if original.has_time_zone else set(),
                )
                rows = replace(rows, notes=[*rows.notes, *notes])
            if original.symbol == "%" and column.has_percent_scale not in (
                None,
                original.has_percent_scale,
            ):
                rows = replace(rows, values=np.array(rows.values, float))
                rows.values[:, index] *= 100 if column.has_percent_scale else 0.01
        return rows

    def _parse_unchanged(self, table: Table) -> ParsedRows | None:
        """Parse a numeric matrix, or a few rows in the training formats, without profiling them."""
        if self._accepts_floats and (matrix := table.get_numeric_matrix()) is not None:
            return ParsedRows(validate_finite(matrix, self.names))
        is_object_array = isinstance(table.cells, np.ndarray) and table.cells.dtype == object
        if not is_object_array or len(table) > MAX_SMALL_ROW_COUNT:
            return None
        cells = table.cells.T.tolist()
        numbers = [list(map(self.columns[i].convert_cell, cells[i])) for i in self._used_indices]
        if any(None in column for column in numbers):
            return None
        texts = {index: Cells(table.get_column(index)) for index in self.text_feature_indices}
        return self._build_rows(len(table), numbers, texts)

    def _parse_with_inference(self, table: Table) -> ParsedRows:
        """Parse any table. Its cells may show another decimal mark or date order than training."""
        # The dates that `read_table` converted to UTC have not lost their time zone.
        columns = dict(enumerate(self.columns)) | {
            index: replace(self.columns[index], has_time_zone=None)
            for index, original in table.file_columns.items()
            if original.has_time_zone
        }
        cells = {i: Cells(table.get_column(i), columns[i]) for i in self._used_indices}
        notes: list[str] = []
        for index, inference in infer_frame_columns(cells, self.names).items():
            label = format_column_label(self.names, index)
            if inference.invalid_cells:
                example = inference.invalid_cells[0]
                raise ValueError(
                    f"In training, {label} held {inference.column.kind}s; got {example.cell!r} in "
                    f"row {example.line}. Correct it, or make it None if it is missing."
                )
            if inference.ambiguous_cells:
                example = inference.ambiguous_cells[0]
                raise ValueError(
                    f"The order of day, month and year is ambiguous in {label}; got {example}. "
                    "Convert the column with pandas.to_datetime(format=...)."
                )
            columns[index] = inference.column
            notes += inference.warnings
        return replace(self.parse_cells(cells, columns, len(table)), notes=notes)

    def parse_cells(
        self, cells: Mapping[int, Cells], columns: Mapping[int, Column], row_count: int = 0
    ) -> ParsedRows:
        """Convert `cells` in the formats of `columns`. The keys of both are column indices."""
        numbers = (cells[index].to_values(columns[index]) for index in self._used_indices)
        return self._build_rows(row_count or len(next(iter(cells.values()))), numbers, cells)

    def _build_rows(
        self, row_count: int, used_values: Iterable[object], cells: Mapping[int, Cells]
    ) -> ParsedRows:
        """Join the values of the used columns with the free text in `cells`."""
        values = np.full(
            (row_count, len(self.columns)),
            fill_value=[UNSEEN_CODE if column.is_text else np.nan for column in self.columns],
            dtype=float,
            order="F",
        )
        for index, column_values in zip(self._used_indices, used_values, strict=True):
            values[:, index] = column_values
        texts = {index: cells[index].to_strings() for index in self.text_feature_indices}
        return ParsedRows(validate_finite(values, self.names), texts=texts)


def validate_finite(values: Matrix, names: Sequence[str] | None) -> Matrix:
    """Return `values`, or raise `InfiniteValueError` for the first infinite cell."""
    if not np.isinf(values if isinstance(values, np.ndarray) else values.data).any():
        return values
    row_index, column_index = (int(axis[0]) for axis in (abs(values) == np.inf).nonzero())
    error = InfiniteValueError(
        f"X must be finite or missing; got infinity in {format_column_label(names, column_index)}, "
        f"row {row_index}. Replace it with NaN or a number."
    )
    error.row_index, error.column_index = row_index, column_index
    raise error
