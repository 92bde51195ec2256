"""Generated JAX rules: `check_vjp` rejects every one that `check_grads` rejects."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from jaxnn import check_vjp

UNARY_FUNCTIONS = [
    (jnp.sin, jnp.cos),
    (jnp.exp, jnp.exp),
    (jnp.square, lambda x: 2 * x),
    (jnp.tanh, lambda x: 1 - jnp.tanh(x) ** 2),
]
TRANSFORMS = {
    "plain": lambda rule: rule,
    "jit": jax.jit,
    "vmap": lambda rule: lambda *args: jax.vmap(rule)(*(x[None] for x in args)),
    "scan": lambda rule: lambda *args: jax.lax.map(lambda xs: rule(*xs), [x[None] for x in args]),
    "checkpoint": jax.checkpoint,
}
# Each maps the correct derivatives in x and w to wrong ones.
DERIVATIVE_BUGS = {
    "factor": lambda dx, dw: (dx, 1.01 * dw),
    "sign": lambda dx, dw: (-dx, dw),
    "one element": lambda dx, dw: (dx, dw.at[-1, 0].add(0.01)),
    "swapped": lambda dx, dw: (dw, dx),
    "missing": lambda dx, dw: (dx, 0 * dw),
    "NaN": lambda dx, dw: (dx.at[0, 0].set(jnp.nan), dw),
    "conjugate": lambda dx, dw: (dx.conj(), dw),
    "second order": lambda dx, dw: (jax.lax.stop_gradient(dx), dw),
}
# Only a `custom_vjp` can have these, because JAX transposes a `custom_jvp` itself.
COTANGENT_BUGS = {
    "ignored upstream": jnp.ones_like,
    "absolute upstream": lambda g: jnp.abs(g) + 0 * g,
    "permuted upstream": lambda g: jnp.roll(g, 1),
    "mean upstream": lambda g: g.mean() + 0 * g,
    "constant term": lambda g: g + 0.01,
    "clipped": lambda g: g / jnp.maximum(1, jnp.abs(g) / 0.3),
}
CASES = [
    (kind, bug)
    for kind, cotangent_bugs in {"custom_vjp": COTANGENT_BUGS, "custom_jvp": {}}.items()
    for bug in (None, "other value", *DERIVATIVE_BUGS, *cotangent_bugs)
]


def generate_case(kind, bug, seed):
    """Return a rule with `bug` for `(g(x) * w, x + w)` under a transformation, and arguments."""
    rng = np.random.default_rng(seed)
    function, derivative = UNARY_FUNCTIONS[rng.integers(len(UNARY_FUNCTIONS))]
    shape, output_count = rng.integers(2, 5, 2), rng.integers(1, 3)

    def compute_outputs(x, w, offset=0):
        return (function(x) * w + offset, x + w)[:output_count]

    def compute_derivatives(x, w):
        return DERIVATIVE_BUGS.get(bug, lambda *pair: pair)(w * derivative(x), function(x))

    def compute_vjp(args, cotangents):
        first = COTANGENT_BUGS.get(bug, jnp.asarray)(cotangents[0])
        return tuple(first * d + sum(cotangents[1:]) for d in compute_derivatives(*args))

    def compute_jvp(args, tangents):
        first = sum(d * t for d, t in zip(compute_derivatives(*args), tangents, strict=True))
        return forward(*args), (first, sum(tangents))[:output_count]

    forward = partial(compute_outputs, offset=0.01 * (bug == "other value"))
    rule = getattr(jax, kind)(lambda x, w: compute_outputs(x, w))
    if kind == "custom_vjp":
        rule.defvjp(lambda *args: (forward(*args), args), compute_vjp)
    else:
        rule.defjvp(compute_jvp)
    args = rng.uniform(-1, 1, (2, *shape))
    if bug == "conjugate" or rng.random() < 0.25:
        args = args + 0.5j * rng.uniform(-1, 1, args.shape)
    return list(TRANSFORMS.values())[seed % len(TRANSFORMS)](rule), tuple(args)


def passes_check_grads(f, args, order, modes):
    try:
        check_grads(f, args, order, modes)
    except AssertionError:
        return False
    return True


def assert_verdicts_agree(kind, bug, seed):
    f, args = generate_case(kind, bug, seed)
    order = 2 if bug == "second order" else 1
    modes = ["rev"] if kind == "custom_vjp" else ["fwd", "rev"]
    assert passes_check_grads(jax.jit(f), args, order, modes) == (bug is None)
    report = check_vjp(f, *args, order=order)
    assert (report.ok, bool(report.failures)) == (bug is None, bug is not None), report


def test_verdict_agrees_with_check_grads_on_a_correct_and_a_wrong_rule(x64):
    assert_verdicts_agree("custom_jvp", None, 0)
    assert_verdicts_agree("custom_vjp", "permuted upstream", 0)


@pytest.mark.slow
@pytest.mark.parametrize("repetition", range(2))
@pytest.mark.parametrize(("kind", "bug"), CASES)
def test_verdict_agrees_with_check_grads(kind, bug, repetition, x64):
    assert_verdicts_agree(kind, bug, CASES.index((kind, bug)) + 102 * repetition + 1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(200, 210))
def test_correct_rule_passes_under_every_transformation(seed, x64):
    assert_verdicts_agree(["custom_vjp", "custom_jvp"][seed % 2], None, seed)


def test_rule_that_needs_a_dense_cotangent_fails(x64):
    """`check_grads` rejects it only inside a function that discards some of its outputs."""
    rule, x = jax.custom_vjp(lambda x: jnp.sin(x)), np.linspace(-1, 1, 6)
    rule.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x) * g.all(),))
    assert not passes_check_grads(lambda x: rule(x)[1:], (x,), 1, ["rev"])
    assert check_vjp(rule, x).failures
