"""`check_vjp(reference=)` beside `torch.testing.assert_close` on half-precision kernels.

Run `python -m benchmarks.fused [SEED ...]`. Each kernel is checked as it is, where a failure is a
false alarm, and with a 1% error planted in its value or in the gradient of one argument. The
kernels are PyTorch's own and hand-written ones that round where Triton kernels usually do.
"""

import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch.nn import functional as F

import jaxnn
from benchmarks import common

EPSILON = 1e-5
SHAPES = {"aligned": (64, 128), "odd": (37, 101), "one row": (1, 333), "long sums": (4099, 10)}
MAX_SEQUENCE_LENGTH = 259
LOOSE_TOLERANCE = {"rtol": 1e-2, "atol": 1e-2}


class Kernel(NamedTuple):
    """`argument_kinds` has one letter of `sample_arguments` per argument."""

    argument_kinds: str
    fused: Callable
    reference: Callable


def make_function(forward, backward):
    """Return an `autograd.Function`. Both passes receive float32, and their results are rounded.

    `backward(round_to_dtype, upstream, output, *args)` sees the rounded output.
    """

    class FusedFunction(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *args):
            output = forward(*(x.float() for x in args)).to(args[0].dtype)
            ctx.save_for_backward(output, *args)
            return output

        @staticmethod
        def backward(ctx, upstream):
            saved = [x.float() for x in ctx.saved_tensors]
            gradients = backward(lambda x: x.to(upstream.dtype).float(), upstream.float(), *saved)
            return tuple(gradient.to(upstream.dtype) for gradient in gradients)

    return FusedFunction.apply


def standardize(x, axis):
    centered = x - x.mean(axis, keepdim=True)
    return centered * (centered.square().mean(axis, keepdim=True) + EPSILON).rsqrt()


def layer_norm(x, gain, bias):
    return F.layer_norm(x, gain.shape, gain, bias)


def compute_inverse_rms(x):
    return (x.square().mean(-1, keepdim=True) + EPSILON).rsqrt()


def rms_norm(x, gain):
    return x * compute_inverse_rms(x) * gain


def differentiate_rms_norm(round_to_dtype, upstream, _, x, gain):
    inverse_rms, scaled = compute_inverse_rms(x), round_to_dtype(upstream * gain)
    normalized = x * inverse_rms
    dx = inverse_rms * (scaled - normalized * (scaled * normalized).mean(-1, keepdim=True))
    return dx, (upstream * round_to_dtype(normalized)).sum(0)


def softmax(x):
    exponentials = (x - x.amax(-1, keepdim=True).detach()).exp()
    return exponentials / exponentials.sum(-1, keepdim=True)


def log_softmax(x):
    shifted = x - x.amax(-1, keepdim=True).detach()
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


def swiglu(gate, x):
    return gate * gate.sigmoid() * x


def differentiate_swiglu(round_to_dtype, upstream, _, gate, x):
    sigmoid = gate.sigmoid()
    activation = round_to_dtype(gate * sigmoid)
    return upstream * x * (sigmoid + activation * (1 - sigmoid)), upstream * activation


def compute_attention_weights(q, k, is_causal=False):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return scores.softmax(-1)


def attention(q, k, v, is_causal=False):
    return compute_attention_weights(q, k, is_causal) @ v


def differentiate_attention(round_to_dtype, upstream, output, q, k, v):
    """FlashAttention's backward pass, which rounds the operands of each matrix product."""
    weights, row_sums = compute_attention_weights(q, k, True), (upstream * output).sum(-1, True)
    dscores, scale = round_to_dtype(weights * (upstream @ v.mT - row_sums)), q.shape[-1] ** -0.5
    return dscores @ k * scale, dscores.mT @ q * scale, round_to_dtype(weights).mT @ upstream


def rotate(x, sign=1):
    """The rotary position embedding. An odd last column is unchanged."""
    half = x.shape[1] // 2
    angles = torch.outer(torch.arange(len(x)) * 1.0, 1e4 ** -torch.linspace(0, 1, half))
    cos, sin = angles.cos().to(x), sign * angles.sin().to(x)
    first, second = x[:, :half], x[:, half : 2 * half]
    return torch.cat([first * cos - second * sin, first * sin + second * cos, x[:, 2 * half :]], 1)


def get_labels(logits):
    return torch.arange(len(logits), device=logits.device) % logits.shape[1]


def cross_entropy(logits):
    return -log_softmax(logits).gather(1, get_labels(logits)[:, None]).mean()


def linear_tanh(x, weight, bias):
    return (x @ weight.T + bias).tanh()


def differentiate_linear_tanh(round_to_dtype, upstream, output, x, weight, _):
    delta = round_to_dtype(upstream * (1 - output**2))
    return delta @ weight, delta.T @ x, delta.sum(0)


def gelu(x):
    return 0.5 * x * (1 + (0.7978845608028654 * (x + 0.044715 * x**3)).tanh())


KERNELS = {
    # This is how autocast runs it. `report_native_layer_norm` covers half-precision arguments.
    "layer_norm": Kernel(
        "xvv",
        lambda x, gain, bias: layer_norm(x.float(), gain.float(), bias.float()).to(x.dtype),
        lambda x, gain, bias: standardize(x, 1) * gain + bias,
    ),
    "rms_norm": Kernel("xv", lambda x, gain: F.rms_norm(x, gain.shape, gain, EPSILON), rms_norm),
    "group_norm": Kernel("x", lambda x: F.group_norm(x, 1), partial(standardize, axis=1)),
    "softmax": Kernel("x", partial(F.softmax, dim=1), softmax),
    "log_softmax": Kernel("x", partial(F.log_softmax, dim=1), log_softmax),
    "cross_entropy": Kernel("x", lambda x: F.cross_entropy(x, get_labels(x)), cross_entropy),
    "gelu": Kernel("x", partial(F.gelu, approximate="tanh"), gelu),
    "silu": Kernel("x", F.silu, lambda x: x * x.sigmoid()),
    "mish": Kernel("x", F.mish, lambda x: x * x.exp().log1p().tanh()),
    "softplus": Kernel("x", F.softplus, lambda x: x.exp().log1p()),
    "glu": Kernel("xx", lambda x, y: F.glu(torch.cat([x, y], 1)), lambda x, y: x * y.sigmoid()),
    "linear": Kernel("xwb", F.linear, lambda x, weight, bias: x @ weight.T + bias),
    "lerp": Kernel("xxv", torch.lerp, lambda x, y, weight: x + weight * (y - x)),
    "var": Kernel(
        "x",
        partial(torch.var, dim=1, correction=0),
        lambda x: (x - x.mean(1, keepdim=True)).square().mean(1),
    ),
    "attention": Kernel("qqq", F.scaled_dot_product_attention, attention),
    "causal attention": Kernel(
        "qqq",
        partial(F.scaled_dot_product_attention, is_causal=True),
        partial(attention, is_causal=True),
    ),
    "custom flash attention": Kernel(
        "qqq",
        make_function(partial(attention, is_causal=True), differentiate_attention),
        partial(attention, is_causal=True),
    ),
    "custom rms_norm": Kernel("xv", make_function(rms_norm, differentiate_rms_norm), rms_norm),
    "custom rms_norm, float32 reference": Kernel(
        "xv",
        make_function(rms_norm, differentiate_rms_norm),
        lambda x, gain: rms_norm(x.float(), gain.float()).to(x.dtype),
    ),
    "custom swiglu": Kernel("xx", make_function(swiglu, differentiate_swiglu), swiglu),
    "custom softmax": Kernel(
        "x",
        make_function(softmax, lambda _, g, y, x: [y * (g - (g * y).sum(1, keepdim=True))]),
        softmax,
    ),
    "custom rotary embedding": Kernel(
        "x", make_function(rotate, lambda _, g, y, x: [rotate(g, -1)]), rotate
    ),
    "custom linear_tanh": Kernel(
        "xwb", make_function(linear_tanh, differentiate_linear_tanh), linear_tanh
    ),
    "custom weighted column sum": Kernel(
        "xv",
        make_function(
            lambda x, gain: (x * gain).sum(0),
            lambda _, g, y, x, gain: [(g * gain).expand_as(x), g * x.sum(0)],
        ),
        lambda x, gain: (x * gain).sum(0),
    ),
}


def sample_arguments(argument_kinds, shape, dtype, seed, device="cpu"):
    """Return seeded arguments. With many rows, 99% of each column's sum cancels."""
    sample = partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    row_count, width = shape

    def sample_batch():
        x = sample(shape)
        return x - 0.99 * x.mean(0) if row_count > 1000 else x

    samplers = {
        "x": sample_batch,
        "v": lambda: 1 + 0.2 * sample(width),
        "w": lambda: sample(19, width) / width**0.5,
        "b": lambda: 0.2 * sample(19),
        "q": lambda: sample(1, 2, min(max(row_count, 3), MAX_SEQUENCE_LENGTH), width // 8 * 8),
    }
    return [samplers[kind]().to(device, dtype) for kind in argument_kinds]


class Scale(torch.autograd.Function):
    """The identity, except for separate factors in its forward and backward passes."""

    @staticmethod
    def forward(ctx, x, forward_factor, backward_factor):
        ctx.backward_factor = backward_factor
        return (x.float() * forward_factor).to(x.dtype)

    @staticmethod
    def backward(ctx, upstream):
        return (upstream.float() * ctx.backward_factor).to(upstream.dtype), None, None


def plant_error(fused, argument_index, factor):
    """Scale the gradient of one argument by `factor`, or the value if `argument_index` is None."""
    if argument_index is None:
        return lambda *args: Scale.apply(fused(*args), factor, 1)
    return lambda *args: fused(
        *(Scale.apply(x, 1, factor) if i == argument_index else x for i, x in enumerate(args))
    )


def passes_assert_close(fused, reference, args, **tolerance):
    """The usual test: compare values and gradients under one random upstream gradient."""
    results = []
    for function in (fused, reference):
        leaves = [x.clone().requires_grad_() for x in args]
        output = function(*leaves)
        upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        results.append([output, *torch.autograd.grad(output, leaves, upstream.to(output))])
    try:
        torch.testing.assert_close(*results, **tolerance)
    except AssertionError:
        return False
    return True


def judge_kernel(fused, reference, args):
    """Return, for each checker, whether it rejects `fused`."""
    return {
        "`check_vjp(reference=)`": bool(
            jaxnn.check_vjp(fused, *args, reference=reference).failures
        ),
        "`assert_close`, defaults": not passes_assert_close(fused, reference, args),
        "`assert_close`, rtol=atol=0.01": not passes_assert_close(
            fused, reference, args, **LOOSE_TOLERANCE
        ),
    }


def report_native_layer_norm(device):
    """Print the verdict on PyTorch's bfloat16 `layer_norm`, and a direct test of its bias sum."""
    args = sample_arguments("xvv", SHAPES["long sums"], torch.bfloat16, 0, device)
    report = jaxnn.check_vjp(layer_norm, *args, reference=KERNELS["layer_norm"].reference)
    bias = args[2].requires_grad_()
    layer_norm(*args).sum().backward()
    print(f"\n`F.layer_norm` in bfloat16 on {device}: {str(report).splitlines()[0]}")
    print(f"Its bias gradient of `sum()` over {len(args[0]):,} rows is {bias.grad[0]:,.0f}.")


def report_native_mean_loss(device):
    """Print a direct test of the sum inside PyTorch's `cross_entropy`, which can fail a check."""
    log_probabilities = torch.full(SHAPES["long sums"], -2.7, dtype=torch.bfloat16, device=device)
    mean, term = (
        F.nll_loss(log_probabilities, get_labels(log_probabilities)),
        -log_probabilities[0, 0],
    )
    print(f"`F.nll_loss` in bfloat16: the mean of 4,099 losses of {term:.3f} is {mean:.3f}.")


def main(seeds):
    device = common.get_torch_device()
    common.print_header("dtype", "Checker", "False alarms", "1% errors found", "Both right")
    for dtype in (torch.bfloat16, torch.float16):
        false_alarms, detections, separations, case_count, error_count = (
            Counter(),
            Counter(),
            Counter(),
            0,
            0,
        )
        for (name, kernel), shape_name, seed in product(KERNELS.items(), SHAPES, seeds):
            args = sample_arguments(kernel.argument_kinds, SHAPES[shape_name], dtype, seed, device)
            rejections = judge_kernel(kernel.fused, kernel.reference, args)
            false_alarms.update(rejections)
            case_count += 1
            for index in (None, *range(len(args))):
                wrong = plant_error(kernel.fused, index, 1.01 if (seed + error_count) % 2 else 0.99)
                found = judge_kernel(wrong, kernel.reference, args)
                detections.update(found)
                separations.update({key: found[key] and not rejections[key] for key in found})
                error_count += 1
                checker = next(iter(found))
                if rejections[checker] or not found[checker]:
                    outcome = "false alarm" if rejections[checker] else f"missed error in {index}"
                    print(f"{name}, {shape_name}, {dtype}, seed {seed}: {outcome}", file=sys.stderr)
        for checker in detections:
            common.print_row(
                str(dtype).removeprefix("torch."),
                checker,
                f"{int(false_alarms[checker])}/{case_count}",
                f"{int(detections[checker])}/{error_count}",
                f"{int(separations[checker])}/{error_count}",
            )
    report_native_layer_norm(device)
    report_native_mean_loss(device)


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:]] or [0])
