"""Separating the header material of a table from its data rows.

A value column is one that holds mostly numbers or dates. A row is header material if it has words,
and no values, above the value columns. One such row names the columns. The others, such as titles,
units, survey questions and repeated headers, are skipped with a warning.
"""

import re
from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate, islice, zip_longest
from statistics import mode
from typing import NamedTuple

from jaxnn.files import limits
from jaxnn.files.source import ReadOptions
from jaxnn.schema.errors import OptionError
from jaxnn.schema.parsing import NON_TEXT_MISSING_LITERALS, is_number, is_number_or_date, parse_cell

type Row = tuple[int, list[str]]  # the line on which a row starts, and its cells

SAMPLE_ROW_COUNT = 200  # the rows that determine the layout
MAX_TITLE_COUNT = 30  # the rows that can precede the header
VALUE_SAMPLE_SIZE = 20  # the cells that determine whether a column is a value column


class Layout(NamedTuple):
    names: list[Hashable]
    has_header: bool
    first_data_line: int
    notes: list[str]
    header_rows: list[list[str]]  # to skip wherever they recur

    def select_data(
        self, rows: Iterable[tuple[int, Sequence[object]]], is_aligned: bool = False
    ) -> tuple[list[int], list[tuple[object, ...]]]:
        """Return the lines of the data rows, and the cells of each column.

        In aligned text a short row is an error, since any of its cells may be the absent one.
        """
        width, data_rows = len(self.names), {}
        header_starts = {row[0] for row in self.header_rows}
        for line, cells in rows:
            extent = get_extent(cells)
            if line < self.first_data_line or not cells or (not extent and len(cells) == 1 < width):
                continue  # the header, or a blank line
            if not extent and cells != [""]:
                self._add_note("rows with only empty cells are skipped", line)
            elif cells == ["```"]:
                self._add_note("a Markdown fence is skipped", line)
            elif str(cells[0]).strip() in header_starts and _trim_row(cells) in self.header_rows:
                self._add_note("rows that repeat the header are skipped", line)
            elif extent > width or (is_aligned and len(cells) != width):
                raise OptionError(
                    f"line {line} has {len(cells)} fields where the table has {width}",
                    "Correct the line, or set {delimiter} or {skip}.",
                )
            else:
                if len(cells) < width:
                    self._add_note("short rows are padded with missing values", line)
                data_rows[line] = [*cells[:width], *[""] * (width - len(cells))]
        return list(data_rows), list(zip(*data_rows.values(), strict=True))

    def _add_note(self, note: str, line: int) -> None:
        if not any(existing.startswith(note) for existing in self.notes):
            self.notes.append(f"{note}, first on line {line}")


def get_extent(cells: Sequence[object]) -> int:
    """Return the length of a row without its trailing empty cells."""
    return next((size for size in range(len(cells), 0, -1) if str(cells[size - 1]).strip()), 0)


def _trim_row(cells: Sequence[object]) -> list[str]:
    return [str(cell).strip() for cell in cells[: get_extent(cells)]]


def _count_filled(cells: Sequence[str]) -> int:
    return len(cells) - cells.count("")


class _RowEvidence(NamedTuple):
    """The cells of a row that are not missing, each with the cells below it."""

    texts: list[tuple[str, list[str]]]  # above text columns
    words: list[tuple[str, list[str]]]  # text above value columns
    values: list[tuple[str, list[str]]]  # numbers and dates above value columns

    @property
    def labels_values(self) -> bool:
        return bool(self.words) and not self.values


def _get_evidence(rows: list[list[str]], options: ReadOptions) -> _RowEvidence:
    """Compare the first of `rows` with the others."""
    texts, words, values = evidence = _RowEvidence([], [], [])
    for cell, *column in zip_longest(*rows, fillvalue=""):
        if parse_cell(cell).kind != "missing":
            below = [other for other in column if other not in NON_TEXT_MISSING_LITERALS]
            are_values = list(map(options.is_value, below[:VALUE_SAMPLE_SIZE]))
            is_text_column = 2 * sum(are_values) < max(1, len(are_values))
            group = texts if is_text_column else values if options.is_value(cell) else words
            group.append((cell, below))
    return evidence


def _is_subheader(rows: list[list[str]], options: ReadOptions) -> bool:
    """Return whether the first of `rows` is header material, with no sign of being data."""
    row, evidence = rows[0], _get_evidence(rows, options)
    has_data_cell = any(
        cell in below or cell in options.missing_values or re.match(r"[<>~≤≥*]", cell)
        for cell, below in evidence.texts + evidence.words
    )
    has_data_shapes = evidence.texts and all(
        _get_shape(cell) in map(_get_shape, below) for cell, below in evidence.texts
    )
    # A row of units has only dashes if no column has a unit.
    return (len(row) > 1 and set(row) <= {"-", "–", ""}) or (
        evidence.labels_values and not has_data_cell and not has_data_shapes
    )


def _get_shape(text: str) -> str:
    """Return the class of each character, so that "A-17" and "B-02" are equal."""
    return "".join(
        "9" if c.isdigit() else "A" if c.isupper() else "a" if c.isalpha() else c for c in text
    )


def _is_header(rows: list[list[str]], options: ReadOptions) -> bool | None:
    """Return whether the first of `rows` names the columns, or None if that is ambiguous."""
    if len(rows) == 1:
        return not any(map(options.is_value, rows[0]))
    texts, words, values = _get_evidence(rows, options)
    repeat_count = sum(cell in below for cell, below in texts)
    if not (words or values):  # in a table of text, the names do not recur below
        return False if 2 * repeat_count >= len(texts) else None if repeat_count else True
    has_names = len(words) > len(values) or _are_column_numbers(values, bool(words))
    if not values or (has_names and not repeat_count):
        return True
    return None if words and not repeat_count else False


def _are_column_numbers(values: list[tuple[str, list[str]]], has_words: bool) -> bool:
    """Return whether a row counts upwards, as 0, 1, 2 or 2019, 2020, unlike the data below it."""
    numbers = [int(cell) if cell.isdecimal() else -2 for cell, _ in values]
    if len(numbers) < 2 or numbers != list(range(numbers[0], numbers[0] + len(numbers))):
        return False
    cells = [cell for _, below in values for cell in below]
    if 1900 <= numbers[0] <= 2100:
        return not all(re.fullmatch(r"(19|20)\d\d", cell) for cell in cells)
    has_fractions = 2 * sum(not cell.lstrip("-").isdecimal() for cell in cells) > len(cells)
    return has_words or (has_fractions and numbers[0] in (0, 1) and numbers != [1, 2])


def _count_titles(lines: list[int], grid: list[list[str]], options: ReadOptions) -> int:
    """Return the number of rows above the one that names the columns, or above the data."""
    width = mode(map(get_extent, reversed(grid)))
    counts = (0 if row[0].startswith("#") else _count_filled(row) for row in grid[:MAX_TITLE_COUNT])
    for index, max_count in enumerate(list(accumulate(counts, max))[:-1], 1):
        is_fuller = min(width, _count_filled(grid[index])) > max_count
        if (
            is_fuller
            and get_extent(grid[index]) >= width
            and _get_evidence(grid[index:], options).labels_values
        ):
            return index
    # Without a header above value columns, only comments and lines of a single cell are titles.
    for index, cells in enumerate(grid[:-1]):
        is_single = get_extent(cells) == 1 < width and not is_number(cells[0])
        is_separate = len(cells) == 1 or lines[index + 1] > lines[index] + 1
        is_comment = cells[0].startswith("#") and len(cells) != width and grid[-1][0][:1] != "#"
        is_title = is_single and (is_separate or _is_header(grid[index + 1 :], options))
        if not (is_comment or is_title):
            return index
    return len(grid) - 1


def _find_first_row(
    lines: list[int], grid: list[list[str]], options: ReadOptions
) -> tuple[int, bool]:
    """Return the index of the first row after the titles, and whether it names the columns."""
    majority = min(len(options.expected_names), _count_filled(grid[-1])) / 2
    matches = [
        index
        for index, row in enumerate(grid[:MAX_TITLE_COUNT])
        if options.count_expected_names(row) > majority
    ]
    if options.skip is not None:
        start = 0
    else:
        start = matches[0] if matches else _count_titles(lines, grid, options)
    if options.header is not None or start in matches:
        return start, options.header is None or bool(options.header)
    if options.like and (options.like.get("header") is False or start == len(grid) - 1):
        return start, _get_evidence(grid[start:], options).labels_values
    if (has_header := _is_header(grid[start:], options)) is None:
        raise OptionError(
            f"line {lines[start]} may be a header or a row of data: {_format_row(grid[start])}",
            "Set {header}.",
        )
    return start, has_header


def _select_names(
    header: list[list[str]], start: int, options: ReadOptions
) -> tuple[list[int], list[str]]:
    """Return the indices of the rows in `header` that name the columns, and the names.

    If `header[start]` has empty or repeated names, an adjacent row may add a second level.
    """
    row, row_above = header[start], header[start - 1] if start else []
    is_incomplete = len(set(row) - {""}) < get_extent(row)
    has_groups = _count_filled(row_above) > 1 and not any(map(is_number_or_date, row_above))
    candidates = [([start], row)] + [
        ([index, index + 1], _join_levels(header[index], header[index + 1]))
        for index in range(start - has_groups, min(start + 1, len(header) - 1))
        if is_incomplete
    ]
    return max(candidates, key=lambda c: (options.count_expected_names(c[1]), len({"", *c[1]})))


def _join_levels(upper: list[str], lower: list[str]) -> list[str]:
    """Join two levels of names. A name in `upper` also covers the empty cells to its right."""
    groups: Iterable[str] = accumulate(
        upper + [""] * (len(lower) - len(upper)), lambda last, name: name or last
    )
    return [
        f"{group} {lower_name}".strip() if lower_name else upper_name
        for group, upper_name, lower_name in zip_longest(groups, upper, lower, fillvalue="")
    ]


def detect_layout(rows: Iterable[Row], options: ReadOptions) -> Layout:
    """Determine the layout from the first rows of a file."""
    sample = dict(islice((row for row in rows if get_extent(row[1])), SAMPLE_ROW_COUNT))
    if not sample and options.skip:
        raise ValueError(f"there are no rows after line {options.skip}")
    if not sample:
        raise ValueError("the file is empty, and has no rows")
    lines, grid = list(sample), [[cell.strip() for cell in cells] for cells in sample.values()]
    limits.check_limit(max(map(get_extent, grid)), limits.MAX_COLUMN_COUNT, "columns")
    start, has_header = _find_first_row(lines, grid, options)
    row, end = grid[start], start + has_header  # `end` is the first data row
    # Header material recurs in concatenated files, so only the first file is evidence.
    part = grid[: grid.index(row, start + 1)] if row in grid[start + 1 :] else grid
    while has_header and part[end + 1 :] and _is_subheader(part[end:], options):
        end += 1
    name_indices, names = _select_names(grid[:end], start, options) if has_header else ([], [])
    notes = [
        f"line {lines[index]} is skipped as "
        f"{'a title' if index < start else 'part of the header'}: {_format_row(grid[index])}"
        for index in range(end)
        if index not in name_indices
    ]
    width = max(get_extent(names), mode(map(len, grid[end:] or [names])))
    if not has_header:
        return Layout(list(range(width)), False, lines[start], notes, [])
    # A header of numbers, or that of a single text column, could equal a data row.
    is_single_text = width == 1 and not _get_evidence(grid[start:], options).labels_values
    resembles_data = is_single_text or all(map(is_number, _trim_row(row)))
    header_rows = [] if resembles_data else list(map(_trim_row, grid[:end]))
    return Layout([*names[:width]], True, lines[end - 1] + 1, notes, header_rows)


def _format_row(cells: list[str]) -> str:
    return repr(", ".join(filter(None, cells))[:60])
