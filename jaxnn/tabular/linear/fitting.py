"""Deciding whether a table needs the linear model, and fitting it by cross-validation."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning

from jaxnn.schema.table import Matrix
from jaxnn.tabular.inputs import TrainingTable
from jaxnn.tabular.linear.model import LinearModel, WideScaler, concatenate_columns
from jaxnn.tabular.linear.tfidf import HashedTfidf, count_terms, fit_tfidf
from jaxnn.tabular.matrices import to_dense
from jaxnn.tabular.tasks import LINKS

FOLD_COUNT, MIN_ROW_COUNT = 5, 20
# Penalties and text encoders are compared on the first folds that hold this many rows.
PENALTY_SEARCH_ROWS, TEXT_SEARCH_ROWS = 333, 4000
SCALE_SAMPLE_ROWS = 1000
# A table is wide if it has over 32 numeric columns, and under 8 rows for each of them.
MIN_WIDE_COLUMNS, MIN_ROWS_PER_COLUMN = 32, 8
# The networks get only this many of the densest columns of a table under this density.
MAX_NETWORK_COLUMNS, MAX_SPARSE_DENSITY = 1024, 0.25
FEATURE_LIMIT = 10.0  # Features are clipped at this multiple of their column's typical magnitude.
MAX_TEXT_COEFFICIENTS = 2**22  # The limit for one text column, over all outputs.
RIDGE_PENALTIES = (30, 8, 2, 0.5, 0.1)  # These assume rows of unit norm.
LASSO_PENALTY_RATIOS = (0.5, 0.25, 0.12, 0.06, 0.03, 0.01, 0.003)  # 1 makes all coefficients zero.
MAX_LASSO_OUTPUTS = 8
MIN_TEXT_T_STATISTIC = 3.0  # A text column must beat a constant by this many standard errors.
GAIN_GRID, BLEND_WEIGHT_GRID = np.geomspace(0.25, 64, 25), np.linspace(0, 1, 11, dtype=np.float32)


class _CrossValidation(NamedTuple):
    y: np.ndarray  # (rows, outputs), centered
    weights: np.ndarray  # These have a mean of one.
    folds: np.ndarray

    def fit_coefficients(
        self, regressor: BaseEstimator, x: Matrix, rows: np.ndarray | slice
    ) -> np.ndarray:
        """Fit `regressor` on `rows`, and return its coefficients, shaped (features, outputs)."""
        y = self.y[rows]
        is_binary = y.shape[1] == 2 and np.allclose(y[:, 0], -y[:, 1], atol=1e-6)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            regressor.fit(x[rows], y[:, :1] if is_binary else y, self.weights[rows])
        coefficients = regressor.coef_.reshape(-1, x.shape[1]).T.astype(np.float32)
        return np.c_[coefficients, -coefficients] if is_binary else coefficients

    def predict(self, regressor: BaseEstimator, x: Matrix, row_count: float = np.inf) -> np.ndarray:
        """Return out-of-fold scores for the first folds that hold `row_count` rows, else zero."""
        scores, feature_means = np.zeros_like(self.y), self.weights @ x / len(self.y)
        for fold in np.unique(self.folds):
            if np.sum(self.folds < fold) < row_count:
                is_in_fold = self.folds == fold
                coefficients = self.fit_coefficients(regressor, x, ~is_in_fold)
                scores[is_in_fold] = x[is_in_fold] @ coefficients - feature_means @ coefficients
        return scores

    def compute_error(self, scores: np.ndarray) -> float:
        return float(((scores - self.y) ** 2).sum(axis=1, dtype=float) @ self.weights)

    def select_regressor(self, x: Matrix, try_lasso: bool) -> BaseEstimator:
        """Return the ridge or lasso regressor with the least error."""
        from sklearn.linear_model import Lasso, Ridge

        def search_path(regressors: Iterable[BaseEstimator]) -> tuple[float, BaseEstimator]:
            """Try decreasing penalties until the error increases. Return (error, regressor)."""
            trials = (
                (self.compute_error(self.predict(regressor, x, PENALTY_SEARCH_ROWS)), regressor)
                for regressor in regressors
            )
            pairs = pairwise(chain(trials, [(np.inf, None)]))
            return next(trial for trial, next_trial in pairs if next_trial[0] > trial[0])

        trials = [search_path(map(Ridge, RIDGE_PENALTIES))]
        max_penalty = abs(x.T @ (self.y * self.weights[:, None])).max() / len(self.y)
        if try_lasso and self.y.shape[1] <= MAX_LASSO_OUTPUTS and max_penalty > 0:
            penalties = max_penalty * np.array(LASSO_PENALTY_RATIOS)
            trials.append(search_path(Lasso(alpha, tol=1e-3, max_iter=200) for alpha in penalties))
        return min(trials, key=lambda trial: trial[0])[1]

    def fit_text_column(
        self, column: int, strings: np.ndarray
    ) -> tuple[HashedTfidf, Matrix] | None:
        """Return the better of the unigram and the bigram encoder, if it beats a constant."""
        from sklearn.linear_model import Ridge

        best, best_error = None, np.inf
        for max_ngram in 1, 2:
            counts = count_terms(strings, max_ngram)
            tfidf = fit_tfidf(column, max_ngram, counts, MAX_TEXT_COEFFICIENTS // self.y.shape[1])
            if not len(tfidf.hashes):
                return None
            x = tfidf.weight_counts(counts)
            scores = self.predict(Ridge(2.0), x, TEXT_SEARCH_ROWS)
            products = (scores * self.y).sum(axis=1) * self.weights
            error = self.compute_error(scores)
            standard_error = products.std() / np.sqrt(len(products))
            if products.mean() > MIN_TEXT_T_STATISTIC * standard_error and error < best_error:
                best, best_error = (tfidf, x), error
        return best


def select_network_columns(table: TrainingTable) -> np.ndarray:
    """Return the numeric columns that the networks get. The linear model covers any others.

    The cells decide, so that an array and a sparse matrix of one table fit alike.
    """
    columns = np.flatnonzero([not column.is_text for column in table.schema.columns])
    used = columns[table.schema.statistics.is_used[columns]]
    if len(columns) <= MAX_NETWORK_COLUMNS or not len(used):
        return columns[:MAX_NETWORK_COLUMNS]
    densities = np.ravel((table.rows.values != 0).sum(axis=0))[used] / len(table.y)
    densest = np.sort(np.argsort(-densities, kind="stable")[:MAX_NETWORK_COLUMNS])
    return used[densest] if densities.mean() < MAX_SPARSE_DENSITY else used


def fit_linear_model(
    table: TrainingTable, network_columns: np.ndarray, rng: np.random.Generator
) -> tuple[LinearModel | None, np.ndarray]:
    """Return the model, if the table is wide or has predictive text, and its out-of-fold scores.

    Its blend weight is 0 until `fit_blend_weight` sets it.
    """
    schema, task, rows = table.schema, table.task, table.rows
    encoded, weights, splitter = table.y, table.weights, table.splitter
    columns = np.flatnonzero(schema.statistics.is_used & [not c.is_text for c in schema.columns])
    max_narrow_count = max(MIN_WIDE_COLUMNS, len(rows) / MIN_ROWS_PER_COLUMN)
    is_wide = len(columns) > min(max_narrow_count, len(network_columns))
    if len(rows) < MIN_ROW_COUNT or not (is_wide or rows.texts) or not splitter.group_ids.any():
        return None, np.empty((len(rows), 0))
    y = task.to_matrix(encoded)
    mean_target = np.average(y, axis=0, weights=weights)
    search = text_search = _CrossValidation(
        y - mean_target, weights, splitter.assign_folds(FOLD_COUNT, rng)
    )
    scaler, x = _fit_wide_scaler(rows.values, columns)
    if rows.texts and len(columns):
        # Text is tested on the residuals, because the numeric signal could mask a weaker one.
        scores = search.predict(search.select_regressor(x, try_lasso=False), x)
        text_search = search._replace(y=search.y - scores)
    texts = list(filter(None, (text_search.fit_text_column(*item) for item in rows.texts.items())))
    if not (is_wide or texts):
        return None, np.empty((len(rows), 0))

    x = concatenate_columns([x, *(features for _, features in texts)])
    regressor = search.select_regressor(x, try_lasso=is_wide)
    scores, link = search.predict(regressor, x), LINKS[task.link]
    bias, score_std = mean_target - link(np.zeros_like(mean_target)), scores.std() or 1.0
    gains = np.ones(1) if task.link == "identity" else GAIN_GRID
    errors = [
        task.compute_errors(link(gain * (bias + scores)), encoded) @ weights for gain in gains
    ]
    gain = gains[np.argmin(errors)]
    return LinearModel(
        scaler,
        [tfidf for tfidf, _ in texts],
        coefficients=search.fit_coefficients(regressor, x, slice(None)) / score_std,
        feature_means=np.asarray(weights @ x / len(y), np.float32),
        bias=np.asarray(gain * bias, np.float32),
        gain=np.array(gain * score_std, np.float32),
        blend_weight=np.zeros((), np.float32),
    ), scores / score_std


def fit_blend_weight(
    model: LinearModel, holdout: TrainingTable, slots: np.ndarray, expectations: np.ndarray
) -> LinearModel:
    """Return `model` with the blend weight that has the least error on held-out rows."""
    candidates = [replace(model, blend_weight=np.array(weight)) for weight in BLEND_WEIGHT_GRID]
    blends = (c.blend_expectations(expectations, slots, holdout.task.link) for c in candidates)
    errors = [holdout.task.compute_errors(blend, holdout.y) @ holdout.weights for blend in blends]
    return candidates[np.argmin(errors)]


def _fit_wide_scaler(values: Matrix, columns: np.ndarray) -> tuple[WideScaler, Matrix]:
    """Return the scaler that gives rows about unit norm, and the scaled table."""
    cells = values[:, columns]
    if (cells != 0).sum() < MAX_SPARSE_DENSITY * np.prod(cells.shape):
        values = sparse.csr_array(values)
        centers, scales = np.zeros(len(columns)), _compute_typical_magnitudes(cells)
        scales = np.maximum(scales, np.median(scales))  # Counts and TF-IDF already share a scale.
    else:
        cells = to_dense(cells)
        cells[:, np.isnan(cells).all(axis=0)] = 0  # A column may be empty in a backtest.
        centers = (np.nanmedian if np.isnan(cells).any() else np.median)(cells, axis=0)
        scales = _compute_typical_magnitudes(
            cells[:: len(cells) // SCALE_SAMPLE_ROWS + 1] - centers
        )
    x = WideScaler(columns, centers, scales, np.array(FEATURE_LIMIT)).transform(values)
    rms_norm = float(np.sqrt((x * x).sum() / x.shape[0])) or 1.0
    scaler = WideScaler(columns, centers, scales * rms_norm, np.array(FEATURE_LIMIT / rms_norm))
    return scaler, x / rms_norm


def _compute_typical_magnitudes(values: Matrix) -> np.ndarray:
    """Return each column's geometric mean of nonzero magnitudes, which is robust to an outlier."""
    magnitudes = abs(sparse.csr_array(values, dtype=float))
    is_nonzero = magnitudes > 0
    magnitudes.data = np.log(np.where(magnitudes.data > 0, magnitudes.data, 1))
    return np.exp(magnitudes.sum(axis=0) / is_nonzero.sum(axis=0).clip(1))
