"""Fitting a schema, and parsing new rows with it."""

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

import jaxnn
from jaxnn.schema.fitting import describe_columns, fit_schema
from jaxnn.schema.schema import ParsedRows, concatenate_rows
from jaxnn.schema.table import to_named_table


def fit_table(X):
    return fit_schema(to_named_table(X))


def parse_rows(schema, X):
    return schema.parse_table(to_named_table(X).select_columns(schema.names))


def fit_model(X):
    y = np.arange(len(X)) % 7
    return jaxnn.MLPRegressor(8, n_members=1, max_iter=2, random_state=0).fit(X, y)


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["yes", "No", "Y", "TRUE", "?"], "boolean"),
        (["T", "Y", "N"], "text"),
        (["yes", "no", "maybe"], "text"),
        (pd.Categorical(["yes", "no"]), "text"),
        (pd.Categorical(["2020-01-01", "2020-01-02"]), "text"),
        (["1", "2", "more"], "number"),
        (["1", "2", "3"], "number"),
        (["01", "2", "3"], "text"),
        ([2**60, 2**60 + 1], "text"),
        (pd.Categorical(["1", "2"]), "text"),
        ([*map(str, range(40)), "unknown"], "number"),
        (["$5", "$7"], "number"),
        (["$5", "€5", "$6", "free"], "text"),
        (["007", "7", "8", "unknown"], "text"),
        ([2**60, 2**60 + 1, "unknown"], "text"),
        (["20s", "30s"], "text"),
        (["2011-12", "2012-13"], "text"),
        (["16:10", "16:9"], "text"),
        ([dt.time(1), "02:30"], "time"),
        ([[1], [2, 3]], "text"),
    ],
)
@pytest.mark.parametrize("repeat_count", [3, 50, 700])
def test_inferred_kind_is_independent_of_row_count(cells, kind, repeat_count):
    series = pd.Series(cells)
    schema, _ = fit_table(series.take(np.tile(series.index, repeat_count)).to_frame())
    assert schema.columns[0].kind == kind


def test_read_table_options_carry_over_to_the_schema(tmp_path, rng):
    frame = pd.DataFrame(
        {
            "size": np.r_[rng.normal(size=99).round(3), -200],
            "day": ["2024-01-01", "2024-01-02"] * 50,
            "motor": [f"{900 + i} cc" for i in range(100)],
            "logged": [f"23/06/{1 + i % 28:02}" for i in range(100)],
        }
    )
    frame.to_csv(tmp_path / "t.csv", index=False)
    options = {
        "kinds": {"day": "text", "motor": "number"},
        "missing": [-200],
        "date_format": "%y/%m/%d",
    }
    table = jaxnn.read_table(tmp_path / "t.csv", **options)
    schema, rows = fit_table(table)
    assert [column.kind for column in schema.columns] == ["number", "text", "number", "date"]
    for row_count in 1, 100:
        np.testing.assert_array_equal(
            parse_rows(schema, frame[:row_count]).values, rows.values[:row_count]
        )
    assert parse_rows(schema, frame.assign(motor="1.2 l")).notes == [
        "column 'motor' has l where it had cc"
    ]
    converted = table.assign(day=pd.to_datetime(table["day"]))
    assert fit_table(converted)[0].columns[1].kind == "date"


def test_fit_warns_once_about_unused_and_doubtful_columns(rng):
    X = pd.DataFrame(
        {
            "size": ["lost", *rng.normal(size=99).round(3).astype(str)],
            "same": "x",
            "none": None,
            "id": [f"n{i}" for i in range(100)],
            "day": ["01/02/2024", "03/04/2024"] * 50,
            "city": ["Oslo", "oslo", "Bern", " Bern"] * 25,
        }
    )
    with pytest.warns(jaxnn.ColumnWarning) as caught:
        model = fit_model(X)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert str(caught[0].message).splitlines() == [
        "Column 'size' holds numbers, so 'lost' is read as missing.",
        "Column 'day' is read as text: the order of day, month and year is ambiguous in "
        "'01/02/2024'.",
        "Column 'city' has both 'Oslo' and 'oslo', which stay different values.",
        "Column 'same' is not used: it is constant.",
        "Column 'none' is not used: it is empty.",
        "Column 'id' is not used: no value occurs twice, as in an identifier or in free text with "
        "no predictive words.",
    ]
    assert model.columns_["used"].tolist() == [True, False, False, False, True, True]
    assert model.columns_.loc["same", "reason"] == "it is constant"
    assert model.columns_.loc["city", "values"] == "'Bern', 'Oslo', 'oslo'"
    np.testing.assert_array_equal(model.predict(X.assign(none="anything")), model.predict(X))


HOURS = pd.date_range("2024-01-01", periods=40, freq="h")


@pytest.mark.parametrize("row_count", [1, 100])
@pytest.mark.parametrize(
    ("training_cells", "cell", "note"),
    [
        ([f"${n}.50" for n in range(40)], "3,50 €", "has € where it had $"),
        (np.linspace(0.1, 0.9, 40), "0.5%", "12% is read as 0.12"),
        (np.linspace(10, 90, 40), "50%", "12% is read as 12"),
        (HOURS.tz_localize("Asia/Tokyo"), "2024-01-01 09:00", "no time zone where it had one"),
        (HOURS.strftime("%FT%T+02:00"), dt.datetime(2024, 1, 1, 9), "no time zone"),
        (HOURS, "2024-01-01 09:00+02:00", "a time zone where it had none"),
        (HOURS.tz_localize("Asia/Tokyo"), "2024-01-01T09:00Z", None),
        (pd.date_range("2024-01-01", periods=40), "2024-01-01T00:00Z", None),
        ([f"{n}%" for n in range(40)], 12.5, None),
    ],
)
def test_changed_symbol_or_time_zone_is_reported(training_cells, cell, note, row_count, tmp_path):
    schema, _ = fit_table(pd.DataFrame({"a": training_cells}))
    frame = pd.DataFrame({"a": [cell] * row_count})
    frame.assign(b=1).to_csv(tmp_path / "t.csv", index=False)
    for X in frame, jaxnn.read_table(tmp_path / "t.csv"):
        assert [note in actual for actual in parse_rows(schema, X).notes] == (
            [True] if note else []
        )


def test_percentages_from_read_table_take_the_training_scale(tmp_path):
    schema, _ = fit_table({"rate": np.linspace(0.01, 0.9, 40)})
    (tmp_path / "t.csv").write_text("RATE,b\n1%,1\n80%,1\n")
    table = jaxnn.read_table(tmp_path / "t.csv")
    for row_count in 1, 2:
        values = parse_rows(schema, table[:row_count]).values
        np.testing.assert_allclose(values[:, 0], [0.01, 0.8][:row_count])


def test_names_match_in_any_case_and_all_are_required():
    schema, rows = fit_table(X := pd.DataFrame({"a": [1, 2, 3], "b": [4.5, 6, 7]}))
    renamed = X[["b", "a"]].rename(columns=lambda name: f" {name.upper()}")
    np.testing.assert_array_equal(parse_rows(schema, renamed).values, rows.values)
    with pytest.raises(ValueError, match=r"lacks columns.*'b'"):
        parse_rows(schema, {"a": 1})


def test_date_order_follows_training_unless_the_batch_contradicts_it():
    days = pd.date_range("2023-01-01", periods=300)
    schema, _ = fit_table({"us": days.strftime("%m/%d/%Y"), "eu": days.strftime("%d/%m/%Y")})
    expected = parse_rows(schema, {"us": dt.date(2023, 3, 25), "eu": dt.date(2023, 11, 2)}).values
    for us in "03/25/2023", "25/03/2023":
        rows = parse_rows(schema, {"us": us, "eu": "02/11/2023"})
        assert rows.values.tolist() == expected.tolist() and not rows.notes
    rows = parse_rows(schema, {"us": ["25/03/2023", "02/11/2023"], "eu": ["02/11/2023"] * 2})
    assert rows.values[1, 0] == expected[0, 1]
    assert "'us' reads '02/11/2023' with the day first" in rows.notes[0]


def test_impossible_date_in_a_frame_is_an_error():
    with pytest.raises(ValueError, match="'day' holds dates; got '2024-02-30'"):
        fit_table({"day": ["2024-02-28", "2024-02-29", "2024-02-30"]})


def test_two_digit_year_of_unknown_position_is_rejected_at_predict():
    schema, _ = fit_table({"day": pd.date_range("2023-01-01", periods=9)})
    with pytest.raises(ValueError, match="order of day, month and year"):
        parse_rows(schema, {"day": "23/06/25"})


@pytest.mark.slow
def test_held_out_word_still_makes_its_column_text(cli, tmp_path):
    for row_index in range(5):
        opens = ["closed" if i == row_index else f"{8 + i % 3}:30" for i in range(10)]
        pd.DataFrame({"opens": opens, "y": np.arange(10) / 2}).to_csv(tmp_path / "t", index=False)
        assert not cli(
            "fit", tmp_path / "t", "--target", "y", "--quick", "-o", tmp_path / "m"
        ).status


def test_kept_input_column_is_verbatim_in_a_long_file(cli, tmp_path):
    prices = [f"{n / 10:.2f}" for n in range(20_000)]
    jaxnn.save(fit_model(pd.DataFrame({"price": np.arange(2000.0)})), tmp_path / "m")
    (tmp_path / "t").write_text("\n".join(["price", *prices]))
    output = cli("predict", tmp_path / "m", tmp_path / "t", "--keep", "price").csv()
    assert output["price"].tolist() == prices


def test_polars_times_keep_their_nanoseconds():
    schema, _ = fit_table(
        pl.DataFrame({"at": pl.Series(np.arange(100) * 10**11 + 7).cast(pl.Time)})
    )
    assert describe_columns(schema)["values"]["at"] == "7e-09 s to 9900 s"


def test_concatenate_rows_accepts_sparse_blocks():
    rows = concatenate_rows([ParsedRows(np.eye(2)), ParsedRows(sparse.csr_array([[0.0, 3]]))])
    assert rows.values.toarray().tolist() == [[1, 0], [0, 1], [0, 3]]
