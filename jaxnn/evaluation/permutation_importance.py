"""Permutation importance: how much the test loss increases when a column is shuffled."""

import copy

import numpy as np
import pandas as pd

from jaxnn.evaluation.bootstrap import bootstrap_mean
from jaxnn.evaluation.predictions import Predictions, predict_outputs
from jaxnn.schema.schema import ParsedRows
from jaxnn.serialization.saving import Estimator
from jaxnn.tabular.matrices import to_dense

MAX_PERMUTATIONS = 200  # The columns of a wider table are shuffled in consecutive blocks.
MAX_ROWS_PER_PERMUTATION, MAX_TOTAL_ROWS = 2000, 100_000


def compute_permutation_importance(
    model: Estimator, rows: ParsedRows, predictions: Predictions
) -> pd.DataFrame:
    """Return the `loss_increase` of each used column and its 95% `margin`, largest first."""
    rng, used_indices = np.random.default_rng(0), np.flatnonzero(model.columns_["used"])
    if not len(used_indices):
        return pd.DataFrame({"loss_increase": [], "margin": []})
    column_blocks = np.array_split(used_indices, min(len(used_indices), MAX_PERMUTATIONS))
    sample_size = min(MAX_ROWS_PER_PERMUTATION, MAX_TOTAL_ROWS // len(column_blocks))
    # A small test set is repeated, so each of its rows is paired with several others.
    sample_indices = np.resize(rng.permutation(len(rows)), sample_size)
    sample, predictions = rows[sample_indices], predictions.select_rows(sample_indices)
    shuffled = sample[rng.permutation(sample_size)]

    def compute_permuted_losses(block: np.ndarray) -> np.ndarray:
        values = to_dense(sample.values).copy()
        values[:, block] = to_dense(shuffled.values[:, block])
        texts = {i: (shuffled if i in block else sample).texts[i] for i in sample.texts}
        y_pred = predict_outputs(model, copy.replace(sample, values=values, texts=texts))
        return predictions._replace(y_pred=y_pred).compute_row_losses(model)

    increases = np.array([compute_permuted_losses(block) for block in column_blocks])
    estimate = bootstrap_mean((increases - predictions.compute_row_losses(model)).T, predictions)
    names = model.columns_.index.astype(str)
    block_names = [
        names[block[0]] if len(block) == 1 else f"{names[block[0]]} to {names[block[-1]]}"
        for block in column_blocks
    ]
    return pd.DataFrame(
        {"loss_increase": estimate.mean, "margin": estimate.compute_margin()},
        pd.Index(block_names, name="column"),
    ).sort_values("loss_increase", ascending=False, kind="stable")
