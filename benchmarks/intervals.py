"""The coverage of 90% intervals on new groups, the next period and weighted rows of public panels.

Each peer is MAPIE around a default LightGBM. For new groups it is CV+ with `GroupKFold`, and for
weighted rows CV+ with shuffled folds. For the next period it is split conformal, calibrated on the
latest fifth of the training rows. MAPIE's online methods for time series need the true targets of
the test period, so they do not apply. Coverage is the unweighted fraction of the test rows.
"""

import argparse
import warnings
from typing import NamedTuple

import numpy as np
from lightgbm import LGBMRegressor
from mapie.regression import CrossConformalRegressor, SplitConformalRegressor
from scipy import stats
from sklearn.model_selection import GroupKFold, KFold

import jaxnn
from benchmarks import common
from benchmarks.table_sets import load_r_table

COVERAGE = 0.9
SPLIT_COUNT = 3  # The number of folds, and of consecutive test periods.
PERIOD_FRACTION = 0.1  # Of the distinct times.
COLUMN_FIELDS = {"groups": "group", "timestamps": "time", "sample_weight": "weight"}


class Panel(NamedTuple):
    package: str
    name: str
    target: str
    group: str
    time: str | None
    excluded: tuple[str, ...] = ()
    weight: str | None = None  # The size of the population that a row's target summarizes.


PANELS = [
    Panel("plm", "Cigar", "sales", "state", "year", weight="pop"),
    Panel("plm", "Produc", "unemp", "state", "year"),
    Panel("plm", "Males", "wage", "nr", "year"),
    Panel("plm", "EmplUK", "emp", "firm", "year"),
    Panel("plm", "LaborSupply", "lnwg", "id", "year"),
    Panel("AER", "Guns", "violent", "state", "year", ("murder", "robbery"), "population"),
    Panel("AER", "Municipalities", "expenditures", "municipality", "year"),
    Panel("gapminder", "gapminder", "lifeExp", "country", "year", weight="pop"),
    Panel("ggplot2", "txhousing", "median", "city", "date", ("volume",)),
    Panel("nlme", "MathAchieve", "MathAch", "School", None),
]


def split_panel(panel, argument, split_index):
    """Return x, y, the value of the `fit` argument `argument`, and training and test indices.

    Each group or row is tested once. For the next period, each split ends one period earlier.
    """
    table = load_r_table(panel.package, panel.name, panel.target, True, panel.excluded)
    x = table.x.astype({panel.group: "category"})
    x = x.astype({name: "category" for name in x if x[name].dtype.kind not in "biuf"})
    if argument == "groups":
        groups = x.pop(panel.group).cat.codes.to_numpy()
        folds = GroupKFold(SPLIT_COUNT, shuffle=True, random_state=0).split(x, groups=groups)
        return x, table.y, groups, *list(folds)[split_index]
    if argument == "sample_weight":
        folds = KFold(SPLIT_COUNT, shuffle=True, random_state=0).split(x)
        return x, table.y, x[panel.weight].to_numpy(float), *list(folds)[split_index]
    times = x[panel.time].to_numpy()
    distinct = np.unique(times)
    length = max(1, round(PERIOD_FRACTION * len(distinct)))
    period = distinct[::-1][split_index * length :][:length]
    train, test = np.flatnonzero(times < period.min()), np.flatnonzero(np.isin(times, period))
    return x, table.y, times, train, test


def predict_mapie_intervals(x, y, argument, values, x_test):
    model = LGBMRegressor(random_state=0, verbose=-1)
    if argument == "groups":
        conformal = CrossConformalRegressor(model, COVERAGE, cv=GroupKFold(5))
        conformal.fit_conformalize(x, y, groups=values)
    elif argument == "sample_weight":
        conformal = CrossConformalRegressor(
            model, COVERAGE, cv=KFold(5, shuffle=True, random_state=0)
        )
        conformal.fit_conformalize(x, y, fit_params={"sample_weight": values / values.mean()})
    else:
        is_recent = values > np.quantile(values, 0.8, method="lower")
        is_recent |= values == values.max()
        conformal = SplitConformalRegressor(model, COVERAGE, prefit=False)
        conformal.fit(x[~is_recent], y[~is_recent]).conformalize(x[is_recent], y[is_recent])
    return conformal.predict_interval(x_test)[1][:, :, 0]


def measure_split(panel, argument, split_index):
    """Return (coverage, mean width) for jaxnn and for MAPIE."""
    x, y, values, train, test = split_panel(panel, argument, split_index)
    x_train, x_test, y_test = x.iloc[train], x.iloc[test], y[test]
    model = jaxnn.MLPRegressor(random_state=split_index)
    model.fit(x_train, y[train], **{argument: values[train]})
    intervals = [
        model.predict_interval(x_test, COVERAGE),
        predict_mapie_intervals(x_train, y[train], argument, values[train], x_test),
    ]
    return [
        (np.mean((lower <= y_test) & (y_test <= upper)), np.mean(upper - lower))
        for lower, upper in map(np.transpose, intervals)
    ]


def print_report(argument):
    common.print_header(f"`{argument}`", "jaxnn", "Its range", "MAPIE", "Width / MAPIE's")
    all_results = []
    for panel in PANELS:
        if getattr(panel, COLUMN_FIELDS[argument]):
            results = [measure_split(panel, argument, index) for index in range(SPLIT_COUNT)]
            all_results += results
            print_results(panel.name, results)
    print_results("**All**", all_results)


def print_results(title, results):
    """Print the mean coverages, jaxnn's range over splits, and the geometric mean width ratio."""
    (coverages, peer_coverages), (widths, peer_widths) = np.transpose(results)
    common.print_row(
        title,
        f"{coverages.mean():.1%}",
        f"{coverages.min():.0%} to {coverages.max():.0%}",
        f"{peer_coverages.mean():.1%}",
        f"{stats.gmean(widths / peer_widths):.2f}",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--by", nargs="+", choices=COLUMN_FIELDS, default=list(COLUMN_FIELDS))
    warnings.simplefilter("ignore")
    for argument in parser.parse_args().by:
        print_report(argument)
