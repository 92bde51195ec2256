"""The check of a scalar function of a pytree and its hand-written gradient."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from jaxnn.check.arrays import Arguments, NamedArrays, enable_float64, flatten_by_path
from jaxnn.check.compilation import TreeFunction
from jaxnn.check.numerics.comparison import ComparisonOptions, compare_gradient
from jaxnn.check.numerics.flatten import FlatGradientProblem
from jaxnn.check.report import Report, add_notes, format_path_note
from jaxnn.core.types import validate_integer
from jaxnn.runtime.types import PyTree


def check_function(
    f: TreeFunction, grad_f: TreeFunction, params: PyTree, *, samples: int = 1000
) -> Report:
    """Check `grad_f(params)` against finite differences of the scalar function `f(params)`.

    Args:
        f: A JAX or NumPy function that returns one real number.
        grad_f: A function that returns a pytree with the structure and shapes of `params`.
        params: A pytree of real or complex arrays. Other leaves are held constant and listed.
        samples: The maximum number of elements per array that are measured individually. The
            remaining elements are searched by bisection.

    Returns:
        A `Report`.

    >>> jaxnn.check_function(lambda w: np.sin(w).sum(), np.cos, np.arange(3.0)).ok
    True
    """
    options = ComparisonOptions(validate_integer(samples, "samples", 2))
    if not (callable(f) and callable(grad_f)):
        raise ValueError(
            "f and grad_f must be functions of params; "
            f"got {type(f).__name__} and {type(grad_f).__name__}."
        )

    def check_dtype(promote: bool) -> Report:
        check = partial(check_tree_gradient, f, grad_f, params, options, (), promote)
        if any(map(np.iscomplexobj, Arguments([params], names=[""]).get_arrays().values())):
            return check_complex_conventions(check, np.conj, _conjugate_jax_array)
        return check()

    with enable_float64():
        try:
            return check_dtype(promote=True)
        except TypeError:  # some code rejects float64, such as a scan with a float32 carry
            report = check_dtype(promote=False)
            return add_notes(report, "f rejects float64, so it ran in the dtypes of params.")


def _conjugate_jax_array(gradient: PyTree) -> PyTree:
    """Return `gradient` in PyTorch's convention, given that a JAX array always follows JAX's."""
    return gradient.conj() if isinstance(gradient, jax.Array) else gradient


def check_complex_conventions[T](
    check: Callable[[T], Report], jax_variant: T, torch_variant: T
) -> Report:
    """NumPy has no convention for complex gradients, so accept JAX's or PyTorch's."""
    report, convention = check(jax_variant), "JAX's, df/dx - i df/dy"
    if report.failures and (other := check(torch_variant)).ok:
        report, convention = other, "PyTorch's, df/dx + i df/dy"
    return add_notes(report, f"The convention for complex gradients was taken to be {convention}.")


def check_tree_gradient(
    value_fn: TreeFunction,
    gradient_fn: TreeFunction,
    tree: PyTree,
    options: ComparisonOptions,
    constant_paths: Collection[str] = (),
    promote: bool = True,
    convert: TreeFunction = np.asarray,
) -> Report:
    """Check functions of `tree`, which `options` may hold too, holding `constant_paths` constant.

    Each call receives new NumPy or JAX arrays like those in `tree`, in 64 bits if `promote`.
    `convert` brings each gradient to PyTorch's convention for complex numbers.
    """
    arguments = Arguments([tree], names=[""])
    originals = arguments.get_arrays(promote)
    arrays = {path: array for path, array in originals.items() if path not in constant_paths}
    if not any(array.size for array in arrays.values()):
        raise ValueError(f"params must contain a floating-point number; got {tree!r}.")
    constants = [path for path in arguments.leaves if path not in arrays]

    def call_function(function: TreeFunction, arrays: NamedArrays) -> PyTree:
        rounded = {path: np.asarray(x, originals[path].dtype) for path, x in arrays.items()}
        return function(*arguments.unflatten_copies(originals | rounded))

    def compute_value(arrays: NamedArrays) -> float:
        value = call_function(value_fn, arrays)
        if isinstance(value, tuple | list | dict | None) or np.size(value) != 1:
            actual = f"shape {value.shape}" if hasattr(value, "shape") else type(value).__name__
            raise ValueError(f"f must return one number; got {actual}.")
        if (number := complex(np.asarray(value).item())).imag:
            raise ValueError(f"f must return a real number; got {number}. Use check_vjp.")
        return number.real

    def compute_gradients(function: TreeFunction, arrays: NamedArrays) -> dict[str, PyTree]:
        gradients = flatten_by_path(call_function(function, arrays))
        return {path: convert(x) for path, x in gradients.items() if path not in constants}

    options = options._replace(
        autodiff_fn=options.autodiff_fn and partial(compute_gradients, options.autodiff_fn),
        baseline_fn=options.baseline_fn and partial(compute_gradients, options.baseline_fn),
    )
    problem = FlatGradientProblem(compute_value, partial(compute_gradients, gradient_fn), arrays)
    report = compare_gradient(problem, options)
    notes = format_path_note("Held constant, and so not checked", constants)
    return replace(report, notes=(*notes, *report.notes))
