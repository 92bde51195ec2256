"""A row's parsed values depend neither on its container nor on the other rows in the call.

A prediction is a function of the parsed values, which are compared exactly or nearly so.
"""

import csv
import datetime as dt
import uuid
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import parquet

from jaxnn import read_table
from jaxnn.schema.fitting import fit_schema
from jaxnn.schema.table import to_named_table

pytestmark = pytest.mark.filterwarnings("ignore::jaxnn.schema.errors.TableWarning")

ROW_COUNT = 100
UUIDS = [uuid.UUID(int=n * 7919**9) for n in range(1, 5)]
EXTREME_INSTANTS = [
    dt.datetime(1, 1, 1, 0, 30, tzinfo=dt.UTC),
    dt.datetime(9999, 12, 31, 23, 30, tzinfo=dt.UTC),
    dt.datetime(2024, 3, 10, 7, 0, 0, 250_000, tzinfo=dt.UTC),
]
# The distinct values of each column, and its expected kind.
CASES = {
    "int64": (pa.array([-5, 0, 7, 2**40]), "number"),
    "long int64": (pa.array([2**60 + n for n in range(4)]), "text"),
    "long uint64": (pa.array([2**64 - n for n in range(1, 5)], pa.uint64()), "text"),
    "float": (pa.array([-1.5, 0.25, 3e-7]), "number"),
    "decimal": (pa.array([Decimal("1.10"), Decimal("-250.75"), Decimal("3.00")]), "number"),
    "boolean": (pa.array([True, False]), "boolean"),
    "digit strings": (pa.array(["300", "850", "12"]), "number"),
    "codes": (pa.array(["007", "7", "250.0", "250.00"]), "text"),
    "string view": (pa.array(["red", "a string of over twelve bytes"], pa.string_view()), "text"),
    "binary": (pa.array([b"red", "grün".encode()]), "text"),
    "uuid": (pa.array([value.bytes for value in UUIDS], pa.uuid()), "text"),
    "list": (pa.array([[1], [1, 20], [300, 4, 5]]), "text"),
    "date": (pa.array([dt.date(1950, 1, 2), dt.date(2024, 2, 29)]), "date"),
    "time": (pa.array([dt.time(0, 0, 1), dt.time(18, 30)]), "time"),
    "nanoseconds": (pa.array([50, 950, 10**9 + 1], pa.duration("ns")), "time"),
    "zoned, east": (pa.array(EXTREME_INSTANTS, pa.timestamp("us", "Asia/Tokyo")), "date"),
    "zoned, west": (pa.array(EXTREME_INSTANTS, pa.timestamp("us", "America/Lima")), "date"),
    "zoned nanoseconds": (
        pa.array([-(2**63) + 808, 2**63 - 808, 0], pa.timestamp("ns", "Asia/Tokyo")),
        "date",
    ),
}


def get_python_cells(array):
    if pa.types.is_timestamp(array.type):
        array = array.cast(pa.timestamp(array.type.unit, "UTC"))
    return array.to_pylist()


def format_cell(cell):
    if isinstance(cell, pd.Timedelta):
        return f"0:00:{cell.value / 1e9:012.9f}"
    return "NA" if cell is None else cell.decode() if isinstance(cell, bytes) else str(cell)


def build_containers(name, table, directory):
    """Return `table` in each container, and as read from each file format."""
    cells = get_python_cells(table["a"].combine_chunks())
    containers = {
        "arrow": table,
        "pandas with Arrow dtypes": table.to_pandas(types_mapper=pd.ArrowDtype),
        "dicts": [{"a": cell} for cell in cells],
        "pandas objects": pd.DataFrame({"a": pd.Series(cells, dtype=object)}),
        "polars": pl.DataFrame({"a": pl.Series(cells, dtype=pl.Object)})
        if name == "uuid"
        else pl.from_arrow(table),
    }
    if name != "uuid":  # pandas has no such dtype
        nullable = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
        containers["pandas"] = table.to_pandas(types_mapper=nullable.get)
    parquet.write_table(table, directory / "t.parquet")
    with (directory / "t.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["a"], *([format_cell(cell)] for cell in cells)])
    book = openpyxl.Workbook()
    is_native = name in ("int64", "float", "decimal", "boolean", "date", "time")
    for cell in ["a", *cells]:
        book.active.append([cell if is_native and cell is not None else format_cell(cell)])
    book.save(directory / "t.xlsx")
    for suffix in "parquet", "csv", "xlsx":
        containers[suffix] = read_table(directory / f"t.{suffix}", header=True)
    return containers


@pytest.mark.parametrize("name", CASES)
def test_parsed_values_are_independent_of_container_and_batch(name, tmp_path):
    values, expected_kind = CASES[name]
    rng = np.random.default_rng(len(name))
    indices = rng.integers(len(values), size=ROW_COUNT)
    is_missing = np.arange(ROW_COUNT) % 10 == 3
    cells = [
        values[:0] if missing else values[i : i + 1]
        for i, missing in zip(indices, is_missing, strict=True)
    ]
    array = pa.concat_arrays([cell if len(cell) else pa.nulls(1, values.type) for cell in cells])
    containers = build_containers(name, pa.table({"a": array}), tmp_path)

    schema, expected = fit_schema(to_named_table(containers["arrow"]))
    assert len(np.unique(expected.values[~is_missing])) == len(values)
    for container_name, container in containers.items():
        own_schema, own_rows = fit_schema(to_named_table(container))
        assert own_schema.columns[0].kind == expected_kind, container_name
        np.testing.assert_allclose(
            own_rows.values, expected.values, rtol=1e-14, err_msg=container_name
        )
        for rows in slice(None), slice(65), slice(20), *(slice(i, i + 1) for i in range(8)):
            actual = schema.parse_table(to_named_table(container[rows]).select_columns(["a"]))
            message = f"{container_name}, {rows}"
            np.testing.assert_allclose(
                actual.values, expected.values[rows], rtol=1e-14, err_msg=message
            )
            assert not actual.notes, message


@pytest.mark.parametrize("row_count", [4, ROW_COUNT])
def test_categorical_of_long_integers_is_not_rounded_beside_a_missing_cell(row_count):
    codes = [2**61 + index % 3 for index in range(row_count)]
    schema, expected = fit_schema(to_named_table({"a": pd.Categorical(codes * 2)}))
    cells = [*codes[:-1], None]
    categorical = pd.Categorical(pd.array(cells, "Int64"), sorted(set(codes)))
    for X in (
        {"a": cells},
        {"a": categorical},
        pl.DataFrame({"a": pl.Series(cells, dtype=pl.Int128)}),
    ):
        actual = schema.parse_table(to_named_table(X).select_columns(["a"]))
        np.testing.assert_array_equal(actual.values[:-1], expected.values[: row_count - 1])


def test_categorical_digits_are_text_in_every_container(tmp_path):
    frame = pd.DataFrame({"a": pd.Categorical(["1", "2", "30"] * 2)})
    frame.to_parquet(tmp_path / "t")
    arrow = pa.table(frame)
    for X in (
        frame,
        arrow,
        arrow.to_pandas(types_mapper=pd.ArrowDtype),
        pl.from_pandas(frame),
        read_table(tmp_path / "t"),
    ):
        assert fit_schema(to_named_table(X))[0].columns[0].kind == "text"
