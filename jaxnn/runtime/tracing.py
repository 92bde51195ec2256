"""A function's trace as a pytree, which keys compiled code by what the function computes now.

`jax.jit` caches by function object. It keeps using the old value when a variable that the function
reads has changed, and it recompiles an equal function that is a new object. `trace_function`
avoids both. It traces on every call and separates the operations from the constants. As an argument
of a compiled function, the operations are part of the cache key and the constants are ordinary
arrays.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import chain
from weakref import WeakKeyDictionary, WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun, primitives
from jax.tree_util import PyTreeDef

from jaxnn.runtime.jaxpr import compute_digest, iterate_constants
from jaxnn.runtime.types import HostOrDeviceArray, PyTree

# The derivative rules of these primitives are new closures in every trace. They are left out of
# the key, so a `TracedFunction` must not be differentiated: trace the derivative instead.
CUSTOM_DERIVATIVE_PRIMITIVES = (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p)

_interned_jaxprs: WeakValueDictionary[Hashable, Jaxpr] = WeakValueDictionary()
_nested_jaxpr_keys: WeakKeyDictionary[Jaxpr, Hashable] = WeakKeyDictionary()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class TracedFunction:
    """A callable pytree. Its arguments must have the shapes and dtypes that it was traced with.

    The inputs of `jaxpr` are the constants, the arguments, and then the elements of `literals`.
    Equal jaxprs are interned, so they compare by identity.
    """

    jaxpr: Jaxpr = field(metadata={"static": True})
    output_structure: PyTreeDef = field(metadata={"static": True})
    constants: list[HostOrDeviceArray]
    literals: list[HostOrDeviceArray]  # one vector per dtype, since each array is a transfer

    def __call__(self, *arguments: PyTree) -> PyTree:
        scalars = [
            jax.lax.index_in_dim(vector, index, keepdims=False)
            for vector in self.literals
            for index in range(len(vector))
        ]
        outputs = jaxpr_as_fun(self.jaxpr)(*self.constants, *jax.tree.leaves(arguments), *scalars)
        return self.output_structure.unflatten(outputs)

    @property
    def output_shapes(self) -> PyTree:
        """The result of a call, with a `jax.ShapeDtypeStruct` for each array."""
        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in self.jaxpr.out_avals]
        return self.output_structure.unflatten(shapes)


def trace_function(function: Callable[..., PyTree], *arguments: PyTree) -> TracedFunction:
    """Trace `function` on `arguments`, whose leaves are arrays or `jax.ShapeDtypeStruct`s."""
    # The new lambda bypasses JAX's trace cache, which is keyed by the function object.
    traced, outputs = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*arguments)
    values: dict[Var, np.ndarray] = {}
    equations = [_hoist_literals(equation, values) for equation in traced.eqns]
    dtypes = dict.fromkeys(value.dtype for value in values.values())
    groups = [[var for var, value in values.items() if value.dtype == dtype] for dtype in dtypes]
    inputs = [*traced.constvars, *traced.invars, *chain(*groups)]
    jaxpr = traced.replace(constvars=[], invars=inputs, eqns=equations)
    return TracedFunction(
        jaxpr=_interned_jaxprs.setdefault(_get_jaxpr_key(jaxpr), jaxpr),
        output_structure=jax.tree.structure(outputs),
        constants=list(traced.consts),
        literals=[np.array([values[variable] for variable in group]) for group in groups],
    )


def _hoist_literals(equation: JaxprEqn, values: dict[Var, np.ndarray]) -> JaxprEqn:
    """Replace each numeric scalar literal with a new variable, and store its value in `values`."""
    operands: list[PyTree] = list(equation.invars)
    # An exponent stays a literal, because XLA simplifies `x ** 2.0` to `x * x`.
    candidates = operands[:1] if equation.primitive is primitives.pow_p else operands
    for index, operand in enumerate(candidates):
        aval = operand.aval
        if (
            isinstance(operand, Literal)
            and not aval.ndim
            and jnp.issubdtype(aval.dtype, jnp.number)
        ):
            operands[index] = variable = Var(aval)
            values[variable] = np.array(operand.val, aval.dtype)
    if equation.primitive is not primitives.cond_p:
        return equation.replace(invars=operands)
    # Wrappers such as `optax.apply_if_finite` put the learning rate inside a branch.
    branch_values: dict[Var, np.ndarray] = {}
    branches = equation.params["branches"]
    bodies = [[_hoist_literals(inner, branch_values) for inner in b.eqns] for b in branches]
    values.update(branch_values)
    branches = tuple(
        branch.replace(invars=[*branch.invars, *branch_values], eqns=body)
        for branch, body in zip(branches, bodies, strict=True)
    )
    return equation.replace(
        invars=[*operands, *branch_values], params=equation.params | {"branches": branches}
    )


def _get_jaxpr_key(jaxpr: Jaxpr) -> Hashable:
    """Return a value that is equal for two jaxprs only if they compute the same function."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    variables = chain(inputs, *(equation.outvars for equation in jaxpr.eqns))
    variable_indices = {variable: index for index, variable in enumerate(variables)}

    def get_operand_key(operand: Var | Literal) -> Hashable:
        if isinstance(operand, Literal):
            return operand.aval, np.asarray(operand.val).tobytes()
        return variable_indices[operand]

    def get_equation_key(equation: JaxprEqn) -> Hashable:
        has_rules = equation.primitive in CUSTOM_DERIVATIVE_PRIMITIVES
        parameters = equation.params["call_jaxpr"] if has_rules else [*equation.params.items()]
        operand_keys = tuple(map(get_operand_key, equation.invars))
        return equation.primitive, equation.ctx, _get_parameter_key(parameters), operand_keys

    return (
        tuple(variable.aval for variable in inputs),
        tuple(map(get_equation_key, jaxpr.eqns)),
        tuple(map(get_operand_key, jaxpr.outvars)),
    )


def _get_parameter_key(value: object) -> Hashable:
    """Return the key of an equation's parameter. A nested jaxpr's key includes its constants."""
    if isinstance(value, tuple | list):
        return tuple(map(_get_parameter_key, value))
    if not isinstance(value, Jaxpr):
        return value
    if value not in _nested_jaxpr_keys:
        digest = compute_digest(iterate_constants(value)) if value.consts else None
        _nested_jaxpr_keys[value] = _get_jaxpr_key(value), digest
    return _nested_jaxpr_keys[value]
