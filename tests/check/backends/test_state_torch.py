"""`check_vjp` uses the caller's own PyTorch tensors and modules, and restores them."""

import copy
from functools import partial

import numpy as np
import pytest

from jaxnn import check_vjp

torch = pytest.importorskip("torch")
nn = torch.nn

from torch.utils.checkpoint import checkpoint  # noqa: E402

X = torch.tensor(np.random.default_rng(0).normal(size=(3, 4)), dtype=torch.float32)
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=requires_cuda)]


class WrongDouble(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, upstream: 3 * upstream)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("passed_as", ["f", "method", "partial", "argument", "closure"])
def test_module_tensors_and_random_state_are_restored(passed_as, device):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 4))
    model.to(device)
    model[3].weight, model[3].bias.requires_grad = model[0].weight, False
    model[1].bias.grad = gradient = torch.ones(4, device=device)
    x, original = X.to(device, copy=True).requires_grad_(), copy.deepcopy(model)
    pending = (x * model[1].weight).sum()
    get_rng_state = torch.cuda.get_rng_state if device == "cuda" else torch.get_rng_state
    rng_state, pointers = get_rng_state(), [p.data_ptr() for p in (x, *model.parameters())]
    compute_outputs, args = {
        "f": (model, [x]),
        "method": (model.forward, [x]),
        "partial": (partial(model), [x]),
        "argument": (lambda x, model: model(x.relu_()), [x, model]),
        "closure": (lambda x: model(x), [x]),
    }[passed_as]

    report = check_vjp(compute_outputs, *args)

    report.assert_ok()
    assert len(report.coverage) == (1 if passed_as == "closure" else 5)
    assert ("4 of which require" if passed_as == "closure" else "3.bias.") in str(report)
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert torch.equal(x.cpu(), X) and torch.equal(rng_state, get_rng_state())
    assert [p.data_ptr() for p in (x, *model.parameters())] == pointers
    assert [p.grad for p in (x, *model.parameters()) if p.grad is not None] == [gradient]
    assert [p.requires_grad for p in model.parameters()] == [True] * 4 + [False]
    pending.backward()
    torch.testing.assert_close(x.grad, torch.ones_like(x))


@requires_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cuda_dropout_keeps_one_mask_and_hides_no_error(dtype):
    x, dropout = X.repeat(4, 4).to("cuda", dtype), partial(nn.functional.dropout, p=0.3)
    check_vjp(dropout, x).assert_ok()
    assert check_vjp(lambda x: WrongDouble.apply(dropout(x)), x).source == "WrongDouble"


def test_state_is_restored_when_f_raises():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.call_count, self.history = 0, []
            self.register_buffer("total", torch.zeros(()))

        def forward(self, x):
            self.call_count += 1
            self.history.append(x)
            self.total = self.total + 1
            raise KeyError("from the forward pass")

    module = Counter()
    with pytest.raises(KeyError, match="from the forward pass"):
        check_vjp(module, X)
    assert (module.call_count, module.total.item(), module.total.dtype) == (0, 0, torch.float32)
    assert module.history == []


def test_generator_argument_is_restored():
    def add_noise(x, generator):
        return x * torch.rand(x.shape, generator=generator)

    generator = torch.Generator().manual_seed(0)
    assert check_vjp(add_noise, X, generator).ok
    assert torch.equal(generator.get_state(), torch.Generator().manual_seed(0).get_state())


def test_f_receives_the_callers_strides_and_dtype():
    layouts, x = set(), torch.cat([X, X], 1).half()[1:, ::2]

    def record_layout(x, mask):
        layouts.add((x.dtype, x.stride(), x.storage_offset(), mask.stride()))
        return x.sin() * mask

    assert check_vjp(record_layout, x, torch.ones(4).expand(2, 4), argnums=0).ok
    assert layouts == {(dtype, (8, 2), 8, (0, 1)) for dtype in (torch.float16, torch.float64)}


def test_gradient_hooks_run_and_accumulate_hooks_are_listed():
    layer = nn.Linear(4, 2)
    layer.weight.register_post_accumulate_grad_hook(lambda _: pytest.fail("the hook ran"))
    assert "post-accumulate-grad hooks of: weight" in str(report := check_vjp(layer, X))
    assert report.ok
    layer.bias.register_hook(lambda gradient: gradient / 2)
    assert [failure.path for failure in check_vjp(layer, X).failures] == ["bias"]


def test_related_arguments_are_checked_independently():
    x = X.double().requires_grad_()
    assert check_vjp(torch.mul, x, x).ok
    assert "history and hooks: [1]" in str(report := check_vjp(torch.matmul, x, x.t()))
    assert report.ok
    assert "overlap: [0]" in str(report := check_vjp(torch.sin, X[:1].expand(3, 4)))
    assert report.ok
    doubled = 2 * x
    with pytest.raises(ValueError, match=r"closes over argument \[0\]"):
        check_vjp(lambda _: doubled.sin(), doubled)


def test_argnums_overrides_requires_grad():
    def compute_outputs(x, w, module):
        return module(x) * w.detach()

    args = X, X.clone().requires_grad_(), nn.Linear(4, 4)
    assert [array.path for array in check_vjp(compute_outputs, *args, argnums=0).coverage] == [
        "[0]"
    ]
    assert check_vjp(compute_outputs, *args, argnums=[0, 2]).ok
    assert check_vjp(compute_outputs, *args).failures


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.slow
def test_checkpointed_module_is_checked(use_reentrant):
    layer = nn.Linear(4, 2)

    def compute_outputs(x, layer):
        return checkpoint(layer, x, use_reentrant=use_reentrant)

    check_vjp(compute_outputs, X, layer).assert_ok()
    assert layer.weight.grad is None
    report = check_vjp(
        compute_outputs,
        X,
        nn.Sequential(
            layer, type("Wrong", (nn.Module,), {"forward": staticmethod(WrongDouble.apply)})()
        ),
    )
    assert report.failures
    assert "site-packages" not in str(report)


def test_backward_pass_that_raises_only_under_autocast_fails():
    class Gram(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x @ x.T

        backward = staticmethod(lambda ctx, g: (g + g.T) @ ctx.saved_tensors[0])

    assert check_vjp(Gram, X).ok
    report = check_vjp(torch.autocast("cpu")(lambda x: Gram.apply(x)), X)
    assert "in float32, the backward pass raises RuntimeError" in report.failures[0].problem


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("factor", [1, 2])
def test_forward_rule_is_checked_for_module_parameters(factor):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.x, ctx.w = x, w
            return x * w

        backward = staticmethod(lambda ctx, g: (g * ctx.w, g * ctx.x))
        jvp = staticmethod(lambda ctx, dx, dw: dx * ctx.w + factor * dw * ctx.x)

    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(X + 1)

        def forward(self, x):
            return Product.apply(x, self.weight)

    report = check_vjp(Gate(), X)
    assert [failure.path for failure in report.failures] == ([] if factor == 1 else ["weight"])


@pytest.mark.parametrize("passed_as", ["attribute", "partial"])
def test_generator_of_a_module_or_partial_is_restored(passed_as):
    def apply_dropout(x, generator):
        return x * (torch.rand(x.shape, generator=generator) > 0.5)

    class Dropout(nn.Module):
        def forward(self, x):
            return apply_dropout(x, self.generator)

    module = Dropout()
    module.generator = generator = torch.Generator().manual_seed(0)
    state = generator.get_state()
    f = module if passed_as == "attribute" else partial(apply_dropout, generator=generator)
    check_vjp(f, X).assert_ok()
    assert torch.equal(generator.get_state(), state)


def test_tensors_bound_by_partial_are_restored():
    mean, variance = torch.zeros(4), torch.ones(4)
    f = partial(nn.functional.batch_norm, running_mean=mean, running_var=variance, training=True)
    check_vjp(f, X).assert_ok()
    assert mean.tolist() == [0] * 4 and variance.tolist() == [1] * 4
    assert mean.dtype == torch.float32


@pytest.mark.parametrize("kind", ["inference", "sparse", "expanded", "non_leaf"])
def test_partial_may_bind_any_kind_of_tensor(kind):
    with torch.inference_mode():
        inference = X.clone()
    tensors = {
        "inference": inference,
        "sparse": X.to_sparse(),
        "expanded": X[0].expand(3, 4),
        "non_leaf": 2 * X.clone().requires_grad_(),
    }
    check_vjp(partial(torch.add, other=tensors[kind]), X).assert_ok()
    assert tensors[kind].dtype == torch.float32
    assert inference.is_inference()
