import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnn
from jaxnn import Activation, Dense, Loss, Network, Scale, check_gradients
from jaxnn.core import backpropagation

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(10, 4)), RNG.integers(3, size=10)
BIASED_SINE = Activation("high", jnp.sin, lambda z: 1.001 * jnp.cos(z))


def init_params(net):
    return jax.tree.map(np.array, jaxnn.init(net, jax.random.key(0)))


def check_activation(activation, x=X, **options):
    net = jaxnn.mlp([4, 5, 3], activation)
    return check_gradients(net, init_params(net), x, Y, **options)


@pytest.mark.slow
def test_error_is_located_and_global_state_is_unchanged():
    net = jaxnn.mlp([4, 5, 5, 5, 3], ["tanh", BIASED_SINE, "tanh"])
    params, before = init_params(net), dict(jax.config.values)
    report = check_gradients(net, params, X, Y, weights=np.arange(10))
    assert (report.culprit, report.piece) == (1, "activation")
    assert [f.path for f in report.failures] == ["[1][0]", "[1][1]", "[0][0]", "[0][1]"]
    worst = report.failures[0]
    claimed = np.array(jaxnn.backprop(net, params, X, Y, weights=np.arange(10))[1][0])
    assert worst.index == np.unravel_index(np.abs(claimed).argmax(), claimed.shape)
    assert worst.claimed == pytest.approx(claimed[worst.index], rel=1e-4)
    assert worst.claimed / worst.autodiff == pytest.approx(1.001)
    assert worst.differences == pytest.approx(worst.autodiff, rel=1e-4)
    assert jax.config.values == before
    jax.tree.map(np.testing.assert_array_equal, params, init_params(net))


@pytest.mark.parametrize(("activation", "culprit"), [("gelu", None), (BIASED_SINE, 3)])
@pytest.mark.slow
def test_wide_network_with_zero_initialized_last_layer(activation, culprit):
    hidden = [Dense(32, each, dropout=0.2) for each in ("gelu", "gelu", activation)]
    net = Network(300, [Scale(), *hidden, Dense(3, "softmax")], "cross_entropy")
    params = init_params(net)
    params[-1][0][:] = 0
    report = check_gradients(net, params, np.random.default_rng(1).normal(size=(10, 300)), Y)
    assert (report.ok, report.culprit) == (culprit is None, culprit)
    assert "1% away" in str(report)
    assert "Of 12,143 elements, 12,143 compared with jax.grad" in str(report)


def test_dropout_is_checked_without_a_key_argument():
    class Unmasked(Dense):
        def _compute_delta(self, cache, dy):
            return self.activation.backward(cache.z, dy)

    net = Network(4, [Unmasked(5, "tanh", dropout=0.5), Dense(3, "softmax")], "cross_entropy")
    assert check_gradients(net, init_params(net), X, Y).culprit == 0


@pytest.mark.parametrize("l2", [0, 0.1])
def test_dead_layer_is_inconclusive(l2):
    net = jaxnn.mlp([4, 5, 5, 3], l2=l2)
    params = init_params(net)
    params[0][1][:] = -100
    report = check_gradients(net, params, X, Y)
    assert (report.ok, report.failures, report.culprit) == (False, (), None)
    with pytest.raises(AssertionError, match="every unit of layer 0 is dead"):
        report.assert_ok()


def test_derivative_that_is_wrong_only_on_the_kink_fails():
    relu = Activation("steep", jax.nn.relu, lambda z: jnp.where(z == 0, 5.0, z > 0))
    report = check_activation(relu, np.vstack([np.zeros(4), X[1:]]))
    assert (report.culprit, report.piece) == (0, "activation")
    assert "not between its one-sided derivatives 0 and 1" in report.cause


@pytest.mark.parametrize(
    ("derivative", "expected_text"),
    [(jnp.cos, "jax.grad is the one"), (lambda z: 2 * jnp.cos(z), "the same error")],
)
def test_finite_differences_overrule_autodiff(derivative, expected_text):
    sine = jax.custom_jvp(lambda z: jnp.sin(z))
    sine.defjvps(lambda t, _, z: 2 * t * jnp.cos(z))
    report = check_activation(Activation("sine", sine, derivative))
    assert report.culprit == 0
    assert expected_text in report.cause


def test_nan_in_autodiff_alone_is_not_a_failure():
    def compute_softplus(z):
        return jnp.where(z > 40, z, jnp.log1p(jnp.exp(z)))

    report = check_activation(Activation("softplus", compute_softplus, jax.nn.sigmoid), X * 1e3)
    assert report.ok, report
    assert "jax.grad is not finite" in str(report)


def test_nan_in_the_forward_pass_is_located():
    report = check_activation(Activation("log", jnp.log, jnp.reciprocal))
    assert (report.ok, report.culprit, report.piece) == (False, 0, "forward")


def test_float32_constant_causes_no_false_alarm():
    c = np.float32(0.3)
    check_activation(
        Activation("a", lambda z: jnp.sin(c * z), lambda z: 0.3 * jnp.cos(0.3 * z))
    ).assert_ok()


def test_exact_fit_on_the_kink_of_a_loss_passes(x64):
    loss = Loss("abs", lambda a, y: jnp.abs(a - y), lambda a, y: jnp.sign(a - y))
    net = jaxnn.mlp([4, 5, 2], "tanh", loss=loss)
    check_gradients(net, init_params(net), X, jaxnn.forward(net, init_params(net), X)).assert_ok()


@pytest.mark.slow
def test_kinks_closer_than_one_step_cause_no_false_alarm():
    net = jaxnn.mlp([3, 3, 2, 2], "leaky_relu", "relu", "absolute_error")
    for seed in range(40):
        rng, params = np.random.default_rng(seed), jaxnn.init(net, np.uint32([seed, 1]))
        x, y = 1e-4 * rng.normal(size=(5, 3)), rng.integers(2, size=(5, 2))
        assert not check_gradients(net, params, x, y).failures


def test_check_runs_the_code_that_backprop_runs(monkeypatch):
    def double_first_gradient(*arguments, original=backpropagation.compute_gradient):
        result = original(*arguments)
        (dW, db), *rest = result.grads
        return result._replace(grads=[(2 * dW, db), *rest])

    monkeypatch.setattr(backpropagation, "compute_gradient", double_first_gradient)
    report = check_activation(Activation("not yet compiled", jnp.sin, jnp.cos))
    assert ([f.path for f in report.failures], report.culprit) == (["[0][0]"], 0)


def test_deterministic_network_compiles_three_functions(compilations):
    net = jaxnn.mlp([4, 7, 3], "elu")
    params = init_params(net)
    compilations.clear()
    check_gradients(net, params, X, Y).assert_ok()
    assert len(compilations) <= 3


def test_invalid_input_raises_instead_of_failing():
    with pytest.raises(ValueError, match=r"x must be shaped \(rows, 4\)"):
        check_activation("tanh", X[:, :3])
