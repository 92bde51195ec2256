"""The latency of optional features, each beside the plainest call that does part of its work.

Each call runs in a new process, on a small and on a large input, as in `interfaces`.
"""

import copy
from functools import partial

import jax
import numpy as np
import optax

import jaxnn
from benchmarks import common, interfaces
from benchmarks.trials import compute_cost

NETWORK_SIZES = [([6, 24, 3], 200), ([300, 400, 400, 10], 4000)]
TABLE_SIZES = [(1000,), (100_000,)]
KERNEL_SHAPES = [(16, 64), (2048, 1024)]
TRAINING_OPTIONS = {"optimizer": optax.adam(0.001), "steps": 200, "batch_size": 100}


def make_network_call(has_feature, feature, sizes, row_count):
    x, y = common.make_classification_data(row_count, sizes[0], sizes[-1])
    net = jaxnn.mlp(sizes)
    params = jaxnn.init(net, jax.random.key(0))
    train = partial(jaxnn.train, net, params, x, y, **TRAINING_OPTIONS)
    match feature:
        case "objective":
            call = partial(jaxnn.train, None, params, x, y, **TRAINING_OPTIONS)
            calls = train, partial(call, objective=lambda p, x, y, key: compute_cost(p, x, y))
        case "ema_decay":
            calls = train, partial(train, ema_decay=0.99)
        case "record":
            record = {"gradient_norm": lambda grads: optax.tree.norm(grads)}
            calls = train, partial(train, record=record, every=1)
        case "load_run":
            jaxnn.save((net, train(checkpoint="run").params), "network")
            calls = partial(jaxnn.load, "network"), partial(jaxnn.load_run, "run")
        case "compute_activations":
            calls = [partial(f, net, params, x) for f in (jaxnn.forward, jaxnn.compute_activations)]
        case "from_torch":
            module = common.build_torch_mlp(sizes).cpu()
            calls = partial(copy.deepcopy, module), partial(jaxnn.from_torch, module)
    return lambda: jax.block_until_ready(calls[has_feature]())


def make_table_call(has_feature, feature, row_count):
    import pandas as pd

    X, labels = interfaces.make_table(row_count, 20)
    y, model = labels + X["2"], jaxnn.MLPRegressor(quick=True, random_state=0)
    days = np.arange(row_count) * 500 // row_count
    match feature:
        case "timestamps" | "groups":
            calls = partial(model.fit, X, y), partial(model.fit, X, y, **{feature: days})
        case "evaluate_model" | "to_html":
            model.fit(X[:1000], y[:1000])
            calls = [partial(model.score, X, y), partial(jaxnn.evaluate_model, model, X, y)]
            if feature == "to_html":
                calls[1] = partial(calls[1]().to_html, "report.html")
        case "date_format":
            dates = pd.to_datetime(days, unit="D").strftime("%y/%m/%d")
            X.round(4).assign(day=dates).to_csv("table.csv", index=False)
            readers = partial(pd.read_csv, parse_dates=["day"]), jaxnn.read_table
            calls = [partial(read, "table.csv", date_format="%y/%m/%d") for read in readers]
    return calls[has_feature]


def make_checker_call(has_feature, feature, *shape):
    import torch

    def compute_plain(gate, value):
        return gate * gate.sigmoid() * value

    def compute_fused(gate, value):
        return torch.nn.functional.silu(gate) * value

    def compare_gradients():
        actual, expected = (
            torch.autograd.grad(function(*arguments).sum(), arguments)
            for function in (compute_fused, compute_plain)
        )
        torch.testing.assert_close(actual, expected, rtol=0.05, atol=0.05)

    torch.manual_seed(0)
    arguments = [torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for _ in range(2)]
    check = partial(jaxnn.check_vjp, compute_fused, *arguments, reference=compute_plain)
    return check if has_feature else compare_gradients


# For each feature: the baseline's name, the factory of both calls, and the factory's arguments.
FEATURES = {
    "objective": ("`train`", make_network_call, NETWORK_SIZES),
    "ema_decay": ("`train`", make_network_call, NETWORK_SIZES),
    "record": ("`train`", make_network_call, NETWORK_SIZES),
    "load_run": ("`load`", make_network_call, NETWORK_SIZES),
    "compute_activations": ("`forward`", make_network_call, NETWORK_SIZES),
    "from_torch": ("`deepcopy`", make_network_call, NETWORK_SIZES),
    "reference": ("`assert_close`", make_checker_call, KERNEL_SHAPES),
    "timestamps": ("`fit`", make_table_call, TABLE_SIZES),
    "groups": ("`fit`", make_table_call, TABLE_SIZES),
    "evaluate_model": ("`score`", make_table_call, TABLE_SIZES),
    "to_html": ("`score`", make_table_call, TABLE_SIZES),
    "date_format": ("`read_csv`", make_table_call, TABLE_SIZES),
}


def print_feature_table(features):
    common.print_header("Feature and baseline", *interfaces.COMPARISON_TITLES)
    for feature in features:
        baseline, make_call, inputs = FEATURES[feature]
        for size, arguments in zip(["small", "large"], inputs, strict=True):
            label = f"`{feature}` beside {baseline}, {size}"
            interfaces.print_comparison(label, make_call, feature, *arguments)


if __name__ == "__main__":
    print_feature_table(FEATURES)
