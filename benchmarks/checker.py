"""The gradient checker compared with JAX's, PyTorch's and SciPy's: `python -m benchmarks.checker`.

Every checker gets the same cases in float64, at its default step and tolerances. The peers take
the parameters as one vector, and call the same compiled functions that jaxnn's checker does.
"""

import argparse
import os
import subprocess
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.test_util import check_vjp
from scipy.optimize import check_grad

import jaxnn
from benchmarks import planted
from jaxnn.check.arrays import enable_float64

GAS_ROW_COUNT = 32


def _flatten_case(case: planted.Case) -> tuple[Callable, Callable, np.ndarray]:
    leaves, structure = jax.tree.flatten(case.params)
    ends = np.cumsum([leaf.size for leaf in leaves])

    def unflatten_vector(vector: Any) -> Any:
        parts = np.split(np.array(vector), ends[:-1])
        return structure.unflatten(a.reshape(b.shape) for a, b in zip(parts, leaves, strict=True))

    def flatten_tree(tree: Any) -> np.ndarray:
        arrays = jax.tree.leaves(tree)
        if [a.shape for a in arrays] != [a.shape for a in leaves]:
            raise ValueError("wrong shapes")  # flattening would hide this from the peers
        return np.concatenate([np.ravel(a) for a in arrays], dtype=float)

    return (
        lambda v: np.float64(case.f(unflatten_vector(v))),
        lambda v: flatten_tree(case.grad(unflatten_vector(v))),
        flatten_tree(leaves),
    )


def _run_check_grads(f: Callable, grad: Callable, v: np.ndarray) -> bool:
    """Run the check that `check_grads(..., order=1, modes=["rev"])` runs, on the given VJP."""
    check_vjp(f, lambda v: (f(v), lambda g: (g * grad(v),)), (v,))
    return True


def _run_gradcheck(f: Callable, grad: Callable, v: np.ndarray) -> bool:
    import torch

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, v: Any) -> Any:
            ctx.v = v.detach().numpy()
            return torch.tensor(f(ctx.v))

        @staticmethod
        def backward(ctx: Any, g: Any) -> Any:
            return g * torch.from_numpy(grad(ctx.v))

    v = torch.tensor(v, requires_grad=True)
    return torch.autograd.gradcheck(Function.apply, v, raise_exception=False)


def _run_check_grad(f: Callable, grad: Callable, v: np.ndarray) -> bool:
    """SciPy returns only the error's norm, so the threshold is 1e-4 of the gradient's norm."""
    return check_grad(f, grad, v) <= 1e-4 * np.linalg.norm(grad(v))


PEERS = {
    "JAX check_grads": _run_check_grads,
    "PyTorch gradcheck": _run_gradcheck,
    "SciPy check_grad": _run_check_grad,
}


def _passes_peer(peer: Callable, case: planted.Case) -> bool:
    with enable_float64(), warnings.catch_warnings(action="ignore"):
        try:
            return bool(peer(*_flatten_case(case)))
        except AssertionError, ValueError, RuntimeError:  # an exception counts as a detection
            return False


def _measure_accuracy(seed: int) -> None:
    bugs, correct_cases = (
        list(planted.iterate_bugs(seed)),
        list(planted.iterate_correct_cases(seed=seed)),
    )
    checks = {"jaxnn": planted.Case.run_check} | {
        n: partial(_passes_peer, p) for n, p in PEERS.items()
    }
    verdicts, seconds = defaultdict(list), defaultdict(list)
    for case in bugs + correct_cases:
        for name, check in checks.items():
            start = time.perf_counter()
            verdicts[name].append(check(case))
            seconds[name].append(time.perf_counter() - start)
    print(
        "| checker | detected | located | false alarms | seconds, bugs | seconds, correct cases |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    bug_count = len(bugs)
    for name, results in verdicts.items():
        detected_count, located = sum(not verdict for verdict in results[:bug_count]), "–"
        if name == "jaxnn":  # an inconclusive report is a false alarm but no detection
            detected_count = sum(bool(report.failures) for report in results[:bug_count])
            located = (
                f"{sum(map(planted.Case.is_located_by, bugs, results, strict=True))}/{bug_count}"
            )
        alarms = f"{sum(not verdict for verdict in results[bug_count:])}/{len(correct_cases)}"
        times = f"{sum(seconds[name][:bug_count]):.1f} | {sum(seconds[name][bug_count:]):.1f}"
        print(f"| {name} | {detected_count}/{bug_count} | {located} | {alarms} | {times} |")
    print("\nOnly jaxnn's seconds include compiling; the peers reuse its compiled functions.")


def _time_gas_network(checker: str) -> None:
    """Print the verdict and duration of one check of the gas network, including compilation."""
    lines = (Path(os.environ["JAXNN_DATA"]) / "gas" / "batch1.dat").read_text().splitlines()
    x = np.array([[float(cell.split(":")[1]) for cell in line.split()[1:]] for line in lines])
    y = np.array([[line.split()[0] == "1"] for line in lines], float)
    rows = np.random.default_rng(0).choice(len(x), GAS_ROW_COUNT, replace=False)
    x, y = ((x - x.mean(axis=0)) / x.std(axis=0))[rows], y[rows]
    net = jaxnn.mlp([128, 200, 100, 1], "relu", "sigmoid")
    params = jaxnn.init(net, jax.random.key(0))
    if checker == "jaxnn":
        start = time.perf_counter()
        ok = jaxnn.check_gradients(net, params, x, y).ok
    else:
        import torch

        arrays = [
            torch.tensor(np.array(a, float)).requires_grad_() for a in jax.tree.leaves(params)
        ]
        inputs, targets = torch.tensor(x), torch.tensor(y)

        def compute_cost(W1: Any, b1: Any, W2: Any, b2: Any, W3: Any, b3: Any) -> Any:
            logits = ((inputs @ W1 + b1).relu() @ W2 + b2).relu() @ W3 + b3
            return torch.nn.functional.binary_cross_entropy_with_logits(logits, targets)

        start = time.perf_counter()
        ok = torch.autograd.gradcheck(compute_cost, arrays, raise_exception=False)
    print(f"| {checker} | {'passes' if ok else 'fails'} | {time.perf_counter() - start:.2f} |")


def main(seed: int = 0) -> None:
    _measure_accuracy(seed)
    if not os.environ.get("JAXNN_DATA"):
        print("\nThe gas network is skipped: JAXNN_DATA does not name the directory of data sets.")
        return
    print(f"\n| 46,001 parameters, {GAS_ROW_COUNT} rows, new process | verdict | seconds |")
    print("|---|---|--:|", flush=True)
    for checker in ("jaxnn", "PyTorch gradcheck"):
        subprocess.run([sys.executable, "-m", "benchmarks.checker", "--gas", checker], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the seed of the cases")
    parser.add_argument(
        "--gas", metavar="CHECKER", help="time only this checker on the gas network"
    )
    options = parser.parse_args()
    _time_gas_network(options.gas) if options.gas else main(options.seed)
