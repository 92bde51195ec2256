"""Export of a fitted estimator as one ONNX model, with its encoding and all of its members."""

import json

import jax
import numpy as np

from jaxnn.schema.column import UNSEEN_CODE
from jaxnn.schema.names import format_list
from jaxnn.serialization.forward_pass import serialize_forward_pass
from jaxnn.serialization.onnx.columns import add_column_input, describe_input
from jaxnn.serialization.onnx.graph import Graph
from jaxnn.serialization.onnx.layers import ACTIVATIONS, add_layer_nodes
from jaxnn.tabular.encoding.features import (
    BIN_FEATURE_HEIGHT,
    MAX_SLOT_VALUE,
    SOFT_CLIP_LIMIT,
    Encoding,
    FeatureSpec,
    NumericScaler,
)
from jaxnn.tabular.ensemble import Ensemble
from jaxnn.tabular.estimators import MLPClassifier, MLPRegressor
from jaxnn.tabular.linear.model import WideScaler
from jaxnn.tabular.linear.trend import MAX_EXTRAPOLATION_FACTOR, OUTLIER_RANGE_FACTOR, Trend
from jaxnn.tabular.tasks import MAX_LOG_RATE, ClassificationTask, MultilabelTask

LINKS = ACTIVATIONS | {"exp": lambda graph, z: graph("Exp", graph("Min", z, float(MAX_LOG_RATE)))}


def export_estimator(model: MLPClassifier | MLPRegressor) -> bytes:
    """Return the serialized ONNX model of a fitted estimator."""
    schema, task, ensemble = model.schema_, model.task_, vars(model)["ensemble_"]
    names = schema.names or [f"x{index}" for index in range(len(schema.columns))]
    if "" in names:
        raise ValueError(f"ONNX inputs must have names; column {names.index('')} has an empty one.")
    if text_names := [names[index] for index in schema.text_feature_indices]:
        raise ValueError(
            f"The model uses the words of {format_list(text_names)}, and ONNX cannot tokenize free "
            "text in the same way. Fit without that text, or serve the file from jaxnn.save."
        )
    graph, scaler = Graph(names), ensemble.encoding.numeric
    float64_columns = set(scaler.columns[scaler.needs_float64])
    columns = [
        add_column_input(graph, name, column, index in float64_columns)
        for index, (name, column) in enumerate(zip(names, schema.columns, strict=True))
    ]
    mean = graph.cast(_add_mean_expectation(graph, ensemble, columns), float)
    decoded = graph("Add", graph("Mul", mean, task.scale.ravel()), task.center.ravel())
    if isinstance(task, ClassificationTask):
        _add_label_output(graph, task, mean)
        graph.add_output(
            "probabilities", graph.cast(decoded, np.float32), np.float32, task.scale.shape
        )
    else:
        predictions = graph("Reshape", decoded, np.array([-1, *task.scale.shape]))
        graph.add_output("prediction", predictions, float, task.scale.shape)
    descriptions = dict(zip(names, map(describe_input, schema.columns), strict=True))
    return graph.serialize({"columns": json.dumps(descriptions, ensure_ascii=False)})


def _add_mean_expectation(graph: Graph, ensemble: Ensemble, columns: list[str]) -> str:
    """Add the nodes for the mean of `Ensemble.predict_members`."""
    encoding, add_link = ensemble.encoding, LINKS[ensemble.task.link]
    slot_blocks = _add_slots(graph, encoding, columns)
    slots = graph("Concat", *slot_blocks, axis=1)
    imputed = _add_imputation(graph, slots, MAX_SLOT_VALUE)
    x = _add_features(graph, encoding.features, imputed, graph("IsNaN", slots))
    members = jax.device_get(ensemble.stacked_params)
    layers, layer_params = serialize_forward_pass(ensemble.net, members, "export")
    outputs = add_layer_nodes(graph, layers, layer_params, x)
    by_member = outputs if ensemble.net.loss.link else add_link(graph, outputs)
    mean = graph("ReduceMean", by_member, np.array([0]), keepdims=0)
    if ensemble.trend:
        mean = graph("Add", mean, _add_trend(graph, ensemble.trend, imputed, x))
    if model := encoding.linear_model:
        logits = graph("Add", model.bias, graph("Mul", model.gain, slot_blocks[-1]))
        difference = graph("Sub", add_link(graph, logits), mean)
        mean = graph("Add", mean, graph("Mul", model.blend_weight, difference))
    return mean


def _add_label_output(graph: Graph, task: ClassificationTask, probabilities: str) -> None:
    if isinstance(task, MultilabelTask):
        indicators = graph.cast(graph("Greater", probabilities, np.float64(0.5)), np.int64)
        graph.add_output("prediction", indicators, np.int64, task.scale.shape)
        return
    labels = np.array(task.classes.tolist())
    if labels.dtype.kind not in "biuf":
        texts = [label if isinstance(label, bytes) else str(label) for label in task.classes]
        labels = np.array(texts, object)
    class_indices = graph("ArgMax", probabilities, axis=1, keepdims=0)
    graph.add_output("prediction", graph("Gather", labels, class_indices), labels.dtype, ())


def _add_imputation(graph: Graph, values: str, limit: float) -> str:
    """Replace NaN by zero, and clip the other values to ±`limit`."""
    return graph("Clip", graph("Where", graph("IsNaN", values), 0.0, values), -limit, limit)


def _add_slots(graph: Graph, encoding: Encoding, columns: list[str]) -> list[str]:
    """Add the nodes for the blocks of slots of `Encoding.pack`, without clipping."""

    def add_scaling(scaler: NumericScaler | WideScaler, periods: np.ndarray) -> str:
        values = graph("Concat", *(columns[index] for index in scaler.columns), axis=1)
        if periods.any():
            cycle_counts = graph("Floor", graph("Div", values, np.maximum(periods, 1)))
            values = graph("Sub", values, graph("Mul", cycle_counts, periods))
        scaled = graph("Div", graph("Sub", values, scaler.centers), scaler.scales)
        return graph.cast(scaled, np.float32)

    numeric = encoding.numeric
    blocks = [add_scaling(numeric, numeric.periods)] if len(numeric.columns) else []
    for index, slots in encoding.categorical.items():
        codes = graph("Max", graph.cast(columns[index], np.int64), np.int64(UNSEEN_CODE))
        blocks.append(graph("GatherND", slots, codes))
    if model := encoding.linear_model:
        features = _add_imputation(
            graph, add_scaling(model.scaler, np.zeros(0)), float(model.scaler.limit)
        )
        blocks.append(graph("Sub", graph("MatMul", features, model.coefficients), model.mean_score))
    return blocks


def _add_trend(graph: Graph, trend: Trend, slots: str, x: str) -> str:
    """Add the nodes for the sum of `Trend.compute_terms`. `x` is the network inputs."""
    z, width = graph("Gather", slots, trend.slots, axis=1), trend.upper - trend.lower
    clipped = graph("Min", graph("Max", z, trend.lower), trend.upper)
    excess, limit = graph("Sub", z, clipped), MAX_EXTRAPOLATION_FACTOR * width
    is_outlier = graph("Greater", graph("Abs", excess), OUTLIER_RANGE_FACTOR * width)
    excess = graph("Where", is_outlier, 0.0, graph("Min", graph("Max", excess, -limit), limit))
    deviations = graph("Einsum", x, trend.interactions[:-1], equation="ri,ito->rto")
    row_slopes = graph("Add", deviations, trend.slopes + trend.interactions[-1])
    extrapolation = graph("Einsum", excess, row_slopes, equation="rt,rto->ro")
    return graph("Add", graph("MatMul", clipped, trend.slopes), extrapolation)


def _add_features(graph: Graph, spec: FeatureSpec, slots: str, is_missing: str) -> str:
    """Add the nodes for `expand_features`."""
    z, binned, codes = (
        graph("Gather", slots, indices, axis=1)
        for indices in (spec.soft_clipped, spec.piecewise_linear, spec.one_hot)
    )
    ratio = graph("Div", z, SOFT_CLIP_LIMIT)
    fractions = graph("Mul", graph("Sub", binned, spec.bin_starts), spec.inverse_bin_widths)
    features = [
        graph("Div", z, graph("Sqrt", graph("Add", 1.0, graph("Mul", ratio, ratio)))),
        graph("Mul", graph("Clip", fractions, 0.0, 1.0), BIN_FEATURE_HEIGHT),
        graph("Gather", graph.cast(is_missing, np.float32), spec.missing_indicator, axis=1),
        graph.cast(graph("Equal", codes, spec.one_hot_codes), np.float32),
    ]
    pad_widths = np.array([0, 0, 0, spec.input_size - spec.feature_count])
    return graph("Pad", graph("Concat", *features, axis=1), pad_widths)
