"""Seeded gradients with planted bugs, and correct ones designed to provoke false alarms."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import nn
from jax.scipy.stats import norm

import jaxnn
from jaxnn import Activation, Dense, Loss, Network, Scale

ROW_COUNT, WIDTH = 12, 5
SCALES = 10.0 ** np.arange(-4, 4)


class Case(NamedTuple):
    """A function and its claimed gradient.

    `bug_location` is (layer index, component), or a set of array paths. `expected_text` must occur
    in the report. `network` holds the arguments of `check_gradients`.
    """

    name: str
    f: Callable[[Any], Any]
    grad: Callable[[Any], Any]
    params: Any
    network: tuple | None = None
    bug_location: Any = None
    expected_text: str = ""

    def run_check(self) -> jaxnn.Report:
        if self.network:
            return jaxnn.check_gradients(*self.network)
        return jaxnn.check_function(self.f, self.grad, self.params)

    def is_located_by(self, report: jaxnn.Report) -> bool:
        if self.network:
            return (report.culprit, report.piece) == self.bug_location
        return {failure.path for failure in report.failures} == self.bug_location


def _make_network_case(name: str, net: Network, params: Any, x: Any, y: Any, *bug: Any) -> Case:
    data = {"x": x, "y": y, "key": np.zeros(2, np.uint32)}
    f, grad = partial(jaxnn.cost, net, **data), partial(jaxnn.backprop, net, **data)
    return Case(name, f, grad, params, (net, params, x, y), *bug)


def _sample_problem(
    net: Network, rng: np.random.Generator, noise_scale: float
) -> tuple[Any, Any, Any]:
    params = jaxnn.init(net, rng.integers(2**32, size=2, dtype=np.uint32))
    params = jax.tree.map(
        lambda a: (np.array(a) + noise_scale * rng.normal(size=a.shape)).astype(np.float32), params
    )
    x = rng.normal(size=(ROW_COUNT, net.inputs))
    if net.output == "softmax":
        return params, x, rng.integers(net.outputs, size=ROW_COUNT)
    y = rng.normal(size=(ROW_COUNT, net.outputs))
    return params, x, (y > 0) * 1.0 if net.loss.link else 2 * y


def _differentiate_tanh(z: Any) -> Any:
    return 1 - jnp.tanh(z) ** 2


def _differentiate_sigmoid(z: Any) -> Any:
    return nn.sigmoid(z) * nn.sigmoid(-z)


# name: function, wrong derivative, expected_text
ACTIVATION_BUGS = {
    "tanh' as 1 - z^2": (jnp.tanh, lambda z: 1 - z**2, "output"),
    "sigmoid' as z(1 - z)": (nn.sigmoid, lambda z: z * (1 - z), "output"),
    "tanh applied twice": (jnp.tanh, lambda z: _differentiate_tanh(jnp.tanh(z)), "output"),
    "tanh' without the square": (jnp.tanh, lambda z: 1 - jnp.tanh(z), ""),
    "tanh' 0.1% high": (jnp.tanh, lambda z: 1.001 * _differentiate_tanh(z), "factor of 1.001"),
    "sigmoid' 0.1% low": (
        nn.sigmoid,
        lambda z: 0.999 * _differentiate_sigmoid(z),
        "factor of 0.999",
    ),
    "cos' as sin": (jnp.cos, jnp.sin, "wrong sign"),
    "inner factor dropped": (lambda z: jnp.sin(2 * z), lambda z: jnp.cos(2 * z), "factor of 0.5"),
    "relu' as relu": (nn.relu, nn.relu, "function itself"),
    "relu' always one": (nn.relu, lambda z: 1.0 * (nn.relu(z) >= 0), ""),
    "relu' reversed": (nn.relu, lambda z: 1.0 * (z < 0), ""),
    "leak omitted": (nn.leaky_relu, lambda z: 1.0 * (z > 0), ""),
    "leak of 0.1 for 0.01": (nn.leaky_relu, lambda z: jnp.where(z > 0, 1, 0.1), ""),
    "elu' as exp(z) - 1": (nn.elu, lambda z: jnp.where(z > 0, 1, jnp.expm1(z)), ""),
    "silu' without the product rule": (nn.silu, nn.sigmoid, ""),
    "gelu' of the exact form": (nn.gelu, lambda z: norm.cdf(z) + z * norm.pdf(z), ""),
    "clip' without the top": (lambda z: jnp.clip(z, 0, 0.3), lambda z: 1.0 * (z > 0), ""),
    "abs' as a NaN": (jnp.abs, lambda z: jnp.sqrt(z) ** 2 / z, "NaN"),
}


def _compute_squared_error(a: Any, y: Any) -> Any:
    return (a - y) ** 2 / 2


LOSS_BUGS = {
    "loss' as y - a": (_compute_squared_error, lambda a, y: y - a, "wrong sign"),
    "loss' without its 2": (lambda a, y: (a - y) ** 2, lambda a, y: a - y, "factor of 0.5"),
    "loss' averaged twice": (
        _compute_squared_error,
        lambda a, y: (a - y) / len(a),
        "mean over the 12 rows",
    ),
    "loss' 0.1% high": (_compute_squared_error, lambda a, y: 1.001 * (a - y), "factor of 1.001"),
    "mean loss, summed derivative": (
        lambda a, y: _compute_squared_error(a, y).mean(1),
        jnp.subtract,
        "a sum",
    ),
    "pseudo-Huber' as the residual": (lambda a, y: jnp.hypot(1, a - y), jnp.subtract, ""),
    "absolute' as the residual": (lambda a, y: jnp.abs(a - y), jnp.subtract, ""),
}


@dataclass(frozen=True)
class Affine:
    """A square `x @ W + b`, whose gradient named `piece` is `gradient_fn(x, W, dy)`."""

    piece: str | None = None
    gradient_fn: Any = None

    def init(self, key: Any, input_size: int) -> tuple[Any, int]:
        return Dense(input_size).init(key, input_size)

    def forward(self, params: Any, x: Any, key: Any) -> tuple[Any, Any]:
        return x @ params[0] + params[1][None], x

    def backward(self, params: Any, x: Any, dy: Any) -> tuple[Any, Any]:
        gradients = {"dx": dy @ params[0].T, "dW": x.T @ dy, "db": dy.sum(axis=0)}
        if self.piece:
            gradients[self.piece] = self.gradient_fn(x, params[0], dy)
        return gradients["dx"], (gradients["dW"], gradients["db"])


LAYER_BUGS = {
    "dW transposed": ("dW", lambda x, W, dy: dy.T @ x, "transpose"),
    "dW negated": ("dW", lambda x, W, dy: -x.T @ dy, "wrong sign"),
    "dW averaged twice": ("dW", lambda x, W, dy: x.T @ dy / len(x), "mean over the 12 rows"),
    "dW summed": ("dW", lambda x, W, dy: x.T @ dy * len(x), "sum over the 12 rows"),
    "dW without the last row": ("dW", lambda x, W, dy: x[:-1].T @ dy[:-1], ""),
    "dW with decay the cost lacks": ("dW", lambda x, W, dy: x.T @ dy + 1e-4 * W, "penalty"),
    "one of dW 0.1% high": ("dW", lambda x, W, dy: (x.T @ dy).at[1, 2].mul(1.001), "one element"),
    "db as a mean": ("db", lambda x, W, dy: dy.mean(axis=0), "mean over the 12 rows"),
    "db from one row": ("db", lambda x, W, dy: dy[0], ""),
    "db left at zero": ("db", lambda x, W, dy: 0 * dy[0], "zero"),
    "db not summed": ("db", lambda x, W, dy: dy, "not summed"),
    "db over the wrong axis": ("db", lambda x, W, dy: dy.sum(axis=1), "wrong shape"),
    "dx without the transpose": ("dx", lambda x, W, dy: dy @ W, ""),
    "dx from updated weights": ("dx", lambda x, W, dy: dy @ (W - 0.01 * x.T @ dy).T, ""),
    "dx passed through": ("dx", lambda x, W, dy: dy, ""),
    "dx 0.1% low": ("dx", lambda x, W, dy: 0.999 * dy @ W.T, "factor of 0.999"),
}


@dataclass(frozen=True)
class Dropout:
    """Dropout with rate 0.5, whose input gradient is `gradient_fn(dy, mask)`."""

    gradient_fn: Any

    def init(self, key: Any, input_size: int) -> tuple[Any, int]:
        return (), input_size

    def forward(self, params: Any, x: Any, key: Any) -> tuple[Any, Any]:
        mask = jax.random.bernoulli(key, shape=x.shape)
        return 2 * x * mask, mask

    def backward(self, params: Any, mask: Any, dy: Any) -> tuple[Any, Any]:
        return self.gradient_fn(dy, mask), ()


@cache
def _build_buggy_networks() -> list[tuple[str, Network, tuple[int, str], str]]:
    bugs = [
        (name, Dense(WIDTH, Activation("mine", f, derivative)), "activation", expected_text)
        for name, (f, derivative, expected_text) in ACTIVATION_BUGS.items()
    ]
    bugs += [
        (n, Affine(p, wrong), p, expected_text)
        for n, (p, wrong, expected_text) in LAYER_BUGS.items()
    ]
    bugs += [
        ("mask omitted", Dropout(lambda dy, mask: dy), "dx", ""),
        ("mask not rescaled", Dropout(lambda dy, mask: dy * mask), "dx", "factor of 0.5"),
    ]
    nets = []
    for n, (name, layer, piece, expected_text) in enumerate(bugs):
        layers: list[Any] = [Dense(WIDTH, "tanh"), Dense(3, "softmax")]
        index = n % 2 if piece == "activation" else 1 + n % 2
        layers = [*layers[:1], layer] if index == 2 else [*layers[:index], layer, *layers[index:]]
        loss = "squared_error" if index == 2 else "cross_entropy"
        nets.append((name, Network(4, layers, loss), (min(index, 1), piece), expected_text))
    for name, (f, derivative, expected_text) in LOSS_BUGS.items():
        net = jaxnn.mlp([4, WIDTH, 3], "tanh", loss=Loss("mine", f, derivative))
        nets.append((name, net, (1, "loss"), expected_text))
    return nets


def _compute_numpy_cost(p: Any, x: Any, y: Any, dtype: Any) -> Any:
    p = {name: a.astype(dtype) for name, a in p.items()}
    out = np.maximum(x.astype(dtype) @ p["W1"] + p["b1"], 0) @ p["W2"] + p["b2"]
    return ((out - y.astype(dtype)) ** 2).sum() / (2 * len(x)) + 0.005 * (p["W2"] ** 2).sum()


def _compute_numpy_gradient(p: Any, x: Any, y: Any, dtype: Any, corrupt: Any) -> Any:
    p, x = {name: a.astype(dtype) for name, a in p.items()}, x.astype(dtype)
    z = x @ p["W1"] + p["b1"]
    d2 = (np.maximum(z, 0) @ p["W2"] + p["b2"] - y.astype(dtype)) / len(x)
    d1 = d2 @ p["W2"].T * (z >= 0)
    dW2 = np.maximum(z, 0).T @ d2 + 0.01 * p["W2"]
    grads = {"W1": x.T @ d1, "b1": d1.sum(axis=0), "W2": dW2, "b2": d2.sum(axis=0)}
    return {name: a for name, a in (grads | corrupt(grads, p)).items() if a is not None}


def _make_numpy_case(
    name: str, rng: Any, x: Any, dtype: Any, corrupt: Any = lambda g, p: {}
) -> Case:
    W1, W2 = rng.normal(size=(2, 4, 4))
    params = {"W1": W1, "b1": np.zeros(4), "W2": W2 / 2, "b2": np.zeros(4)}
    data = {"x": x, "y": rng.normal(size=(len(x), 4)), "dtype": dtype}
    grad = partial(_compute_numpy_gradient, corrupt=corrupt, **data)
    return Case(name, partial(_compute_numpy_cost, **data), grad, params)


# name: dtype, array, a function from the correct gradients and parameters to the bug, expected_text
NUMPY_BUGS = {
    "NumPy: summed": (np.float64, "b2", lambda g, p: g["b2"] * ROW_COUNT, "a sum"),
    "NumPy: transposed": (np.float64, "W1", lambda g, p: g["W1"].T, "transpose"),
    "NumPy: no penalty": (np.float64, "W2", lambda g, p: g["W2"] - 0.01 * p["W2"], "penalty"),
    "NumPy: biases swapped": (np.float64, "b1", lambda g, p: g["b2"], ""),
    "NumPy: keepdims": (np.float64, "b1", lambda g, p: g["b1"][None], "wrong shape"),
    "NumPy: array missing": (np.float64, "b2", lambda g, p: None, "wrong structure"),
    "NumPy: 0.1% high": (np.float64, "W1", lambda g, p: 1.001 * g["W1"], "factor of 1.001"),
    "NumPy: 0.1% high in float32": (np.float32, "W2", lambda g, p: 1.001 * g["W2"], ""),
}


def _make_custom_vjp_case(name: str, factor: float, w: np.ndarray) -> Case:
    return Case(name, *_compile_softplus(factor), {"w": w})


@cache
def _compile_softplus(factor: float) -> tuple[Any, Any]:
    softplus = jax.custom_vjp(lambda z: nn.softplus(z))
    softplus.defvjp(lambda z: (nn.softplus(z), z), lambda z, g: (factor * g * nn.sigmoid(z),))

    def f(p: Any) -> Any:
        return softplus(p["w"]).sum()

    return jax.jit(f), jax.jit(jax.grad(f))


def iterate_bugs(seed: int = 0) -> Iterator[Case]:
    rng = np.random.default_rng(seed)
    for name, net, bug_location, expected_text in _build_buggy_networks():
        yield _make_network_case(
            name, net, *_sample_problem(net, rng, 0.2), bug_location, expected_text
        )
    for name, (dtype, array, wrong, expected_text) in NUMPY_BUGS.items():
        x = rng.normal(size=(ROW_COUNT, 4))
        case = _make_numpy_case(name, rng, x, dtype, lambda g, p, a=array, w=wrong: {a: w(g, p)})
        yield case._replace(bug_location={f"['{array}']"}, expected_text=expected_text)
    case = _make_custom_vjp_case("custom_vjp 0.1% high", 1.001, rng.normal(size=6))
    yield case._replace(bug_location={"['w']"}, expected_text="factor of 1.001")


@cache
def _build_correct_networks() -> list[Network]:
    textbook = Activation("textbook relu", lambda z: jnp.maximum(z, 0), lambda z: 1.0 * (z >= 0))
    exact = Activation("tanh by cosh", jnp.tanh, lambda z: 1 / jnp.cosh(z) ** 2)
    hard = Activation("hard tanh", lambda z: jnp.clip(z, -1, 1), lambda z: 1.0 * (abs(z) < 1))
    names = "relu leaky_relu tanh sigmoid elu selu gelu silu softplus mish"
    losses = ["cross_entropy", "absolute_error", "binary_cross_entropy", "squared_error", "huber"]
    nets = [
        jaxnn.mlp([4, 8, 6, 3], activation, loss=losses[n % 5], dropout=0.2 * (n % 4 == 3))
        for n, activation in enumerate([textbook, *names.split(), exact, hard])
    ]
    mixed = [Scale(), Dense(8, "relu", bias=False), Affine(), Dense(2)]
    return [*nets, replace(nets[1], l1=1e-3, l2=1e-2), Network(4, mixed, "huber")]


def iterate_correct_cases(indices: range = range(1080), seed: int = 0) -> Iterator[Case]:
    """Yield correct gradients at ordinary points, on kinks and in saturation, at many scales."""
    nets = _build_correct_networks()
    kind_count = len(nets) + 3
    for n in indices:
        rng = np.random.default_rng([seed, n])
        kind, scale = n % kind_count, rng.choice(SCALES)
        state = ("kinks", "saturated", "plain")[(n // kind_count + kind) % 3]
        name = f"{n}: kind {kind}, {state}, inputs of {scale:g}"
        if kind < len(nets):
            params, x, y = _sample_problem(nets[kind], rng, 0.2 * (state != "kinks"))
            first = next(W for W, _ in params if W.ndim == 2)
            if state == "kinks":  # zero biases put these rows, and this unit, exactly on z = 0
                x[:3], first[:, 0] = 0, 0
            for b in (b for _, b in params if b is not None):
                b[1] = abs(b[1])  # keeps one unit active, since a dead layer is inconclusive
            if state == "saturated":
                first[:, ::2] *= 50
            yield _make_network_case(name, nets[kind], params, x * scale, y)
        elif kind == kind_count - 1:
            yield _make_custom_vjp_case(name, 1.0, np.append(rng.normal(size=5) * scale, 0.0))
        else:
            x = rng.normal(size=(ROW_COUNT, 4)) * scale
            x[:3] *= state != "kinks"
            yield _make_numpy_case(name, rng, x, (np.float32, np.float64)[kind % 2])
