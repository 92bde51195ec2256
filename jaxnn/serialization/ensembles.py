"""Conversion between a fitted estimator and its stored metadata and arrays.

The tables below are the file format, which docs/formats.md specifies. They map each stored key to
a Python field, so renaming a field changes only the right-hand side of a table.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import groupby

import numpy as np

from jaxnn.core.network import Network
from jaxnn.core.validation import validate_params
from jaxnn.schema.column import Column
from jaxnn.schema.schema import ColumnStatistics, Schema
from jaxnn.serialization.values import from_json, to_json
from jaxnn.storage.networks import (
    CustomComponent,
    JsonObject,
    flatten_pytree,
    serialize_network,
    unflatten_pytree,
)
from jaxnn.tabular.conformal import ConformalCalibration
from jaxnn.tabular.decisions import FitDecision
from jaxnn.tabular.encoding.features import Encoding, FeatureSpec, NumericScaler
from jaxnn.tabular.ensemble import Ensemble
from jaxnn.tabular.estimators import MLPClassifier, MLPRegressor
from jaxnn.tabular.linear.model import LinearModel, WideScaler
from jaxnn.tabular.linear.tfidf import HashedTfidf
from jaxnn.tabular.linear.trend import Trend
from jaxnn.tabular.tasks import TASKS, ClassificationTask, Task

# For each prefix of an array's name, the keys that follow it.
ARRAY_KEYS = {
    "numbers": {
        "column": "columns",
        "period": "periods",
        "centre": "centers",
        "scale": "scales",
        "double": "needs_float64",
    },
    "features": {
        "smooth": "soft_clipped",
        "ramp": "piecewise_linear",
        "low": "bin_starts",
        "gain": "inverse_bin_widths",
        "flag": "missing_indicator",
        "match": "one_hot",
        "code": "one_hot_codes",
    },
    "trend": {
        "slot": "slots",
        "low": "lower",
        "high": "upper",
        "slopes": "slopes",
        "interactions": "interactions",
    },
    "noise": {
        "weights": "coefficients",
        "bias": "intercept",
        "low": "min_log_scale",
        "high": "max_log_scale",
        "zero": "encoded_zero",
        "ratios": "nonconformity_scores",
        "bounds": "target_bounds",
    },
    "task": {"centre": "center", "scale": "scale"},
    "wide": {"column": "columns", "centre": "centers", "scale": "scales", "limit": "limit"},
    "linear": {
        "weights": "coefficients",
        "mean": "feature_means",
        "start": "bias",
        "gain": "gain",
        "share": "blend_weight",
    },
    "words": {
        "column": "column",
        "longest": "max_ngram",
        "marks": "keeps_marks",
        "hashes": "hashes",
        "idf": "idf",
    },
}
# A regression task is stored as arrays, and a classification task as JSON.
CLASSIFICATION_TASK_KEYS = {"classes": "classes", "doubt": "smoothing", "dtype": "dtype"}
# These public attributes are stored under their own names.
ARRAY_ATTRIBUTES = ("costs_", "validation_costs_")
JSON_ATTRIBUTES = ("n_iter_", "metadata_", "fit_decisions_")


def serialize_estimator(
    model: MLPClassifier | MLPRegressor,
) -> tuple[JsonObject, dict[str, np.ndarray]]:
    """Return the JSON metadata and the named arrays of a fitted estimator."""
    schema, task, attributes = model.schema_, model.task_, vars(model)
    ensemble: Ensemble = attributes["ensemble_"]
    metadata = {
        "estimator": task.name,
        "settings": {name: to_json(value) for name, value in model.get_params(deep=False).items()},
        "fitted": {key: to_json(attributes[key]) for key in JSON_ATTRIBUTES if key in attributes},
        "task": {
            key: to_json(getattr(task, field))
            for key, field in CLASSIFICATION_TASK_KEYS.items()
            if getattr(task, field, None) is not None
        },
        "network": serialize_network(ensemble.net),
        "members": len(ensemble.members),
        "names": schema.names,
        "columns": list(map(cache(Column.to_json), schema.columns)),
    }
    components: dict[str, object] = {
        "numbers": ensemble.encoding.numeric,
        "features": ensemble.encoding.features,
        "trend": ensemble.trend,
        "noise": ensemble.calibration,
        "task": task if task.is_regression else None,
    }
    if linear_model := ensemble.encoding.linear_model:
        components |= {"wide": linear_model.scaler, "linear": linear_model}
        components |= {f"words.{tfidf.column}": tfidf for tfidf in linear_model.text_encoders}
    arrays = {
        f"{prefix}.{key}": getattr(component, field)
        for prefix, component in components.items()
        if component
        for key, field in ARRAY_KEYS[prefix.partition(".")[0]].items()
    }
    arrays |= {name: attributes[name] for name in ARRAY_ATTRIBUTES} | schema.statistics.to_arrays()
    arrays |= flatten_pytree("texts", list(ensemble.encoding.categorical.values()))
    for index, params in enumerate(ensemble.members):
        arrays |= flatten_pytree(f"member.{index}", params)
    return metadata, arrays


def deserialize_estimator(
    metadata: JsonObject,
    arrays: Mapping[str, np.ndarray],
    net: Network,
    custom: Sequence[CustomComponent],
) -> MLPClassifier | MLPRegressor:
    """Rebuild an estimator from the results of `serialize_estimator`."""

    def load_fields(prefix: str) -> dict[str, np.ndarray]:
        keys = ARRAY_KEYS[prefix.partition(".")[0]]
        return {field: arrays[f"{prefix}.{key}"] for key, field in keys.items()}

    # Equal consecutive columns share one object, because a sparse matrix may have a million.
    columns: list[Column] = []
    for entry, repeats in groupby(metadata["columns"]):
        columns += [Column.from_json(entry)] * len(list(repeats))
    schema = Schema(metadata["names"], columns, ColumnStatistics.from_arrays(arrays))
    linear_model = None
    if "linear.weights" in arrays:
        encoders = [HashedTfidf(**load_fields(f"words.{i}")) for i in schema.text_feature_indices]
        linear_model = LinearModel(
            WideScaler(**load_fields("wide")), encoders, **load_fields("linear")
        )
    text_columns = [index for index, column in enumerate(columns) if column.is_text]
    encoding = Encoding(
        NumericScaler(**load_fields("numbers")),
        {column: arrays[f"texts.{index}"] for index, column in enumerate(text_columns)},
        FeatureSpec(**load_fields("features")),
        linear_model,
    )
    members = [
        unflatten_pytree(f"member.{i}", net.shapes, arrays) for i in range(metadata["members"])
    ]
    for params in members:
        validate_params(net, params)
    task_class = TASKS[metadata["estimator"]]
    fields = {CLASSIFICATION_TASK_KEYS[key]: from_json(v) for key, v in metadata["task"].items()}
    if issubclass(task_class, ClassificationTask):
        task: Task = task_class.from_classes(**fields)
    else:
        task = task_class(**load_fields("task"))
    ensemble = Ensemble(
        schema,
        encoding,
        task,
        net,
        members,
        Trend(**load_fields("trend")) if "trend.slot" in arrays else None,
        ConformalCalibration(**load_fields("noise")) if "noise.ratios" in arrays else None,
    )

    settings = {name: from_json(value, custom) for name, value in metadata["settings"].items()}
    attributes = {
        key: from_json(v) for key, v in metadata["fitted"].items() if key in JSON_ATTRIBUTES
    }
    attributes["fit_decisions_"] = list(map(FitDecision._make, attributes["fit_decisions_"]))
    model = MLPRegressor(**settings) if task.is_regression else MLPClassifier(**settings)
    return model._set_fitted_state(
        ensemble, **attributes, **{n: arrays[n] for n in ARRAY_ATTRIBUTES}
    )
