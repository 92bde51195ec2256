"""A generated table gives the same predictions from every format, through every interface."""

import csv
import datetime as dt
import itertools
import json
from typing import NamedTuple

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest

import jaxnn
from tests.onnx_session import open_onnx_session

pytestmark = pytest.mark.filterwarnings("ignore::jaxnn.schema.errors.TableWarning")

ROW_COUNT = 150
BOOLEAN_PAIRS = [
    ("FALSE", "TRUE"),
    ("False", "True"),
    ("no", "Yes"),
    "NY",
    ("FALSCH", "WAHR"),
    "01",
]


class GeneratedColumn(NamedTuple):
    cells: list
    formatters: list  # each converts a cell to a string
    effect: np.ndarray  # the column's contribution to the target


def make_date_formatters(*formats):
    return [lambda value, format=format: value.strftime(format) for format in formats]


def generate_columns(rng):
    member, code, grade, city = (rng.integers(n, size=ROW_COUNT) for n in (2, 3, 3, 3))
    rate, price = rng.integers(20, 990, ROW_COUNT) / 1000, rng.normal(0, 3000, ROW_COUNT).round(2)
    days, months = rng.integers(900, size=ROW_COUNT), rng.integers(40, size=ROW_COUNT)
    minutes, waits = rng.integers(1440, size=ROW_COUNT), rng.integers(60, 200_000, ROW_COUNT)
    days[0] = 24  # January 25 determines the order of day and month
    swap_marks = str.maketrans(",.", ".,")
    return {
        "member": GeneratedColumn(
            member.astype(bool).tolist(), [pair.__getitem__ for pair in BOOLEAN_PAIRS], member
        ),
        "zip": GeneratedColumn(
            [[2134, 7001, 90210][i] for i in code], ["{:05}".format, str], code % 2
        ),
        "grade": GeneratedColumn(grade.tolist(), [str, "{:.1f}".format], grade),
        "city": GeneratedColumn(
            [["Oslo", "New York", "Århus"][i] for i in city],
            [str, str.upper, str.lower, "  {} ".format],
            city,
        ),
        "rate": GeneratedColumn(
            rate.tolist(), ["{:.1%}".format, lambda r: f"{100 * r:.1f} %"], rate
        ),
        "price": GeneratedColumn(
            price.tolist(),
            [
                "${:,.2f}".format,
                lambda p: f"${p:,.2f}" if p >= 0 else f"(${-p:,.2f})",
                lambda p: f"{p:,.2f}".translate(swap_marks),
                str,
            ],
            price / 3000,
        ),
        "day": GeneratedColumn(
            [dt.date(2021, 1, 1) + dt.timedelta(int(n)) for n in days],
            make_date_formatters(
                "%Y-%m-%d", "%m/%d/%Y", "%d.%m.%y", "%d %b %Y", "%A, %B %d, %Y", "%FT%TZ"
            ),
            days / 500,
        ),
        "month": GeneratedColumn(
            [dt.date(2020 + n // 12, 1 + n % 12, 1) for n in months],
            make_date_formatters("%Y-%m", "%m/%Y", "%b %Y", "%B %Y", "%b-%y", "%Y-%m-%d"),
            months / 20,
        ),
        "at": GeneratedColumn(
            [dt.time(n // 60, n % 60) for n in minutes],
            make_date_formatters("%H:%M", "%H:%M:%S", "%I:%M %p"),
            minutes / 700,
        ),
        "wait": GeneratedColumn(
            [dt.timedelta(seconds=int(n)) for n in waits],
            [
                str,
                lambda t: str(pd.Timedelta(t)),
                lambda t: pd.Timedelta(t).isoformat(),
                lambda t: f"{int(t.total_seconds()) // 60}m {t.seconds % 60}s",
            ],
            waits / 1e5,
        ),
    }


def choose_formatter(column, rng):
    return column.formatters[rng.integers(len(column.formatters))]


def get_rows(table):
    return [list(table), *zip(*table.values(), strict=True)]


def build_sources(columns, y, rng, directory):
    """Return the table as files, as containers and as typed cells. Text formats are random."""
    missing_masks = {name: rng.random(ROW_COUNT) < 0.05 for name in columns}
    missing_masks["day"][0] = False

    def build_table(as_text):
        formatters = {name: choose_formatter(column, rng) for name, column in columns.items()}
        return {
            name: [
                None if is_missing else formatters[name](cell) if as_text else cell
                for cell, is_missing in zip(column.cells, missing_masks[name], strict=True)
            ]
            for name, column in columns.items()
        } | {"y": y.tolist()}

    typed_table = build_table(as_text=False)
    for name, delimiter in ("commas.csv", ","), ("tabs.txt", "\t"):
        with (directory / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=delimiter).writerows(get_rows(build_table(as_text=True)))
    for name, table in ("typed.xlsx", typed_table), ("text.xlsx", build_table(as_text=True)):
        book = openpyxl.Workbook()
        for row in get_rows(table):
            book.active.append(row)
        for cell in book.active["E"]:
            cell.number_format = "0.0%"
        book.save(directory / name)
    # The other formats cannot mark a number as a percentage, so they get strings with a % sign.
    typed_table["rate"] = build_table(as_text=True)["rate"]
    pl.DataFrame(typed_table).write_parquet(directory / "typed.parquet")
    pl.DataFrame(build_table(as_text=True)).write_parquet(directory / "text.parquet")
    containers = {
        "pandas": pl.DataFrame(typed_table).to_pandas(),
        "pandas text": pd.DataFrame(build_table(as_text=True)),
        "read_csv": pd.read_csv(directory / "commas.csv"),
        "polars": pl.DataFrame(typed_table),
        "polars text": pl.DataFrame(build_table(as_text=True)),
        "dict": typed_table,
        "dicts": [
            dict(zip(typed_table, row, strict=True))
            for row in get_rows(build_table(as_text=True))[1:]
        ],
    }
    return {path.name: path for path in sorted(directory.iterdir())}, containers, typed_table


def drop_target(container):
    if isinstance(container, list):
        return list(map(drop_target, container))
    if isinstance(container, dict):
        return {name: cells for name, cells in container.items() if name != "y"}
    return container[[name for name in container.columns if name != "y"]]


def convert_to_number(cell):
    if isinstance(cell, dt.date):
        return 86400 * (cell - dt.date(1970, 1, 1)).days
    if isinstance(cell, dt.time):
        return 3600 * cell.hour + 60 * cell.minute
    return cell.total_seconds() if isinstance(cell, dt.timedelta) else cell


def predict_with_onnx(model, columns, typed_table, rng, path):
    """Pass strings in a random format, and numbers as the model's metadata specifies."""
    jaxnn.export(model, path)
    session, feed = open_onnx_session(path), {}
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["columns"])
    for graph_input in session.get_inputs():
        name = graph_input.name
        pairs = zip(typed_table[name], columns[name].cells, strict=True)
        cells = [None if masked is None else cell for masked, cell in pairs]
        if graph_input.type == "tensor(string)":
            formatter = choose_formatter(columns[name], rng)
            values = np.array(["" if cell is None else formatter(cell) for cell in cells], object)
        else:
            scale = 100 if "12% is 12" in metadata[name]["pass"] else 1
            numbers = [
                np.nan if cell is None else scale * convert_to_number(cell) for cell in cells
            ]
            values = np.array(numbers, "f8" if "double" in graph_input.type else "f4")
        feed[name] = values[:, None]
    return session.run(None, feed)[0]


SOURCES = ["commas.csv", "typed.xlsx", "text.xlsx", "typed.parquet", "text.parquet", "tabs.txt"]
SOURCES += ["pandas", "pandas text", "read_csv", "polars", "polars text", "dict", "dicts"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "source"),
    [
        pytest.param(seed, source, marks=[pytest.mark.slow] * (seed > 1))
        for seed, source in enumerate(SOURCES)
    ],
)
def test_predictions_are_equal_for_every_source(seed, source, cli, tmp_path):
    rng = np.random.default_rng(seed)
    columns = generate_columns(rng)
    y = sum(column.effect for column in columns.values())
    (tmp_path / "sources").mkdir()
    files, containers, typed_table = build_sources(columns, y, rng, tmp_path / "sources")
    model_path = tmp_path / "model"
    if source in files:
        assert not cli("fit", files[source], "--target", "y", "--quick", "-o", model_path).status
    else:
        model = jaxnn.MLPRegressor(quick=True, random_state=0)
        jaxnn.save(model.fit(drop_target(containers[source]), y), model_path)
    model = jaxnn.load(model_path)
    assert model.columns_["used"].all()
    assert model.columns_["kind"].drop("zip").tolist() == [
        "boolean", "number", "text", "number", "number", "date", "date", "time", "time",
    ]  # fmt: skip

    expected = model.predict(containers["dict"])
    assert np.corrcoef(expected, y)[0, 1] > 0.9
    predictions = {name: model.predict(container) for name, container in containers.items()}
    for name, file in files.items():
        result = cli("predict", model_path, file)
        assert not result.err, name
        predictions[name] = result.csv()["prediction"].astype(float)
        predictions[f"read_table of {name}"] = model.predict(jaxnn.read_table(file))
    for name, actual in predictions.items():
        np.testing.assert_allclose(actual, expected, atol=1e-3, err_msg=name)
    for name, size in itertools.product(["pandas", "pandas text", "polars", "dicts"], [1, 9]):
        np.testing.assert_allclose(
            model.predict(containers[name][:size]), expected[:size], atol=1e-3
        )
    # This is last, because it skips the test if onnxruntime is not installed.
    actual = predict_with_onnx(model, columns, typed_table, rng, tmp_path / "model.onnx")
    np.testing.assert_allclose(actual, expected, atol=1e-3)
