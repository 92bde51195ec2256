"""The options that the reader of each format takes, and the `Source` that it returns."""

import re
import reprlib
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from compression import bz2, gzip, lzma, zstd
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, Any, get_args

from pandas.api.types import is_bool, is_integer, is_list_like

from jaxnn.schema.cells import Array
from jaxnn.schema.column import Column
from jaxnn.schema.errors import OptionError
from jaxnn.schema.names import format_list
from jaxnn.schema.parsing import ColumnKind, fold_cell, is_number_or_date, parse_with_format

# The line on which each row starts, and an array for each column.
type Block = tuple[Sequence[int], Sequence[Array]]

_DATE_FORMAT = re.compile(r".*%[yYGcxF].*|(?:[^%]*%[HIMSfpTR])+[^%]*")
_OPENERS_BY_SIGNATURE: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd": zstd.open,
}


@dataclass(frozen=True)
class ReadOptions:
    """The keyword arguments of `read_table`."""

    delimiter: str | None = None
    header: bool | None = None
    skip: int | None = None
    decimal: str | None = None
    encoding: str | None = None
    day_first: bool | None = None
    date_format: str | None = None
    sheet: str | int | None = None
    missing: Sequence[str] = ()
    kinds: Mapping[Any, ColumnKind | None] = field(default_factory=dict)
    like: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, is_valid, expected in [
            ("delimiter", isinstance(self.delimiter, str | None), "one character, tab or space"),
            ("header", self.header is None or is_bool(self.header), "True or False"),
            ("skip", self.skip is None or (is_integer(self.skip) and self.skip >= 0),
             "a number of lines, zero or more"),
            ("decimal", self.decimal in (None, ".", ","), "'.' or ','"),
            ("encoding", isinstance(self.encoding, str | None), "the name of a Python codec"),
            ("day_first", self.day_first is None or is_bool(self.day_first), "True or False"),
            ("date_format", isinstance(self.date_format, str | None), "a strptime format"),
            ("missing", not isinstance(self.missing, Mapping), "a list of strings"),
            ("kinds", isinstance(self.kinds, Mapping), "a mapping from column names to kinds"),
            ("like", isinstance(self.like, Mapping), "the attrs of a frame from read_table"),
        ]:  # fmt: skip
            if not is_valid:
                value = reprlib.repr(getattr(self, name))
                raise OptionError(f"invalid value {value}", f"Set {{{name}}} to {expected}.")
        if self.date_format is not None and not _DATE_FORMAT.fullmatch(self.date_format):
            raise OptionError(
                f"the format {self.date_format!r} must have a year, or else only time fields",
                "Set {date_format} to a strptime format such as '%y/%m/%d' or '%M:%S'.",
            )
        valid_kinds = get_args(ColumnKind)
        invalid_kinds = [kind for kind in self.kinds.values() if kind not in (*valid_kinds, None)]
        if invalid_kinds:
            raise OptionError(
                f"invalid kind {format_list(invalid_kinds)}",
                f"Set {{kinds}} to a mapping from column names to {', '.join(valid_kinds)}.",
            )

    @cached_property
    def missing_values(self) -> list[str]:
        """The strings in `missing`, which may have been passed as a scalar, and those of `like`."""
        values = self.missing if is_list_like(self.missing) else [self.missing]
        return list(dict.fromkeys(map(str, [*self.like.get("missing", ()), *values])))

    @cached_property
    def expected_names(self) -> set[str | None]:
        """The case-folded names in `kinds` and `like`, which help to locate the header."""
        names = map(str, (*self.kinds, *self.like.get("columns", ())))
        return {fold_cell(name) for name in names if not is_number_or_date(name)}

    def is_value(self, cell: str) -> bool:
        """Return whether `cell` is a number or a date, which may be in `date_format`."""
        if is_number_or_date(cell):
            return True
        return bool(self.date_format and parse_with_format(cell, self.date_format))

    def count_expected_names(self, cells: Iterable[object]) -> int:
        return len(self.expected_names & set(map(fold_cell, cells))) if self.expected_names else 0


@dataclass
class Source:
    """A file whose layout is known, and whose cells have not been parsed.

    Attributes:
        names: The column names, with "" where the header has none.
        read_blocks: Reads the file from its start. It takes the indices of the columns whose plain
            numbers it may return as numbers instead of strings.
        metadata: Entries for the frame's `attrs`.
        notes: Warnings for the user. Reading the blocks may add more.
        row_count: The number of rows if the format records it, and otherwise 0.
        string_columns: For a format that stores types, each column of strings, by index.
    """

    names: list[Hashable]
    read_blocks: Callable[[Collection[int]], Iterator[Block]]
    metadata: dict[str, Any]
    notes: list[str]
    row_count: int = 0
    string_columns: Mapping[int, Column] = field(default_factory=dict)


def open_binary(path: Path) -> IO[bytes]:
    """Open a file, decompressing it if it is in gzip, bzip2, xz or Zstandard format."""
    with path.open("rb") as file:
        signature = file.read(10)
    openers = (
        opener for pattern, opener in _OPENERS_BY_SIGNATURE.items() if re.match(pattern, signature)
    )
    return next(openers, open)(path, "rb")
