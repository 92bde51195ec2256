"""Inferring the columns of a file.

The first pass over the blocks profiles each column and the second yields the cells, so the last
value in a file counts as much as the first.
"""

import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat

import numpy as np

from jaxnn.files import limits
from jaxnn.files.source import Block, ReadOptions, Source
from jaxnn.files.summary_rows import MAX_FOOTER_ROW_COUNT, find_labelled_footer, has_column_sum
from jaxnn.runtime.process.thread_pool import get_thread_count, open_thread_pool
from jaxnn.schema.cells import Array, Cells
from jaxnn.schema.column import Column
from jaxnn.schema.errors import OptionError
from jaxnn.schema.names import select_notes
from jaxnn.schema.parsing import parse_cell
from jaxnn.schema.type_inference import (
    INFERRED_KINDS,
    ColumnProfile,
    Inference,
    infer_shared_format,
)

MAX_THREAD_COUNT = 8
_FORMATS_BY_OPTION = {  # the options that only some formats have
    "delimiter": ["delimited"],
    "header": ["delimited", "excel"],
    "skip": ["delimited", "excel"],
    "encoding": ["delimited", "libsvm"],
    "sheet": ["excel"],
}
_DATE_NAME = re.compile(r"(?i)date|datum|fecha|\b(day|month|when|time(stamp)?)\b|_(at|on|day)$")
_MIN_SERIAL_DATE, _MAX_SERIAL_DATE = 10_959, 54_789  # the years 1930 and 2050 in Excel
_AMBIGUITY_MESSAGES = {
    "date": (
        "the order of day, month and year is ambiguous",
        "Set {day_first}, or set {date_format} to a format such as '%y/%m/%d'.",
    ),
    "number": (
        "the separator may group thousands or mark decimals",
        "Set {decimal} to '.' or ','.",
    ),
}


class Reader:
    """A file that has been validated in full, and its inferred `columns`.

    Args:
        known: For each column, the fields that were fixed before reading.
        keep_in_memory: If False, `read_blocks` reads the file again.
    """

    def __init__(
        self,
        source: Source,
        options: ReadOptions,
        known: Mapping[Hashable, Column],
        keep_in_memory: bool,
    ) -> None:
        self.source, self.options, self.columns = source, options, dict(known)
        self.profiles = [ColumnProfile(c, f"column {name!r}", "line") for name, c in known.items()]
        self.row_count, self.thread_count = 0, min(get_thread_count(None), MAX_THREAD_COUNT)
        self.blocks: list[list[Cells]] | None = [] if keep_in_memory else None
        self.warnings, remarks = source.notes, list[str]()
        with open_thread_pool(self.thread_count) as self._map:
            self._profile_blocks()
        shared = infer_shared_format(self.profiles)
        for index, (name, profile) in enumerate(zip(known, self.profiles, strict=True)):
            inference = self._infer_column(index, shared)
            self.columns[name] = column = _get_valid_column(inference, profile.label)
            self.warnings += [*inference.warnings, *_describe_serial_dates(name, profile, column)]
            remarks += inference.remarks
            if column.is_text and any(f.trait == "typed" for f in profile.counts):
                self.blocks = None  # its numbers were read without their text, so read again
        if options.date_format and not any(c.date_format for c in self.columns.values()):
            self.warnings.append(f"no column has dates in the format {options.date_format!r}")
        self.warnings += _describe_unused_options(options, source.metadata["format"])
        self.notes = self.warnings + remarks

    def read_blocks(self, numeric_indices: Collection[int] = ()) -> Iterable[list[Cells]]:
        """Return the blocks. The columns at `numeric_indices` need not keep their text."""
        return self._read_again(numeric_indices) if self.blocks is None else self.blocks

    def get_numeric_indices(self) -> list[int]:
        """Return the columns in which a plain number needs no interpretation."""
        return [
            index
            for index, column in enumerate(self.columns.values())
            if column.kind in (None, "number")
            and not column.missing_values
            and "," not in (column.decimal, self.options.decimal)
        ]

    def _read_again(self, numeric_indices: Collection[int]) -> Iterator[list[Cells]]:
        remaining_count = self.row_count
        for lines, arrays in self.source.read_blocks(numeric_indices):
            if remaining_count > 0 and lines:
                yield self._slice_cells(arrays, slice(remaining_count))
            remaining_count -= len(lines)

    def _slice_cells(self, arrays: Sequence[Array], rows: slice) -> list[Cells]:
        return [Cells(a[rows], p.known) for a, p in zip(arrays, self.profiles, strict=True)]

    def _profile_blocks(self) -> None:
        """Profile every row, except a footer that starts with a labelled row of totals."""
        can_have_totals = self.source.metadata["format"] in ("delimited", "excel")
        blocks = (
            block for block in self.source.read_blocks(self.get_numeric_indices()) if block[0]
        )
        if (last := next(blocks, None)) is None:
            raise OptionError(
                "there are no rows under the header", "If that line is data, set {header}."
            )
        pending: Iterable[None] = ()  # a block is profiled while the next one is being split
        for block in blocks:
            list(pending)
            if can_have_totals and len(block[0]) <= MAX_FOOTER_ROW_COUNT:  # keep a footer together
                last = (
                    [*last[0], *block[0]],
                    [
                        np.append(Cells(a).to_objects(), Cells(b).to_objects())
                        for a, b in zip(last[1], block[1], strict=True)
                    ],
                )
            else:
                pending, last = self._start_profiling(last, slice(None)), block
        list(pending)
        row_count = self._count_data_rows(last) if can_have_totals else None
        list(self._start_profiling(last, slice(row_count)))

    def _count_data_rows(self, last_block: Block) -> int:
        """Count the rows above any footer. A last row without a label can only cause a warning."""
        (lines, arrays), split = last_block, find_labelled_footer(last_block[1])
        is_labelled = split >= 0
        has_sum = has_column_sum(
            self._slice_cells(arrays, slice(split, None)),
            [str(profile.get_format_evidence("number") or ".,") for profile in self.profiles],
            chain(self.read_blocks(), [self._slice_cells(arrays, slice(split))]),
            is_labelled,
        )
        extent = ", and so are the lines below it" if lines[split] < lines[-1] else ""
        self.warnings += select_notes({
            f"skipped as a row of totals{extent}": has_sum and is_labelled,
            "read as data, though it has the label of a summary row": is_labelled and not has_sum,
            "read as data, though it has the sum of a column": has_sum and not is_labelled,
        }, f"line {lines[split]} is")  # fmt: skip
        return split if has_sum and is_labelled else len(lines)

    def _start_profiling(self, block: Block, rows: slice) -> Iterable[None]:
        """Add `rows` of a block to the profiles. Exhaust the result to wait until that is done."""
        lines, columns = block[0][rows], self._slice_cells(block[1], rows)
        self.row_count += len(lines)
        if self.blocks is not None:
            cell_count = max(self.row_count, self.source.row_count) * len(columns)
            limits.check_limit(cell_count, limits.MAX_CELL_COUNT, "cells")
            self.blocks.append(columns)
        return self._map(ColumnProfile.add, self.profiles, columns, repeat(lines))

    def _infer_column(self, index: int, shared: Column) -> Inference:
        """Infer a column. An ambiguous one follows the `shared` format and the delimiter."""
        profile = self.profiles[index]
        examples = profile.find_examples(lambda f: f.kind == "number" and f.is_ambiguous)
        point = Column(decimal="." if examples and "." in str(examples[0].cell) else None)
        by_delimiter = {",": [point, shared, Column(decimal=".")], ";": [shared]}
        defaults = by_delimiter.get(self.source.metadata.get("delimiter", ""), [shared, point])
        return profile.infer(
            Column(decimal=self.options.decimal, day_first=self.options.day_first),
            [*defaults, profile.known],
            # Parquet has numeric types, so its strings of digits stay text until a model is fitted.
            kinds=("date",) if index in self.source.string_columns else INFERRED_KINDS,
        )


def _get_valid_column(inference: Inference, label: str) -> Column:
    column, _, _, invalid_cells, ambiguous_cells = inference
    if invalid_cells:
        cell = invalid_cells[0]
        raise OptionError(
            f"line {cell.line} has {cell} in {label}, which holds {column.kind}s",
            f"Correct it, {'set {date_format}, ' if column.kind == 'date' else ''}"
            "list it in {missing}, or make the column text with {kinds}.",
        )
    if ambiguous_cells:
        cell = ambiguous_cells[0]
        problem, remedy = _AMBIGUITY_MESSAGES["date" if column.kind == "date" else "number"]
        raise OptionError(f"line {cell.line} has {cell} in {label}, where {problem}", remedy)
    return column


def _describe_unused_options(options: ReadOptions, file_format: str) -> list[str]:
    """Return a note for each option that is set, but that `file_format` does not have."""
    return [
        f"the option {name} does not apply to the format {file_format}"
        for name, formats in _FORMATS_BY_OPTION.items()
        if getattr(options, name) is not None and file_format not in formats
    ]


def _describe_serial_dates(name: Hashable, profile: ColumnProfile, column: Column) -> list[str]:
    """Return a note if a column that is named like a date starts with an Excel serial date."""
    is_suspect = column.kind == "number" and not profile.known.kind and _DATE_NAME.search(str(name))
    return [
        f"{profile.label} is read as numbers, but {example} on line {example.line} may be an Excel "
        "serial date; declare the column's kind as date or as number"
        for example in profile.find_examples(bool)[:1]
        if is_suspect
        and _MIN_SERIAL_DATE <= column.get_number(parse_cell(example.cell)) <= _MAX_SERIAL_DATE
    ]
