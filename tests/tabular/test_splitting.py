"""Splits by group and time, and the detection of duplicate rows."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse, special
from sklearn.metrics import log_loss

from jaxnn.schema.fitting import fit_schema
from jaxnn.tabular.duplicates import find_identifier_columns
from jaxnn.tabular.encoding.fitting import fit_encoding
from jaxnn.tabular.inputs import build_training_table, to_table
from jaxnn.tabular.splitting import SplitError, Splitter, build_splitter, rank_timestamps
from jaxnn.tabular.tasks import Task
from jaxnn.tabular.training.members import select_validation_rows
from tests.frames import make_classifier, make_regressor


def make_splitter(X, y, **options):
    return build_splitter(*fit_schema(to_table(X)), np.asarray(y), **options)


def make_independent_splitter(row_count, **options):
    return make_splitter(np.arange(row_count)[:, None], np.zeros(row_count), **options)


@pytest.mark.parametrize("seed", range(5))
def test_group_folds_are_balanced_and_keep_groups_intact(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(rng.integers(100, 900), size=2000)
    folds = make_independent_splitter(2000, groups=groups).assign_folds(8, rng)
    assert pd.Series(folds).groupby(groups).nunique().max() == 1
    assert abs(np.bincount(folds) - 250).max() <= np.bincount(groups).max()


@pytest.mark.parametrize("seed", range(3))
def test_time_splits_keep_equal_timestamps_together_and_test_on_later_rows(seed):
    rng = np.random.default_rng(seed)
    years = rng.integers(1950, 2020, 2000).astype(float)
    years[:20] = np.nan
    splitter, dated = make_independent_splitter(2000, timestamps=years), np.nan_to_num(years)
    by_fold = pd.Series(dated).groupby(splitter.assign_folds(8, rng))
    periods = by_fold.agg(["min", "max"]).sort_values("min")
    assert periods.index.tolist() == [6, 5, 4, 3, 2, 1, 0, 7]
    assert (periods["max"].values[:-1] < periods["min"].values[1:]).all()
    is_test = splitter.select_test_rows(seed)
    assert dated[~is_test].max() < dated[is_test].min() and abs(is_test.sum() - 400) < 25
    backtests = [tuple(map(np.flatnonzero, pair)) for pair in splitter.get_calibration_splits(rng)]
    for earlier, later in backtests:
        assert dated[earlier].max() < dated[later].min() and abs(len(later) - 200) < 50
        assert len(earlier) == (dated < dated[later].min()).sum()
    assert len(backtests) > 1 and dated[backtests[-1][1]].max() == dated.max()


def test_test_set_has_the_groups_that_start_last():
    groups = np.repeat(np.arange(10), 5)
    splitter = make_independent_splitter(50, groups=groups, timestamps=groups + np.arange(50) % 5)
    np.testing.assert_array_equal(splitter.select_test_rows(0), groups >= 8)
    panel = make_independent_splitter(50, groups=groups, timestamps=np.arange(50) % 5)
    with pytest.raises(SplitError, match="all groups start at one time"):
        panel.select_test_rows(0)


def test_stratified_test_set_never_takes_the_only_row_of_a_class():
    classes = np.r_[np.zeros(80, int), np.ones(20, int), 2, 3, 4]
    for seed in range(20):
        is_test = Splitter(np.arange(103)).select_test_rows(seed, classes)
        assert np.bincount(classes[is_test], minlength=5).tolist() == [17, 4, 0, 0, 0]


def test_test_set_skips_a_dominant_group_and_includes_a_rare_class():
    groups = np.repeat(np.arange(41), [150] + [5] * 40)
    classes = ((np.arange(350) % 5 == 4) & (groups > 35)).astype(int)
    for seed in range(20):
        is_test = make_independent_splitter(350, groups=groups).select_test_rows(seed, classes)
        assert is_test.sum() == 70 and 0 < classes[is_test].sum() < 5


@pytest.mark.parametrize(
    "timestamps",
    [
        [2010, 1999, None, 2010],
        ["2010", "1999-03", None, "2010-01-01"],
        [datetime.date(2010, 1, 1), datetime.date(1999, 1, 1), None, datetime.date(2010, 1, 1)],
        np.array(["2010", "1999", "NaT", "2010"], "datetime64[ns]"),
        pd.Series(pd.to_datetime(["2010", "1999", None, "2010"], utc=True)),
        pd.PeriodIndex(["2010", "1999", None, "2010"], freq="Y"),
        pd.array([2010, 1999, None, 2010], "Int64"),
        pl.Series([2010, 1999, None, 2010]),
        np.ma.masked_equal([2010, 1999, 0, 2010], 0),
    ],
)
def test_timestamp_types_give_the_same_ranks(timestamps):
    np.testing.assert_array_equal(rank_timestamps(timestamps, 4), [2, 1, np.nan, 2])


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("groups", [1, 2], "each of 3 rows"),
        ("groups", [1, None, 2], "missing.*row 1"),
        ("groups", np.ma.masked_equal([1, -9, 2], -9), "missing.*row 1"),
        ("groups", "aaa", "each of"),
        ("groups", [7] * 3, "two or more"),
        ("timestamps", [1, 2], "each of 3 rows"),
        ("timestamps", [5, 5, None], "two or more"),
        ("timestamps", ["01/02/2020", "03/02/2020", "soon"], "ISO 8601"),
        ("timestamps", [1, "2020-01-01", 2], "one type"),
    ],
)
def test_invalid_groups_and_timestamps_raise(name, values, message):
    with pytest.raises(ValueError, match=f"{name} must.*{message}"):
        make_regressor().fit([[1], [2], [3]], [1, 2, 3], **{name: values})


def test_duplicates_are_detected_despite_identifier_columns(rng):
    x, y, indices = rng.normal(size=(200, 4)), rng.integers(2, size=200), np.arange(400) % 200
    wide = np.c_[x, np.eye(200), np.eye(200)][indices]
    frame = pd.DataFrame(x[indices])
    for X in [
        wide,
        sparse.csr_array(wide),
        sparse.csr_array(np.c_[wide, np.arange(400)]),
        frame.assign(key=[f"id{i}" for i in range(400)]),
        frame.assign(row=rng.permutation(400)),
        frame.assign(orderId=rng.choice(10**8, 400, replace=False)),
    ]:
        np.testing.assert_array_equal(make_splitter(X, y[indices]).group_ids, indices)
    merged = make_splitter(x[indices], y[indices], groups=np.arange(400) // 50)
    np.testing.assert_array_equal(merged.group_ids, indices // 50)
    ordered = make_splitter(x[indices], y[indices], timestamps=np.arange(400))
    for split in ordered.assign_folds(8, rng), ordered.select_test_rows(0):
        np.testing.assert_array_equal(split[:200], split[200:])


def test_few_duplicates_of_two_continuous_columns_are_detected(rng):
    indices = np.arange(312) % 300
    x = rng.normal(size=(300, 2))[indices]
    np.testing.assert_array_equal(make_splitter(x, x[:, 0] > 0).group_ids, indices)


def test_oversampled_rows_of_coarse_columns_are_duplicates(rng):
    x, y = rng.integers(9, size=(900, 4)), np.arange(900) < 70
    indices = np.r_[np.arange(900), np.tile(np.arange(70), 5)]
    group_ids = make_splitter(x[indices], y[indices]).group_ids
    np.testing.assert_array_equal(group_ids[900:], np.tile(group_ids[:70], 5))


def test_equal_rows_are_not_duplicates_if_chance_or_remeasurement_explains_them(rng):
    remeasured = rng.normal(size=(200, 4))[np.arange(400) % 200]
    assert make_splitter(remeasured, rng.integers(2, size=400)).duplicate_count == 0
    coarse = rng.integers(4, size=(2000, 3))
    assert make_splitter(coarse, coarse.sum(axis=1)).duplicate_count == 0
    towns = rng.integers(100, size=2000)
    names = pd.DataFrame({"town": towns, "postcode": towns * 7}).astype("category")
    assert make_splitter(names, towns % 2).duplicate_count == 0


def test_identifier_columns_are_distinguished_from_integer_measurements(rng):
    keys = rng.choice(10**7, 100, replace=False)
    frame = pd.DataFrame(
        {
            "row": rng.permutation(100),
            "user_id": keys,
            "serial": np.sort(keys),
            "paid": keys,
            "age": rng.integers(200, size=100),
            "position": np.arange(100) + 0.5,
        }
    )
    assert find_identifier_columns(*fit_schema(to_table(frame))) == [0, 1, 2]
    assert find_identifier_columns(*fit_schema(to_table(frame[["row"]]))) == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxnn.ColumnWarning")
@pytest.mark.parametrize("has_groups", [False, True])
def test_related_rows_do_not_defeat_early_stopping(rng, has_groups):
    """Exact duplicates are detected. Near duplicates need `groups`."""
    x = rng.normal(size=(3400, 8))
    p = special.expit(x[:, 0] - x[:, 1])
    y, indices = rng.random(3400) < p, rng.permutation(np.repeat(np.arange(400), 6))
    repeated = x[indices] + has_groups * rng.normal(0, 1e-3, (2400, 8))
    groups = [f"p{index}" for index in indices] if has_groups else None
    model = make_classifier().fit(repeated, y[indices], groups=groups)
    assert log_loss(y[400:], model.predict_proba(x[400:])) < log_loss(y[400:], p[400:]) + 0.06


@pytest.mark.parametrize("name", ["groups", "timestamps"])
def test_group_or_period_with_most_rows_is_never_held_out(rng, name):
    x, values = rng.normal(size=(150, 1)), np.r_[np.zeros(144), 1, 1, 2, 2, 3, 3]
    arguments = {"groups": None, "timestamps": None, name: values}
    y, weights = x[:, 0], np.ones(150)
    table = build_training_table(to_table(x), Task.fit(y, weights), y, weights, **arguments)
    is_held_out = select_validation_rows(fit_encoding(table, rng), 8, rng)
    assert is_held_out.any(axis=1).all() and not is_held_out[:, values == 0].any()


def test_periods_that_only_repeat_the_first_one_raise(rng):
    x = np.tile(rng.normal(size=(50, 2)), (3, 1))
    with pytest.raises(SplitError, match="later rows repeat the first period"):
        make_classifier().fit(x, x[:, 0] > 0, timestamps=np.arange(150) // 50)
