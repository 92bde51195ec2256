"""The linear model for wide tables and free text: its predictions and its attributions.

A network learns little from thousands of rare words, or from more columns than rows. The linear
model contributes in two ways. Its scores are among the network inputs, and its prediction is
blended with that of the networks. `fitting.py` fits it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxnn.schema.schema import ParsedRows
from jaxnn.schema.table import Matrix
from jaxnn.tabular.linear.tfidf import HashedTfidf
from jaxnn.tabular.matrices import to_dense
from jaxnn.tabular.tasks import LINKS


class WideScaler(NamedTuple):
    """Feature i is `(columns[i] - centers[i]) / scales[i]` within ±`limit`, or 0 if missing."""

    columns: np.ndarray
    centers: np.ndarray
    scales: np.ndarray
    limit: np.ndarray

    def transform(self, values: Matrix) -> Matrix:
        selected = values[:, self.columns]
        if isinstance(selected, np.ndarray) or self.centers.any():
            return self._scale_cells(to_dense(selected), slice(None))
        scaled = self._scale_cells(selected.data, selected.indices)
        structure = selected.indices.astype(np.int32), selected.indptr.astype(np.int32)
        return sparse.csr_array((scaled, *structure), selected.shape)

    @np.errstate(over="ignore")
    def _scale_cells(self, cells: np.ndarray, indices: slice | np.ndarray) -> np.ndarray:
        z = (cells - self.centers[indices]) / self.scales[indices]
        return np.where(np.isnan(z), 0, z.clip(-self.limit, self.limit)).astype(np.float32)


@dataclass(frozen=True, eq=False)
class LinearModel:
    """Scores are `(features - feature_means) @ coefficients`; logits are `bias + gain * scores`."""

    scaler: WideScaler
    text_encoders: list[HashedTfidf]
    coefficients: np.ndarray
    feature_means: np.ndarray
    bias: np.ndarray
    gain: np.ndarray
    blend_weight: np.ndarray  # The weight of the linear prediction in the final one.

    @cached_property
    def mean_score(self) -> np.ndarray:
        return self.feature_means @ self.coefficients

    def compute_features(self, rows: ParsedRows) -> Matrix:
        texts = [tfidf.transform(rows.texts[int(tfidf.column)]) for tfidf in self.text_encoders]
        return concatenate_columns([self.scaler.transform(rows.values), *texts])

    def compute_scores(self, rows: ParsedRows) -> np.ndarray:
        return self.compute_features(rows) @ self.coefficients - self.mean_score

    def blend_expectations(
        self, expectations: np.ndarray, slots: np.ndarray, link: str
    ) -> np.ndarray:
        """Return the weighted mean of the networks' `expectations` and the linear prediction."""
        logits = self.bias + self.gain * slots[:, -len(self.bias) :]
        return expectations + self.blend_weight * (LINKS[link](logits) - expectations)

    def compute_attributions(
        self, rows: ParsedRows, score_gradients: np.ndarray, column_count: int
    ) -> np.ndarray:
        """Return what each column contributes through the scores: (outputs, rows, columns).

        `score_gradients`, shaped (outputs, rows, scores), is the gradient of each output with
        respect to the scores, averaged along the path from zero.
        """
        deviations = to_dense(self.compute_features(rows)) - self.feature_means
        text_columns = (np.full(len(tfidf.hashes), tfidf.column) for tfidf in self.text_encoders)
        feature_columns = np.concatenate([self.scaler.columns, *text_columns])
        to_columns = sparse.eye_array(column_count, format="csr")[feature_columns]
        return np.array(
            [(deviations * (g @ self.coefficients.T)) @ to_columns for g in score_gradients]
        )


def concatenate_columns(blocks: list[Matrix]) -> Matrix:
    if len(blocks) == 1:
        return blocks[0]
    return sparse.hstack(list(map(sparse.csr_array, blocks)), "csr", np.float32)
