"""The estimators on 300,000 rows of real tables, and their explanations, beside boosted trees."""

import warnings
from functools import partial

import numpy as np

from benchmarks import common
from benchmarks.table_sets import load_twelve_tables, load_untuned_tables
from benchmarks.tables import make_model, prepare_frame

ROW_COUNT, EXPLAINED_ROW_COUNT = 300_000, 2000
UNTUNED = ["weather", "deliveries", "hotel_rates", "taxi"]


def measure_calls(name, table):
    """Return the seconds of a first and a second call of each prediction method."""
    warnings.simplefilter("ignore")
    (x, text_columns), train = prepare_frame("LightGBM", table), table.split_rows(0)[0]
    model = make_model(name, table.is_regression, text_columns, 0).fit(
        x.iloc[train], table.y[train]
    )
    rows = x.iloc[np.arange(ROW_COUNT) % len(x)]
    calls = {"predict": partial(getattr(model, "predict_proba", model.predict), rows)}
    if name == "jaxnn":
        calls["explain"] = partial(model.explain, rows[:EXPLAINED_ROW_COUNT])
        if table.is_regression:
            calls["interval"] = partial(model.predict_interval, rows)
    elif name == "LightGBM":
        calls["explain"] = partial(model.predict, rows[:EXPLAINED_ROW_COUNT], pred_contrib=True)
    return {
        method: (common.measure_seconds(call), common.measure_seconds(call))
        for method, call in calls.items()
    }


if __name__ == "__main__":
    common.print_header(
        "Table", "First (s)", "Again (s)", "LightGBM", "CatBoost", "`predict_interval` (s)",
        "`explain`, first (s)", "Again (s)", "LightGBM's SHAP",
    )  # fmt: skip
    for table in [*load_twelve_tables(), *(t for t in load_untuned_tables() if t.name in UNTUNED)]:
        ours, lightgbm, catboost = (
            common.run_in_new_process(measure_calls, name, table)
            for name in ("jaxnn", "LightGBM", "CatBoost")
        )
        ratios = (peer["predict"][1] / ours["predict"][1] for peer in (lightgbm, catboost))
        explain_cells = *ours["explain"], lightgbm["explain"][1] / ours["explain"][1]
        common.print_row(
            table.name + " †" * (table.name in UNTUNED),
            *ours["predict"],
            *ratios,
            ours.get("interval", [None])[-1],
            *explain_cells,
        )
