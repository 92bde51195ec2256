import re

import numpy as np
import pytest
from matplotlib.figure import Figure

from jaxnn import evaluate_model
from jaxnn.evaluation import permutation_importance, plots
from jaxnn.evaluation.predictions import Predictions


def test_permutation_importance_matches_the_analytic_value(regressor, sample_rows):
    X, y, _ = sample_rows(500, 1)
    importance = evaluate_model(regressor, X, y).compute_permutation_importance()
    # Shuffling x in a prediction of 3x increases the squared error by 2 * 3**2 * var(x).
    expected = {"signal": 18 * X["signal"].var(), "noise": 0, "other": 0}
    assert importance["loss_increase"].to_dict() == pytest.approx(expected, rel=0.15, abs=0.2)
    assert importance.index[0] == "signal"
    assert 0 < importance.loc["signal", "margin"] < 5


def test_columns_of_a_wide_table_are_shuffled_in_blocks(regressor, sample_rows, monkeypatch):
    monkeypatch.setattr(permutation_importance, "MAX_PERMUTATIONS", 1)
    X, y, _ = sample_rows(100, 1)
    importance = evaluate_model(regressor, X, y).compute_permutation_importance()
    assert list(importance.index) == ["signal to other"]


def test_displays_show_the_metrics_and_escape_user_text(classifier, sample_rows, tmp_path):
    X, _, labels = sample_rows(500, 1)
    result = evaluate_model(classifier, X, ["<script>\x1b[2J", *labels[1:]])
    result.to_html(tmp_path / "report.html", title="<i>", paragraphs=["<u>"])
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    for display in repr(result), result._repr_html_(), page:
        assert f"{result.metrics['accuracy']:#.4g} (95%: " in display
        assert "not trained on" in display and "\x1b" not in display
    assert result._repr_html_() in page and not re.search("<(script|fraud|i|u)>", page)
    assert all(f">{decision.setting}<" in page for decision in classifier.fit_decisions_)
    assert classifier.fit_decisions_
    titles = ["Precision against recall", "Calibration", "Confusion matrix", "Learning curves"]
    assert re.findall(r'<img alt="(.*?)" src="data:image/png', page) == titles


def test_calibration_plot_of_few_positives_has_few_bins():
    probabilities = np.linspace(0, 0.04, 600)  # 12 positives are expected.
    y_true = (np.arange(600) % 50 == 0).astype(int)
    predictions = Predictions(y_true, np.c_[1 - probabilities, probabilities], np.ones(600), y_true)
    ax = Figure().subplots()
    plots.plot_calibration(predictions, {1: "yes"}, ax)
    assert len(ax.lines[0].get_xdata()) == 3


def test_calibration_plot_of_zero_probabilities_has_one_bin():
    y_true = (np.arange(50) == 0).astype(int)
    predictions = Predictions(y_true, np.tile([1.0, 0.0], (50, 1)), np.ones(50), y_true)
    ax = Figure().subplots()
    plots.plot_calibration(predictions, {1: "yes"}, ax)
    assert ax.lines[0].get_xydata() == pytest.approx(np.array([[0, 0.02]]))


def test_calibration_plot_shows_weighted_frequencies(rng):
    probabilities = rng.uniform(0, 0.5, 20_000)
    y_true = (rng.random(20_000) < probabilities).astype(int)
    weights = np.where(y_true, 3.0, 1.0)
    predictions = Predictions(y_true, np.c_[1 - probabilities, probabilities], weights, y_true)
    ax = Figure().subplots()
    plots.plot_calibration(predictions, {1: "yes"}, ax)
    predicted, observed = np.array(ax.lines[0].get_data(), float)
    assert len(predicted) == 10
    np.testing.assert_allclose(observed, 3 * predicted / (1 + 2 * predicted), atol=0.03)


def test_legend_of_five_long_labels_fits_the_figure(rng):
    y_true = np.arange(100) % 5
    predictions = Predictions(y_true, rng.dirichlet(np.ones(5), 100), np.ones(100), y_true)
    figure = Figure((6.4, 4.4))
    labels = {index: f"class payment declined, code {index}" for index in range(5)}
    plots.plot_precision_recall(predictions, labels, figure.subplots())
    extent = figure.axes[0].get_legend().get_window_extent()
    assert 0 <= extent.x0 < extent.x1 <= figure.bbox.width
