"""Custom layers, activations and losses: defaults, derived properties and current code."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxnn
from jaxnn import BatchNorm, Dense, Frozen, LayerNorm, Network, Residual
from jaxnn.core import api
from jaxnn.core.transformations.per_example_gradients import describe_batch_dependence
from tests.layers import EXAMPLES, assert_trees_close

KEY = jax.random.key(1)
X = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)


@dataclass(frozen=True)
class FunctionLayer:
    """Computes `function(x, W)` for a square matrix W, with an autodiff backward pass."""

    function: object
    spec: object = None

    def init(self, key, input_size):
        return (np.eye(input_size) + 0.5, None), input_size

    def forward(self, params, x, key):
        return self.function(x, params[0]), None


@dataclass(frozen=True)
class FeedbackAlignment:
    """Backpropagates through a matrix B that `forward` does not read."""

    def init(self, key, input_size):
        W, B = np.random.default_rng(0).normal(size=(2, input_size, input_size))
        return {"W": W, "B": B}, input_size

    def forward(self, params, x, key):
        return x @ params["W"], x

    def backward(self, params, x, dy):
        return dy @ params["B"], {"W": x.T @ dy, "B": jnp.zeros_like(params["B"])}


@dataclass(frozen=True)
class RandomFeatures(jaxnn.Layer):
    """Has no `backward`. `projection` is fixed, and `readout` is not penalised."""

    gain: float = 1.0

    def init(self, key, input_size):
        projection, readout = np.random.default_rng(1).normal(size=(2, input_size, input_size))
        return {"projection": projection, "readout": readout}, input_size

    def forward(self, params, x, key):
        return self.gain * jnp.tanh(x @ params["projection"]) @ params["readout"], None

    def fixed_arrays(self, params):
        return {"projection": True, "readout": False}

    def penalised_arrays(self, params):
        return False


class BinaryWeights:
    """Uses the sign of W, with a straight-through gradient that is clipped."""

    def init(self, key, input_size):
        return (np.eye(input_size) - 0.5, None), input_size

    def forward(self, params, x, key):
        return x @ jnp.sign(params[0]), x

    def backward(self, params, x, dy):
        return dy @ jnp.sign(params[0]).T, (jnp.clip(x.T @ dy, -0.3, 0.3), None)


@pytest.mark.parametrize(
    ("optimizer", "gradient"),
    [
        (optax.adamw(0.05, weight_decay=1.0), "backprop"),
        pytest.param(optax.adamw(0.05, weight_decay=1.0), "autodiff", marks=pytest.mark.slow),
        pytest.param(optax.lbfgs(), "backprop", marks=pytest.mark.slow),
        pytest.param(optax.lbfgs(), "autodiff", marks=pytest.mark.slow),
    ],
)
def test_training_does_not_change_fixed_arrays(optimizer, gradient):
    frozen_block = Frozen(Residual([Dense(3), BatchNorm()]))
    layers = [frozen_block, FeedbackAlignment(), RandomFeatures(), Dense(1)]
    net = Network(3, layers, "huber", l1=0.01, l2=0.1)
    params = jaxnn.init(net, KEY)
    run = jaxnn.train(net, params, X, X[:, 0], optimizer=optimizer, epochs=9, gradient=gradient)
    is_unchanged = jax.tree.map(np.array_equal, params, run.params)
    assert all(jax.tree.leaves(is_unchanged[0]))
    expected = [{"W": False, "B": True}, {"projection": True, "readout": False}, (False, False)]
    assert is_unchanged[1:] == expected


@pytest.mark.parametrize(
    ("function", "is_fixed"),
    [
        (lambda x, W: x @ W, False),
        (lambda x, W: x, True),
        (lambda x, W: x @ lax.stop_gradient(W), True),
        (jax.jit(lambda x, W: x @ lax.stop_gradient(2 * W)), True),
        (lambda x, W: x @ (W > 0), True),
        (lambda x, W: x @ jnp.round(W), True),
        (lambda x, W: x @ (W + lax.stop_gradient(jnp.round(W) - W)), False),
        (lambda x, W: lax.scan(lambda x, _: (x @ W, None), x, length=2)[0], False),
    ],
)
def test_array_is_fixed_if_no_gradient_can_reach_it(function, is_fixed):
    net = Network(3, [FunctionLayer(function)], "squared_error")
    assert (net.fixed, net.penalised, net.declared_fixed) == ([is_fixed], [not is_fixed], [False])


@pytest.mark.parametrize("error_type", [AssertionError, KeyError, RuntimeError, ValueError])
def test_untraceable_layer_gets_conservative_properties_and_a_warning(error_type):
    class DeclaredTrainable(FunctionLayer):
        def fixed_arrays(self, params):
            return False

    def multiply_six_rows(x, W):
        if len(x) != 6:
            raise error_type
        return x @ W

    with pytest.warns(UserWarning, match=r"Layer 0 \(FunctionLayer\) cannot be traced.*fixed_arr"):
        warned_net = Network(3, [FunctionLayer(multiply_six_rows)], "squared_error")
    for net in warned_net, Network(3, [DeclaredTrainable(multiply_six_rows)], "squared_error"):
        assert (net.fixed, net.penalised, net.declared_fixed) == ([False], [True], [False])
        assert net.is_random and describe_batch_dependence(net, training=False)
        outputs = jaxnn.forward(net, jaxnn.init(net, KEY), X)
        np.testing.assert_allclose(outputs, X @ (np.eye(3) + 0.5), atol=1e-6)


def test_surrogate_gradient_or_declaration_makes_an_array_trainable():
    class DeclaredTrainable(FunctionLayer):
        def fixed_arrays(self, params):
            return False

    layers = [BinaryWeights(), DeclaredTrainable(lambda x, W: x)]
    assert Network(3, layers, "squared_error").fixed == [False, False]


ROW_INDEPENDENT_FUNCTIONS = [
    lambda x: x - x.mean(axis=1, keepdims=True),
    lambda x: jnp.sort(x, axis=1)[:, ::-1].cumsum(axis=1),
    lambda x: x[:, np.array([2, 0, 1])].at[:, 0].set(1),
    lambda x: jnp.take_along_axis(x, x.argsort(axis=1), axis=1),
    lambda x: x * x[jnp.arange(len(x)), x.argmax(axis=1)][:, None],
    lambda x: jnp.einsum("ri,rj->rij", x, x).reshape(-1, 3).sum(axis=1).reshape(x.shape),
    lambda x: jax.vmap(lambda row: jnp.convolve(row, row, "same"))(x),
    lambda x: lax.map(jax.nn.softmax, x),
    lambda x: jax.scipy.signal.convolve2d(x, jnp.ones((1, 3)), "same"),
    lambda x: lax.pad(x, 0.0, [(0, 0, 0), (1, -1, 0)]),
    lambda x: lax.scan(lambda total, column: (total + column,) * 2, x[:, 0], x.T)[1].T,
    lambda x: (x.mean(axis=0), x)[1],
    lambda x: jnp.sin(30 * x),
    lambda x: jnp.log(x),
]
ROW_DEPENDENT_FUNCTIONS = [
    lambda x: x - x.mean(axis=0, keepdims=True),
    lambda x: x / jnp.linalg.norm(x),
    lambda x: x[::-1],
    lambda x: jnp.roll(x, 1, axis=0),
    lambda x: x.cumsum(axis=0),
    lambda x: jnp.sort(x, axis=0),
    lambda x: x[x[:, 0].argmax() + jnp.arange(len(x))],
    lambda x: x[np.arange(len(x))[::-1]],
    lambda x: jax.nn.softmax(x @ x.T) @ x,
    lambda x: x.reshape(3, -1).T,
    lambda x: lax.scan(lambda total, row: (total + row,) * 2, jnp.zeros(3), x)[1],
    lambda x: jnp.fft.fft(x, axis=0).real,
    lambda x: jax.scipy.signal.convolve2d(x, jnp.ones((3, 1)), "same"),
    lambda x: lax.pad(x, 0.0, [(1, -1, 0), (0, 0, 0)]),
    lambda x: jnp.where(x > 1e6, x - x[:1], x),  # no moderate input reveals this dependence
    lambda x: x / len(x),
    lambda x: x * jnp.arange(len(x))[:, None],
    lambda x: x.at[0].set(0),
    lambda x: jnp.concatenate([2 * x, x]).reshape(len(x), 2, 3).sum(axis=1),
    lambda x: x[jnp.arange(len(x))[::-1, None], jnp.arange(3)],
    lambda x: jnp.log(x - 0.5).mean(axis=0, keepdims=True) + x,  # NaN for most rows
    lambda x: x + (lambda mean: mean - lax.stop_gradient(mean))(x.mean()),  # only in the gradient
]


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(function, marks=pytest.mark.slow if index % 14 else ())  # each one compiles
        for index, function in enumerate(ROW_INDEPENDENT_FUNCTIONS + ROW_DEPENDENT_FUNCTIONS)
    ],
)
def test_batch_dependence_is_detected(function):
    net = Network(3, [FunctionLayer(lambda x, W: function(x @ W))], "squared_error")
    is_dependent = describe_batch_dependence(net, training=False) is not None
    assert is_dependent == (function in ROW_DEPENDENT_FUNCTIONS)


@pytest.mark.parametrize("is_dependent", [False, True])
def test_declared_batch_dependence_overrides_the_probe(is_dependent):
    function = (lambda x, W: x) if is_dependent else (lambda x, W: x[::-1])
    layer = FunctionLayer(function, jaxnn.LayerSpec(batch_dependent=is_dependent))
    description = describe_batch_dependence(Network(3, [layer], "huber"), training=False)
    assert (description is not None) == is_dependent


@pytest.mark.slow
def test_batch_dependence_follows_captured_variables():
    axis, factors = 1, np.zeros((1, 3))
    layer = FunctionLayer(lambda x, W: x.cumsum(axis=axis) - factors * x.mean())
    net = Network(3, [layer], "huber")
    assert describe_batch_dependence(net, training=False) is None
    factors = np.ones((1, 3))
    assert "Layer 0" in describe_batch_dependence(net, training=False)
    axis, factors = 0, np.zeros((1, 3))
    assert "Layer 0" in describe_batch_dependence(net, training=False)


def test_batch_dependence_is_detected_in_backward():
    class GradientNormalization(FeedbackAlignment):
        def backward(self, params, x, dy):
            return super().backward(params, x, dy / jnp.linalg.norm(dy))

    assert describe_batch_dependence(Network(3, [GradientNormalization()], "huber"), training=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "is_dependent"),
    [
        (lambda x, key: x, False),
        (lambda x, key: x if key is None else jax.random.permutation(key, x), True),
        (lambda x, key: x / len(x), True),
    ],
)
def test_batch_dependence_of_a_random_layer(function, is_dependent):
    class NoisyLayer(FunctionLayer):
        def forward(self, params, x, key):
            return jaxnn.Dropout(0.5).forward(None, function(x, key), key)

    net = Network(3, [NoisyLayer(None)], "huber")
    assert bool(describe_batch_dependence(net, training=True)) == is_dependent


@pytest.mark.slow
def test_clipping_accepts_a_layer_that_reads_a_tracer():
    def compute_gradient(factor):
        net = Network(3, [FunctionLayer(lambda x, W: factor * x @ W)], "huber")
        return jaxnn.backprop(net, jaxnn.init(net, KEY), X, X, clip=1.0)

    assert_trees_close(jax.jit(compute_gradient)(2.0), compute_gradient(2.0), atol=1e-6)


class LookupTable:
    """Takes indices, and returns a placeholder as their gradient."""

    def init(self, key, input_size):
        return np.arange(10.0).reshape(5, 2), 2 * input_size

    def forward(self, table, x, key):
        return table[x.astype(int)].reshape(len(x), -1), x.astype(int)

    def backward(self, table, indices, dy):
        return 0.0, jnp.zeros_like(table).at[indices].add(dy.reshape(*indices.shape, 2))


class EmbeddingSubclass(jaxnn.Embedding):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("use_float64", [False, True])
@pytest.mark.parametrize(
    ("input_size", "layer"),
    [
        (3, LookupTable()),
        (3, EmbeddingSubclass(5, 2)),
        (64, Dense(64, lambda z: jnp.sin(2**16 * z))),
        (64, Dense(64, lambda z: jnp.log(1 + jnp.exp(40 * z)), dropout=0.5)),
        (1760, Dense(64, lambda z: jnp.exp(z) / (1 + jnp.exp(z)))),
        (64, FunctionLayer(lambda x, W: (x.astype("bfloat16") @ W.astype("bfloat16")) * W[:1])),
    ],
)
def test_row_wise_layer_is_accepted(input_size, layer, use_float64):
    with jax.enable_x64(use_float64):
        net = Network(input_size, [layer], "huber")
        assert describe_batch_dependence(net, training=True) is None


@pytest.mark.slow
def test_row_wise_layer_may_read_a_traced_key():
    def compute_norms(key):
        layer = FunctionLayer(lambda x, W: x @ (W + jax.random.normal(key, W.shape)))
        net = Network(3, [layer], "huber")
        return jaxnn.analysis.row_norms(net, jaxnn.init(net, KEY), X, X)

    assert_trees_close(jax.jit(compute_norms)(KEY), compute_norms(KEY), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_row_wise_components_are_accepted_in_clipping_and_in_a_record(dtype):
    loss = jaxnn.Loss("quartic", lambda a, y: (a - y) ** 4)
    net = Network(3, [Dense(3, jnp.sin, dropout=0.5), RandomFeatures()], loss)

    def compute_largest_norm(params):
        return jaxnn.analysis.row_norms(net, params, X, X).max()

    params, record = jaxnn.init(net, KEY, dtype), {"norm": compute_largest_norm}
    run = jaxnn.train(
        net, params, X, X, optimizer=optax.sgd(0.1), epochs=1, clip=1.0, record=record
    )
    expected = np.max(np.asarray(jaxnn.analysis.row_norms(net, run.params, X, X)))
    np.testing.assert_allclose(run.records["norm"][-1], expected, rtol=1e-4)


def test_clipping_rejects_an_activation_or_a_loss_that_combines_rows():
    centered_loss = jaxnn.Loss("centered", lambda a, y: (a - a.mean() - y) ** 2)
    averaged_loss = jaxnn.Loss("averaged", lambda a, y: (a - y) ** 2 / len(a))
    six_row_loss = jaxnn.Loss("six rows", lambda a, y: np.eye(6) @ (a - y) ** 2)
    for net, component in [
        (jaxnn.mlp([3, 3], loss=six_row_loss), "The loss six rows"),
        (jaxnn.mlp([3, 3], loss=averaged_loss), "The loss averaged"),
        (jaxnn.mlp([3, 3], loss=centered_loss), "The loss centered"),
        (jaxnn.mlp([3, 3], output=lambda z: z / z.std()), "Layer 0, Dense <lambda>,"),
    ]:
        with pytest.raises(ValueError, match=f"{component} combines the rows of a batch"):
            jaxnn.backprop(net, jaxnn.init(net, KEY), X, X, clip=1.0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "loss"),
    [
        (jax.nn.softmax, "cross_entropy"),
        (lambda z: jnp.exp(z) / jnp.exp(z).sum(axis=1, keepdims=True), "cross_entropy"),
        (lambda z: jnp.exp(jax.nn.log_softmax(z)), "cross_entropy"),
        (lambda z: jnp.clip(jax.nn.softmax(z), 1e-7, 1), "cross_entropy"),
        (lambda z: jnp.exp(z) / (1 + jnp.exp(z)), "binary_cross_entropy"),
        (lambda z: jax.nn.softmax(z) + 1e-9, "cross_entropy"),
        (lambda z: 0.5 + 0.5 * jnp.tanh(z), "binary_cross_entropy"),
        (jax.nn.sigmoid, "binary_cross_entropy"),
        (lambda z: 1 / (1 + jnp.exp(-z)), "binary_cross_entropy"),
    ],
)
def test_last_layer_that_returns_probabilities_is_rejected(function, loss):
    layer = FunctionLayer(lambda x, W: function(x @ W))
    with pytest.raises(ValueError, match="FunctionLayer, already returns probabilities"):
        Network(3, [layer], loss)
    assert Network(3, [layer], "squared_error").outputs == 3
    assert Network(3, [FunctionLayer(lambda x, W: function(x) @ W)], loss).outputs == 3


@pytest.mark.parametrize("loss", ["cross_entropy", "binary_cross_entropy"])
def test_last_layer_may_return_logits_that_resemble_probabilities(loss):
    for function in (
        lambda x, W: x @ W / jnp.exp(x).sum(axis=1, keepdims=True),
        lambda x, W: x / (1 + jnp.exp(-x)),
    ):
        assert Network(3, [FunctionLayer(function)], loss).outputs == 3
    with pytest.raises(ValueError, match="already returns probabilities"):
        Network(3, [FunctionLayer(lambda x, W: jax.nn.softmax(x) + 1e-9)], loss)


def test_layer_may_have_a_property_that_raises_and_a_dict_with_unsortable_keys():
    class Projection(FunctionLayer):
        def __init__(self):
            super().__init__(jnp.matmul)
            self.scales = {None: 1, "half": 0.5}

        @property
        def inverse(self):
            raise NotImplementedError

    assert Network(3, [Projection()], "squared_error").fixed == [False]


def test_components_without_a_derivative_use_autodiff_and_are_reported():
    loss = jaxnn.Loss("row mean", lambda a, y: (a.mean(axis=1) - y[:, 0]) ** 2, targets=1)
    layers = [Residual([RandomFeatures(0.5), Dense(3, jnp.sin)]), RandomFeatures(2.0)]
    net = Network(3, layers, loss, l2=0.1)
    params = jaxnn.init(net, KEY)
    report = jaxnn.check_gradients(net, params, X, X[:, 0])
    assert report.ok and str(net).count("(autodiff)") == 4
    expected_parts = ["the layer RandomFeatures", "the activation sin", "the loss row mean"]
    assert net.autodiff_parts() == expected_parts
    assert all(part in str(report) for part in [*expected_parts, "[1]['projection']"])
    assert net.penalised == [False, False, True, False, False, False]


@pytest.mark.slow
def test_checker_locates_an_error_in_nested_containers():
    class IncorrectLayerNorm(LayerNorm):
        def backward(self, params, cache, dy):
            return dy * params[0][None], super().backward(params, cache, dy)[1]

    inner = Residual([Dense(4, "tanh"), IncorrectLayerNorm(), Dense(4)])
    block = Residual([LayerNorm(), inner, Dense(4)])
    net = Network(4, [Dense(4), block, EXAMPLES["nested"], Dense(1)], "squared_error")
    x = np.random.default_rng(0).normal(size=(6, 4))
    report = jaxnn.check_gradients(net, jaxnn.init(net, KEY), x, x[:, 0])
    assert (report.culprit, report.place, report.piece) == (1, (1, 1, 1), "dx")
    assert "layer 1.1.1" in str(report)
    assert jaxnn.check_layer(block, x).place == (1, 1)


class HalvingMixin:
    def forward(self, params, x, key):
        y, cache = super().forward(params, x, key)
        return y / 2, cache

    def backward(self, params, cache, dy):
        return super().backward(params, cache, dy / 2)


class HalvedResidual(HalvingMixin, Residual):
    pass


class HalvedBatchNorm(HalvingMixin, BatchNorm):
    pass


class HalvedScale(HalvingMixin, jaxnn.Scale):
    pass


@pytest.mark.parametrize(
    ("layer", "expected"), [(HalvedResidual([jaxnn.Scale()]), [2, 4]), (HalvedBatchNorm(), [1, 2])]
)
@pytest.mark.parametrize("key", [None, KEY])
def test_frozen_subclass_keeps_its_forward_pass(layer, expected, key):
    net = Network(2, [Frozen(layer)], "squared_error")
    outputs = jaxnn.forward(net, jaxnn.init(net, KEY), [[2, 4]], key=key)
    np.testing.assert_allclose(outputs, [expected], rtol=1e-4)


@pytest.mark.parametrize(
    ("layer", "gradient_norms"),
    [(HalvedResidual([jaxnn.Scale()]), [2, 8]), (HalvedScale(), [1, 4])],
)
def test_per_example_gradients_use_the_backward_pass_of_a_subclass(layer, gradient_norms):
    # With w = 1, the outputs are x (1 + w) / 2 and x w / 2, so the gradients are x² / 2 and x² / 4.
    net = Network(1, [layer], "squared_error")
    params, x, y = jaxnn.init(net, KEY), [[2], [4]], [0, 0]
    np.testing.assert_allclose(jaxnn.analysis.row_norms(net, params, x, y), gradient_norms)
    [clipped] = jax.tree.leaves(jaxnn.backprop(net, params, x, y, clip=3))
    np.testing.assert_allclose(clipped, [(gradient_norms[0] + 3) / 2], rtol=1e-6)
    [trace] = jaxnn.trace(net, params, x, y)
    assert not hasattr(trace, "inside")  # the deltas of the sublayers would be twice too large


def test_subclass_with_a_custom_constructor_can_be_the_output_layer():
    class Classifier(Dense):
        def __init__(self):
            super().__init__(2, "softmax")

    net, reference = Network(3, [Classifier()], "cross_entropy"), jaxnn.mlp([3, 2])
    arguments = jaxnn.init(net, KEY), X, np.arange(6) % 2
    assert_trees_close(
        jaxnn.backprop(net, *arguments), jaxnn.backprop(reference, *arguments), atol=1e-6
    )


@pytest.mark.parametrize("component", ["layer", "subclass", "activation", "loss"])
def test_passes_use_the_current_value_of_a_captured_variable(component, compilations):
    factor = 1.0

    class ScaledByVariable(jaxnn.Scale):
        def forward(self, params, x, key):
            return super().forward(params, x * factor, key)

    layers, loss = {
        "layer": ([FunctionLayer(lambda x, W: x @ W * factor)], "squared_error"),
        "subclass": ([ScaledByVariable()], "squared_error"),
        "activation": ([Residual([Dense(1, lambda z: z * factor, False)])], "squared_error"),
        "loss": ([jaxnn.Scale()], jaxnn.Loss("scaled", lambda a, y: 0.5 * (a * factor) ** 2)),
    }[component]
    net = Network(1, layers, loss)
    params = jax.tree.map(lambda shape: np.ones(shape.shape, np.float32), net.shapes)
    for factor in 2.0, 5.0:
        compilations.clear()
        output = factor + (component == "activation")
        assert jaxnn.cost(net, params, [[1]], [0]) == 0.5 * output**2
        [gradient] = jax.tree.leaves(jaxnn.backprop(net, params, [[1]], [0]))
        assert gradient.item() == output * factor
        assert jaxnn.forward(net, params, [[1]]).item() == (1 if component == "loss" else output)
    assert not compilations


SPIKE = jaxnn.Activation("spike", lambda z: (z > 0) * 1.0, lambda z: 1 / (1 + abs(z)) ** 2)
SIGN_LOSS = jaxnn.Loss("sign", lambda a, y: (jnp.sign(a) - y) ** 2, lambda a, y: a - y)


@pytest.mark.parametrize(
    ("layer", "loss"),
    [
        (Dense(3, SPIKE), "squared_error"),
        (jaxnn.GatedLinearUnit(3, SPIKE), "squared_error"),
        (Residual([BinaryWeights(), FeedbackAlignment()]), "squared_error"),
        (jaxnn.Scale(), SIGN_LOSS),
    ],
)
def test_autodiff_uses_surrogate_derivatives_only_inside_an_objective(layer, loss):
    net = Network(3, [Dense(3), layer], loss)
    params = jaxnn.init(net, KEY)
    compute_gradient = jax.jit(jax.grad(lambda params: jaxnn.cost(net, params, X, X, key=KEY)))
    expected, exact = jaxnn.backprop(net, params, X, X), compute_gradient(params)
    with api.capture_training_calls(use_custom_derivatives=True):
        assert_trees_close(compute_gradient(params), expected, atol=1e-5)
    assert not np.allclose(exact[0][0], expected[0][0], atol=1e-3)


def test_custom_activation_supports_forward_mode_inside_an_objective():
    sine = jaxnn.Activation("sine", jnp.sin, jnp.cos)
    net, params = jaxnn.mlp([1, 1], output=sine, bias=False), [(np.full((1, 1), 2, "f"), None)]
    differentiate_twice = jax.jacfwd(jax.jacfwd(lambda x: jaxnn.forward(net, params, x).sum()))
    with api.capture_training_calls(use_custom_derivatives=True):
        second_derivative = jax.jit(differentiate_twice)(np.ones((1, 1)))
    assert second_derivative.item() == pytest.approx(-4 * np.sin(2))
