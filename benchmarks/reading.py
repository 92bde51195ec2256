"""Time `read_table` and pandas' C reader on a clean CSV file."""

import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

import jaxnn

# The numbers of float, integer and string columns in each table.
COLUMN_COUNTS = {
    "50 floats": (50, 0, 0),
    "50 integers": (0, 50, 0),
    "30 floats, 10 integers, 10 words": (30, 10, 10),
}


def write_table(
    path: Path, row_count: int, float_count: int, integer_count: int, string_count: int
) -> None:
    rng = np.random.default_rng(0)
    levels = pa.array(["red", "green", "blue", "amber", "violet"])
    columns = [
        *(rng.normal(size=row_count).round(5) for _ in range(float_count)),
        *(rng.integers(1000, size=row_count) for _ in range(integer_count)),
        *(levels.take(rng.integers(len(levels), size=row_count)) for _ in range(string_count)),
    ]
    table = pa.table({f"x{index}": column for index, column in enumerate(columns)})
    csv.write_csv(table, path, csv.WriteOptions(quoting_style="none"))


def main(row_count: int = 500_000, repeat_count: int = 3) -> None:
    print(f"| {row_count:,} rows of | pandas, C engine (s) | `read_table` (s) | Ratio |")
    print("|---|--:|--:|--:|")
    readers = partial(pd.read_csv, engine="c"), jaxnn.read_table
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "table.csv")
        for name, counts in COLUMN_COUNTS.items():
            write_table(path, row_count, *counts)
            pd.testing.assert_frame_equal(*(read(path) for read in readers))
            pandas_seconds, jaxnn_seconds = (
                min(timeit.repeat(partial(read, path), number=1, repeat=repeat_count))
                for read in readers
            )
            ratio = jaxnn_seconds / pandas_seconds
            print(f"| {name} | {pandas_seconds:.2f} | {jaxnn_seconds:.2f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
