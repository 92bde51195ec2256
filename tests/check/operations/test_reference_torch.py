"""`check_vjp(reference=)` and half precision in PyTorch. The tests use a GPU if there is one."""

import itertools
import re
from functools import partial

import pytest

from jaxnn import check_vjp

torch = pytest.importorskip("torch")

from benchmarks import fused  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALF_DTYPES = torch.bfloat16, torch.float16


def sample_arguments(kinds, shape=(37, 24), dtype=torch.bfloat16, seed=0):
    return fused.sample_arguments(kinds, shape, dtype, seed, DEVICE)


def apply_gain(x, gain):
    return x * gain


def make_scale(compute_dx=None, compute_dgain=None, forward=apply_gain):
    """Return a fused `x * gain`, in which each pass that is given replaces the correct one."""

    def backward(round_to_dtype, upstream, _, x, gain):
        dx, terms = upstream * gain, upstream * x
        return (compute_dx or torch.clone)(dx), (compute_dgain or partial(torch.sum, dim=0))(terms)

    return fused.make_function(forward, backward)


def assert_kernel_is_separated(name, shape, dtype, seed):
    kernel = fused.KERNELS[name]
    args = sample_arguments(kernel.argument_kinds, shape, dtype, seed)
    check_vjp(kernel.fused, *args, reference=kernel.reference).assert_ok()
    index = seed % len(args)
    wrong = fused.plant_error(kernel.fused, index, 1.01)
    [failure] = check_vjp(wrong, *args, reference=kernel.reference).failures
    assert failure.path == f"[{index}]"
    assert float(failure.problem.removeprefix("a constant factor of ")) == pytest.approx(
        1.01, abs=4e-3
    )


@pytest.mark.parametrize(("seed", "name"), list(enumerate(fused.KERNELS, 100)))
def test_correct_kernel_passes_and_one_percent_error_fails(name, seed):
    assert_kernel_is_separated(name, (19, 25), HALF_DTYPES[seed % 2], seed)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "name"), list(enumerate(fused.KERNELS, 201)))
def test_long_cancelling_sums_cause_no_false_alarm(name, seed):
    assert_kernel_is_separated(name, (1027, 9), HALF_DTYPES[seed % 2], seed)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_large_array_needs_fewer_trials_and_hides_no_error(dtype):
    calls = []

    def compute_reference(x):
        calls.append(x.dtype)
        return x.sin()

    [x] = sample_arguments("x", (512, 512), dtype)
    check_vjp(torch.sin, x, reference=compute_reference).assert_ok()
    assert calls.count(dtype) == 4  # two calls validate the reference, and two are trials
    for index in (None, 0):
        assert check_vjp(fused.plant_error(torch.sin, index, 1.01), x, reference=torch.sin).failures


def scale_tail(tensor, count, factor, axis=0):
    tensor = tensor.clone()
    tensor.narrow(axis, -count, count).mul_(factor)
    return tensor


def sum_in_bfloat16(terms):
    total = torch.zeros_like(terms[0], dtype=torch.bfloat16)
    for row in terms:
        total += row.bfloat16()
    return total.float()


@pytest.mark.parametrize(
    ("kernel", "path", "expected_text"),
    [
        (make_scale(torch.neg), "[0]", "wrong sign"),
        (make_scale(torch.zeros_like), "[0]", "zero where"),
        (make_scale(lambda dx: dx.flip(1)), "[0]", "wrong values"),
        (make_scale(lambda dx: scale_tail(dx, 1, 0)), "[0]", "last row along axis 0"),
        (make_scale(lambda dx: scale_tail(dx, 1, 1.01)), "[0]", "last row along axis 0"),
        (make_scale(lambda dx: scale_tail(dx, 7, 0.5, 1)), "[0]", "7 of 23 indices along axis 1"),
        (make_scale(lambda dx: scale_tail(dx, 1, torch.nan)), "[0]", "the gradient is NaN"),
        (make_scale(None, lambda terms: terms[:256].sum(0)), "[1]", "omits the last row"),
        (make_scale(None, sum_in_bfloat16), "[1]", "accumulation in low precision"),
        (make_scale(forward=lambda x, gain: 0.99 * x * gain), "output", "factor of 0.99"),
    ],
)
def test_error_pattern_is_named(kernel, path, expected_text):
    [failure] = check_vjp(kernel, *sample_arguments("xv", (261, 23)), reference=apply_gain).failures
    assert failure.path == path
    assert expected_text in failure.problem


def test_report_names_the_argument_and_the_resolution():
    report = check_vjp(
        make_scale(None, lambda t: 2 * t.sum(0)), *sample_arguments("xv"), reference=apply_gain
    )
    assert report.cause.startswith("The gradient of gain (argument 1) differs from the reference")
    assert report.failures[0].claimed == pytest.approx(2 * report.failures[0].reference, rel=0.01)
    assert "1,800 compared with the reference" in str(report)
    # One rounding to bfloat16 has a relative error of 0.17% in norm.
    assert re.search(r"\[0\]: error 0\.1[5-8].*a scale error over 0\.51%", str(report))


def test_kernel_that_assumes_a_contiguous_upstream_gradient_fails():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)

        @staticmethod
        def backward(ctx, upstream):
            upstream = upstream if upstream.stride(1) == 1 else upstream.contiguous()
            return 2 * upstream.as_strided(upstream.shape, (upstream.shape[1], 1))

    report = check_vjp(Double, *sample_arguments("x"), reference=lambda x: 2 * x)
    assert report.source == "Double"
    assert "contiguous upstream gradient" in report.cause


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("reference_type", ["closure", "module"])
def test_module_parameters_are_compared_with_the_reference(reference_type, dtype):
    module, other = (torch.nn.Linear(24, 5, device=DEVICE, dtype=dtype) for _ in range(2))
    reference = other if reference_type == "module" else lambda x: x @ module.weight.T + module.bias
    [x] = sample_arguments("x", dtype=dtype)
    check_vjp(module, x, reference=reference).assert_ok()
    if reference_type == "module":
        module.bias.register_hook(torch.neg)
        assert [failure.path for failure in check_vjp(module, x, reference=other).failures] == [
            "bias"
        ]


def test_value_of_a_non_differentiable_output_is_compared():
    def compute_with_sum(x, factor=1):
        return x.sin(), factor * x.detach().abs().sum(1)

    [x] = sample_arguments("x")
    assert check_vjp(compute_with_sum, x, reference=compute_with_sum).ok
    report = check_vjp(partial(compute_with_sum, factor=2), x, reference=compute_with_sum)
    assert [failure.path for failure in report.failures] == ["output[1]"]


def test_output_that_only_the_kernel_detaches_fails():
    [x] = sample_arguments("x")
    report = check_vjp(
        lambda x: (x.sin(), x.detach().cos()), x, reference=lambda x: (x.sin(), x.cos())
    )
    assert [failure.path for failure in report.failures] == ["[0]"]
    assert "Detached by f but not by the reference: output[1]" in str(report)


def test_masked_logits_and_second_order():
    [x] = sample_arguments("x", (5, 6))
    masked = x.masked_fill(x < -1, -torch.inf)
    report = check_vjp(partial(torch.log_softmax, dim=1), masked, reference=fused.log_softmax)
    assert report.ok
    assert "not finite at some elements of: output" in str(report)
    sine = fused.make_function(torch.sin, lambda _, g, y, x: [g * x.detach().cos()])
    assert check_vjp(sine, x, reference=torch.sin).ok
    assert check_vjp(torch.sin, x, reference=torch.sin, order=2).ok
    assert check_vjp(sine, x, reference=torch.sin, order=2).failures[0].order == 2


def test_invalid_reference_is_rejected():
    x, weight, _ = sample_arguments("xwb")
    with pytest.raises(ValueError, match="reference must accept float64"):
        check_vjp(lambda x: x @ weight.T, x, reference=lambda x: x @ weight.T)
    with pytest.raises(ValueError, match="same floating-point outputs"):
        check_vjp(torch.sin, x, reference=lambda x: (x, x))
    assert "wrong shape" in str(check_vjp(torch.t, x, reference=torch.clone))


def restrict_to_half(function):
    def call_in_half(*args):
        if args[0].dtype not in HALF_DTYPES:
            raise TypeError("expected bfloat16 or float16")
        return function(*args)

    return call_in_half


@pytest.mark.parametrize(("seed", "name"), list(enumerate(fused.KERNELS)))
@pytest.mark.slow
def test_half_precision_without_reference_is_not_accused(name, seed):
    kernel = fused.KERNELS[name]
    args = sample_arguments(kernel.argument_kinds, (9, 16), HALF_DTYPES[seed % 2], seed)
    report = check_vjp(restrict_to_half(kernel.fused), *args)
    assert not report.failures, report
    assert "reference=" in str(report)


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1, -1, 2])
@pytest.mark.parametrize("mode", ["half only", "internal cast", "autocast"])
def test_gross_error_in_half_precision_fails_without_reference(mode, factor):
    def apply_linear(x, weight):
        if mode == "internal cast":
            x, weight = x.bfloat16(), weight.bfloat16()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=mode == "autocast"):
            weight = weight.clone()
            weight.register_hook(lambda gradient: factor * gradient)
            return (x @ weight.T).float().tanh()

    is_half_only = mode == "half only"
    args = sample_arguments("xw", (9, 16), torch.bfloat16 if is_half_only else torch.float32)
    report = check_vjp(restrict_to_half(apply_linear) if is_half_only else apply_linear, *args)
    assert [failure.path for failure in report.failures] == ([] if factor == 1 else ["[1]"])
    assert factor != 1 or (report.ok and "reference=" in str(report))


@pytest.mark.parametrize("factor", [1, 0.99, 1.01])
@pytest.mark.slow
def test_noisy_reference_hides_no_bias(factor):
    """In bfloat16 the reference's rounding error is a large fraction of these cancelling sums."""
    kernel = fused.KERNELS["custom weighted column sum"]
    for seed in (1, 2):
        args = sample_arguments("xv", (4099, 10), seed=seed)
        wrong = fused.plant_error(kernel.fused, None, factor)
        report = check_vjp(wrong, *args, reference=kernel.reference)
        assert [failure.path for failure in report.failures] == ([] if factor == 1 else ["output"])


@pytest.mark.parametrize("reference", [None, torch.sin])
def test_backward_that_raises_under_differentiation_is_reported(reference):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, upstream):
            return upstream * torch.from_numpy(ctx.saved_tensors[0].numpy()).cos()

    x = torch.linspace(0.1, 1, 5)
    check_vjp(Sine, x, reference=reference).assert_ok()
    [failure] = check_vjp(Sine, x, reference=reference, order=2).failures
    assert failure.order == 2 and "the backward pass raises RuntimeError" in failure.problem


def test_value_that_is_nan_only_in_float32_is_reported():
    report = check_vjp(lambda x: x + 0 * x.new_tensor(100).exp(), torch.linspace(0.1, 1, 5))
    assert report.failures[0].problem == "in float32, the value is NaN"


def test_inconclusive_second_derivative_is_listed():
    factors = itertools.count(1)

    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, upstream):
            return upstream * (next(factors) if torch.is_grad_enabled() else 1)

    report = check_vjp(Identity, torch.linspace(0.1, 1, 5), order=2)
    assert "Not checked: the gradient's gradient, as the function is not deter" in str(report)
