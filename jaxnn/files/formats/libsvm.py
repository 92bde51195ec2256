"""The sparse text format of LIBSVM: a label, then `index:value` for each nonzero value."""

import re
from collections.abc import Iterator
from itertools import batched, islice
from operator import itemgetter
from pathlib import Path

import numpy as np
import pyarrow as pa

from jaxnn.files import limits
from jaxnn.files.source import Block, ReadOptions, Source
from jaxnn.files.text import BYTE_ORDER_MARK, open_text

SNIFF_LINE_COUNT = 50  # the lines from which the format is detected
ROW_OVERHEAD = 64  # a parsed row's Python objects take about as much memory as this many floats
_NUMBER = r"[+-]?(?:(?:\d++\.?\d*+|\.\d++)(?:e[+-]?\d++)?|nan|inf)"
_ROW = re.compile(rf"{_NUMBER}(?:\s++\d{{1,9}}:{_NUMBER})*+", re.ASCII | re.IGNORECASE)


def _strip_comment(line: str) -> str:
    return line.partition("#")[0].removeprefix(BYTE_ORDER_MARK).strip()


def is_libsvm(head: str, options: ReadOptions) -> bool:
    """Return whether the first line of `head`, and most of those after it, are in this format."""
    lines = list(islice(filter(None, map(_strip_comment, head.split("\n"))), SNIFF_LINE_COUNT))
    rows = list(filter(_ROW.fullmatch, lines))
    has_features = ":" in "".join(rows) or options.like.get("format") == "libsvm"
    return has_features and 2 * len(rows) > len(lines) and rows[0] == lines[0]


def _parse_rows(path: Path, encoding: str) -> Iterator[tuple[int, str, np.ndarray, np.ndarray]]:
    """Yield the line number, label, feature indices and values of each row."""
    with open_text(path, encoding) as file:
        for line, text in filter(itemgetter(1), enumerate(map(_strip_comment, file), 1)):
            if not _ROW.fullmatch(text):
                raise ValueError(f"line {line} must be 'label index:value ...'; got {text[:60]!r}")
            label, *fields = text.replace(":", " ").split()
            indices, values = np.array(fields, float).reshape(-1, 2).T
            if len(set(indices.tolist())) < len(indices):
                raise ValueError(f"line {line} has the same feature index twice")
            yield line, label, indices.astype(int), values


def open_libsvm(path: Path, encoding: str, options: ReadOptions) -> Source:
    """Open a file with columns "label", 1, 2, ..., up to the highest index in it or in `like`."""
    bounds = ((i.min(initial=1), i.max(initial=0)) for _, _, i, _ in _parse_rows(path, encoding))
    lowest, highest = np.fromiter(bounds, (int, 2)).T  # of each row
    known = [name for name in options.like.get("columns", ()) if isinstance(name, int)]
    names = range(min([lowest.min(), *known]), max([highest.max(), *known]) + 1)
    limits.check_limit(len(names), limits.MAX_COLUMN_COUNT, "columns")

    def read_blocks(_: object) -> Iterator[Block]:
        for rows in batched(
            _parse_rows(path, encoding),
            n=limits.get_block_row_count(len(names) + ROW_OVERHEAD),
            strict=False,
        ):
            lines, labels, indices, values = zip(*rows, strict=True)
            features = np.zeros((len(names), len(rows)))
            row_indices = np.repeat(np.arange(len(rows)), list(map(len, indices)))
            features[np.concatenate(indices) - names.start, row_indices] = np.concatenate(values)
            if options.kinds.get("label") not in ("text", "raw"):  # +1 and 1.0 are the integer 1
                labels = tuple(str(float(label)).removesuffix(".0") for label in labels)
            yield lines, [pa.array(array) for array in (labels, *features)]

    return Source(["label", *names], read_blocks, {"format": "libsvm"}, [], row_count=len(lowest))
