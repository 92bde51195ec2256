"""Drift detection finds broken columns, and rarely warns on rows from the training distribution."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import jaxnn
from jaxnn.schema.drift import SIGNIFICANCE_LEVEL, DriftDetector
from jaxnn.schema.fitting import fit_schema
from jaxnn.schema.schema import ParsedRows
from jaxnn.schema.table import Table, to_named_table


def generate_table(rng, row_count):
    return pd.DataFrame(
        {
            "shop": rng.choice(["a", "b"], row_count),
            "buyer": np.char.add(rng.zipf(1.3, row_count).astype(str), "x"),
            "spent": rng.lognormal(0, 2, row_count),
            "error": rng.standard_cauchy(row_count),
            "score": rng.normal(size=row_count),
            "height": rng.normal(170, 9, row_count),
            "visits": rng.poisson(1, row_count),
            "age": np.where(rng.random(row_count) < 0.1, np.nan, rng.uniform(20, 80, row_count)),
            "rare": np.where(rng.random(row_count) < 0.002, np.nan, rng.random(row_count)),
            "rate": np.char.add(rng.integers(90, size=row_count).astype(str), "%"),
            "member": rng.choice(["yes", "no"], row_count),
            "day": np.datetime64("2020-01-01") + rng.integers(900, size=row_count).astype("m8[D]"),
        }
    )


def parse_rows(schema, X):
    return schema.parse_table(to_named_table(X).select_columns(schema.names))


def get_notes(detector, rows):
    return detector.get_notes(detector.count_anomalies(rows), len(rows))


@pytest.fixture(scope="module")
def detector():
    schema, _ = fit_schema(to_named_table(generate_table(np.random.default_rng(0), 1000)))
    return DriftDetector(schema)


def measure_false_warning_rates(training_size, batch_sizes, model_count, batch_count):
    rng, warning_counts = np.random.default_rng(training_size), np.zeros(len(batch_sizes))
    for _ in range(model_count):
        schema, _ = fit_schema(to_named_table(generate_table(rng, training_size)))
        detector, pool = (
            DriftDetector(schema),
            parse_rows(schema, generate_table(rng, 5 * max(batch_sizes))),
        )
        for index, size in enumerate(batch_sizes):
            batches = (pool[rng.choice(len(pool), size, replace=False)] for _ in range(batch_count))
            warning_counts[index] += sum(bool(get_notes(detector, batch)) for batch in batches)
    return warning_counts / (model_count * batch_count)


@pytest.mark.slow
@pytest.mark.parametrize("training_size", [50, 400, 3000])
def test_false_warning_rate_is_under_one_percent(training_size):
    assert measure_false_warning_rates(training_size, [1, 5, 40, 500], 12, 40).max() < 0.01


def measure_public_warning_rates(directory, training_sizes, batch_sizes, batch_count):
    """Return the rate for each public table, random training set and batch size."""
    rng, rates = np.random.default_rng(0), []
    for entry in json.loads((directory / "index.json").read_text()):
        X = pd.read_csv(directory / entry["file"]).drop(columns=entry["target"])
        for training_size in np.minimum(training_sizes, len(X) // 2):
            shuffled = X.sample(frac=1, random_state=rng)
            schema, _ = fit_schema(to_named_table(shuffled[:training_size]))
            detector, pool = DriftDetector(schema), parse_rows(schema, shuffled[training_size:])
            for size in np.minimum(batch_sizes, len(pool) // 2):
                batches = (pool[rng.choice(len(pool), size, False)] for _ in range(batch_count))
                rates.append(np.mean([bool(get_notes(detector, batch)) for batch in batches]))
    return np.reshape(rates, (-1, len(training_sizes), len(batch_sizes)))


@pytest.mark.slow
def test_false_warning_rate_is_under_one_percent_on_each_public_table(data):
    assert measure_public_warning_rates(data / "tables", [4000], [1, 30, 1000], 500).max() < 0.01


def test_large_batches_rarely_warn_about_a_rare_value_that_training_lacked(rng):
    # One training set in a hundred has no missing cell at this rate.
    detector = DriftDetector(fit_schema(Table(np.resize([[1.0], [2.0]], (3000, 1))))[0])
    batches = np.where(rng.random((1000, 1000, 1)) < 0.0015, np.nan, 1.0)
    assert np.mean([bool(get_notes(detector, ParsedRows(batch))) for batch in batches]) < 0.01


@pytest.mark.parametrize(
    ("change", "note"),
    [
        ({"shop": "c"}, "'shop' has levels that training did not have in 100%"),
        ({"buyer": "new"}, "'buyer' has levels"),
        ({"shop": None}, "'shop' is empty in 100% of the rows, against 0%"),
        ({"age": None}, "'age' is empty"),
        ({"score": lambda X: X["score"].mask(X.index % 20 == 0)}, "'score' is empty in 5%"),
        ({"score": 0.0}, "'score' is zero in 100%"),
        ({"visits": 0}, "'visits' is zero in 100%"),
        ({"age": 1985}, "'age' is outside its range or scale in training, 20."),
        ({"height": lambda X: X["height"] / 2.54}, "'height' is outside"),
        ({"age": lambda X: X["age"] * 1.6}, "'age' is outside"),
        ({"score": lambda X: X["score"] / 1000}, "'score' is outside"),
        ({"rate": 0.12}, "'rate' is outside its range or scale in training, 0% to 89%"),
        ({"member": "perhaps"}, "'member' is neither true nor false"),
        ({"day": "1905-07-16"}, "'day' is outside"),
    ],
)
def test_changed_column_gets_exactly_one_note(detector, change, note):
    X = generate_table(np.random.default_rng(1), 500).assign(**change)
    [actual] = get_notes(detector, parse_rows(detector.schema, X))
    assert note in actual


@pytest.mark.parametrize("change", [{"age": 1985}, {"shop": "c"}, {"height": None}])
def test_single_impossible_row_gets_a_note(change, rng):
    # Its p-value is 1 / 4001, multiplied by the number of anomalies that training had once.
    detector = DriftDetector(fit_schema(to_named_table(generate_table(rng, 4000)))[0])
    X = generate_table(np.random.default_rng(1), 1).assign(**change)
    assert len(get_notes(detector, parse_rows(detector.schema, X))) == 1


def test_later_dates_and_one_subgroup_get_no_note(detector):
    X = generate_table(np.random.default_rng(1), 2000).assign(day="2022-12-01", shop="a")
    assert get_notes(detector, parse_rows(detector.schema, X[X["age"] > 60])) == []


def test_rounding_to_float32_gets_no_note():
    values = np.tile([[0.1], [0.7]], (200, 1))
    detector = DriftDetector(fit_schema(Table(values.astype(np.float32)))[0])
    assert get_notes(detector, ParsedRows(values)) == []


@pytest.mark.parametrize("missing_count", range(1, 16))
def test_decision_matches_fishers_exact_test(missing_count):
    detector = DriftDetector(fit_schema(Table(np.resize([[1.0], [2.0]], (300, 1))))[0])
    values = np.r_[np.full(missing_count, np.nan), np.ones(200 - missing_count)]
    level = SIGNIFICANCE_LEVEL / np.sqrt(200)
    table = [[missing_count, 200 - missing_count], [0, 300]]
    expected = stats.fisher_exact(table, alternative="greater").pvalue <= level
    assert bool(get_notes(detector, ParsedRows(values[:, None]))) == expected


def test_sparse_and_dense_matrices_have_equal_statistics_and_counts(rng):
    values = rng.normal(size=(400, 6)) * (rng.random((400, 6)) < 0.3)
    values[::7, 2] = np.nan
    dense, compressed = (
        fit_schema(Table(convert(values)))[0] for convert in (np.array, sparse.csr_array)
    )
    np.testing.assert_equal(dense.statistics.to_arrays(), compressed.statistics.to_arrays())
    count_anomalies = DriftDetector(dense).count_anomalies
    counts = count_anomalies(ParsedRows(9 * values))
    np.testing.assert_array_equal(count_anomalies(ParsedRows(sparse.csr_array(9 * values))), counts)
    assert counts.any(axis=1).all()


def test_saved_model_warns_alike_in_python_and_on_the_command_line(cli, tmp_path, monkeypatch, rng):
    X = generate_table(rng, 600)[["shop", "age"]]
    model = jaxnn.MLPRegressor(8, n_members=1, max_iter=2, random_state=0).fit(X, rng.random(600))
    jaxnn.save(model, tmp_path / "m")
    with pytest.warns(jaxnn.ColumnWarning, match="'age' is zero") as caught:
        model.predict(X.assign(age=0))
    assert len(caught) == len(caught[0].message.args) == 1
    X.assign(age=0).to_csv(tmp_path / "t.csv", index=False)
    monkeypatch.setattr("jaxnn.files.limits.BLOCK_SIZE", 1000)
    result = cli("predict", tmp_path / "m", tmp_path / "t.csv")
    assert result.err == f"Note: {caught[0].message.args[0]}.\n"
