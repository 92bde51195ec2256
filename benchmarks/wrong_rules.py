"""Wrong custom rules, each planted among correct ones inside a larger function."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class PlantedRule(NamedTuple):
    name: str
    f: Callable
    args: list
    source: str
    argument: str
    expected_text: str


def differentiate_tanh(xp, x):
    return 1 - xp.tanh(x) ** 2


# Wrong gradients of tanh(x) * w in the array module xp. name: (dx, dw, text of the diagnosis)
BUGS = {
    "sign": (lambda xp, g, x, w: -g * w * differentiate_tanh(xp, x), None, "wrong sign"),
    "0.1%": (None, lambda xp, g, x, w: 1.001 * g * xp.tanh(x), "factor of 1.001"),
    "no upstream": (
        lambda xp, g, x, w: w * differentiate_tanh(xp, x),
        None,
        "ignores the upstream",
    ),
    "clipped": (
        lambda xp, g, x, w: g.clip(-2, 2) * w * differentiate_tanh(xp, x),
        None,
        "not linear",
    ),
    "mean upstream": (None, lambda xp, g, x, w: g.mean() * xp.tanh(x), "mixes up the upstream"),
    "omitted": (None, lambda xp, g, x, w: 0 * g, "zero where the true gradient is not"),
    "at the input": (lambda xp, g, x, w: g * w * (1 - x**2), None, "wrong values"),
    "no factor": (lambda xp, g, x, w: g * differentiate_tanh(xp, x), None, "wrong values"),
}
CORRECT_GRADIENTS = (
    lambda xp, g, x, w: g * w * differentiate_tanh(xp, x),
    lambda xp, g, x, w: g * xp.tanh(x),
)


def get_backward(xp, bug):
    dx, dw = (wrong or correct for wrong, correct in zip(bug[:2], CORRECT_GRADIENTS, strict=True))
    return lambda g, x, w: (dx(xp, g, x, w), dw(xp, g, x, w))


def make_custom_vjp(name, bug=(None, None)):
    def apply_gate(x, w):
        return jnp.tanh(x) * w

    apply_gate.__name__ = apply_gate.__qualname__ = name
    rule, backward = jax.custom_vjp(apply_gate), get_backward(jnp, bug)
    rule.defvjp(
        lambda x, w: (apply_gate(x, w), (x, w)), lambda residuals, g: backward(g, *residuals)
    )
    return rule


def make_custom_jvp(name, bug):
    def apply_gate(x, w):
        return jnp.tanh(x) * w

    def compute_jvp(primals, tangents):
        dx, dw = get_backward(jnp, bug)(jnp.ones_like(primals[0]), *primals)
        return apply_gate(*primals), dx * tangents[0] + dw * tangents[1]

    apply_gate.__name__ = apply_gate.__qualname__ = name
    rule = jax.custom_jvp(apply_gate)
    rule.defjvp(compute_jvp)
    return rule


def make_torch_function(name, bug=(None, None)):
    import torch

    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x.tanh() * w

    def backward(ctx, g):
        return get_backward(torch, bug)(g, *ctx.saved_tensors)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name, (torch.autograd.Function,), methods).apply


def run_scan(rule, x, w):
    return jax.lax.scan(lambda h, row: (jnp.sin(h + rule(h + row[0], row[1])), h), x[0], (x, w))[1]


JAX_TRANSFORMS = {
    "plain": lambda rule, x, w: rule(x, w),
    "jit": lambda rule, x, w: jax.jit(rule)(x, w),
    "vmap": lambda rule, x, w: jax.vmap(rule)(x, w),
    "scan": run_scan,
    "cond": lambda rule, x, w: jax.lax.cond(x.var() > 0, rule, jnp.add, x, w),
    "checkpoint": lambda rule, x, w: jax.checkpoint(rule)(x, w),
    "all": lambda rule, x, w: jax.jit(jax.vmap(partial(run_scan, rule)))(x[None], w[None])[0],
    "Python if": lambda rule, x, w: rule(x, w) if x.var() > 0 else x,
}


def _make_case(name, bug, f, args):
    return PlantedRule(name, f, args, "planted", "x" if bug[0] else "w", bug[2])


def _sample_arguments(seed):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape) for shape in ((3, 4), (3, 4), (4, 4))]


def iterate_jax_cases(seed=0):
    """Yield each bug as a `custom_vjp` under two transforms, and as a `custom_jvp` if linear."""
    before, after, transforms = (
        make_custom_vjp("before"),
        make_custom_vjp("after"),
        list(JAX_TRANSFORMS.items()),
    )

    def run_model(rule, transform, x, w, W):
        h = transform(rule, jax.nn.gelu(before(x, w) @ W), jax.nn.softplus(w))
        return jax.nn.log_softmax(after(jax.nn.relu(h + 1) @ W / 2, x))

    for i, (name, bug) in enumerate(BUGS.items()):
        factories = [make_custom_vjp, make_custom_vjp] + (
            [] if "upstream" in name or name == "clipped" else [make_custom_jvp]
        )
        for k, make_rule in enumerate(factories):
            transform_name, transform = transforms[(i + 3 * k + seed) % len(transforms)]
            f = partial(run_model, make_rule("planted", bug), transform)
            yield _make_case(
                f"{make_rule.__name__.removeprefix('make_')}, {name}, {transform_name}",
                bug,
                f,
                _sample_arguments(seed),
            )


def iterate_torch_cases(seed=0):
    """Yield each bug inside a loop and inside a module."""
    import torch
    from torch import nn

    before, after = make_torch_function("before"), make_torch_function("after")

    def run_loop(rule, x, w, W):
        for _ in range(3):
            x = x + rule(before(x, w) @ W / 2, w.cos())
        return after(x, w).softmax(1)

    class Model(nn.Module):
        def __init__(self, rule):
            super().__init__()
            self.rule, self.norm = rule, nn.BatchNorm1d(4)
            self.first, self.gates = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            return after(self.rule(self.norm(self.first(x)), self.gates(x)), x)

    torch.manual_seed(seed)
    args = [torch.tensor(array, dtype=torch.float32) for array in _sample_arguments(seed)]
    for name, bug in BUGS.items():
        rule = make_torch_function("planted", bug)
        yield _make_case(f"Function, {name}, loop", bug, partial(run_loop, rule), args)
        yield _make_case(f"Function, {name}, module", bug, Model(rule), args[:1])


def is_diagnosed(case, report):
    cause = report.cause or ""
    names_argument = f"gradient of {case.argument}:" in cause and case.expected_text in cause
    return report.source == case.source and names_argument and "Other wrong" not in str(report)
