"""`check_vjp` on JAX and NumPy."""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from benchmarks import operations, wrong_rules
from jaxnn import check_vjp

X, W = np.random.default_rng(0).normal(size=(2, 3, 4))
Z = X + 1j * W


def make_rule(f, backward):
    rule = jax.custom_vjp(f)
    rule.defvjp(lambda *args: (rule(*args), args), lambda args, g: backward(g, *args))
    return rule


def get_current_location():
    frame = sys._getframe(1)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


@pytest.mark.parametrize(
    "operation", operations.list_jax_operations()[::13], ids=lambda item: item.name
)
@pytest.mark.slow
def test_library_function_passes_and_small_error_fails(operation):
    check_vjp(operation.f, *operation.args).assert_ok()
    assert check_vjp(operations.plant_error(operation).f, *operation.args).failures


@pytest.mark.parametrize(
    "case", list(wrong_rules.iterate_jax_cases())[::2], ids=lambda item: item.name
)
@pytest.mark.slow
def test_planted_rule_is_named_with_its_argument_and_error(case):
    report = check_vjp(case.f, *case.args)
    assert wrong_rules.is_diagnosed(case, report), report


def test_rule_is_located_and_checked_on_its_actual_arguments():
    rule = make_rule(square := lambda x: x * x, lambda g, x: (2 * g * x.clip(max=20),))
    line = f"{__file__}:{square.__code__.co_firstlineno}"

    def run_doubling_scan(x):
        return jax.lax.scan(lambda h, _: (2 * h, rule(h)), x, length=7)[1]

    assert check_vjp(rule, X).ok
    assert check_vjp(run_doubling_scan, X).location == line


def test_last_of_two_wrong_rules_is_the_source_and_the_other_is_listed():
    first, last = (wrong_rules.make_custom_vjp(n, wrong_rules.BUGS["0.1%"]) for n in ("one", "two"))
    report = check_vjp(lambda x, w: last(x, first(x, w)), X, W)
    assert report.source == "two"
    assert "Other wrong rules: one at" in str(report)


def test_rule_that_inherits_an_error_is_not_blamed():
    inner = wrong_rules.make_custom_vjp("inner", wrong_rules.BUGS["sign"])

    def compute_outer(x):
        return jnp.exp(inner(x, x / 2))

    assert (
        check_vjp(make_rule(compute_outer, lambda g, x: jax.vjp(compute_outer, x)[1](g)), X).source
        == "inner"
    )


def test_rule_is_not_blamed_for_a_constant_argument():
    scale = make_rule(lambda x, w: x * w, lambda g, x, w: (g * w, None))
    report = check_vjp(lambda x: scale(x, jnp.asarray(W, x.dtype)) * jax.lax.stop_gradient(x), X)
    assert report.source is None
    assert "stop_gradient" in report.cause


def test_only_a_stop_gradient_with_an_effect_is_reported():
    def compute_outputs(x):
        x, line = x * jax.lax.stop_gradient(x), get_current_location()
        compute_outputs.line = line
        return jax.nn.softmax(x - jax.lax.stop_gradient(x.max()))

    report = check_vjp(compute_outputs, X)
    assert (report.source, report.location) == (None, compute_outputs.line)
    assert "So does" not in str(report)


@pytest.mark.parametrize(
    ("f", "name", "hint"),
    [
        (lambda x: jnp.where(x > 0, jnp.sqrt(x), 0), "sqrt", "unused branch"),
        (lambda x: jnp.where(x > 0, x * jnp.log(x), 0), "log", "unused branch"),
        (lambda x: jnp.where(x != 0, jnp.sin(x) / x, 1), "div", "unused branch"),
        (lambda x: jnp.linalg.norm(x[:2] - x[:2].sum()) + x, None, None),
        (lambda x: jnp.linalg.norm(x[1:2]) + x, "sqrt in norm", "norm of zero"),
        (lambda x: jax.jit(lambda x: ((x - x) ** 2).sum() ** 0.5)(x), "pow", "norm of zero"),
        (lambda x: jnp.exp(jnp.log(x + 0.5)), "log", "The value is NaN"),
    ],
)
def test_origin_of_a_nan_is_reported(f, name, hint):
    report = check_vjp(f, np.array([-1.0, 0, 2]))
    if name is None:
        assert report.ok
    else:
        assert f" is {name} at {__file__}:{f.__code__.co_firstlineno}" in report.cause
        assert hint in report.cause


def test_origin_of_a_nan_inside_a_scan_is_reported():
    def sum_roots(x):
        return jax.lax.scan(lambda total, a: (total + jnp.sqrt(a), total), 0.0, x)

    assert " is sqrt at " in check_vjp(sum_roots, np.array([1.0, 0, 2])).cause


def test_pytree_constants_and_detached_outputs_are_listed():
    def compute_outputs(tree, index, flag):
        total = tree["a"][0][index] * tree["b"]
        return {"total": total, "best": total.argmax(), "shown": jax.lax.stop_gradient(total)}

    report = check_vjp(compute_outputs, {"a": [X], "b": 2.0}, np.array([0, 2]), True)
    assert [item.path for item in report.coverage] == ["[0]['a'][0]", "[0]['b']"]
    assert "Held constant: [1], [2].\nOutputs with no gradient: ['best'], ['shown']." in str(report)
    assert report.ok


def test_static_float_argument_is_held_constant():
    power = jax.jit(lambda x, p: abs(x) ** p, static_argnums=1)
    assert "Held constant: [1]" in str(report := check_vjp(power, X, 1.5))
    assert report.ok


@pytest.mark.parametrize("mask", [-np.inf, -1e9, float(np.finfo(np.float32).min)])
@pytest.mark.parametrize("factor", [1, 1.001])
def test_additive_masks_hide_no_error(mask, factor):
    def compute_outputs(x, added):
        return jax.nn.log_softmax(x + added), jax.nn.softmax(jnp.where(added < 0, mask, x))

    case = operations.Operation(
        "", lambda added, x: compute_outputs(x, added), [np.triu(X * 0 + mask, 2), X]
    )
    assert check_vjp(operations.plant_error(case, factor).f, *case.args).ok == (factor == 1)


def test_one_wrong_entry_of_a_large_jacobian_is_found():
    def backward(g, x):
        return ((g * jnp.cos(x)).at[7654].add(1e-3 * g[12]),)

    report = check_vjp(make_rule(jnp.sin, backward), np.linspace(-3, 3, 10_000))
    assert [failure.index for failure in report.failures] == [(7654,)]


def test_ignored_cotangent_of_one_output_is_named():
    both = make_rule(lambda x: (jnp.sin(x), x.sum()), lambda g, x: (g[0] * jnp.cos(x),))
    assert "ignores the upstream gradient of output[1]" in str(check_vjp(both, X))


@pytest.mark.parametrize("misuse", [abs, jnp.ones_like, jax.nn.relu, jnp.square])
def test_misused_scalar_cotangent_is_named(misuse):
    total = make_rule(lambda x: x.sum(), lambda g, x: (misuse(g) + 0 * x,))
    assert "upstream" in check_vjp(total, X).cause


def test_second_order_error_is_found():
    frozen = make_rule(jnp.sin, lambda g, x: (g * jax.lax.stop_gradient(jnp.cos(x)),))
    correct = make_rule(jnp.sin, lambda g, x: (g * jnp.cos(x),))
    assert check_vjp(lambda x: jnp.exp(frozen(x)), X).ok
    assert check_vjp(lambda x: jnp.exp(correct(x)), Z, order=2).ok
    report = check_vjp(lambda x: jnp.exp(frozen(x)), X, order=2)
    assert report.source == "sin"
    assert "gradient's gradient" in report.cause


@pytest.mark.parametrize(("forward", "reverse"), [(2, 2), (2.002, 2), (2, 2.002)])
def test_forward_and_reverse_rules_are_each_checked(forward, reverse):
    @jax.custom_jvp
    def doubled(x):
        return 2 * x

    @doubled.defjvp
    def rule(primals, tangents):
        both = lambda _, v: forward * v, lambda _, v: reverse * v
        return doubled(*primals), jax.custom_derivatives.linear_call(*both, (), *tangents)

    report = check_vjp(lambda x: jnp.sin(doubled(x)), X)
    assert report.source == (None if forward == reverse else "doubled")
    assert ("forward rule gives" in str(report)) == (forward != 2)


def test_function_with_only_a_forward_rule_is_checked():
    wrong = wrong_rules.make_custom_jvp("inside", wrong_rules.BUGS["0.1%"])

    def run_while_loop(rule, x):
        return jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, rule(x, c[1])), (0, x))

    assert "no reverse rule" in str(report := check_vjp(partial(run_while_loop, jnp.multiply), Z))
    assert report.ok
    assert check_vjp(partial(run_while_loop, wrong), X).source == "inside"


def test_rule_with_a_different_forward_value_is_named():
    def double_input(x):
        return 2 * x

    rule = jax.custom_vjp(double_input)
    rule.defvjp(lambda x: (2 * x + 1, None), lambda _, g: (2 * g,))
    report = check_vjp(lambda x: jnp.sin(rule(x)), X)
    assert report.source == "double_input"
    assert "forward pass differs" in report.cause


def test_rule_that_raises_is_named():
    def double_array(x):
        return 2 * x

    report = check_vjp(lambda x: jnp.sin(make_rule(double_array, lambda g, x: (g.T,))(x)), X)
    assert report.source == "double_array"
    assert "raises" in report.cause


@pytest.mark.parametrize("factor", [1, 2])
def test_rule_written_in_numpy_is_checked(factor):
    def sine(x):
        return jnp.asarray(np.sin(x))

    rule = make_rule(sine, lambda g, x: (factor * g * np.cos(x),))
    report = check_vjp(lambda x: jnp.exp(rule(x)), X)
    assert (report.ok, report.source) == ((True, None) if factor == 1 else (False, "sine"))


def test_straight_through_estimator_is_named_and_discontinuity_passes(rng):
    def round_input(x):
        return jnp.round(x)

    rule, x = make_rule(round_input, lambda g, x: (g,)), rng.normal(size=500)
    assert "straight-through" in check_vjp(lambda x: x * rule(x), x).cause
    assert check_vjp(lambda x: x * jnp.round(x, 3), x).ok
    assert check_vjp(lambda x: x * jnp.floor(x) + jnp.sign(x), np.arange(-3.0, 4)).ok


def test_function_that_rejects_float64_is_checked():
    def compute_outputs(x):
        return jax.lax.scan(lambda h, a: (jnp.tanh(h + a), h), jnp.zeros(4, jnp.float32), x)

    assert "own precision" in str(report := check_vjp(compute_outputs, X.astype(np.float32)))
    assert report.ok


def test_complex_gradients_follow_the_jax_convention():
    assert check_vjp(make_rule(jnp.square, lambda g, z: (2 * g * z,)), Z).ok
    assert check_vjp(make_rule(jnp.square, lambda g, z: (2 * g * z.conj(),)), Z).failures
    size = make_rule(jnp.abs, lambda g, z: (g * z / abs(z),))
    assert "conjugate" in check_vjp(size, Z).cause


def multiply_matrices(x, w, factor):
    return factor * x @ w.T, x.argmax()


@pytest.mark.parametrize("rest", [(), (None,)])
@pytest.mark.parametrize("factor", [2, 2.0])
def test_numpy_backward_function_is_checked(rest, factor):
    def backward(upstream, x, w, factor, error=1):
        return factor * upstream[0] @ w, error * factor * upstream[0].T @ x, *rest

    report = check_vjp(multiply_matrices, X, W, factor, backward=backward)
    assert report.ok
    assert "Held constant: [2]" in str(report)
    [failure] = check_vjp(
        multiply_matrices, X, W, factor, backward=partial(backward, error=1.001)
    ).failures
    assert (failure.path, failure.problem) == ("[1]", "a constant factor of 1.001")


def test_numpy_functions_may_overwrite_arguments_but_not_omit_gradients():
    x = X.copy()
    assert check_vjp(lambda x: np.sin(x, out=x), x, backward=lambda g, x: g * np.cos(x, out=x)).ok
    np.testing.assert_array_equal(x, X)
    assert check_vjp(np.multiply, X, W, backward=lambda g, x, w: (g * w, None)).failures
    assert check_vjp(np.sin, X, backward=lambda g, x: g * np.cos(x) + 1j).failures


@pytest.mark.parametrize(("convert", "framework"), [(lambda z: z, "JAX"), (np.conj, "PyTorch")])
def test_numpy_may_use_either_complex_convention(convert, framework):
    report = check_vjp(np.square, Z, backward=lambda g, z: 2 * g * convert(z))
    assert report.ok
    assert framework in str(report)
    assert check_vjp(np.square, Z, backward=lambda g, z: 2 * g.conj() * convert(z)).failures


@pytest.mark.parametrize(
    ("f", "args", "options", "expected_text"),
    [
        (np.sin, [X], {}, "backward="),
        (jnp.sin, [np.arange(3)], {}, "floating-point"),
        (jnp.argmax, [X], {}, "must return a floating-point"),
        (jnp.add, [X, pd.DataFrame(X)], {}, r"\[1\] cannot be checked: it is a DataFrame"),
        (np.sin, [X], {"backward": lambda g, x: g * np.cos(x), "order": 2}, "no second derivative"),
        (jnp.sin, [X], {"order": 0}, "order must be"),
        (X, [X], {}, "f must be a function"),
    ],
)
def test_invalid_arguments_are_rejected(f, args, options, expected_text):
    with pytest.raises(ValueError, match=expected_text):
        check_vjp(f, *args, **options)


@pytest.mark.slow
def test_torch_is_not_imported_for_a_jax_function():
    code = "import sys, jax, jaxnn; jaxnn.check_vjp(jax.numpy.sin, 1.0)"
    code += "; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("passed_as", ["f", "method", "partial"])
@pytest.mark.parametrize("library", ["equinox", "flax.nnx"])
@pytest.mark.slow
def test_module_parameters_are_checked(library, passed_as):
    module = pytest.importorskip(library)
    rule = wrong_rules.make_custom_vjp("planted", wrong_rules.BUGS["0.1%"])

    class Gate(module.Module):
        weight: object

        def __init__(self):
            self.weight = getattr(module, "Param", jnp.asarray)(jnp.asarray(W))

        def __call__(self, x):
            return rule(x, self.weight[...])

    gate = Gate()
    report = check_vjp({"f": gate, "method": gate.__call__, "partial": partial(gate)}[passed_as], X)
    assert report.source == "planted"
    assert ["weight" in failure.path for failure in report.failures] == [True]
    assert gate.weight[...].dtype == np.float32


def test_closed_over_arrays_are_listed():
    assert "closed-over arrays with shapes: (3, 4)" in str(check_vjp(lambda x: x * W, X))


def test_many_outputs_keep_their_names():
    def compute_outputs(x):
        return [jax.lax.stop_gradient(x) if power == 2 else x**power for power in range(1, 13)]

    assert "Outputs with no gradient: [1]." in str(report := check_vjp(compute_outputs, X))
    assert report.ok


def test_constant_factor_before_a_softmax_is_not_blamed_on_the_upstream_gradient():
    doubled = make_rule(jnp.sin, lambda g, x: (2 * g * jnp.cos(x),))
    [failure] = check_vjp(lambda x, w: jax.nn.softmax(doubled(x)) + w, X, W).failures
    assert failure.problem == "a constant factor of 2"
