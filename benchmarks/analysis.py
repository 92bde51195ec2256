"""Per-example gradient clipping and statistics, compared with Opacus, BackPACK and plain JAX."""

import warnings
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxnn
from benchmarks import common
from jaxnn import analysis

CLIP_NORM = 1.0
OPACUS_MODES = ("ghost", "hooks", "ew")
KERNEL_ROW_COUNT = 32  # `jacrev` stores rows × outputs × parameters elements.


class Shape(NamedTuple):
    sizes: tuple[int, ...]
    batch: int
    is_held_out: bool = False  # No setting was tuned on a held-out shape, which is marked with †.

    @property
    def rows(self):
        return 8 * self.batch

    def __str__(self):
        return f"{'-'.join(map(str, self.sizes))} × {self.batch}{' †' * self.is_held_out}"


SHAPES = [
    Shape((10, 16, 2), 32),
    Shape((20, 64, 64, 3), 512),
    Shape((64, 256, 256, 10), 256),
    Shape((784, 512, 512, 10), 128),
    Shape((45, 100, 7), 200, is_held_out=True),
    Shape((200, 400, 300, 5), 96, is_held_out=True),
]


def make_jaxnn_trainer(shape, x, y, clip=CLIP_NORM):
    net = jaxnn.mlp(shape.sizes)
    params = jaxnn.init(net, jax.random.key(0))
    options = {"optimizer": optax.adam(1e-3), "batch_size": shape.batch, "clip": clip}
    return lambda epoch_count: jaxnn.train(net, params, x, y, epochs=epoch_count, **options)


def make_opacus_trainer(shape, x, y, mode):
    """Configure Opacus for clipping alone, without noise or Poisson sampling, to match `clip`."""
    import torch
    from opacus import PrivacyEngine

    model, criterion = common.build_torch_mlp(shape.sizes), torch.nn.CrossEntropyLoss()
    x, y = (torch.tensor(array, device=common.get_torch_device()) for array in (x, y))
    model, optimizer, *ghost_criterion, _ = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.Adam(model.parameters(), 1e-3, fused=True),
        criterion=criterion,
        data_loader=torch.utils.data.DataLoader(range(len(x)), shape.batch),
        noise_multiplier=0.0,
        max_grad_norm=CLIP_NORM,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    [criterion] = ghost_criterion or [criterion]

    def compute_cost(x, y):
        return criterion(model(x), y)

    return partial(common.train_torch_epochs, compute_cost, optimizer, x, y, shape.batch)


def benchmark_clipping(shapes):
    trainers = {"jaxnn": make_jaxnn_trainer, "unclipped": partial(make_jaxnn_trainer, clip=None)}
    trainers |= {mode: partial(make_opacus_trainer, mode=mode) for mode in OPACUS_MODES}
    titles = "First call (s)", "µs per step", "Relative to no clipping", "Opacus", "Fastest mode"
    common.print_header("Sizes × batch", *titles)
    for shape in shapes:
        seconds, first_call_seconds = common.measure_step_seconds(shape, trainers)
        step_seconds, mode = seconds["jaxnn"], min(OPACUS_MODES, key=seconds.get)
        ratios = step_seconds / seconds["unclipped"], seconds[mode] / step_seconds
        common.print_row(str(shape), first_call_seconds, step_seconds * 1e6, *ratios, mode)


def make_autodiff_functions(net):
    """Map each benchmarked function's name to its equivalent in plain JAX."""

    def compute_gradients(params, x, y):
        grad = jax.grad(lambda params, x, y: jaxnn.cost(net, params, x[None], y[None]))
        return jax.vmap(grad, (None, 0, 0))(params, x, y)

    def flatten_rows(tree):
        return [leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(tree)]

    def compute_norms(*arguments):
        gradients = flatten_rows(compute_gradients(*arguments))
        return jnp.sqrt(sum((leaf**2).sum(axis=1) for leaf in gradients))

    def compute_variance(*arguments):
        return jax.tree.map(lambda leaf: leaf.var(axis=0), compute_gradients(*arguments))

    def compute_products(*arguments):
        return sum(leaf @ leaf.T for leaf in flatten_rows(compute_gradients(*arguments)))

    def compute_kernel(params, x):
        jacobian = jax.jacrev(lambda params, x: jaxnn.forward(net, params, x[None], logits=True))
        return sum(leaf @ leaf.T for leaf in flatten_rows(jax.vmap(jacobian, (None, 0))(params, x)))

    def compute_hvp(params, x, y, v):
        return jax.jvp(jax.grad(lambda params: jaxnn.cost(net, params, x, y)), (params,), (v,))[1]

    return {
        "row_norms": compute_norms,
        "gradient_variance": compute_variance,
        "row_products": compute_products,
        "tangent_kernel": compute_kernel,
        "curvature_product": compute_hvp,
    }


def make_backpack_runner(model, x, y, reduction):
    """Return a function that runs a BackPACK extension and returns its result per parameter."""
    import backpack
    import torch

    model = backpack.extend(model)
    criterion = backpack.extend(torch.nn.CrossEntropyLoss(reduction=reduction))
    x, y = (torch.tensor(np.array(array), device=common.get_torch_device()) for array in (x, y))

    def run_extension(extension_name):
        extension = getattr(backpack.extensions, extension_name)()
        model.zero_grad()
        with backpack.backpack(extension):
            criterion(model(x), y.long()).backward()
        if x.is_cuda:
            torch.cuda.synchronize()
        return [getattr(parameter, extension.savefield) for parameter in model.parameters()]

    return run_extension


def assert_trees_close(actual, expected, tolerance=1e-3):
    """Compare the leaves, with a tolerance relative to each expected leaf's largest element."""
    for leaves in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(*leaves, atol=tolerance * abs(leaves[1]).max())


def benchmark_functions(shapes):
    common.print_header("Sizes × rows", "Function", "First call (s)", "µs", "Plain JAX", "BackPACK")
    for shape in shapes:
        net = jaxnn.mlp(shape.sizes)
        params = jaxnn.init(net, jax.random.key(0))
        x, y = jax.device_put(common.make_classification_data(shape.batch, net.inputs, net.outputs))
        special_arguments = {
            "tangent_kernel": (x[:KERNEL_ROW_COUNT],),
            "curvature_product": (x, y, params),
        }
        run_extension = make_backpack_runner(common.build_torch_mlp(shape.sizes), x, y, "sum")
        backpack_calls = {
            "row_norms": [lambda run=run_extension: sum(run("BatchL2Grad")).sqrt().cpu()],
            "gradient_variance": [partial(run_extension, "Variance")],
        }
        for name, autodiff_function in make_autodiff_functions(net).items():
            arguments = params, *special_arguments.get(name, (x, y))
            jaxnn_call = partial(getattr(analysis, name), net, *arguments)
            autodiff_call = partial(jax.jit(autodiff_function), *arguments)
            calls = [jaxnn_call, autodiff_call, *backpack_calls.get(name, [])]
            first_call_seconds, (seconds, *peer_seconds) = common.measure_call_seconds(calls)
            assert_trees_close(jaxnn_call(), autodiff_call())
            ratios = [peer / seconds for peer in peer_seconds] + [None]
            common.print_row(
                str(shape), f"`{name}`", first_call_seconds, seconds * 1e6, *ratios[:2]
            )


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Secure RNG|Full backward hook")
    benchmark_clipping(SHAPES)
    benchmark_functions(SHAPES)
