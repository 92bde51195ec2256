"""Each private PyTorch API that the diagnosis uses exists, and the verdict does not need it."""

import pytest

from jaxnn import check_vjp

torch = pytest.importorskip("torch")

from jaxnn.check.diagnosis import torch_graph, torch_internals  # noqa: E402

X = torch.linspace(0.2, 1.3, 6).reshape(2, 3)


class Scale(torch.autograd.Function):
    """Multiplies by `factor`, which its backward pass omits."""

    @staticmethod
    def forward(ctx, x, factor=1.0):
        return torch.from_numpy(factor * x.detach().numpy())

    backward = staticmethod(lambda ctx, upstream: (upstream, None))


def test_node_has_its_function_class():
    node = Scale.apply(X.clone().requires_grad_(), 2.0).grad_fn
    assert torch_internals.is_custom_node(node)
    assert torch_internals.get_function_class(node) is Scale
    assert not torch_internals.may_have_jvp(node)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_verdict_does_not_need_the_function_class(monkeypatch):
    for module in (torch_internals, torch_graph):
        monkeypatch.setattr(module, "get_function_class", lambda node: None)
    assert check_vjp(Scale, X, 1.0).ok
    report = check_vjp(Scale, X, 2.0)
    assert (report.failures[0].problem, report.source) == ("a constant factor of 0.5", None)
    assert report.cause is None


def test_conversion_inside_a_custom_function_is_not_blamed():
    report = check_vjp(lambda x: Scale.apply(x, 1.0) * x.sum().item(), X)
    assert f"but item at {__file__}" in report.cause
    assert "So does" not in str(report)


def test_function_called_with_a_keyword_is_named():
    if torch.__version__ < "2.16":
        pytest.skip("Function.apply takes no keyword arguments in this version of PyTorch")
    assert check_vjp(lambda x: Scale.apply(x.sin(), factor=2.0), X).source == "Scale"


@pytest.mark.slow
def test_custom_operator_is_named_and_located():
    @torch.library.custom_op("jaxnn_tests::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return 3 * x

    def backward(ctx, upstream):
        return 2 * upstream

    triple.register_autograd(backward)
    report = check_vjp(lambda x: triple(x).sin(), X)
    assert report.source == "jaxnn_tests::triple"
    assert report.location == f"{__file__}:{backward.__code__.co_firstlineno}"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_function_is_checked_and_its_rule_is_named(backend):
    class Square(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * x)
        backward = staticmethod(lambda ctx, upstream: 2 * upstream)

    check_vjp(torch.compile(torch.nn.Linear(3, 2), backend=backend), X).assert_ok()
    report = check_vjp(torch.compile(lambda x: Square.apply(x).sin(), backend=backend), X)
    assert report.source == "Square"
