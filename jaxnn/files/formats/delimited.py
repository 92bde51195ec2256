"""Text in which commas, semicolons, tabs, vertical bars or runs of spaces separate the cells."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path
from statistics import mode
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from jaxnn.files import limits
from jaxnn.files.header_detection import (
    Layout,
    Row,
    detect_layout,
    get_extent,
)
from jaxnn.files.source import Block, ReadOptions, Source
from jaxnn.files.text import BYTE_ORDER_MARK, open_text, read_lines
from jaxnn.schema.arrow_parsing import infer_plain_number_type
from jaxnn.schema.errors import OptionError
from jaxnn.schema.parsing import NON_TEXT_MISSING_LITERALS, is_number

# The bytes that an Arrow thread splits, and that NumPy searches, at a time. Both fit in the cache.
ARROW_CHUNK_SIZE, SEARCH_CHUNK_SIZE = 1 << 19, 1 << 16
# The first block is read as strings, to find the columns of plain numbers. Arrow converts those
# while it splits the later blocks, which saves a quarter of the time.
FIRST_BLOCK_SIZE = 1 << 16
MAX_SAMPLE_LINE_COUNT = 1000  # the lines that are searched for the rows that determine the layout
# The sample from which the delimiter is detected. It is under the `csv` module's limit on a cell.
SNIFF_LINE_COUNT, SNIFF_LINE_LENGTH = 60, 2000
_DELIMITERS_BY_NAME = {"tab": "\t", "\\t": "\t", "space": " "}
_TRAILING_COMMAS = re.compile(r"(?m)(?<!,),++$")


def open_delimited(path: Path, encoding: str, head: str, options: ReadOptions) -> Source:
    """Detect the layout of a delimited file whose text starts with `head`."""
    head_lines = head.split("\n")
    directive = re.fullmatch("sep=(.)", head_lines[0])  # Excel's declaration of the delimiter
    skip = max(options.skip or 0, bool(directive))
    delimiter = options.delimiter or (
        directive[1] if directive else _detect_delimiter(head_lines[skip:], path)
    )
    delimiter = _DELIMITERS_BY_NAME.get(delimiter, delimiter)
    if len(delimiter.encode()) != 1 or delimiter in '"\r\n':
        raise OptionError(
            f"invalid delimiter {delimiter!r}", "Set {delimiter} to one character, tab or space."
        )
    # A spreadsheet that splits such a file at commas pads its lines with commas when saving it.
    has_comma_padding = delimiter != "," and "".join(head_lines[skip : skip + 1]).endswith(",")

    def clean_text(text: str) -> str:
        """Remove that padding, and the byte order mark of each file that was concatenated."""
        text = text.replace(BYTE_ORDER_MARK, "")
        return _TRAILING_COMMAS.sub("", text) if has_comma_padding else text

    with open_text(path, encoding) as file:
        sample, end_line = _read_rows(
            map(clean_text, islice(file, skip, None)),
            delimiter,
            first_line=skip + 1,
            line_count=min(len(head_lines) - skip, MAX_SAMPLE_LINE_COUNT),
        )
    layout = detect_layout(sample, options)
    # The last row of the header may span several lines.
    start_line = next((line for line, _ in sample if line >= layout.first_data_line), end_line)

    def read_blocks(numeric_indices: Collection[int]) -> Iterator[Block]:
        sizes = chain([min(FIRST_BLOCK_SIZE, limits.BLOCK_SIZE)], repeat(limits.BLOCK_SIZE))
        types: dict[int, pa.DataType | None] = {}  # in the last block that was read as strings
        with open_text(path, encoding) as file:
            line = 1 + sum(1 for _ in islice(file, start_line - 1))
            while data := clean_text(read_lines(file, next(sizes))).encode():
                line_count = 1 + int(
                    np.count_nonzero(np.frombuffer(data, np.uint8)[:-1] == ord("\n"))
                )
                split = partial(_split_with_arrow, data, delimiter, layout, line_count)
                can_convert = numeric_indices and not _has_zero_padded_number(data, delimiter)
                converted = can_convert and any(types.values()) and split(types)
                if arrays := converted or split({}):
                    if can_convert and not converted:
                        types = {i: infer_plain_number_type(arrays[i]) for i in numeric_indices}
                    yield range(line, line + len(arrays[0])), arrays
                    line += line_count
                else:
                    # A quoted cell may continue past the end of the block.
                    rows, line = _read_rows(
                        chain(io.StringIO(data.decode()), file), delimiter, line, line_count
                    )
                    lines, columns = layout.select_data(rows, is_aligned=delimiter == " ")
                    yield lines, [pa.array(cells, pa.string()) for cells in columns]

    return Source(
        layout.names,
        read_blocks,
        metadata={"format": "delimited", "delimiter": delimiter, "header": layout.has_header},
        notes=layout.notes,
    )


def _create_csv_reader(lines: Iterable[str], delimiter: str, strict: bool) -> Iterator[list[str]]:
    """Create a `csv.reader` that accepts tabs among spaces, and spaces after a closing quote."""
    escaped = re.escape(delimiter)
    padded_quote = re.compile(rf'((?:^|{escaped}) *""|(?<!")(?:"")*") +(?={escaped}|$)')
    if delimiter == " ":
        lines = (line.strip().replace("\t", " ") + "\n" for line in lines)
    else:
        lines = (padded_quote.sub(r"\1", line) if '" ' in line else line for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _read_rows(
    lines: Iterable[str], delimiter: str, first_line: int, line_count: int
) -> tuple[list[Row], int]:
    """Return the rows that start within `line_count` lines, and the number of the next line."""
    reader, line, rows = _create_csv_reader(lines, delimiter, strict=True), first_line, []
    try:
        for cells in reader:
            rows.append((line, cells))
            if (line := first_line + reader.line_num) >= first_line + line_count:  # type: ignore[attr-defined]
                break
    except csv.Error as error:
        raise OptionError(
            f"line {line} has a quote that is not closed at the end of its cell, or a cell that "
            f"is too long ({error})",
            "Correct the line, or set {delimiter}.",
        ) from None
    return rows, line


def _has_zero_padded_number(data: bytes, delimiter: str) -> bool:
    """Return whether a cell may start with a zero followed by a digit or a letter, as in 007."""
    for offset in range(0, len(data), SEARCH_CHUNK_SIZE):
        prefix = data[offset - 1 : offset] or b"\n"
        chunk = np.frombuffer(prefix + data[offset : offset + SEARCH_CHUNK_SIZE + 1], np.uint8)
        # A cell starts after the delimiter, or after a line break, a space or a quote.
        is_start = (chunk[:-2] == ord(delimiter)) | (chunk[:-2] <= ord('"'))
        is_continued = (chunk[2:] != ord(delimiter)) & (chunk[2:] >= ord("0"))
        if (is_start & (chunk[1:-1] == ord("0")) & is_continued).any():
            return True
    return False


def _split_with_arrow(
    data: bytes,
    delimiter: str,
    layout: Layout,
    line_count: int,
    types: Mapping[int, pa.DataType | None],
) -> list[pa.ChunkedArray] | None:
    """Split a block into columns, or return None unless each line is a well-quoted data row."""
    escaped = rf"\x{ord(delimiter):02x}"
    cell_pattern = rf'(?:"(?:[^"\n]|"")*"|[^"\n{escaped}]*)'
    block_pattern = rf"^{cell_pattern}(?:[\n{escaped}]{cell_pattern})*$"
    if delimiter == " " or (
        b'"' in data and not pc.match_substring_regex(pa.scalar(data), block_pattern).as_py()
    ):
        return None
    column_types = {str(i): types.get(i) or pa.string() for i in range(len(layout.names))}
    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(data),
            arrow_csv.ReadOptions(
                column_names=list(column_types),
                block_size=max(ARROW_CHUNK_SIZE, 8 * len(data) // line_count),
            ),
            arrow_csv.ParseOptions(delimiter=delimiter),
            arrow_csv.ConvertOptions(
                column_types=column_types, null_values=NON_TEXT_MISSING_LITERALS, check_utf8=False
            ),
        )
    except pa.ArrowInvalid:
        return None
    # Arrow omits blank lines. Only a last one leaves the line numbers of the rows unchanged.
    row_count = line_count - data.endswith(b"\n\n")
    has_other_rows = any(_may_contain_row(table, row) for row in ([], *layout.header_rows))
    return None if len(table) != row_count or has_other_rows else table.combine_chunks().columns


def _may_contain_row(table: pa.Table, row: list[str]) -> bool:
    """Return whether some row may equal `row`, followed by empty cells."""
    for index, cell in zip(range(table.num_columns), chain(row, repeat("")), strict=False):
        is_match = (
            pc.equal(pc.utf8_trim_whitespace(table[index]), cell)
            if table[index].type == pa.string()
            else pc.or_(table[index].is_null(), is_number(cell))
        )
        if not pc.any(is_match).as_py():
            return False
        table = table.filter(is_match)
    return True


class _DelimiterScore(NamedTuple):
    """How closely lines resemble a table under one delimiter, with the most important field first.

    A full row is one that has the most common width.
    """

    has_header: bool  # whether one of the first full rows has no numbers
    number_count: int  # in an average full row
    full_row_fraction: float
    width: int


def _score_delimiter(lines: list[str], delimiter: str) -> _DelimiterScore | None:
    unpadded = (line.rstrip("" if delimiter in ", " else ",") + "\n" for line in lines)
    rows = list(_create_csv_reader(unpadded, delimiter, strict=False))
    if 2 * sum(len(row) > 1 for row in rows) < len(rows):
        return None
    # The header may have fewer trailing delimiters than the data.
    width = mode(len(row) for row in rows if len(row) > 1)
    full_rows = [row for row in rows if len(row) == width]
    extent = max(map(get_extent, full_rows))
    first_rows = [row for row in rows if max(extent, 2) <= len(row) <= width][:5]
    words_by_row = (re.split(r"[\s;|,]", " ".join(row)) for row in first_rows)
    has_header = any(not any(map(is_number, words)) for words in words_by_row)
    number_count = sum(is_number(cell) for row in full_rows for cell in row) / len(full_rows)
    return _DelimiterScore(has_header, round(number_count), len(full_rows) / len(rows), width)


def _detect_delimiter(lines: list[str], path: Path) -> str:
    """Return the delimiter under which the first lines most closely resemble a table."""
    filled = (line for line in lines if line.strip() and not line.startswith("# "))
    lines = [line[:SNIFF_LINE_LENGTH] for line in islice(filled, SNIFF_LINE_COUNT)] or [""]
    if not is_number(lines[0]) and "," not in lines[0] and all(map(is_number, lines[1:])):
        return ";"  # there is one column, and any comma is part of a number
    scores = {d: score for d in "\t;|," if (score := _score_delimiter(lines, d))}
    best = max(scores, key=lambda delimiter: scores[delimiter][:3], default=",")
    if not (spaces := _score_delimiter(lines, " ")):
        return best
    # Spaces also occur inside cells, so they need more evidence than other delimiters.
    is_aligned = 2 * sum(bool(re.search(r"\S  +\S", line)) for line in lines) >= len(lines)
    number_fraction = spaces.number_count / spaces.width
    if rival := scores.get(best):
        has_spaces = (
            not rival.has_header
            and spaces.full_row_fraction > 0.9
            and (is_aligned or best != "\t")
            and number_fraction > max(rival.number_count / rival.width, 0.5)
            and spaces.number_count >= rival.number_count
        )
    else:
        has_spaces = (
            is_aligned
            or number_fraction == 1
            or (number_fraction > (0 if spaces.has_header else 0.5) and " " in lines[0].strip())
            or not {".data", ".dat"}.isdisjoint(path.suffixes)
        )
    return " " if has_spaces else best
