"""Workbooks: selecting the sheet that has the table, and reading its typed cells."""

import io
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING
from zipfile import BadZipFile, ZipFile, is_zipfile

import numpy as np

from jaxnn.files import limits
from jaxnn.files.formats.xlsx import inspect_sheet
from jaxnn.files.header_detection import MAX_TITLE_COUNT, detect_layout
from jaxnn.files.source import Block, ReadOptions, Source, open_binary
from jaxnn.schema.errors import OptionError
from jaxnn.schema.names import select_notes
from jaxnn.schema.parsing import (
    MAX_EXACT_INTEGER,
    Percent,
    format_cell,
    is_number_or_date,
)

if TYPE_CHECKING:
    from python_calamine import CalamineSheet, CalamineWorkbook

MAX_COVER_ROW_COUNT = 60  # a sheet with more rows is not a cover sheet


def open_workbook(path: Path, options: ReadOptions) -> Source:
    """Open the sheet in `options`, or else the first sheet that has a table."""
    try:
        from python_calamine import CalamineError, CalamineWorkbook
    except ImportError:
        raise ValueError("workbooks need the excel extra: pip install python-calamine") from None
    with open_binary(path) as file:
        data = file.read()
    try:
        archive = ZipFile(io.BytesIO(data)) if is_zipfile(io.BytesIO(data)) else None
        size = sum(item.file_size for item in archive.infolist()) if archive else len(data)
        limits.check_decompressed_size(size, path.stat().st_size)
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        sheet = (
            _find_sheet(book, options) if options.sheet is None else _get_sheet(book, options.sheet)
        )
        if not (sheet and sheet.start):
            raise OptionError("the sheet is empty", "Set {sheet} to another.")
        percent_cells, uncomputed_cell = (
            inspect_sheet(archive, sheet.name) if archive else (set(), None)
        )
    except (CalamineError, BadZipFile) as error:
        raise ValueError(f"the file is not a readable workbook ({error})") from None
    top, left = sheet.start
    rows = [
        (line, cells)
        for line, cells in enumerate(sheet.to_python(), top + 1)
        if line > (options.skip or 0) and cells.count("") < len(cells)
    ]
    layout = detect_layout(
        ((line, [format_cell(cell) or "" for cell in cells]) for line, cells in rows), options
    )

    def read_blocks(_: object) -> Iterator[Block]:
        for batch in batched(rows, limits.get_block_row_count(8 * sheet.width), strict=False):
            lines, columns = layout.select_data(batch)
            converted = (
                [
                    _convert_cell(cell, is_percent=(line, position) in percent_cells)
                    for line, cell in zip(lines, cells, strict=True)
                ]
                for position, cells in enumerate(columns, left + 1)
            )
            yield lines, [np.array(cells, object) for cells in converted]

    # Merged cells in the header are handled as two levels of names.
    merged_lines = [
        start[0] + 1
        for start, end in sheet.merged_cell_ranges or ()
        if end[0] + 1 >= layout.first_data_line
    ]
    layout.notes.extend(select_notes({
        f"of the sheets {book.sheet_names}, {sheet.name!r} is read":
            options.sheet is None and len(book.sheet_names) > 1,
        "merged cells have their value in the first cell only, first on line "
        f"{min(merged_lines, default=0)}": merged_lines,
        f"formulas have no computed value, first in {uncomputed_cell}, and are read as missing or "
        "as 0; save the file from a spreadsheet program to compute them": uncomputed_cell,
    }))  # fmt: skip
    return Source(
        layout.names,
        read_blocks,
        metadata={"format": "excel", "sheet": sheet.name, "header": layout.has_header},
        notes=layout.notes,
    )


def _convert_cell(cell: object, is_percent: bool) -> object:
    """Restore integers and empty cells, which a workbook returns as floats and empty strings."""
    if type(cell) is not float:
        return None if cell == "" else cell
    is_integer = cell.is_integer() and abs(cell) < MAX_EXACT_INTEGER
    return Percent(cell) if is_percent else int(cell) if is_integer else cell


def _get_sheet(book: CalamineWorkbook, name_or_index: str | int) -> CalamineSheet:
    from python_calamine import MergedCellsNotSupported

    names = {str(index): name for index, name in enumerate(book.sheet_names)}
    if (name := str(name_or_index)) not in book.sheet_names and (name := names.get(name, "")) == "":
        raise OptionError(
            f"there is no sheet {name_or_index!r} among {book.sheet_names}", "Correct {sheet}."
        )
    try:
        sheet = book.get_sheet_by_name(name, load_merged_cells=True)
    except MergedCellsNotSupported:
        sheet = book.get_sheet_by_name(name, load_merged_cells=False)
    limits.check_limit(sheet.height * sheet.width, limits.MAX_CELL_COUNT, "cells")
    return sheet


def _find_sheet(book: CalamineWorkbook, options: ReadOptions) -> CalamineSheet | None:
    """Return the first visible sheet that has a table, or else the largest."""
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    covers = []
    for entry in book.sheets_metadata:
        if (entry.typ, entry.visible) == (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible):
            if (sheet := _get_sheet(book, entry.name)).start and _has_table(sheet, options):
                return sheet
            covers.append(sheet)
    return max(covers, key=lambda sheet: sheet.height * sheet.width, default=None)


def _has_table(sheet: CalamineSheet, options: ReadOptions) -> bool:
    """Return whether a sheet has a row of expected names, or is long, or has a value column."""
    rows = sheet.to_python(nrows=MAX_COVER_ROW_COUNT)
    match_count = max(map(options.count_expected_names, rows[:MAX_TITLE_COUNT]))
    if options.expected_names and not match_count:
        return False
    has_names = match_count > max(1, len(options.expected_names) / 2)
    columns = ([cell for cell in column if cell != ""][1:] for column in zip(*rows, strict=True))
    return has_names or sheet.height > MAX_COVER_ROW_COUNT or any(map(_is_value_column, columns))


def _is_value_column(cells: Sequence[object]) -> bool:
    """Return whether three or more cells, and most, are values other than a list's numbering."""
    values = list(filter(is_number_or_date, cells))
    is_numbering = len(values) < 10 and values == list(range(1, len(values) + 1))
    return len(values) > 2 and 4 * len(values) >= 3 * len(cells) and not is_numbering
