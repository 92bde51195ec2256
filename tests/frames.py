"""Small estimators, and tables with every type of column or with free text."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

from jaxnn import ColumnWarning, MLPClassifier, MLPRegressor

# For tests that predict outside the training distribution on purpose.
ignore_column_warnings = pytest.mark.filterwarnings("ignore::jaxnn.ColumnWarning")


def make_classifier(**options):
    return MLPClassifier(**{"quick": True, "random_state": 0} | options)


def make_regressor(**options):
    return MLPRegressor(**{"quick": True, "random_state": 0} | options)


def make_mixed_table(row_count=600, seed=0):
    rng = np.random.default_rng(seed)
    shop = rng.integers(120, size=row_count)
    frame = pd.DataFrame(
        {
            "size": rng.normal(size=row_count),
            "stamp": 1.7e12 + rng.uniform(0, 100, row_count),
            "count": pd.array(rng.integers(5, size=row_count), "Int64"),
            "colour": rng.choice(["red", "green", "None", "=grün"], row_count),
            "grade": pd.Categorical(rng.choice([1, 2, 30], row_count)),
            "shop": [f"{n:03}" for n in shop],
            "member": rng.random(row_count) < 0.5,
            "when": pd.Timestamp("2024") + pd.to_timedelta(rng.uniform(0, 500, row_count), "D"),
            "constant": 7.0,
            "empty": np.nan,
            "id": [f"row {seed}-{i}" for i in range(row_count)],
        }
    )
    y = frame["size"] + (frame["stamp"] - 1.7e12) / 50 + 2 * (frame["colour"] == "red")
    y += frame["member"] + 1.5 * (frame["when"].dt.day_of_week > 4)
    for name in ("size", "count", "colour", "when"):
        frame[name] = frame[name].mask(rng.random(row_count) < 0.02)
    return frame, y.to_numpy()


def fit_mixed_table(model, frame, y):
    with pytest.warns(ColumnWarning, match="(?s)'constant'.*'empty'.*'id'"):
        return model.fit(frame, y)


@cache
def get_mixed_model(task):
    """Return a model of `make_mixed_table()` that tests share and must not modify."""
    frame, y = make_mixed_table()
    model, targets = {
        "regression": (make_regressor(), y + 1e12),
        "distilled": (make_regressor(distill=True), y + 1e12),
        "targets": (make_regressor(), np.c_[y, -y]),
        "text": (make_classifier(class_weight={"high": 2}), np.where(y > 3, "high", "löw")),
        "int": (make_classifier(), (y // 2).astype(int)),
        "bool": (make_classifier(), y > 3),
        "labels": (make_classifier(), np.c_[y > 2, y > 4]),
    }[task]
    return fit_mixed_table(model, frame, targets)


@cache
def get_wide_model(task):
    """Return a shared model with a linear model, and its table. Only columns 0 and 1 matter."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.uniform(size=(400, 150))).rename(columns=str)
    y = frame["0"] + 2 * frame["1"] + rng.uniform(0, 0.2, 400)
    model, targets = {
        "squared_error": (make_regressor(), y),
        "targets": (make_regressor(), np.c_[y, -10 * y]),
        "poisson": (make_regressor(loss="poisson"), np.exp(y / 3)),
        "binary": (make_classifier(), y > 1.5),
        "classes": (make_classifier(), y.astype(int)),
        "labels": (make_classifier(), np.c_[y > 1, y > 2]),
    }[task]
    return model.fit(frame, targets), frame


def make_reviews(row_count):
    """Return reviews of twelve words, some of which are positive or negative, and the verdicts."""
    rng = np.random.default_rng(0)
    frequencies = 1 / np.arange(10, 610)
    words = rng.choice(600, (row_count, 12), p=frequencies / frequencies.sum())
    sentiments = rng.normal(size=600) * (rng.random(600) < 0.3)
    texts = [" ".join(f"term{word}" for word in row) for row in words]
    scores = sentiments[words].sum(axis=1) + rng.normal(0, 0.3, row_count)
    frame = pd.DataFrame({"review": texts, "stars": rng.uniform(0, 2, row_count)})
    return frame, scores > np.median(scores)
