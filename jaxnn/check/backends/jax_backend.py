"""A JAX function as an `Operation`. It is compiled if traceable, and otherwise runs eagerly."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import compress
from types import MethodType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, Var, jaxpr_as_fun, jaxprs_in_params
from jax.flatten_util import ravel_pytree

from jaxnn.check.arrays import (
    Arguments,
    NamedArrays,
    copy_like,
    flatten_by_path,
    has_inexact_dtype,
    map_arrays,
)
from jaxnn.check.backends.operation import Operation, Probe, find_owner
from jaxnn.check.compilation import TRACING_ERRORS, TreeFunction, compile_once
from jaxnn.check.diagnosis.jax_internals import iterate_jaxprs
from jaxnn.check.report import format_path_note
from jaxnn.runtime.types import PyTree

type Arrays = dict[str, Array]
type NamedFunction = Callable[[Arrays], Arrays]

JVP_BATCH_SIZE = 32  # tangents per batch, for a function without a reverse-mode rule


def _run_forward(f: NamedFunction, inputs: Arrays) -> Arrays:
    return f(inputs)


def _run_jvp(f: NamedFunction, inputs: Arrays, tangents: Arrays) -> Arrays:
    return jax.jvp(f, (inputs,), (tangents,))[1]


def _run_vjp(f: NamedFunction, inputs: Arrays, cotangents: Arrays) -> Arrays:
    """Return the outputs and gradients. JAX's gradient is the conjugate of PyTorch's."""
    outputs, vjp_fn = jax.vjp(f, inputs)
    [gradients] = vjp_fn({name: jnp.conj(cotangents[name]) for name in outputs})
    return outputs | jax.tree.map(jnp.conj, gradients)


def _run_vjp_in_forward_mode(f: NamedFunction, inputs: Arrays, cotangents: Arrays) -> Arrays:
    """Compute the VJP with one JVP per input element, or two if any input is complex."""
    vector, unravel = ravel_pytree(inputs)

    def compute_partial_derivative(unit: complex, index: Array) -> Array | complex:
        tangents = _run_jvp(f, inputs, unravel(jnp.zeros_like(vector).at[index].set(unit)))
        return unit * sum(jnp.vdot(cotangents[name], tangents[name]).real for name in tangents)

    indices, units = jnp.arange(len(vector)), (1, 1j) if jnp.iscomplexobj(vector) else (1,)
    gradient = sum(
        jax.lax.map(partial(compute_partial_derivative, unit), indices, batch_size=JVP_BATCH_SIZE)
        for unit in units
    )
    return f(inputs) | unravel(jnp.asarray(gradient, vector.dtype))


class JaxOperation(Operation):
    """`f` at the point `originals`, which also sets the dtype and device of each input.

    Attributes:
        jaxprs: The trace of `f` and all traces nested in it, or none if `f` cannot be traced.
    """

    def __init__(
        self,
        f: NamedFunction,
        originals: dict[str, PyTree],
        enable_x64: bool,
        compile_fn: TreeFunction = compile_once,
    ) -> None:
        self.f, self.originals, self.enable_x64, self.compile_fn = (
            f,
            originals,
            enable_x64,
            compile_fn,
        )
        self.inputs, self.notes = map_arrays(np.asarray, originals), []
        self.run_vjp, self.transformed = _run_vjp, dict[TreeFunction, TreeFunction]()
        self.jaxprs: list[Jaxpr] = []
        # A function that needs concrete values runs eagerly, where any other error is raised again.
        with jax.enable_x64(enable_x64), suppress(Exception):
            jaxpr, self.output_shapes = jax.make_jaxpr(f, return_shape=True)(originals)
            self.jaxprs = list(iterate_jaxprs(jaxpr))
        self.outputs = self.compute_outputs(self.inputs)

    def _call_trace(self, inputs: Arrays) -> Arrays:
        """Call `f` through its one trace, so that all transformations share its constants."""
        outputs = jaxpr_as_fun(self.jaxprs[0])(*jax.tree.leaves(inputs))
        return jax.tree.unflatten(jax.tree.structure(self.output_shapes), outputs)

    def _run(self, transform: TreeFunction, *arguments: Arrays) -> NamedArrays:
        """Return `transform(f, *arguments)`, compiled if possible."""
        with jax.enable_x64(self.enable_x64):
            if transform not in self.transformed and self.jaxprs:
                with suppress(*TRACING_ERRORS):
                    traceable = partial(transform, self._call_trace)
                    self.transformed[transform] = self.compile_fn(traceable, *arguments)
            function = self.transformed.setdefault(transform, partial(transform, self.f))
            return map_arrays(np.asarray, function(*arguments))

    def convert_inputs(self, inputs: NamedArrays) -> Arrays:
        """Return `inputs` as `f` receives them. A Python scalar remains weakly typed."""
        rounded = self.round_inputs(inputs)
        with jax.enable_x64(self.enable_x64):
            return jax.device_put({p: copy_like(x, self.originals[p]) for p, x in rounded.items()})

    def _convert_cotangents(self, cotangents: NamedArrays) -> PyTree:
        return {name: cotangents[name].astype(x.dtype) for name, x in self.outputs.items()}

    def compute_outputs(self, inputs: NamedArrays) -> NamedArrays:
        return self._run(_run_forward, self.convert_inputs(inputs))

    def run_passes(self, inputs: NamedArrays, cotangents: NamedArrays) -> NamedArrays:
        arguments = self.convert_inputs(inputs), self._convert_cotangents(cotangents)
        try:
            return self._run(self.run_vjp, *arguments)
        except ValueError:  # a `while_loop` has no reverse-mode rule
            names = {equation.primitive.name for jaxpr in self.jaxprs for equation in jaxpr.eqns}
            if "while" in names or not self.jaxprs:
                with suppress(TypeError, NotImplementedError):  # a custom_vjp has no forward rule
                    results = self._run(_run_vjp_in_forward_mode, *arguments)
                    self.run_vjp = _run_vjp_in_forward_mode
                    self.notes.append("It has no reverse rule, so its forward rule was checked.")
                    return results
            raise

    def compute_jvp(self, tangents: NamedArrays) -> NamedArrays | None:
        with suppress(TypeError, NotImplementedError):
            return self._run(_run_jvp, *map(self.convert_inputs, (self.inputs, tangents)))
        self.notes.append("It has no forward rule, so its reverse rule was checked.")
        return None

    def iterate_probes(self) -> Iterator[Probe]:
        yield Probe(
            "has another value under differentiation: a rule's forward pass differs",
            lambda: {name: self.first_pass[name] for name in self.outputs},
            self.outputs,
        )

    def find_intermediate_epsilon(self) -> float:
        avals = [var.aval for jaxpr in self.jaxprs for x in jaxpr.eqns for var in x.outvars]
        dtypes = {aval.dtype for aval in avals if hasattr(aval, "dtype")}
        inexact = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)]
        return max((float(jnp.finfo(dtype).eps) for dtype in inexact), default=0.0)

    def differentiate(self) -> Operation:
        def compute_gradients(arrays: Arrays) -> Arrays:
            cotangents = {name: arrays[f"upstream of {name}"] for name in self.outputs}
            results = self.run_vjp(self.f, {name: arrays[name] for name in self.inputs}, cotangents)
            return {f"gradient of {name}": results[name] for name in self.inputs}

        cotangents = self._convert_cotangents(self.cotangents)
        upstream = {f"upstream of {name}": cotangent for name, cotangent in cotangents.items()}
        return JaxOperation(compute_gradients, self.originals | upstream, self.enable_x64)


def _find_stopped_outputs(jaxpr: Jaxpr) -> list[bool]:
    """Return, for each output of `jaxpr`, whether it is the direct result of `stop_gradient`."""
    stopped: set[Var] = set()
    for equation in jaxpr.eqns:
        if equation.primitive.name == "stop_gradient":
            stopped.update(equation.outvars)
        elif equation.primitive.name == "jit":
            flags = _find_stopped_outputs(next(jaxprs_in_params(equation.params)))
            stopped.update(compress(equation.outvars, flags))
    return [isinstance(var, Var) and var in stopped for var in jaxpr.outvars]


def _replace_owner(f: TreeFunction, owner: PyTree) -> TreeFunction:
    """Return `f` with `owner` in place of `find_owner(f)`."""
    if type(f) is partial:
        return partial(_replace_owner(f.func, owner), *f.args, **f.keywords)
    return MethodType(f.__func__, owner) if isinstance(f, MethodType) else owner


def build_operation(
    f: TreeFunction, arguments: Arguments, *, promote: bool, enable_x64: bool, hold_scalars: bool
) -> JaxOperation:
    """Return `f` as an operation of the selected arguments, and of its arrays if it is a pytree.

    Args:
        promote: Whether to convert all floating-point arrays to 64 bits.
        enable_x64: The caller's `jax_enable_x64`, which applies unless `promote` is set.
        hold_scalars: Whether Python floats are constants, as static arguments must be.
    """
    enable_x64, owner = enable_x64 or promote, Arguments([find_owner(f)], (), ["f"])
    parameters, arrays = owner.get_arrays(promote), arguments.get_arrays(promote)
    leaves = owner.leaves | arguments.leaves
    with jax.enable_x64(enable_x64):
        converted = {
            path: copy_like(array.astype(jax.dtypes.canonicalize_dtype(array.dtype)), leaves[path])
            for path, array in (parameters | arrays).items()
            if not (hold_scalars and type(leaves[path]) is float)
        }
    inputs = {p: x for p, x in converted.items() if p in parameters or p in arguments.selected}
    is_inexact: dict[str, bool] = {}

    def call_function(inputs: Arrays) -> Arrays:
        function = _replace_owner(f, *owner.unflatten(inputs)) if parameters else f
        results = flatten_by_path(function(*arguments.unflatten(converted | inputs)), "output")
        for path, result in results.items():
            is_inexact.setdefault(path, has_inexact_dtype(result, path))
        return {path: jnp.asarray(result) for path, result in results.items() if is_inexact[path]}

    operation = JaxOperation(call_function, inputs, enable_x64)
    operation.is_promoted = owner.changes_dtypes(parameters) or arguments.changes_dtypes(arrays)
    if operation.jaxprs and not all(is_stopped := _find_stopped_outputs(operation.jaxprs[0])):
        operation.detached_outputs = list(compress(sorted(operation.outputs), is_stopped))
    operation.note_constants(arguments.leaves, is_inexact)
    avals = [var.aval for jaxpr in operation.jaxprs for var in jaxpr.constvars]
    shapes = [str(aval.shape) for aval in avals if jnp.issubdtype(aval.dtype, jnp.inexact)]  # type: ignore[attr-defined]
    label = "Not checked: constant or closed-over arrays with shapes"
    operation.notes += format_path_note(label, shapes)
    return operation
