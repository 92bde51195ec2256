"""The check of any operation in JAX, PyTorch or NumPy."""

import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from numbers import Integral, Real

import jax
import numpy as np

from jaxnn.check.arrays import Arguments, enable_float64
from jaxnn.check.backends import jax_backend
from jaxnn.check.backends.numpy_backend import NumpyOperation
from jaxnn.check.backends.operation import Operation, find_owner
from jaxnn.check.compilation import TreeFunction
from jaxnn.check.diagnosis.root_cause import add_root_cause, name_wrong_array
from jaxnn.check.functions import check_complex_conventions
from jaxnn.check.operations.cotangent_checks import check_derivatives, check_operation
from jaxnn.check.operations.native_dtype import check_native_dtype
from jaxnn.check.operations.reference import compare_with_reference
from jaxnn.check.report import Report, add_notes, format_exception, format_path_note, run_diagnosis
from jaxnn.core.types import validate_integer
from jaxnn.runtime.types import PyTree

type Builder = Callable[..., Operation]  # takes a function, and `promote` by keyword

NO_FLOAT64_NOTE = "f rejects float64, so it ran in its own precision, where small errors can hide."


def check_vjp(
    f: TreeFunction,
    *args: PyTree,
    reference: TreeFunction | None = None,
    argnums: int | Sequence[int] | None = None,
    rtol: float | None = None,
    backward: TreeFunction | None = None,
    order: int = 1,
) -> Report:
    """Check the vector-Jacobian product of `f(*args)`, and find the derivative rule that is wrong.

    By default the gradient is compared with finite differences in float64, and then with the
    gradient in the arguments' own dtypes. Arguments, modules and random state are restored.

    Args:
        f: A JAX or PyTorch function, a module, or an `autograd.Function`. It may return any pytree
            of arrays. A module's parameters are checked too.
        *args: Pytrees of real or complex arrays. Other leaves are held constant and listed.
        reference: A plain implementation of `f` that accepts float64. Values and gradients are
            then compared with it in the arguments' own dtypes, with a tolerance measured from its
            rounding error. Use it for kernels in bfloat16 or float16.
        argnums: The index or indices of the arguments to differentiate, as in `jax.grad`.
        rtol: The error to accept in a gradient that is approximate by design, relative to the
            largest element of each array.
        backward: For a NumPy function, `backward(upstream, *args)`. It receives the gradient of
            each output, nested like the result, and returns the gradient of each argument.
        order: The highest derivative to check. 2 also checks the gradient of the gradient.

    Returns:
        A `Report`, whose `source` names the custom rule where an error starts.

    >>> @jax.custom_vjp
    ... def sine(x):
    ...     return jnp.sin(x)
    >>> sine.defvjp(lambda x: (sine(x), x), lambda x, g: (-g * jnp.cos(x),))
    >>> report = jaxnn.check_vjp(lambda x: jnp.exp(sine(2 * x)), np.arange(3.0))
    >>> report.ok, report.source
    (False, 'sine')
    >>> x = jnp.arange(8, dtype=jnp.bfloat16)
    >>> jaxnn.check_vjp(sine, x, reference=jnp.sin).failures[0].problem
    'wrong sign'
    """
    order = validate_integer(order, "order")
    for name, value in {"f": f, "reference": reference, "backward": backward}.items():
        if not callable(value) and (value is not None or name == "f"):
            raise ValueError(f"{name} must be a function; got {type(value).__name__}.")
    if rtol is not None and not (isinstance(rtol, Real) and 0 <= rtol < 1):
        raise ValueError(f"rtol must be a number in [0, 1); got {rtol!r}.")
    if backward is not None and order > 1:
        raise ValueError(
            "order must be 1 with backward=, which defines no second derivative. To check one, "
            "pass the backward pass as f, with its own backward."
        )
    arguments = Arguments(args, None if argnums is None else _validate_argnums(argnums, len(args)))
    enable_x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
    build_jax = partial(jax_backend.build_operation, arguments=arguments, enable_x64=enable_x64)
    # A Python float is an input if `f` can be differentiated in it, and otherwise a constant.
    has_scalars = argnums is None and any(type(x) is float for x in arguments.leaves.values())
    scalar_modes = (False, True) if has_scalars else (False,)
    builders: list[Builder] = [partial(build_jax, hold_scalars=mode) for mode in scalar_modes]

    def run_check(kernel_builders: Sequence[Builder]) -> Report:
        if reference is None:
            return _check_without_reference(f, kernel_builders, order, rtol or 0.0)
        kernel = _validate_operation(kernel_builders[-1](f, promote=False))
        exact, baseline = _build_references(reference, builders[-1])
        _include_detached_outputs(kernel, exact)
        operations = [kernel, exact, baseline]
        report = check_derivatives(
            partial(compare_with_reference, rtol=rtol or 0), operations, order
        )
        if report.failures and report.failures[0].reference is not None:
            return name_wrong_array(report, [f, reference])
        return run_diagnosis(report, partial(add_root_cause, kernel, 0.0))

    with enable_float64(), ExitStack() as stack:
        if _uses_torch(f, arguments):
            import torch

            from jaxnn.check.backends.torch_backend import build_operation

            if backward:
                raise ValueError("backward is for NumPy; in PyTorch, write an autograd.Function.")
            stack.enter_context(torch.inference_mode(False))  # this also enables gradients
            # torch.compile triggers this warning itself on the non-leaf copies that f receives.
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "The .grad attribute of a Tensor that is not a leaf")
            builders = [partial(build_operation, arguments=arguments, default_owner=find_owner(f))]
        if backward is None:
            report = run_check(builders)
        else:
            build = partial(NumpyOperation, arguments=arguments, backward=backward)
            conjugated, plain = ([partial(build, convert=x)] for x in (np.conj, np.copy))
            operation = plain[0](f, promote=False)
            if any(map(np.iscomplexobj, (operation.inputs | operation.outputs).values())):
                report = check_complex_conventions(run_check, conjugated, plain)
            else:
                report = run_check(plain)
    return add_notes(report, f"Errors within rtol={rtol:g} were accepted.") if rtol else report


def _validate_argnums(argnums: int | Sequence[int], count: int) -> list[int]:
    indices = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not all(isinstance(index, Integral) and -count <= index < count for index in indices):
        raise ValueError(f"argnums must be indices of the {count} arguments; got {argnums!r}.")
    return [index % count for index in indices]


def _validate_operation(operation: Operation) -> Operation:
    if not any(array.size for array in operation.inputs.values()):
        raise ValueError("check_vjp needs a floating-point argument to differentiate; got none.")
    if not any(array.size for array in operation.outputs.values()):
        raise ValueError("f must return a floating-point array; got none.")
    return operation


def _uses_torch(f: TreeFunction, arguments: Arguments) -> bool:
    torch, owner = sys.modules.get("torch"), getattr(f, "__self__", f)  # `apply` is a class method
    objects = [owner, find_owner(f), *arguments.leaves.values()]
    return torch is not None and (
        any(isinstance(value, torch.Tensor | torch.nn.Module) for value in objects)
        or (isinstance(owner, type) and issubclass(owner, torch.autograd.Function))
        or str(getattr(f, "__module__", "")).split(".")[0] == "torch"
    )


def _build_references(reference: TreeFunction, build: Builder) -> tuple[Operation, Operation]:
    baseline = build(reference, promote=False)
    try:
        _ = baseline.first_pass
    except jax.errors.TracerArrayConversionError as error:
        raise ValueError(
            "JAX cannot differentiate reference, which calls NumPy. Write it with jax.numpy."
        ) from error
    try:
        return _validate_operation(build(reference, promote=True)), baseline
    except Exception as error:
        raise ValueError(
            "reference must accept float64, so pass the arrays that it closes over as arguments; "
            f"it raises {format_exception(error)}."
        ) from error


def _include_detached_outputs(kernel: Operation, reference: Operation) -> None:
    """Give an upstream gradient to each output that `kernel` detaches and `reference` does not."""
    names = [name for name in kernel.detached_outputs if name not in reference.detached_outputs]
    kernel.detached_outputs = set(kernel.detached_outputs) - set(names)
    kernel.notes += format_path_note("Detached by f but not by the reference", names)


def _check_without_reference(
    f: TreeFunction, builders: Sequence[Builder], order: int, rtol: float
) -> Report:
    operation, build = _build_most_precise(f, builders)
    report = check_operation(operation, order, rtol)
    if report.ok and operation.is_promoted:
        try:
            native = _validate_operation(build(f, promote=False))
        except Exception as error:
            note = "Not checked: the arguments' own dtypes, where f raises"
            return add_notes(report, f"{note} {format_exception(error)}.")
        operation, result = native, check_native_dtype(native, operation, rtol)
        report = replace(result, coverage=report.coverage, notes=report.notes + result.notes)
    return run_diagnosis(report, partial(add_root_cause, operation, rtol))


def _build_most_precise(f: TreeFunction, builders: Sequence[Builder]) -> tuple[Operation, Builder]:
    """Return the first operation whose passes both run, preferring float64, and its builder.

    Only running `f` reveals which dtypes it accepts. If no backward pass runs, the first operation
    whose forward pass runs is returned, and its exception becomes a failure in the report.
    """
    forward_only, errors = [], []
    for promote, build in [(promote, build) for promote in (True, False) for build in builders]:
        try:
            operation = _validate_operation(build(f, promote=promote))
            forward_only.append((operation, build))
            _ = operation.first_pass
        except jax.errors.TracerArrayConversionError as error:
            raise ValueError(
                "JAX cannot differentiate f, which calls NumPy. Pass its derivative as "
                "backward=, a function of (upstream, *args)."
            ) from error
        except Exception as error:
            errors.append(error)
        else:
            if not promote:
                operation.notes.append(NO_FLOAT64_NOTE)
            return operation, build
    if not forward_only:
        raise errors[-1]
    return forward_only[0]
