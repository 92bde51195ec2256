"""`check_vjp` with `reference=`, `argnums=` and `rtol=`, and in narrow dtypes, in JAX and NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from jaxnn import check_vjp

RNG = np.random.default_rng(0)
X, GAIN = RNG.normal(size=(13, 21)), RNG.uniform(0.5, 1.5, (1, 21))


def rms_norm(x, gain, epsilon=1e-5):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + epsilon) * gain


def make_fused_rms_norm(gain_factor=1, primal_factor=1):
    def compute_in_float32(x, gain):
        return rms_norm(x.astype(np.float32), gain.astype(np.float32))

    def backward(args, upstream):
        _, vjp_fn = jax.vjp(rms_norm, *(x.astype(np.float32) for x in args))
        dx, dgain = vjp_fn(upstream.astype(np.float32))
        return dx.astype(upstream.dtype), (gain_factor * dgain).astype(upstream.dtype)

    kernel = jax.custom_vjp(lambda x, w: (primal_factor * compute_in_float32(x, w)).astype(x.dtype))
    kernel.defvjp(lambda x, w: (compute_in_float32(x, w).astype(x.dtype), (x, w)), backward)
    return kernel


def make_sine(compute_derivative):
    sine = jax.custom_vjp(lambda x: jnp.sin(x))
    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * compute_derivative(x),))
    return sine


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_reference_separates_rounding_from_one_percent_error(dtype):
    args = jax.device_put((X.astype(dtype), GAIN.astype(dtype)), jax.devices()[-1])
    check_vjp(make_fused_rms_norm(), *args, reference=rms_norm).assert_ok()
    report = check_vjp(make_fused_rms_norm(gain_factor=0.99), *args, reference=rms_norm)
    assert [failure.path for failure in report.failures] == ["[1]"]
    assert "a constant factor of 0.99" in report.cause


def test_reference_covers_the_forward_pass_that_is_not_differentiated():
    args = X.astype(jnp.bfloat16), GAIN.astype(jnp.bfloat16)
    report = check_vjp(make_fused_rms_norm(primal_factor=1.01), *args, reference=rms_norm)
    assert [failure.path for failure in report.failures] == ["output (not differentiated)"]


def test_output_that_only_the_kernel_detaches_fails():
    def compute_outputs(x, stop=jax.lax.stop_gradient):
        return jnp.sin(x), stop(jnp.cos(x))

    assert check_vjp(compute_outputs, X, reference=compute_outputs).ok
    report = check_vjp(compute_outputs, X, reference=lambda x: compute_outputs(x, jnp.asarray))
    assert [failure.path for failure in report.failures] == ["[0]"]


def test_python_float_keeps_the_arguments_dtype():
    dtypes = set()

    def scale_input(x, factor):
        dtypes.add((x * factor).dtype)
        return x * factor

    assert check_vjp(scale_input, X.astype(jnp.bfloat16), 0.3, reference=jnp.multiply).ok
    assert dtypes == {np.dtype(jnp.bfloat16)}


@pytest.mark.parametrize("factor", [1, 1.01])
def test_numpy_function_is_compared_with_a_jax_reference(factor):
    options = {"backward": lambda g, x: factor * g * np.cos(x), "reference": jnp.sin}
    assert check_vjp(np.sin, X.astype(np.float16), **options).ok == (factor == 1)


@pytest.mark.parametrize("factor", [1, 2])
def test_internal_half_precision_is_not_accused_but_a_gross_error_is(factor):
    sine = make_sine(lambda x: factor * jnp.cos(x))
    report = check_vjp(lambda x: sine(x.astype(jnp.bfloat16)).astype(x.dtype), X)
    assert (report.ok, bool(report.failures)) == (factor == 1, factor != 1)
    assert "overall scale of each gradient: [0] to " in str(report)
    assert "A forward rule is not checked" in str(report)
    assert "reference=" in str(report)


def test_half_precision_backward_pass_is_excused_only_for_narrow_arguments():
    options = {"backward": lambda g, x: (g * np.cos(x)).astype(np.float16)}
    assert "reference=" in str(report := check_vjp(np.sin, X.astype(np.float16), **options))
    assert report.ok
    assert check_vjp(np.sin, X, **options).failures


@pytest.mark.parametrize("factor", [1.002, -1])
def test_gradient_that_is_wrong_only_in_float32_fails(factor):
    def backward(upstream, x):
        return upstream * np.cos(x) * (factor if x.dtype == np.float32 else 1)

    assert check_vjp(np.sin, X, backward=backward).ok
    [failure] = check_vjp(np.sin, X.astype(np.float32), backward=backward).failures
    assert failure.problem.startswith("in float32 but not in float64")


def test_gradient_that_overflows_only_in_float32_fails():
    def compute_softplus(x):
        return jnp.where(x > 30, x, jnp.log1p(jnp.exp(x)))

    report = check_vjp(compute_softplus, np.float32([1, 100]))
    assert "in float32 but not in float64, the gradient is NaN" in report.failures[0].problem
    assert "unused branch" in report.cause


def test_cancellation_in_float32_fails():
    report = check_vjp(lambda x: jnp.expm1(x) / x, np.float32([2e-6, 3e-6]))
    assert "float32" in report.failures[0].problem


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (lambda x: jnp.minimum(x, 0.1), [0.1, 0, -1]),
        (jnp.tanh, [7, 8, 9]),
        (lambda x: x * jax.random.uniform(jax.random.key(0), x.shape, x.dtype), [1, 2, 3]),
    ],
    ids=["kink between the precisions", "saturation", "random values that depend on the dtype"],
)
def test_harmless_differences_between_precisions_pass(f, x):
    check_vjp(f, np.float32(x)).assert_ok()


@pytest.mark.parametrize("reference", [None, np.sin])
def test_rtol_accepts_an_approximate_gradient_and_no_larger_error(reference):
    def check_sine(error, **options):
        backward = lambda g, x: g * (np.cos(x) + error * np.sin(7 * x))  # noqa: E731
        return check_vjp(np.sin, X, backward=backward, reference=reference and jnp.sin, **options)

    assert check_sine(5e-4).failures
    assert "rtol=0.001" in str(report := check_sine(5e-4, rtol=1e-3))
    assert report.ok
    assert check_sine(5e-3, rtol=1e-3).failures


def test_argnums_holds_the_other_arguments_constant():
    def compute_outputs(x, mask, table):
        return x * jax.lax.stop_gradient(mask) * table.shape[0]

    report = check_vjp(compute_outputs, X, GAIN, pd.DataFrame(X), argnums=0)
    assert report.ok
    assert "Held constant: [1], [2]" in str(report)
    report = check_vjp(compute_outputs, X, GAIN, pd.DataFrame(X), argnums=(0, -2))
    assert [failure.path for failure in report.failures] == ["[1]"]
    for backward in (lambda g, x, w: g * w, lambda g, x, w: (g * w, None)):
        assert check_vjp(np.multiply, X, GAIN, backward=backward, argnums=0).ok


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"argnums": 1}, "argnums must be indices of the 1 arguments"),
        ({"argnums": "x"}, "argnums must be"),
        ({"rtol": -1}, "rtol must be"),
        ({"rtol": float("nan")}, "rtol must be"),
        ({"reference": X}, "reference must be a function"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        check_vjp(jnp.sin, X, **options)


def test_half_precision_sum_in_a_varying_order_is_checked():
    rng = np.random.default_rng(0)

    def sum_shuffled_rows(x):
        return np.cumsum(x[rng.permutation(len(x))], axis=0)[-1]

    def restrict_to_half(x):
        return sum_shuffled_rows(x.astype(np.float16, casting="safe"))

    for factor in (1, 2):
        backward = lambda g, x, factor=factor: factor * np.broadcast_to(g, x.shape)  # noqa: E731
        report = check_vjp(restrict_to_half, X.astype(np.float16), backward=backward)
        assert (report.ok, bool(report.failures)) == (factor == 1, factor != 1)


@pytest.mark.parametrize("reshape", [np.transpose, np.atleast_3d])
def test_gradient_with_wrong_shape_is_reported(reshape):
    report = check_vjp(np.sin, X, backward=lambda g, x: reshape(g * np.cos(x)), reference=jnp.sin)
    assert report.failures[0].problem.startswith("wrong shape")


def test_numpy_reference_is_rejected():
    with pytest.raises(ValueError, match="reference, which calls NumPy"):
        check_vjp(np.sin, X, backward=lambda g, x: g * np.cos(x), reference=np.sin)
