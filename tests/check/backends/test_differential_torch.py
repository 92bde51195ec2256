"""Generated `autograd.Function`s: `check_vjp` rejects every one that `gradcheck` rejects."""

import warnings
from itertools import product

import numpy as np
import pytest

from jaxnn import check_vjp

torch = pytest.importorskip("torch")

UNARY_FUNCTIONS = [
    (torch.sin, torch.cos),
    (torch.exp, torch.exp),
    (torch.square, lambda x: 2 * x),
    (torch.tanh, lambda x: 1 - x.tanh() ** 2),
]
LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.t().contiguous().t(),
    "sliced": lambda x: torch.stack([x, -x], -1)[..., 0],
    "offset": lambda x: torch.cat([-x, x])[len(x) :],
}
# These are wrong in a model although `gradcheck`, which uses one calling context, may accept them.
CONTEXT_BUGS = [
    "needs_input_grad",
    "raw upstream",
    "in-place upstream",
    "clipped",
    "absolute upstream",
]
BUGS = [
    None, "factor", "one element", "swapped", "missing", "ignored upstream", "constant term",
    "dense upstream", "divides by upstream", "permuted upstream", "raw input",
    "raw offset", "mutated state", "deleted state", "undefined upstream", "random", "hook",
    "overwritten input", "closed over", *CONTEXT_BUGS,
]  # fmt: skip


def read_as_contiguous(tensor):
    return tensor.as_strided(tensor.shape, (tensor.shape[1], 1))


def generate_case(bug, layout, seed):
    """Return a function with `bug` that computes `(g(x) * w, x + w)`, and its arguments."""
    rng = np.random.default_rng(seed)
    function, derivative = UNARY_FUNCTIONS[rng.integers(len(UNARY_FUNCTIONS))]
    shape, output_count = rng.integers(2, 5, 2), rng.integers(1, 3)

    class Generated(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.set_materialize_grads(bug != "undefined upstream")
            ctx.x, ctx.w, ctx.values = x.detach(), w.detach(), function(x)
            outputs = ctx.values * w, x + w
            if bug == "overwritten input":
                ctx.x = x.clone()
                x.data.zero_()
            return outputs[:output_count]

        @staticmethod
        def backward(ctx, first, second=0):
            x = read_as_contiguous(ctx.x) if bug == "raw input" else ctx.x
            x = x.as_strided(x.shape, x.stride(), 0) if bug == "raw offset" else x
            first = {
                "ignored upstream": torch.ones_like,
                "absolute upstream": torch.abs,
                "dense upstream": lambda g: g * g.all(),
                "divides by upstream": lambda g: g * g / g,
                "permuted upstream": lambda g: g.roll(1),
                "raw upstream": read_as_contiguous,
                "in-place upstream": lambda g: g.mul_(2) / 2,
                "clipped": lambda g: g.clip(-5, 5),
            }.get(bug, lambda g: g)(first)
            dx, dw = first * ctx.w * derivative(x) + second, first * ctx.values + second
            if bug == "mutated state":
                ctx.values.mul_(2)
            if bug == "deleted state":
                del ctx.values
            if bug == "one element":
                dw[-1, 0] += 0.01 * first[0, -1]
            return {
                "factor": (dx, 1.01 * dw),
                "closed over": (dx, -dw),
                "swapped": (dw, dx),
                "missing": (dx, None),
                "constant term": (dx + 1e-3, dw),
                "random": (dx + 1e-3 * torch.tensor(rng.normal(size=shape)), dw),
                "needs_input_grad": (dx, dw if ctx.needs_input_grad[0] else None),
            }.get(bug, (dx, dw))

    x, w = (LAYOUTS[layout](torch.tensor(rng.normal(size=shape))).requires_grad_() for _ in "xw")
    if bug == "hook":
        w.register_hook(lambda gradient: None if gradient is None else 0.9 * gradient)
    if bug == "closed over":
        return lambda x, _: Generated.apply(x, w), (x, w)
    return Generated.apply, (x, w)


def passes_gradcheck(f, args):
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.autograd.gradcheck(f, args, raise_exception=False)
    except AttributeError, RuntimeError, TypeError:  # raised by the generated backward pass
        return False


def assert_verdicts_agree(bug, layout, seed):
    report = check_vjp((case := generate_case(bug, layout, seed))[0], *case[1])
    if bug in CONTEXT_BUGS:
        assert report.failures, report
    else:
        is_accepted = passes_gradcheck(*generate_case(bug, layout, seed))
        assert (report.ok, bool(report.failures)) == (is_accepted, not is_accepted), report
        assert is_accepted == (bug is None) or bug in ("raw input", "raw offset")


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "bug"), list(enumerate(BUGS)))
def test_verdict_agrees_with_gradcheck(bug, seed):
    layout = {"raw input": "sliced", "raw offset": "offset"}.get(bug, list(LAYOUTS)[seed % 4])
    assert_verdicts_agree(bug, layout, seed)


@pytest.mark.slow
@pytest.mark.parametrize("bug", BUGS)
def test_verdict_agrees_with_gradcheck_in_every_layout(bug):
    for seed, (layout, _) in enumerate(product(LAYOUTS, range(2)), 100):
        assert_verdicts_agree(bug, layout, seed)
