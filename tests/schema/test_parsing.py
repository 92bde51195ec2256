"""Parsing cells, one at a time and with Arrow, and matching them to levels."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from jaxnn.schema.cells import Cells
from jaxnn.schema.column import MISSING_CODE, UNSEEN_CODE, Column
from jaxnn.schema.parsing import parse_cell
from jaxnn.schema.type_inference import ColumnProfile

HOUR, DAY = 3600, 86400


def get_seconds(text):
    return pd.Timestamp(text).timestamp()


@pytest.mark.parametrize(
    ("cell", "kind", "number"),
    [
        ("(1,200.50)", "number", -1200.5),
        ("($3.50)", "number", -3.5),
        ("$(3.50)", "number", -3.5),
        ("3.50-", "number", -3.5),
        ("−$3", "number", -3),
        (" $ -  ", "number", 0),
        ("USD 12", "number", 12),
        ("12.5 %", "number", 12.5),
        ("1-", "text", None),
        ("(3", "text", None),
        ("12%5", "text", None),
        ("2021-03", "date", get_seconds("2021-03-01")),
        ("3/2021", "date", get_seconds("2021-03-01")),
        ("Sept. 2021", "date", get_seconds("2021-09-01")),
        ("2021Q3", "date", get_seconds("2021-07-01")),
        ("March 3rd, 2021", "date", get_seconds("2021-03-03")),
        ("2021年3月4日", "date", get_seconds("2021-03-04")),
        ("2021-03-04T05:06-01:30", "date", get_seconds("2021-03-04 06:36")),
        ("Feb 23", "text", None),
        ("1/4000", "text", None),
        ("12:05 am", "time", 300),
        ("36:00:00", "time", 36 * HOUR),
        ("-1 days +23:00:00", "time", -HOUR),
        ("P1DT2H", "time", DAY + 2 * HOUR),
        ("2 hours 30 mins", "time", 2.5 * HOUR),
        ("250ms", "time", 0.25),
        ("#¡DIV/0!", "missing", None),
        (np.datetime64("2021-03-04"), "date", get_seconds("2021-03-04")),
        (pd.Period("2021-03"), "date", get_seconds("2021-03-01")),
        (np.timedelta64(2, "h"), "time", 2 * HOUR),
    ],
)
def test_parse_cell_returns_kind_and_value(cell, kind, number):
    parsed = parse_cell(cell)
    assert parsed.kind == kind and (number is None or parsed.primary == number)


CELL_POOLS = [
    ["1", "25", "-3", "+4"],
    ["1.5", "-0.25", "1e3", ".5"],
    ["1.234", "12.500", "7"],
    ["1,5", "1.234,5", "12"],
    ["1,234", "5,000,000", "1,234.5"],
    ["$1,200.50", "-$3", "$7", "$-2", "($4.50)"],
    ["5%", "7.5 %", "8"],
    ["12 EUR", "EUR 3.5", "EUR -2", "4EUR"],
    ["007", "12", "0"],
    ["01.5", "0.25", "00.1", "0"],
    ["9007199254740993", "1"],
    ["2024-01-02", "2024-01-02T03:04:05"],
    ["2024-01-02T03:04:05Z", "2024-01-02 03:04:05+02:00"],
    ["", "NA", " 3 ", "-", "nan", "inf"],
    ["word", "1/2/2024", "12:30", "TRUE", "(4)"],
]


def infer_from_blocks(blocks):
    profile = ColumnProfile(Column(), "column", "row")
    for lines, cells in blocks:
        profile.add(cells, lines)
    column, _, _, invalid_cells, ambiguous_cell = profile.infer(Column(), [])
    if invalid_cells or ambiguous_cell or column.is_text:
        return column.kind, bool(invalid_cells), bool(ambiguous_cell and not invalid_cells)
    numbers = np.concatenate([cells.to_numbers(column) for _, cells in blocks])
    has_fractions = any(
        (column.decimal or ".") in f.marks or f.trait == "long" for f in profile.counts
    )
    return column.kind, has_fractions, np.nan_to_num(numbers, nan=-1).tolist()


@pytest.mark.parametrize("seed", range(150))
def test_vectorized_parsing_agrees_with_parse_cell(seed):
    rng = np.random.default_rng(seed)
    values = rng.choice(CELL_POOLS[seed % len(CELL_POOLS)], rng.integers(1, 4))
    cells = rng.choice(values, 100).tolist()
    other_pool = CELL_POOLS[rng.integers(len(CELL_POOLS))]
    cells[rng.integers(100)] = rng.choice(other_pool if seed % 2 else values)
    single_cells = [([i], Cells(np.array([cell], object))) for i, cell in enumerate(cells)]
    assert infer_from_blocks([(range(100), Cells(pa.array(cells)))]) == infer_from_blocks(
        single_cells
    )


@pytest.mark.parametrize(
    ("cell", "expected_level"),
    [
        ("A", "A"),
        (" a", "a"),
        ("B", "b "),
        (7, "007"),
        ("7.0", "007"),
        (2.0, "2"),
        ("january", "Jan"),
        (True, "TRUE"),
        ("NA", "NA"),
        (None, "NA"),
        (0.12, "12%"),
        (1.2, "1.20"),
        ("1,20", "1.20"),
        ([3, 14], "[ 3 14]"),
        (b"red", "b'red'"),
        ("002", None),
        ("c", None),
        ("1.2", None),
        ("1.200", None),
    ],
)
def test_level_matching_is_loose_unless_the_spelling_can_matter(cell, expected_level):
    levels = (
        "a",
        "A",
        "b ",
        "007",
        "2",
        "02",
        "Jan",
        "TRUE",
        "NA",
        "12%",
        "1.20",
        "[ 3 14]",
        "b'red'",
    )
    expected = UNSEEN_CODE if expected_level is None else levels.index(expected_level)
    assert Column("text", levels=levels, has_exact_decimals=True).get_level_code(cell) == expected


def test_column_from_an_earlier_model_file_matches_any_number_of_decimals():
    column = Column.from_json({"kind": "text", "levels": ["3.2", "3.1"]})
    assert column.get_level_code("3.10") == 1


def test_missing_literal_does_not_match_a_level_in_another_case():
    assert Column("text", levels=("Na",)).get_level_code("NA") == MISSING_CODE


def test_stored_keys_of_a_column_are_stable():
    stored = {
        "kind": "number", "declared": True, "missing": ["-9"], "decimal": ",", "day_first": False,
        "date_format": "%y", "zoned": True, "symbol": "%", "percent": True, "levels": ["a"],
        "exact": True, "words": True,
    }  # fmt: skip
    column = Column.from_json(stored)
    assert column.to_json() == stored and Column().to_json() == {}
    assert column.is_declared and column.has_percent_scale and column.missing_values == ("-9",)


def test_to_text_can_keep_padding():
    cells = Cells(pa.array([" b ", "", "NA"]))
    assert cells.to_text().to_pylist() == ["b", None, None]
    assert cells.to_text(raw=True, trim=False).to_pylist() == [" b ", None, "NA"]
