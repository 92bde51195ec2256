"""The encoding of each type of column, and its representations in training and prediction."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import r2_score

import jaxnn
from jaxnn.tabular.encoding import lookups, training_data
from jaxnn.tabular.encoding.fitting import fit_encoding
from jaxnn.tabular.ensemble import MIN_LOOKUP_ROWS
from jaxnn.tabular.inputs import build_training_table, to_table
from jaxnn.tabular.tasks import Task
from tests.frames import (
    fit_mixed_table,
    ignore_column_warnings,
    make_classifier,
    make_mixed_table,
    make_regressor,
)

DAYS = pd.date_range("2020-01-01", periods=200)
slow = pytest.mark.slow


def fit_training_data(X, y):
    weights = np.ones(len(y))
    table = build_training_table(to_table(X), Task.fit(y, weights), y, weights, None, None)
    return fit_encoding(table, np.random.default_rng(0))


@slow
def test_all_column_types_are_learned_and_large_numbers_keep_their_precision():
    frame, y = make_mixed_table(2000)
    model = fit_mixed_table(make_regressor(), frame, y + 1e12)
    frame, y = make_mixed_table(seed=1)
    assert r2_score(y, model.predict(frame) - 1e12) > 0.93


@pytest.mark.slow
@ignore_column_warnings
@pytest.mark.parametrize("hidden_layer_sizes", [(16, 8), ()])
@pytest.mark.parametrize("row_count", [100, 600])
def test_lookup_prediction_matches_dense_prediction(hidden_layer_sizes, row_count):
    """A column is looked up if it has many levels, or many bins, which needs the 600 rows."""
    frame, y = make_mixed_table(row_count)
    frame["town"] = [f"t{i % 11}" for i in range(row_count)]
    frame["floor"] = np.arange(row_count) % 5
    frame["street"] = [f"s{i % (row_count // 2)}" for i in range(row_count)]
    model = make_classifier(hidden_layer_sizes=hidden_layer_sizes, max_iter=9).fit(frame, y // 2)
    spec = model.ensemble_.encoding.features
    numbers, _, _ = lookups.select_slots(spec.piecewise_linear, lookups.MIN_LOOKUP_BINS)
    categories, _, _ = lookups.select_slots(spec.one_hot, lookups.MIN_LOOKUP_LEVELS)
    assert bool(len(numbers)) == (row_count > 100) and len(categories) >= 2
    assert set(spec.piecewise_linear) - set(numbers) and set(spec.one_hot) - set(categories)
    frame.loc[2:3, "town"] = ["unseen", None]
    frame.loc[:1, "size"] = [-1e30, 1e30]
    actual = model.predict_proba(frame.iloc[np.arange(MIN_LOOKUP_ROWS + 1) % row_count])
    np.testing.assert_allclose(actual[:row_count], model.predict_proba(frame), atol=1e-5)


@slow
@ignore_column_warnings
def test_target_encoding_learns_thousands_of_levels_without_leakage(rng):
    shop, effects = rng.integers(2000, size=12_000), rng.normal(size=2000)
    frame = "n" + pd.DataFrame({"shop": shop, "noise": rng.integers(5000, size=12_000)}).astype(str)
    frame["id"], y = [f"id{i}" for i in range(12_000)], effects[shop] + rng.normal(0, 0.3, 12_000)
    with pytest.warns(jaxnn.ColumnWarning, match="'id' is not used"):
        model = make_regressor().fit(frame[:10_000], y[:10_000])
    assert model.network_.inputs <= 128 and model.score(frame[10_000:], y[10_000:]) > 0.85
    assert b"id17" not in pickle.dumps(model)


def test_numeric_strings_are_numbers_and_zero_padded_codes_are_text(rng):
    values = rng.normal(size=200).round(3)
    frame = pd.DataFrame({"charge": [" ", *map(str, values[1:])], "code": ["007", "7"] * 100})
    model = make_regressor().fit(frame, values)
    assert model.columns_["kind"].tolist() == ["number", "text"]
    assert model.score(frame, values) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize(
    "column",
    [
        ["", *DAYS[1:].strftime("%Y-%m-%d")],
        ["", *range(1, 200)],
        ["?", *map(str, range(1, 200))],
        DAYS.to_period("D"),
        pd.date_range("2020-01-01", periods=200, freq="min").time,
    ],
)
def test_ordered_values_of_any_type_are_interpolated(column):
    frame, y = pd.DataFrame({"a": column}), np.arange(200)
    model = make_regressor().fit(frame[::2], y[::2])
    assert model.score(frame[1::2], y[1::2]) > 0.9 and model.score(frame[1::8], y[1::8]) > 0.9


@pytest.mark.slow
def test_category_codes_match_across_types():
    y = np.arange(300) % 3
    frame = pd.DataFrame({"long": pd.Categorical(y + 10**17), "other": np.arange(300) // 150 / 2})
    model = make_regressor().fit(frame, y)
    frame.loc[0, "long"] = np.nan
    for row_count in (5, 300):
        np.testing.assert_allclose(model.predict(frame[:row_count])[1:], y[1:row_count], atol=0.1)
    model = make_regressor().fit(pd.DataFrame({"code": [f"0{n}" for n in y]}), y)
    np.testing.assert_allclose(model.predict(pd.DataFrame({"code": y})), y, atol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("density", [0.02, 0.5])
def test_packed_and_sparse_training_rows_expand_to_the_dense_inputs(monkeypatch, density):
    x = sparse.random_array((300, 200), density=density, format="csr", rng=0)
    y = x @ np.arange(200.0)
    expected = fit_training_data(x.toarray(), y).get_inputs()
    monkeypatch.setattr(training_data, "MAX_EXPANDED_BYTES", 0)
    packed, expand_batch = fit_training_data(x, y).build_array()
    assert packed.shape[1] < (50 if density < 0.1 else 250)
    np.testing.assert_allclose(expand_batch(packed), expected, atol=1e-3)


@slow
def test_sparse_batches_train_like_dense_rows(monkeypatch):
    x = sparse.random_array((300, 200), density=0.02, format="csr", rng=0)
    y = x @ np.arange(200.0)
    expected = make_regressor(max_iter=2).fit(x.toarray(), y).predict(x)
    monkeypatch.setattr(training_data, "MAX_EXPANDED_BYTES", 0)
    actual = make_regressor(max_iter=2).fit(x, y).predict(x)
    np.testing.assert_allclose(actual, expected, atol=0.01 * y.std())


@slow
def test_long_table_is_expanded_by_batch_and_keeps_a_rare_column(rng):
    x = rng.normal(size=(400_000, 20))
    x[:, 0] = np.arange(len(x)) == 123
    tracemalloc.start()
    model = make_regressor(max_iter=1, batch_size=4096, hidden_layer_sizes=8).fit(x, x[:, 1])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1.5 * x.nbytes < 4 * len(x) * model.network_.inputs / 4
    assert 0 in model.ensemble_.encoding.features.soft_clipped


@pytest.mark.parametrize(
    ("column_count", "bin_count"), [(4, 20), (40, 8), (100, 4), (200, 3), (320, 2)]
)
def test_bin_counts_match_the_manual(rng, column_count, bin_count):
    x = rng.normal(size=(400, column_count))
    spec = fit_training_data(x, x[:, 0]).encoding.features
    assert np.bincount(spec.piecewise_linear).tolist() == [bin_count] * column_count


@pytest.mark.parametrize("outlier", [1e7, -1e30])
@pytest.mark.slow
def test_outlier_does_not_distort_a_mostly_constant_column(rng, outlier):
    fee = np.where(rng.random(2000) < 0.1, rng.uniform(6, 50, 2000), 5)
    x, y = fee[:, None].copy(), np.sqrt(fee)
    x[0] = outlier
    assert make_regressor().fit(x[:1500], y[:1500]).score(x[1500:], y[1500:]) > 0.99
