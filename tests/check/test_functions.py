import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from jaxnn import check_function

W = np.random.default_rng(0).normal(size=(3, 4))


def sum_sines(w):
    return np.sin(w).sum()


def make_scaled_cosine(index, factor):
    def compute_gradient(w):
        g = np.cos(w)
        g[index] *= factor
        return g

    return compute_gradient


def test_failure_has_path_index_and_both_values():
    def compute_value(p):
        return sum_sines(p["a"][1]) * p["s"] + p["a"][0].sum() * p["n"]

    def compute_gradient(p):
        derivative = p["s"] * make_scaled_cosine((2, 1), 1.001)(p["a"][1])
        return {"a": (np.full(2, 3.0), derivative), "s": sum_sines(p["a"][1]), "none": None}

    report = check_function(
        compute_value, compute_gradient, {"a": [np.ones(2), W], "s": 2.0, "n": 3, "none": None}
    )
    (failure,) = report.failures
    assert (failure.path, failure.index, report.culprit) == ("['a'][1]", (2, 1), None)
    assert failure.differences == pytest.approx(2 * np.cos(W[2, 1]), rel=1e-7)
    assert failure.claimed == pytest.approx(2.002 * np.cos(W[2, 1]))
    with pytest.raises(AssertionError, match="one element is wrong"):
        report.assert_ok()
    assert not report


def test_one_wrong_element_is_found_outside_the_sample():
    w = np.random.default_rng(1).uniform(-1, 1, (100, 200))
    report = check_function(sum_sines, make_scaled_cosine((71, 13), 1.001), w, samples=10)
    assert [failure.index for failure in report.failures] == [(71, 13)]
    assert "Of 20,000 elements, 10 compared with finite differences" in str(report)


@pytest.mark.parametrize("index", [0, 7])
def test_gradients_of_very_different_magnitudes_are_each_checked(index):
    c, w = 10.0 ** np.arange(-4, 4), np.linspace(0.5, 1, 8)
    assert check_function(lambda w: c @ np.sin(w), lambda w: c * np.cos(w), w).ok
    report = check_function(
        lambda w: c @ np.sin(w), lambda w: c * make_scaled_cosine(index, 1.001)(w), w
    )
    assert [failure.index for failure in report.failures] == [(index,)]


def test_functions_may_overwrite_their_argument():
    w = W.copy()
    assert check_function(lambda w: np.sin(w, out=w).sum(), lambda w: np.cos(w, out=w), w).ok
    np.testing.assert_array_equal(w, W)


@pytest.mark.parametrize("sum_dtype", [np.float32, np.float64])
@pytest.mark.parametrize("factor", [1, 1.001])
def test_float32_computation_is_checked_to_a_tenth_of_a_percent(sum_dtype, factor):
    def compute_value(w):
        return np.sin(w.astype(np.float32)).sum(dtype=sum_dtype)

    report = check_function(compute_value, lambda w: factor * np.cos(w.astype(np.float32)), W)
    assert report.ok == (factor == 1)
    assert bool(report.failures) == (factor != 1)


def test_function_that_rejects_float64_is_checked():
    def compute_value(w):
        return jax.lax.scan(lambda h, a: (jnp.tanh(h + a), None), jnp.float32(0), w)[0]

    w = jnp.array([0.1, 0.2, 0.3])
    assert check_function(jax.jit(compute_value), jax.jit(jax.grad(compute_value)), w).ok


@pytest.mark.parametrize(("derivative", "ok"), [(0, True), (0.5, True), (1, True), (2, False)])
def test_any_subgradient_is_accepted_on_a_kink(derivative, ok):
    def compute_gradient(w):
        return np.where(w == 0, derivative, w > 0)

    assert (
        check_function(lambda w: w.clip(0).sum(), compute_gradient, np.array([-1.0, 0, 2])).ok == ok
    )


@pytest.mark.parametrize(
    ("f", "grad"),
    [(lambda w: np.abs(w).sum(), np.sign), (lambda w: w @ w / 2, lambda w: w)],
    ids=["kink", "minimum"],
)
def test_error_hidden_at_the_point_is_found_at_a_nearby_point(f, grad):
    assert check_function(f, grad, np.zeros(3)).ok
    assert check_function(f, lambda w: 1.001 * grad(w), np.zeros(3)).failures


@pytest.mark.parametrize("log", [np.log, math.log])
def test_steps_may_leave_the_domain(log):
    w = np.array([1e-7, 1e-4, 5.0])
    assert check_function(lambda w: sum(map(log, w)), lambda w: 1 / w, w).ok
    assert not check_function(lambda w: sum(map(log, w)), lambda w: [1.001, 1, 1] / w, w).ok


@pytest.mark.parametrize(
    ("grad", "path", "expected_text"),
    [
        ({"w": W.T}, "['w']", "a transpose"),
        ({}, "['w']", "no gradient"),
        ({"w": W, "v": W}, "['v']", "no such parameter"),
        ({"w": W * np.nan}, "['w']", "NaN"),
        (None, "['w']", "no gradient"),
    ],
)
def test_malformed_gradient_is_reported_as_a_failure(grad, path, expected_text):
    (failure,) = check_function(lambda p: p["w"].sum(), lambda p: grad, {"w": W}).failures
    assert failure.path == path
    assert expected_text in failure.problem


def test_inconclusive_check_does_not_pass():
    rng = np.random.default_rng(0)
    flat = check_function(lambda w: w.clip(0).sum(), np.zeros_like, -np.ones(3))
    noisy = check_function(lambda w: w.sum() + rng.normal(), np.ones_like, W)
    for report in (flat, noisy):
        assert not report.ok
        assert not report.failures
        assert "reached no verdict" in str(report)


def test_html_escapes_user_keys():
    html = check_function(lambda p: p["<b>"], lambda p: {"<b>": 2.0}, {"<b>": 1.0})._repr_html_()
    assert "<td" in html
    assert "&lt;b&gt;" in html


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ((np.sin, np.cos, W), r"one number; got shape \(3, 4\)"),
        ((sum_sines, np.cos(W), W), "must be functions"),
        ((sum_sines, np.cos, np.arange(3)), "floating-point"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, expected_text):
    with pytest.raises(ValueError, match=expected_text):
        check_function(*arguments)


@pytest.mark.parametrize(
    ("grad", "ok"),
    [
        (lambda z: 2 * z, True),
        (lambda z: 2 * z.conj(), True),
        (lambda z: 2 * jnp.conj(z), True),
        (lambda z: 2 * jnp.asarray(z), False),
        (lambda z: 2 * z.real, False),
    ],
)
def test_complex_gradient_conventions(grad, ok):
    assert check_function(lambda z: (abs(z) ** 2).sum(), grad, W[0] + 1j * W[1]).ok == ok


def test_unchecked_values_are_reported_or_rejected():
    assert "imaginary" in str(check_function(sum_sines, lambda w: np.cos(w) + 1j, W))
    with pytest.raises(ValueError, match="real number"):
        check_function(lambda w: sum_sines(w) + 1j, np.cos, W)
    with pytest.raises(ValueError, match="DataFrame"):
        check_function(lambda p: p[0].sum(), lambda p: (W * 0 + 1, None), (W, pd.DataFrame(W)))
    report = check_function(lambda p: p[0].sum() * p[1], lambda p: (W * 0 + 2, None), (W, 2))
    assert "not checked: [1]" in str(report)


@pytest.mark.parametrize("digits", [0, 2, 3])
def test_discontinuities_cause_no_false_alarm_and_hide_no_error(rng, digits):
    for _ in range(10):
        x, w = rng.uniform(-9, 9, (2, 20))

        def sum_rounded(v, w=w):
            return w @ np.round(v, digits)

        assert not check_function(sum_rounded, np.zeros_like, x).failures
        assert check_function(lambda v: sum_rounded(v) + sum_sines(v), np.cos, x).ok
        assert check_function(
            lambda v: sum_rounded(v) + sum_sines(v), lambda v: 1.01 * np.cos(v), x
        ).failures


@pytest.mark.slow
def test_errors_that_cancel_along_one_direction_are_found():
    """Among all sign patterns of twelve elements, some are orthogonal to any one direction."""
    w = np.ones(12)
    for signs in itertools.product([-1.0, 1.0], repeat=11):
        c = np.array([1.0, *signs])
        assert check_function(lambda w, c=c: c @ w, lambda w, c=c: 1.001 * c, w).failures, c


def test_tiny_gradient_does_not_reduce_the_coverage_of_its_array():
    w = np.append(np.linspace(-1, 1, 500), np.pi / 2 + 1e-9)
    report = check_function(sum_sines, np.cos, w, samples=10)
    assert report.ok
    assert "Of 501 elements, 501 compared with finite differences" in str(report)
