"""`check_vjp` on PyTorch."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest

from benchmarks import operations, wrong_rules
from jaxnn import check_vjp

torch = pytest.importorskip("torch")
nn = torch.nn

X, W = torch.tensor(np.random.default_rng(0).normal(size=(2, 3, 4)), dtype=torch.float32)


class Cube(torch.autograd.Function):
    """A function with `setup_context`, whose `bug` argument selects a wrong derivative."""

    @staticmethod
    def forward(x, bug):
        return x**3, x.sign()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.x, ctx.bug = inputs
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, g, _):
        x = ctx.x.detach() if ctx.bug == "second" else ctx.x
        return g * 3 * x**2, None

    @staticmethod
    def jvp(ctx, t, _):
        return t * (2 if ctx.bug == "forward" else 3) * ctx.x**2, None


@pytest.mark.parametrize(
    "operation", operations.list_torch_operations()[::3], ids=lambda item: item.name
)
def test_library_function_passes_and_small_error_fails(operation):
    check_vjp(operation.f, *operation.args).assert_ok()
    assert check_vjp(operations.plant_error(operation).f, *operation.args).failures


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", list(wrong_rules.iterate_torch_cases()), ids=lambda item: item.name
)
def test_planted_rule_is_named_with_its_argument_and_error(case):
    report = check_vjp(case.f, *case.args)
    assert wrong_rules.is_diagnosed(case, report), report


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    ("bug", "expected_text"), [("second", "gradient's gr"), ("forward", "forward")]
)
def test_wrong_forward_rule_or_second_derivative_is_named(bug, expected_text):
    assert "Outputs with no gradient: [1]" in str(report := check_vjp(Cube, X, None, order=2))
    assert report.ok
    report = check_vjp(lambda x: Cube.apply(x.sin(), bug)[0].exp(), X, order=2)
    assert (report.source, report.location) == (
        "Cube",
        f"{__file__}:{inspect.getsourcelines(Cube)[1]}",
    )
    assert expected_text in report.cause


@pytest.mark.parametrize(
    "make_module",
    [
        lambda: nn.LSTM(4, 2),
        lambda: nn.TransformerEncoderLayer(4, 2, 4),
        lambda: nn.Embedding(9, 2, sparse=True),
    ],
)
def test_standard_module_passes(make_module):
    module = make_module()
    with torch.no_grad():
        check_vjp(
            module, torch.tensor([1, 1, 5]) if isinstance(module, nn.Embedding) else X
        ).assert_ok()


def test_arguments_without_requires_grad_are_constant_if_another_has_it():
    def compute_outputs(x, w):
        return x * w.detach()

    assert "Held constant: [1]" in str(
        report := check_vjp(compute_outputs, X.clone().requires_grad_(), W)
    )
    assert report.ok
    assert not check_vjp(compute_outputs, X, W).ok


def exp_without_grad(x):
    with torch.no_grad():
        return x.exp()


@pytest.mark.parametrize(
    ("f", "name"),
    [
        (lambda x: (x * x.detach() - x.max().detach()).softmax(1), "detach"),
        (lambda x: x.detach() ** 2, "detach"),
        (lambda x: x * x.data, ".data"),
        (lambda x: x * x.sum().item(), "item"),
        (lambda x: x * torch.from_numpy(np.sin(x.detach().numpy())), "detach"),
        (lambda x: x * exp_without_grad(x), "exp under no_grad"),
    ],
)
def test_stopped_gradient_is_located(f, name):
    report = check_vjp(f, X)
    assert report.source is None
    assert f"but {name} at {__file__}" in report.cause
    assert "So does" not in str(report)


@pytest.mark.parametrize("is_training", [True, False])
def test_gradient_stopped_inside_pytorch_is_located(is_training):
    """In training mode, a power iteration that has not converged runs under `no_grad`."""
    torch.manual_seed(0)
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)).train(is_training)
    layer.parametrizations.weight.original.data.normal_()
    report = check_vjp(layer, X)
    assert report.ok != is_training
    if is_training:
        assert "normalize under no_grad" in report.cause
        assert "parametrizations.py" in report.location


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("factor", [1, 2])
def test_forward_rule_is_checked_for_a_symmetric_input(factor):
    class Identity(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, g: g)
        jvp = staticmethod(lambda ctx, tangent: factor * tangent)

    report = check_vjp(lambda x: torch.linalg.cholesky(Identity.apply(x)), X @ X.T)
    assert "only symmetric changes" in str(report)
    assert (report.ok, report.source) == ((True, None) if factor == 1 else (False, "Identity"))


@pytest.mark.parametrize(
    ("f", "name", "hint"),
    [
        (lambda x: torch.where(x > 0, x.sqrt(), 0), "sqrt", "unused branch"),
        (lambda x: torch.where(x > 0, x * x.log(), 0), "log", "unused branch"),
        (lambda x: (x[1:2] ** 2).sum().sqrt() + x, "sqrt", "norm of zero"),
        (lambda x: (x + 0.5).log().exp(), "log", "The value is NaN"),
    ],
)
def test_origin_of_a_nan_is_reported(f, name, hint):
    report = check_vjp(f, torch.tensor([-1.0, 0, 2]))
    assert f" is {name} at {__file__}:{f.__code__.co_firstlineno}" in report.cause
    assert hint in report.cause


@pytest.mark.parametrize(("convert", "ok"), [(torch.conj, True), (torch.clone, False)])
def test_complex_gradients_follow_the_pytorch_convention(convert, ok):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z):
            ctx.save_for_backward(z)
            return z * z

        @staticmethod
        def backward(ctx, g):
            return 2 * g * convert(*ctx.saved_tensors)

    assert check_vjp(Square.apply, torch.complex(X, W)).ok == ok


def test_ignored_triangle_is_listed():
    matrix = X @ X.T
    assert "only symmetric changes" in str(
        report := check_vjp(torch.linalg.cholesky, matrix, order=2)
    )
    assert report.ok


def test_manual_examples_pass():
    page = (Path(__file__).parents[2] / "docs/checker.md").read_text()
    namespace = {}
    for code in re.findall(r"```py\n(.*?)```", page, re.DOTALL):
        exec(code, namespace)
    namespace["test_rms_norm"]((37, 101), torch.bfloat16)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, backward):
        ctx.backward_fn = backward
        return 2 * x

    @staticmethod
    def backward(ctx, g):
        return ctx.backward_fn(g), None


@pytest.mark.parametrize(
    ("backward", "expected_text"),
    [
        (lambda g: g.mul_(2), "in place"),
        (lambda g: 2 * g.view(-1).view(g.shape), "use reshape"),
        (lambda g: 2 * g.as_strided(g.shape, (g.shape[1], 1)), "call contiguous on it"),
    ],
)
def test_backward_pass_that_needs_a_private_contiguous_cotangent_fails(backward, expected_text):
    def run_model(x, backward=backward):
        return (x.sin() + Double.apply(x, backward)).t().softmax(0)

    for compute_outputs in lambda x: Double.apply(x, backward), run_model:
        report = check_vjp(compute_outputs, X)
        assert not report.ok and report.source == "Double" and expected_text in report.cause
    check_vjp(lambda x: run_model(x, lambda g: 2 * g.reshape(-1).view(g.shape)), X).assert_ok()


def test_sparse_constant_is_accepted_and_sparse_variable_is_rejected():
    assert check_vjp(torch.sparse.mm, X.to_sparse(), W.T, argnums=1).ok
    with pytest.raises(ValueError, match=r"\[0\] cannot be checked: it is sparse"):
        check_vjp(torch.sparse.mm, X.to_sparse(), W.T)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_rule_that_raises_is_named():
    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 3 * x)
        backward = staticmethod(lambda ctx, g: 3 * g)
        jvp = staticmethod(lambda ctx, tangent: ctx.factor * tangent)

    report = check_vjp(lambda x: Triple.apply(x).sin(), X)
    assert report.source == "Triple"
    assert "forward rule raises AttributeError" in report.cause
