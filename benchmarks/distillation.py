"""The error and prediction speed of `distill=True`, beside the full ensemble and LightGBM.

Speed is the time of a second prediction of 300,000 rows. The first one includes compilation.
"""

import argparse
import warnings
from functools import partial

import numpy as np

from benchmarks import common
from benchmarks.table_sets import SETS
from benchmarks.tables import compute_error, make_model, prepare_frame

ROW_COUNT = 300_000


def measure_table(table, seed):
    """Return (error, fit seconds, prediction seconds) of the ensemble, its student and LightGBM."""
    (x, text_columns), (train, test) = prepare_frame("LightGBM", table), table.split_rows(seed)
    rows, results = x.iloc[np.arange(ROW_COUNT) % len(x)], []
    for name, options in ("jaxnn", {}), ("jaxnn", {"distill": True}), ("LightGBM", {}):
        model = make_model(name, table.is_regression, text_columns, seed).set_params(**options)
        fit_seconds = common.measure_seconds(model.fit, x.iloc[train], table.y[train])
        predict = partial(getattr(model, "predict_proba", model.predict), rows)
        error = compute_error(model, x.iloc[test], table.y[test], table.is_regression)
        results.append((error, fit_seconds, common.measure_min_seconds(predict, 2)))
    return np.array(results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", choices=SETS, default="twelve")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    common.print_header(
        "Table", "Error / ensemble's", "Fit time / ensemble's", "Speed / ensemble's",
        "Speed / LightGBM's",
    )  # fmt: skip
    all_ratios = []
    for table in SETS[arguments.set]():
        ensemble, student, lightgbm = measure_table(table, arguments.seed)
        ratios = [*(student / ensemble)[:2], ensemble[2] / student[2], lightgbm[2] / student[2]]
        common.print_row(table.name, f"{ratios[0]:.3f}", *ratios[1:])
        all_ratios.append(ratios)
    means = np.exp(np.log(all_ratios).mean(axis=0))
    common.print_row("**Geometric mean**", f"{means[0]:.3f}", *means[1:])
