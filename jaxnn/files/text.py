"""Decoding a file's bytes as text."""

import io
import re
from pathlib import Path
from typing import IO

import chardet
from chardet import EncodingEra

from jaxnn.files import limits
from jaxnn.files.source import open_binary
from jaxnn.schema.errors import OptionError

BYTE_ORDER_MARK = "\ufeff"
# No multibyte character contains these bytes, unless the text is ASCII or contains NUL bytes.
_DELIMITERS_TO_NEWLINES = bytes.maketrans(b'\t\r",;', b"\n" * 5)
# Non-ASCII bytes within a word. In Latin-1, the bytes A0 to BF are signs, such as £, °, µ and ³.
_NON_ASCII_LETTER = re.compile(
    rb"[\x80-\xff]{2}|[A-Za-z][\x81-\x9f\xc0-\xff]|[\x81-\x9f\xc0-\xff][@-~]"
)


def detect_encoding(sample: bytes) -> str:
    """Return chardet's encoding for the words in `sample`, or Windows-1252 if it has only signs."""
    if not sample.isascii() and b"\0" not in sample:
        # chardet has models of languages, so numbers and signs would only mislead it.
        cells = dict.fromkeys(sample.translate(_DELIMITERS_TO_NEWLINES).split(b"\n"))
        sample = b"\n".join(c for c in cells if not c.isascii() and _NON_ASCII_LETTER.search(c))
    encoding = chardet.detect(
        sample,
        max_bytes=max(1, len(sample)),
        encoding_era=EncodingEra.MODERN_WEB | EncodingEra.LEGACY_ISO | EncodingEra.LEGACY_MAC,
        exclude_encodings=("mac-latin2", "mac-cyrillic", "mac-greek"),  # rare, and often chosen
        empty_input_encoding="cp1252",
    )["encoding"]
    if not encoding:
        raise OptionError("the file is not text, xlsx or Parquet", "If it is text, set {encoding}.")
    return "utf-8" if encoding == "ascii" else encoding.lower()


def open_text(path: Path, encoding: str) -> IO[str]:
    """Open a file as text, with universal newlines. The caller removes byte order marks."""
    return io.TextIOWrapper(open_binary(path), encoding)


def read_lines(file: IO[str], size: int) -> str:
    """Read `size` characters and the rest of their last line."""
    text, line_end = file.read(size), file.readline(limits.MAX_LINE_LENGTH + 1)
    limits.check_limit(len(line_end), limits.MAX_LINE_LENGTH, "characters in a line")
    return text + line_end
