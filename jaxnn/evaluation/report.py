"""The HTML report: one self-contained page with no scripts and no external resources."""

import base64
import io
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from html import escape

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxnn import plot
from jaxnn.evaluation import plots
from jaxnn.evaluation.formatting import format_paragraphs
from jaxnn.evaluation.result import Evaluation
from jaxnn.plot.axes import escape_mathtext

MAX_CURVES, MAX_LABEL_LENGTH, MAX_IMPORTANCE_ROWS, MAX_BAR_LENGTH = 5, 24, 25, 20

_PAGE_TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font: 16px/1.5 system-ui, sans-serif; max-width: 46em; margin: 2em auto; padding: 0 1em;
  color: #222; background: white; overflow-wrap: break-word }}
table {{ border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }}
th, td {{ text-align: left; padding: .2em 1em .2em 0; border-bottom: 1px solid #ddd }}
#importance td:first-child {{ overflow-wrap: anywhere }}
#importance td + td {{ white-space: nowrap }}
img {{ width: 40em; max-width: 100% }}
#importance td:last-child {{ color: #1f77b4; font: .7em monospace; letter-spacing: -.05em }}
</style>
<h1>{title}</h1>
{body}
</html>
"""


def render_report(evaluation: Evaluation, title: str, paragraphs: Sequence[str]) -> str:
    model, predictions = evaluation.model, evaluation._predictions
    labels = [
        label if len(label) <= MAX_LABEL_LENGTH else f"{label[:MAX_LABEL_LENGTH]}…"
        for label in evaluation.classes
    ]
    sections = [format_paragraphs(paragraphs), evaluation._repr_html_()]
    rare_labels = {
        index: f"class {escape_mathtext(labels[index])}"
        for index in map(evaluation.classes.index, evaluation.rare_classes[:MAX_CURVES])
    }
    if rare_labels:
        sections += [
            _render_plot(
                "Precision against recall",
                "Each threshold on the probability of a rare class selects some rows. Recall is "
                "the fraction of the class that is selected, and precision is the fraction of "
                "selected rows that are in the class. The dotted line is the precision of a random "
                "selection.",
                partial(plots.plot_precision_recall, predictions, rare_labels),
            ),
            _render_plot(
                "Calibration",
                "Rows are binned by predicted probability. If the probabilities are calibrated, "
                "the error bars reach the grey line. Class weights move them away by design.",
                partial(plots.plot_calibration, predictions, rare_labels),
            ),
        ]
    if labels:
        draw_plot = partial(plots.plot_confusion_matrix, predictions, labels)
        sections.append(_render_plot("Confusion matrix", "Each cell counts test rows.", draw_plot))
    else:
        draw_plot = partial(plot.predicted, predictions.y_true, predictions.y_pred)
        sections.append(_render_plot("Predicted against true", "Each point is a row.", draw_plot))
    sections += [
        "<h2>Permutation importance</h2>",
        _render_importance(evaluation.compute_permutation_importance()),
        _render_plot(
            "Learning curves",
            "The model averages several networks, and each has a pair of lines. Each network is "
            "validated on part of the training rows, and keeps the weights that scored best there. "
            "Dropout acts only in training, so the training cost can be the higher one.",
            partial(plots.plot_learning_curves, model),
        ),
    ]
    if model.fit_decisions_:
        table = pd.DataFrame(model.fit_decisions_).map(str).to_html(index=False, border=0)
        sections += ["<h2>Automatic decisions in training</h2>", table]
    return _PAGE_TEMPLATE.format(title=escape(title), body="\n".join(sections))


def _render_plot(title: str, caption: str, draw_plot: Callable[[Axes], object]) -> str:
    figure, png_file = Figure((6.4, 4.4), layout="constrained"), io.BytesIO()
    draw_plot(figure.subplots())
    # Matplotlib warns for each glyph that its font lacks, as with a label in another script.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        figure.savefig(png_file, format="png", dpi=150, metadata={"Software": None})
    data_url = "data:image/png;base64," + base64.b64encode(png_file.getvalue()).decode()
    return f'<h2>{title}</h2>\n<p>{caption}</p>\n<img alt="{title}" src="{data_url}">'


def _render_importance(importance: pd.DataFrame) -> str:
    increases, margins = importance["loss_increase"].clip(lower=0), importance["margin"]
    if not (increases > margins.fillna(0)).any():
        return "<p>No column has a significant effect on the test loss.</p>"
    columns = {
        "importance": (increases / increases.sum()).map("{:.1%}".format),
        "margin": (margins / increases.sum()).map("± {:.1%}".format, na_action="ignore"),
        "": ["█" * round(MAX_BAR_LENGTH * fraction) for fraction in increases / increases.max()],
    }
    table = pd.DataFrame(columns).reset_index()[:MAX_IMPORTANCE_ROWS]
    truncation_note = f" These are the first {len(table)} of {len(importance)}."
    return (
        "<p>Shuffling a column increases the test loss. Its importance is its fraction of the "
        "total increase. An importance smaller than its 95% margin may be zero, and correlated "
        "columns divide their importance."
        f"{truncation_note if len(table) < len(importance) else ''}</p>\n"
        + table.to_html(index=False, border=0, na_rep="n/a", table_id="importance")
    )
