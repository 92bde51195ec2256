"""`check_vjp` on library functions and on planted rules, and its run time against `gradcheck`."""

import sys
from functools import partial

import jax
import numpy as np
import torch
from jax.test_util import check_grads

import jaxnn
from benchmarks import common, operations, wrong_rules


def measure_accuracy(seed):
    titles = "Functions", "False alarms", "0.1% errors found", "Planted rules", "Named"
    common.print_header("Framework", *titles)
    for name in "jax", "torch":
        functions = getattr(operations, f"list_{name}_operations")(seed)
        alarms = [case.name for case in functions if not jaxnn.check_vjp(case.f, *case.args)]
        wrong = map(operations.plant_error, functions)
        missed = [case.name for case in wrong if not jaxnn.check_vjp(case.f, *case.args).failures]
        cases = list(getattr(wrong_rules, f"iterate_{name}_cases")(seed))
        diagnosed_count = sum(
            wrong_rules.is_diagnosed(c, jaxnn.check_vjp(c.f, *c.args)) for c in cases
        )
        common.print_row(
            name,
            len(functions),
            len(alarms),
            len(functions) - len(missed),
            len(cases),
            diagnosed_count,
        )
        for case in alarms + missed:
            print(case, file=sys.stderr)


def measure_speed():
    gate, F = wrong_rules.make_torch_function("gate"), torch.nn.functional
    cases = {
        "`sin`, 4 inputs": (torch.sin, [(4,)]),
        "`relu`, 12": (F.relu, [(3, 4)]),
        "`sum`, 12": (torch.sum, [(3, 4)]),
        "a custom function, 24": (gate, [(3, 4)] * 2),
        "`linear`, 35": (F.linear, [(2, 5), (5, 5)]),
        "`logsumexp`, 10,000": (partial(torch.logsumexp, dim=(0, 1)), [(100, 100)]),
        "a custom function, 10,000": (gate, [(50, 100)] * 2),
    }
    common.print_header("In PyTorch", "ms", "`gradcheck`", "`gradcheck(fast_mode=True)`")
    for name, (f, shapes) in cases.items():
        args = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
        seconds = common.measure_min_seconds(partial(jaxnn.check_vjp, f, *args), 20)
        full, fast = (
            common.measure_min_seconds(
                partial(torch.autograd.gradcheck, f, args, fast_mode=fast), repeats
            )
            for fast, repeats in ((False, 1 if "10,000" in name else 20), (True, 20))
        )
        common.print_row(name, seconds * 1e3, full / seconds, fast / seconds)
    common.print_header("In JAX, compile included", "ms", "`check_grads`")
    for name, size in ("a custom function, 24 inputs", 12), ("a custom function, 10,000", 5000):
        seconds, peer_seconds = (
            common.run_in_new_process(_time_first_call, use_jaxnn, size)
            for use_jaxnn in (True, False)
        )
        common.print_row(name, seconds * 1e3, peer_seconds / seconds)


def _time_first_call(use_jaxnn, size):
    jax.config.update("jax_enable_x64", True)
    f, args = (
        wrong_rules.make_custom_vjp("gate"),
        tuple(np.random.default_rng(0).normal(size=(2, size))),
    )
    check = (
        partial(jaxnn.check_vjp, f, *args)
        if use_jaxnn
        else partial(check_grads, f, args, 1, ["rev"])
    )
    jax.jit(abs)(1.0)
    return common.measure_seconds(check)


if __name__ == "__main__":
    measure_speed()
    measure_accuracy(int(sys.argv[1]) if sys.argv[1:] else 0)
