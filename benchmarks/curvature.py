"""Curvature diagonals, Kronecker factors and influence scores, compared with PyTorch libraries.

Every peer gets the same weights and rows as jaxnn, and its results are checked against jaxnn's.
"""

import time
import warnings
from functools import partial

import jax
import numpy as np
import optax
import torch
from curvlinops import KFACLinearOperator

import jaxnn
from benchmarks import common
from benchmarks.analysis import Shape, assert_trees_close, make_backpack_runner
from jaxnn import analysis

CURVATURE_SHAPES = [
    Shape((64, 128, 128, 10), 512),
    Shape((64, 256, 256, 10), 256),
    Shape((784, 512, 512, 10), 256),
    Shape((30, 128, 128, 2), 1000, is_held_out=True),
    Shape((200, 400, 300, 5), 96, is_held_out=True),
]
INFLUENCE_SHAPES = [
    Shape((64, 128, 10), 10_000),
    Shape((20, 128, 128, 3), 10_000),
]
TEST_ROW_COUNT = 100
# The peer solves each test row independently, so it is timed on this many and scaled to all.
PEER_TEST_ROW_COUNT = 5
DAMPING, RTOL = 0.01, 1e-4


def to_tensor(array):
    return torch.tensor(np.array(array), device=common.get_torch_device())


def to_numpy(tensor):
    return tensor.detach().cpu().numpy()


def build_torch_copy(shape, params):
    model = common.build_torch_mlp(shape.sizes)
    for parameter, leaf in zip(model.parameters(), jax.tree.leaves(params), strict=True):
        parameter.data = to_tensor(leaf.T).contiguous()
    return model


def compute_curvlinops_factors(model, x, y, fisher_type):
    operator = KFACLinearOperator(
        model,
        torch.nn.CrossEntropyLoss(),
        list(model.parameters()),
        [(x, y)],
        check_deterministic=False,
        fisher_type=fisher_type,
        num_per_example_loss_terms=1,
        num_data=len(x),
    )
    operator.compute_kronecker_factors()
    layer_names = list(operator._input_covariances)
    return [
        (
            to_numpy(operator._input_covariances[name]),
            to_numpy(operator._gradient_covariances[name]),
        )
        for name in layer_names
    ]


def benchmark_curvature_shape(shape):
    net = jaxnn.mlp(shape.sizes)
    params = jaxnn.init(net, jax.random.key(0))
    x, y = common.make_classification_data(shape.batch, net.inputs, net.outputs)
    arguments = net, params, *jax.device_put((x, y))
    run_extension = make_backpack_runner(build_torch_copy(shape, params), x, y, "mean")
    run_curvlinops = partial(
        compute_curvlinops_factors, build_torch_copy(shape, params), to_tensor(x), to_tensor(y)
    )
    diagonal = partial(analysis.compute_curvature_diagonal, *arguments)
    factors = partial(analysis.kronecker_factors, *arguments)
    # BackPACK has no empirical Kronecker factors, and curvlinops has no exact diagonals.
    cases = {
        "Gauss-Newton diagonal": (
            partial(diagonal, kind="gauss_newton"),
            {"BackPACK": partial(run_extension, "DiagGGNExact")},
        ),
        "Fisher diagonal": (
            partial(diagonal, kind="empirical_fisher"),
            {"BackPACK": partial(run_extension, "SumGradSquared")},
        ),
        "Gauss-Newton factors": (
            partial(factors, kind="gauss_newton"),
            {
                "BackPACK": partial(run_extension, "KFLR"),
                "curvlinops": partial(run_curvlinops, "type-2"),
            },
        ),
        "Fisher factors": (
            partial(factors, kind="empirical_fisher"),
            {"curvlinops": partial(run_curvlinops, "empirical")},
        ),
    }
    for name, (call, peers) in cases.items():
        calls = [call, *peers.values()]
        first_call_seconds, (seconds, *peer_seconds) = common.measure_call_seconds(calls)
        ratios = dict(zip(peers, np.array(peer_seconds) / seconds, strict=True))
        ratio_cells = ratios.get("BackPACK"), ratios.get("curvlinops")
        common.print_row(str(shape), name, first_call_seconds, seconds * 1e3, *ratio_cells)

    expected = [to_numpy(tensor).T for tensor in run_extension("DiagGGNExact")]
    assert_trees_close(diagonal(kind="gauss_newton"), expected)
    expected = [to_numpy(tensor).T * len(x) for tensor in run_extension("SumGradSquared")]
    assert_trees_close(diagonal(kind="empirical_fisher"), expected)
    assert_trees_close(factors(kind="gauss_newton"), run_curvlinops("type-2"))
    assert_trees_close(factors(kind="empirical_fisher"), run_curvlinops("empirical"))


def solve_conjugate_gradient(matvec, rhs):
    """Return the solution of `matvec(solution) = rhs`, and the number of iterations."""
    solution, residual, direction = torch.zeros_like(rhs), rhs, rhs
    squared_norm, iteration_count = rhs @ rhs, 0
    threshold = RTOL**2 * squared_norm
    while squared_norm > threshold:
        product = matvec(direction)
        step_size = squared_norm / (direction @ product)
        solution = solution + step_size * direction
        residual = residual - step_size * product
        previous_squared_norm, squared_norm = squared_norm, residual @ residual
        direction = residual + squared_norm / previous_squared_norm * direction
        iteration_count += 1
    return solution, iteration_count


@torch.no_grad()
def compute_torch_influence(model, x, y, x_test, y_test):
    """Return the influence scores by `torch.func`, and the mean number of iterations."""
    parameters = dict(model.named_parameters())
    flat_params = torch.nn.utils.parameters_to_vector(parameters.values())

    def compute_logits(flat, inputs):
        parts = flat.split([parameter.numel() for parameter in parameters.values()])
        tensors = {
            name: part.view_as(parameters[name])
            for name, part in zip(parameters, parts, strict=True)
        }
        return torch.func.functional_call(model, tensors, inputs)

    def compute_loss(flat, inputs, label):
        return torch.nn.functional.cross_entropy(compute_logits(flat, inputs), label)

    # Transposing the VJP reuses the forward pass, which `torch.func.jvp` would repeat every time.
    logits, vjp = torch.func.vjp(partial(compute_logits, inputs=x), flat_params)
    _, jvp = torch.func.vjp(lambda dy: vjp(dy)[0], torch.zeros_like(logits))
    probabilities = logits.softmax(dim=1)

    def compute_damped_product(v):
        weighted = probabilities * jvp(v)[0]
        dy = weighted - probabilities * weighted.sum(dim=1, keepdim=True)
        return vjp(dy / len(x))[0] + DAMPING * v

    loss_gradient = probabilities - torch.nn.functional.one_hot(y, logits.shape[1])
    columns, iteration_counts = [], []
    for inputs, label in zip(x_test, y_test, strict=True):
        test_gradient = torch.func.grad(compute_loss)(flat_params, inputs, label)
        solution, iteration_count = solve_conjugate_gradient(compute_damped_product, test_gradient)
        columns.append((jvp(solution)[0] * loss_gradient).sum(dim=1))
        iteration_counts.append(iteration_count)
    return to_numpy(torch.stack(columns, dim=1)), np.mean(iteration_counts)


def benchmark_influence_shape(shape):
    """Time one call on a trained network. jaxnn's time includes its compilation."""
    net = jaxnn.mlp(shape.sizes)
    x, y = common.make_classification_data(shape.batch + TEST_ROW_COUNT, net.inputs, net.outputs)
    train_rows = x[TEST_ROW_COUNT:], y[TEST_ROW_COUNT:]
    test_rows = x[:TEST_ROW_COUNT], y[:TEST_ROW_COUNT]
    options = {"optimizer": optax.adam(1e-3), "epochs": 10, "batch_size": 128}
    params = jaxnn.train(net, jaxnn.init(net, jax.random.key(0)), *train_rows, **options).params

    start_time = time.perf_counter()
    scores = np.asarray(
        analysis.compute_influence_scores(
            net, params, *train_rows, *test_rows, damping=DAMPING, rtol=RTOL
        )
    )
    seconds = time.perf_counter() - start_time

    peer_test_rows = [array[:PEER_TEST_ROW_COUNT] for array in test_rows]
    arguments = build_torch_copy(shape, params), *map(to_tensor, [*train_rows, *peer_test_rows])
    start_time = time.perf_counter()
    peer_scores, iteration_count = compute_torch_influence(*arguments)
    peer_seconds = (time.perf_counter() - start_time) * TEST_ROW_COUNT / PEER_TEST_ROW_COUNT
    assert_trees_close(list(scores.T[:PEER_TEST_ROW_COUNT]), list(peer_scores.T), tolerance=0.01)
    common.print_row(str(shape), seconds, peer_seconds, iteration_count, peer_seconds / seconds)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Full backward hook")
    common.print_header(
        "Sizes × rows", "Quantity", "First call (s)", "ms", "BackPACK", "curvlinops"
    )
    for shape in CURVATURE_SHAPES:
        benchmark_curvature_shape(shape)
    common.print_header("Sizes × rows", "jaxnn (s)", "torch.func (s)", "Its iterations", "Ratio")
    for shape in INFLUENCE_SHAPES:
        benchmark_influence_shape(shape)
