"""The estimators' defaults beside LightGBM, CatBoost and scikit-learn's MLP.

Error is RMSE, or for classes the root of the Brier score. Each model gets a new process for each
set of tables and seed, so that no compiled code carries over.
"""

import argparse
import warnings
from typing import NamedTuple

import numpy as np

import jaxnn
from benchmarks import common
from benchmarks.table_sets import SETS

MODELS = ["jaxnn", "jaxnn quick", "LightGBM", "CatBoost", "scikit-learn"]
COVERAGE = 0.9


class Result(NamedTuple):
    error: float
    seconds: float
    coverage: float = np.nan  # The fraction of true values inside the intervals.
    width: float = np.nan


def make_model(name, is_regression, text_columns, seed):
    """Return the model called `name`, with its default settings."""
    if name.startswith("jaxnn"):
        model_class = jaxnn.MLPRegressor if is_regression else jaxnn.MLPClassifier
        return model_class(quick=name == "jaxnn quick", random_state=seed)
    if name == "LightGBM":
        from lightgbm import LGBMClassifier, LGBMRegressor

        return (LGBMRegressor if is_regression else LGBMClassifier)(random_state=seed, verbose=-1)
    if name == "CatBoost":
        from catboost import CatBoostClassifier, CatBoostRegressor

        model_class = CatBoostRegressor if is_regression else CatBoostClassifier
        return model_class(
            cat_features=text_columns, random_seed=seed, verbose=0, allow_writing_files=False
        )
    return make_sklearn_pipeline(is_regression, text_columns, seed)


def make_sklearn_pipeline(is_regression, text_columns, seed=0, **options):
    from sklearn.compose import TransformedTargetRegressor, make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.neural_network import MLPClassifier, MLPRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), text_columns),
        remainder=make_pipeline(SimpleImputer(strategy="median"), StandardScaler()),
    )
    if not is_regression:
        return make_pipeline(columns, MLPClassifier(random_state=seed, **options))
    network = MLPRegressor(random_state=seed, **options)
    return make_pipeline(columns, TransformedTargetRegressor(network, transformer=StandardScaler()))


def prepare_frame(name, table):
    """Return the frame and the names of its text columns, which peers need as categories."""
    x = table.x
    text_columns = [column for column in x if x[column].dtype.kind not in "biuf"]
    if not name.startswith("jaxnn"):
        x = x.assign(
            **{c: x[c].astype(object).fillna("?").astype("category") for c in text_columns}
        )
    return x, text_columns


def predict_cqr_intervals(x, y, x_test, seed):
    """Return intervals by conformalized quantile regression, calibrated on a fifth of `x`."""
    from lightgbm import LGBMRegressor

    calibration_count, tail = len(y) // 5, (1 - COVERAGE) / 2
    models = [
        LGBMRegressor(objective="quantile", alpha=alpha, random_state=seed, verbose=-1)
        for alpha in (tail, 1 - tail)
    ]
    low, high = (
        model.fit(x[calibration_count:], y[calibration_count:]).predict(x[:calibration_count])
        for model in models
    )
    scores = np.sort(np.maximum(low - y[:calibration_count], y[:calibration_count] - high))
    margin = scores[int(np.ceil((calibration_count + 1) * COVERAGE)) - 1]
    return np.c_[models[0].predict(x_test) - margin, models[1].predict(x_test) + margin]


def compute_error(model, x, y, is_regression):
    """Return the RMSE, or the root of the Brier score."""
    if is_regression:
        return np.sqrt(np.mean((model.predict(x) - y) ** 2))
    probabilities = model.predict_proba(x)
    one_hot = np.eye(probabilities.shape[1])[y]
    return np.sqrt(((probabilities - one_hot) ** 2).sum(axis=1).mean())


def evaluate_tables(name, tables, seed):
    warnings.simplefilter("ignore")
    results = {}
    for table in tables():
        (x, text_columns), (train, test) = prepare_frame(name, table), table.split_rows(seed)
        x, x_test, y, y_test = x.iloc[train], x.iloc[test], table.y[train], table.y[test]
        model = make_model(name, table.is_regression, text_columns, seed)
        fit_seconds = common.measure_seconds(model.fit, x, y)
        result = Result(compute_error(model, x_test, y_test, table.is_regression), fit_seconds)
        if table.is_regression and name in ("jaxnn", "LightGBM"):
            if name == "jaxnn":
                low, high = model.predict_interval(x_test, COVERAGE).T
            else:
                low, high = predict_cqr_intervals(x, y, x_test, seed).T
            coverage = np.mean((low <= y_test) & (y_test <= high))
            result = result._replace(coverage=coverage, width=np.mean(high - low))
        results[table.name] = result
    return results


def print_report(set_name, names, seeds):
    tables = SETS[set_name]
    runs = {name: [] for name in names}
    for seed in seeds:
        for name in names:
            runs[name].append(common.run_in_new_process(evaluate_tables, name, tables, seed))
    titles = list(runs["jaxnn"][0])

    def get_results(name, field):
        """Return `field` for each seed and table."""
        return np.array([[getattr(result, field) for result in run.values()] for run in runs[name]])

    def compute_log_ratios(name, field):
        return np.log(get_results(name, field) / get_results("LightGBM", field)).mean(axis=0)

    errors = np.array([compute_log_ratios(name, "error") for name in names])
    coverage = np.array(
        [get_results(name, "coverage").mean(axis=0) for name in ("jaxnn", "LightGBM")]
    )
    widths = compute_log_ratios("jaxnn", "width")
    shown = [i for i, name in enumerate(names) if name != "LightGBM"]
    common.print_header(set_name, *(names[i] for i in shown), "Covered", "CQR's", "Width")

    def print_line(title, errors, coverage, width):
        ratios = (f"{ratio:.3f}" for ratio in np.exp(errors[shown]))
        intervals = [*(f"{fraction:.1%}" for fraction in coverage), f"{np.exp(width):.2f}"]
        common.print_row(title, *ratios, *([None] * 3 if np.isnan(width) else intervals))

    for i, title in enumerate(titles):
        print_line(title, errors[:, i], coverage[:, i], widths[i])
    print_line("**Mean**", errors.mean(axis=1), np.nanmean(coverage, axis=1), np.nanmean(widths))
    seconds = [get_results(name, "seconds").sum(axis=1).mean() for name in names]
    title = f"**Seconds to fit** (LightGBM: {common.format_cell(seconds[names.index('LightGBM')])})"
    common.print_row(title, *(seconds[i] for i in shown), None, None, None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--without", nargs="+", choices=MODELS[1:2] + MODELS[3:], default=[])
    options = parser.parse_args()
    common.get_data_directory()
    for set_name in options.sets:
        print_report(set_name, [m for m in MODELS if m not in options.without], options.seeds)
