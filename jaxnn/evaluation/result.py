"""The result of `evaluate_model`, and its display as text, in a notebook and as a page."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxnn.evaluation.formatting import (
    escape_control_characters,
    format_count,
    format_note,
    format_number,
    format_paragraphs,
    format_text_table,
)
from jaxnn.evaluation.permutation_importance import compute_permutation_importance
from jaxnn.evaluation.predictions import Predictions
from jaxnn.schema.names import format_list
from jaxnn.schema.schema import ParsedRows
from jaxnn.serialization.saving import Estimator
from jaxnn.storage.atomic import open_atomic

_METRIC_TITLES = {"roc_auc": "ROC AUC", "rmse": "RMSE", "mae": "MAE", "r2": "R2"}


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """A model's quality on a test set. It displays as a table, in a terminal or a notebook.

    Attributes:
        model: The estimator that was evaluated.
        metrics: The value of each metric by name, or NaN where it is undefined.
        baseline: The same metrics for a constant prediction.
        confidence_interval: The 95% interval of the accuracy or the RMSE, as (lower, upper).
        row_count: The number of test rows with a positive weight.
        resampling_unit: What the bootstrap resampled: "row", "group" or "time block".
        classes: The model's class labels as strings. A regressor has none.
        rare_classes: The labels whose precision and recall lead `metrics`.
        unseen_labels: The row count of each test label that the model was not trained on.
        notes: Diagnostics, such as suspected leakage or no gain over the baseline.

    >>> X = np.arange(100.0)[:, None]
    >>> model = jaxnn.MLPRegressor(quick=True, random_state=0).fit(X[::2], 3 * X[::2, 0])
    >>> list(jaxnn.evaluate_model(model, X[1::2], 3 * X[1::2, 0]).metrics)
    ['rmse', 'mae', 'r2']
    """

    model: Estimator
    metrics: dict[str, float]
    baseline: dict[str, float]
    confidence_interval: tuple[float, float]
    row_count: int
    resampling_unit: str
    classes: list[str]
    rare_classes: list[str]
    unseen_labels: dict[str, int]
    notes: list[str]
    _rows: ParsedRows
    _predictions: Predictions

    def compute_permutation_importance(self) -> pd.DataFrame:
        """Measure how much the test loss increases when each column is shuffled.

        The loss is the Brier score for a classifier, the absolute error for a regressor with
        `loss="absolute_error"`, and otherwise the squared error.

        Returns:
            A frame indexed by column, with the `loss_increase` and its 95% `margin`, largest first.
        """
        return compute_permutation_importance(self.model, self._rows, self._predictions)

    def to_html(
        self,
        path: str | os.PathLike[str],
        *,
        title: str = "Model evaluation",
        paragraphs: Sequence[str] = (),
    ) -> None:
        """Write a self-contained report, with plots and each column's permutation importance.

        Args:
            path: The file to write. It is replaced only when the new one is complete.
            title: The heading of the page.
            paragraphs: Plain text to show above the metrics.
        """
        from jaxnn.evaluation.report import render_report  # Importing Matplotlib is slow.

        page = render_report(
            self, title, [paragraphs] if isinstance(paragraphs, str) else paragraphs
        )
        with open_atomic(path) as file:
            file.write(page.encode(errors="backslashreplace"))

    def format_metrics(self) -> list[str]:
        """Return the lines of the metrics table and its caption, without the notes."""
        return [*format_text_table(self._build_table()), "", self._build_caption()]

    def __repr__(self) -> str:
        lines = [*self.format_metrics(), *map(format_note, self.notes)]
        return "\n".join(map(escape_control_characters, lines))

    def _repr_html_(self) -> str:
        table = pd.DataFrame(self._build_table()).to_html(index=False, border=0)
        return table + format_paragraphs([self._build_caption(), *map(format_note, self.notes)])

    def _build_caption(self) -> str:
        units = format_count(len(pd.unique(self._predictions.group_ids)), self.resampling_unit)
        rows = "" if self.resampling_unit == "row" else f" ({format_count(self.row_count, 'row')})"
        weighting = "The metrics are weighted. " if np.ptp(self._predictions.weights) else ""
        return f"{weighting}The 95% confidence interval is from a bootstrap over {units}{rows}."

    def _build_table(self) -> list[dict[str, str]]:
        statistic = "median" if getattr(self.model, "loss", None) == "absolute_error" else "mean"
        heading, rows = f"baseline: the {'most frequent class' if self.classes else statistic}", []
        for name, value in self.metrics.items():
            title, text = _METRIC_TITLES.get(name, name.replace("_", " ")), format_number(value)
            if name in ("precision", "recall", "average_precision"):
                title += f" of {format_list(self.rare_classes, 3)}"
            if name in ("accuracy", "rmse"):
                text += " (95%: {} to {})".format(*map(format_number, self.confidence_interval))
            rows.append({"": title, "model": text, heading: format_number(self.baseline[name])})
        return rows
