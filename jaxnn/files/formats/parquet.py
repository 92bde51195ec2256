"""Parquet files. Messages refer to their rows as lines, counted from 1."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxnn.files import limits
from jaxnn.files.source import Block, Source, open_binary
from jaxnn.schema.column import Column

_UNNAMED_INDEX_PREFIX = "__index_level_"
_STRING_TYPES = (
    pa.string(), pa.large_string(), pa.string_view(),
    pa.binary(), pa.large_binary(), pa.binary_view(),
)  # fmt: skip


def open_parquet(path: Path) -> Source:
    """Open a Parquet file. A pandas index becomes a column if it has a name or holds dates."""
    from pyarrow import parquet

    pa.array(pd.array([], "period[D]"))  # makes pandas register its extension types with Arrow
    with open_binary(path) as file:
        parquet_file = parquet.ParquetFile(file)
        schema, row_count = parquet_file.schema_arrow, parquet_file.metadata.num_rows
    limits.check_limit(len(schema), limits.MAX_COLUMN_COUNT, "columns")
    fields = {index: field for index, field in enumerate(schema) if _is_column(field)}
    # pandas stores a RangeIndex in the metadata only.
    indexes = (schema.pandas_metadata or {}).get("index_columns", ())
    ranges = [index for index in indexes if isinstance(index, dict) and index["name"] is not None]

    def read_blocks(_: object) -> Iterator[Block]:
        lines = range(1, 1)
        with open_binary(path) as file:
            # INT96 timestamps in nanoseconds would overflow outside the years 1677 to 2262.
            reader = parquet.ParquetFile(
                file, buffer_size=1 << 16, pre_buffer=False, coerce_int96_timestamp_unit="us"
            )
            for batch in reader.iter_batches(limits.get_block_row_count(len(schema))):
                lines = range(lines.stop, lines.stop + len(batch))
                labels = (
                    index["start"] + index["step"] * np.arange(lines.start - 1, lines.stop - 1)
                    for index in ranges
                )
                yield lines, [*map(batch.column, fields), *map(pa.array, labels)]

    names = [
        *("index" if f.name.startswith(_UNNAMED_INDEX_PREFIX) else f.name for f in fields.values()),
        *(str(index["name"]) for index in ranges),
    ]
    # A dictionary of strings is a categorical column, which is declared as text.
    string_columns = {
        position: Column() if field.type in _STRING_TYPES else Column("text", is_declared=True)
        for position, field in enumerate(fields.values())
        if field.type in _STRING_TYPES or pa.types.is_dictionary(field.type)
    }
    return Source(
        names,
        read_blocks,
        {"format": "parquet", "header": True},
        notes=["the unnamed pandas index is omitted"] if len(fields) < len(schema) else [],
        row_count=row_count,
        string_columns=string_columns,
    )


def _is_column(field: pa.Field) -> bool:
    is_period = getattr(field.type, "extension_name", None) == "pandas.period"
    return (
        is_period
        or pa.types.is_temporal(field.type)
        or not field.name.startswith(_UNNAMED_INDEX_PREFIX)
    )
