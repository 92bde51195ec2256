"""Reading a table from a file, whole or in blocks."""

import io
import os
import re
import zlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from compression import lzma, zstd
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from jaxnn.files import limits
from jaxnn.files.formats.delimited import open_delimited
from jaxnn.files.formats.libsvm import is_libsvm, open_libsvm
from jaxnn.files.formats.parquet import open_parquet
from jaxnn.files.formats.workbook import open_workbook
from jaxnn.files.frames import build_frames
from jaxnn.files.reader import Reader
from jaxnn.files.source import ReadOptions, Source, open_binary
from jaxnn.files.text import BYTE_ORDER_MARK, detect_encoding, open_text, read_lines
from jaxnn.schema.column import Column, decode_column_attrs
from jaxnn.schema.errors import OptionError
from jaxnn.schema.names import match_names, suggest_name
from jaxnn.schema.parsing import ColumnKind

HEAD_SIZE = 1 << 20  # the bytes or characters from which format, encoding and layout are detected
BINARY_SAMPLE_SIZE = 1 << 16  # in a binary file, over 1% of these characters are control codes
_PARQUET_SIGNATURE, _WORKBOOK_SIGNATURES = b"PAR1\x15", (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_FORMAT_ERRORS = (
    ValueError,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    zstd.ZstdError,
    pa.ArrowException,
)


def read_table(
    path: str | os.PathLike[str],
    *,
    delimiter: str | None = None,
    header: bool | None = None,
    skip: int | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    day_first: bool | None = None,
    date_format: str | None = None,
    sheet: str | int | None = None,
    missing: Sequence[str] = (),
    kinds: Mapping[Any, ColumnKind | None] | None = None,
    like: Mapping[str, Any] | None = None,
) -> pd.DataFrame:
    """Read delimited or aligned text, a workbook, Parquet or libsvm, compressed or not.

    Options that are omitted are detected from the contents and recorded in the frame's `attrs`.
    A skipped line or an uncertain decision causes a `TableWarning`. An ambiguous or malformed file
    raises a ValueError that names the line and the option that resolves it.

    Args:
        path: The file to read.
        delimiter: One character, "tab", or "space" for runs of spaces and tabs.
        header: Whether the first row names the columns. If not, they are named 0, 1, ...
        skip: The number of lines above the table.
        decimal: The decimal mark, "." or ",".
        encoding: The name of a Python codec.
        day_first: Whether 01/02/2024 is in February.
        date_format: A `strptime` format, such as "%y/%m/%d". A time of day may follow it.
        sheet: The name or zero-based index of a workbook's sheet.
        missing: Additional strings that mean a missing value.
        kinds: Maps column names to "number", "boolean", "date", "time", "text" or "raw", which is
            text in which only an empty cell is missing. With None, the kind is inferred and the
            name only helps to locate the header.
        like: The `attrs` of a table that was read earlier. Its columns keep their kinds, and
            others are raw. If it has a "target", a file without a header may lack that column.

    Returns:
        A frame with every column of the file that has a name or a value.

    >>> from pathlib import Path
    >>> _ = Path("prices.csv").write_text("item;price\\ntea;1,50\\ncake;3,25\\n")
    >>> jaxnn.read_table("prices.csv")["price"].tolist()
    [1.5, 3.25]
    """
    reader = open_reader(
        path, {}, True, delimiter=delimiter, header=header, skip=skip, decimal=decimal,
        encoding=encoding, day_first=day_first, date_format=date_format, sheet=sheet,
        missing=missing, kinds=kinds, like=like,
    )  # fmt: skip
    return next(build_frames(reader, concatenate=True))


def read_blocks(path: str | os.PathLike[str], **options: Any) -> Iterator[pd.DataFrame]:
    """Yield the rows of `read_table(path, **options)` as consecutive frames, in bounded memory.

    The file is read twice, so that errors and warnings precede the first frame.
    """
    yield from build_frames(open_reader(path, {}, **options), concatenate=False)


def read_names(path: str | os.PathLike[str], **options: Any) -> list[Hashable]:
    """Return the column names of `read_table(path, **options)`, including empty columns."""
    with _open_source(Path(path), options) as (source, read_options):
        return _get_column_names(source, read_options.like)


def open_reader(
    path: str | os.PathLike[str],
    columns: Mapping[Hashable, Column],
    keep_in_memory: bool = False,
    /,
    **options: Any,
) -> Reader:
    """Validate a file and infer its columns, except for those in `columns`."""
    with _open_source(Path(path), options) as (source, read_options):
        return Reader(
            source,
            read_options,
            known=_get_known_columns(source, read_options, columns),
            keep_in_memory=keep_in_memory,
        )


@contextmanager
def _open_source(path: Path, options: Mapping[str, Any]) -> Iterator[tuple[Source, ReadOptions]]:
    """Open a file, and add its path to any error that is raised while it is read."""
    read_options = ReadOptions(**{name: v for name, v in options.items() if v is not None})
    try:
        yield _detect_format(path.expanduser(), read_options), read_options
    except OptionError as error:
        raise OptionError(f"{path}: {error.args[0]}", error.args[1]) from None
    except UnicodeError as error:
        raise OptionError(f"{path}: {error}", "Set {encoding}.") from None
    except _FORMAT_ERRORS as error:
        raise ValueError(f"{path}: {error}") from None
    except OSError as error:
        if error.filename:  # its message has the path already
            raise
        raise OSError(f"{path}: {' '.join(str(error).split())}") from None


def _detect_format(path: Path, options: ReadOptions) -> Source:
    """Open a file in the format that its contents indicate, regardless of its extension."""
    limits.check_limit(file_size := path.stat().st_size, limits.MAX_FILE_SIZE, "bytes")
    if not path.is_file():
        raise ValueError("expected a regular file; got a directory or a stream")
    with open_binary(path) as file:
        first_bytes = file.read(HEAD_SIZE)
        while not isinstance(file, io.BufferedReader) and file.read(HEAD_SIZE):
            limits.check_decompressed_size(file.tell(), file_size)
    if first_bytes.startswith(_PARQUET_SIGNATURE):
        return open_parquet(path)
    if first_bytes.startswith(_WORKBOOK_SIGNATURES):
        return open_workbook(path, options)
    encoding = (options.encoding or detect_encoding(first_bytes)).lower()
    try:
        "".encode(encoding)
    except LookupError as error:
        raise OptionError(str(error), "Set {encoding} to the name of a Python codec.") from None
    with open_text(path, encoding) as text_file:
        head = read_lines(text_file, HEAD_SIZE).replace(BYTE_ORDER_MARK, "")
    sample = head[:BINARY_SAMPLE_SIZE]
    if 100 * len(re.findall("[\x01-\x08\x0e-\x1a]|\0\0\0\0", sample)) > len(sample):
        raise ValueError("expected a table; got binary data")
    if re.match(r'\s*(\[\s*)?\{\s*"|\s*<(?i:!doctype|html|\?xml)', head):
        raise ValueError("expected a table; got JSON or markup. Save it as CSV.")
    source = (
        open_libsvm(path, encoding, options)
        if not options.delimiter and is_libsvm(head, options)
        else open_delimited(path, encoding, head, options)
    )
    source.metadata["encoding"] = encoding
    if not options.encoding and not encoding.startswith("utf"):
        # The note shows a non-ASCII word, by which the user can check the encoding.
        word = re.search(r"\w{0,20}[^\0-\x7f]\w{0,20}", head)
        source.notes.insert(
            0,
            f"the text is read as {encoding}"
            + (f", which gives {word[0]!r}" if word else "")
            + "; if that is wrong, specify the encoding",
        )
    return source


def _get_column_names(source: Source, like: Mapping[str, Any]) -> list[Hashable]:
    """Return a unique name for each column, with the spelling that it has in `like`."""
    expected = list(like.get("columns", ()))
    if expected and source.metadata.get("header") is False:
        features = [name for name in expected if name != like.get("target")]
        if len(source.names) in (len(expected), len(features)):
            return expected if len(source.names) == len(expected) else features
        if len(source.names) < len(expected) or like.get("header"):
            raise OptionError(
                f"there is no header and {len(source.names)} columns, "
                f"where {len(features)} are needed",
                "Name the columns in the first line, or set {header}.",
            )
    names: dict[Hashable, None] = {}  # an ordered set
    for index, original in enumerate(match_names(source.names, expected)):
        name = stem = f"Unnamed: {index}" if original == "" else original
        if stem in names:
            variants = (f"{stem}.{suffix}" for suffix in count(1))
            name = next(v for v in variants if v not in names and v not in source.names)
            source.notes.append(f"the duplicate column {stem!r} is renamed {name!r}")
        names[name] = None
    return list(names)


def _get_known_columns(
    source: Source, options: ReadOptions, columns: Mapping[Hashable, Column]
) -> dict[Hashable, Column]:
    """Return what is fixed before any cell is read: by `columns`, then `kinds`, then `like`."""
    names, like_columns = _get_column_names(source, options.like), decode_column_attrs(options.like)
    declared: dict[str, dict[str, Any]] = {
        str(name): {"kind": kind, "is_declared": bool(kind)} for name, kind in options.kinds.items()
    }
    for name in options.kinds:
        if str(name) not in map(str, names):
            raise ValueError(f"there is no column {name!r}{suggest_name(str(name), names)}")
    known = {}
    for index, name in enumerate(names):
        default = Column("raw") if options.like else source.string_columns.get(index, Column())
        column = columns.get(name) or replace(
            like_columns.get(str(name), default), **declared.get(str(name), {})
        )
        missing_values = tuple(dict.fromkeys([*column.missing_values, *options.missing_values]))
        date_format = options.date_format if column.kind in (None, "date", "time") else None
        known[name] = replace(
            column,
            missing_values=() if column.kind == "raw" else missing_values,
            date_format=date_format or column.date_format,
        )
    return known
