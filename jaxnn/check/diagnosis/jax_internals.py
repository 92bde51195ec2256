"""Reads the parameters of JAX's higher-order primitives, which are not a public API.

Under the upgrade flags `jax_custom_vjp3`, `jax_custom_jvp3` and `jax_remat3`, an equation holds its
parameters in a `_prim` object.
"""

import os
import re
from collections.abc import Callable, Iterator
from functools import partial

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, jaxpr_as_fun, jaxprs_in_params

from jaxnn.check.backends.operation import Operation
from jaxnn.check.diagnosis.graph import CHECKER_DIRECTORY, RuleCall, get_source_location
from jaxnn.runtime.types import PyTree

JAX_DIRECTORY = os.path.dirname(jax.__file__) + os.sep
LIBRARY_DIRECTORIES = JAX_DIRECTORY, CHECKER_DIRECTORY
_CALL_NAMES = "jit", "eval_jaxpr", "remat2", "checkpoint", "RematTraced"
_RULE_KINDS = {
    "custom_vjp_call": "custom_vjp",
    "custom_jvp_call": "custom_jvp",
    "CustomVJPTraced": "custom_vjp",
    "CustomJVPTraced": "custom_jvp",
}


def get_call_location(equation: JaxprEqn) -> str:
    """Return the "file:line" of the user code that created `equation`, or ""."""
    location = re.sub(
        r"(:\d+):\d+ \(.*\)$", r"\1", source_info_util.summarize(equation.source_info)
    )
    return "" if location.startswith(LIBRARY_DIRECTORIES) else location


def get_definition(function: PyTree) -> tuple[str, str]:
    """Return the name and the "file:line" of a jaxpr, a wrapped rule or a plain function."""
    if not hasattr(function, "debug_info"):
        return function.__name__, get_source_location(function)
    name, _, source_location = function.debug_info.func_src_info.partition(" at ")
    return name, source_location


def _unwrap_equation(equation: JaxprEqn) -> tuple[str, dict[str, PyTree]]:
    if primitive := equation.params.get("_prim"):
        params = getattr(primitive, "params", {})
        body = getattr(params.get("traced"), "jaxpr", None)
        return type(primitive).__name__, params | {"call_jaxpr": body}
    return equation.primitive.name, equation.params


def iterate_jaxprs(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    """Yield `jaxpr` and all jaxprs nested in it."""
    yield jaxpr
    for equation in jaxpr.eqns:
        for inner in jaxprs_in_params(_unwrap_equation(equation)[1]):
            yield from iterate_jaxprs(inner)


def get_called_jaxpr(equation: JaxprEqn) -> Jaxpr | None:
    """Return the body of `equation` if it is a plain call, such as `jit` or `checkpoint`."""
    name, params = _unwrap_equation(equation)
    return next(jaxprs_in_params(params)) if name in _CALL_NAMES else None


def get_rule_info(
    equation: JaxprEqn, call_location: str, isolate: Callable[..., Operation]
) -> RuleCall | None:
    """Describe `equation` if it calls a custom derivative rule.

    Args:
        isolate: Takes a name for each input of the equation, and optionally a function that
            replaces the equation, and returns the call as an operation.
    """
    name, params = _unwrap_equation(equation)
    if name not in _RULE_KINDS:
        return None
    body, constant_count = params["call_jaxpr"], params.get("num_consts", 0)
    # Some transformations drop the argument names of the body but keep those of the forward rule.
    names = (params.get("fwd_jaxpr_thunk") or body).debug_info.arg_names or ()
    if len(names) != len(equation.invars) - constant_count:
        names = [f"[{index}]" for index in range(len(equation.invars) - constant_count)]
    names = [*(f"closed over[{index}]" for index in range(constant_count)), *names]
    derivative = params.get("bwd") or params.get("jvp_jaxpr_fun") or params["jvp_rule"]
    (function_name, location), (rule_name, rule_location) = map(get_definition, (body, derivative))
    details = [f"It is called at {call_location}"] if call_location else []
    if not rule_location.startswith(LIBRARY_DIRECTORIES):
        details.insert(0, f"Its rule {rule_name} is at {rule_location}")
    return RuleCall(
        _RULE_KINDS[name],
        function_name,
        location,
        partial(isolate, names),
        ". ".join(details),
        is_builtin=location.startswith(LIBRARY_DIRECTORIES) and _RULE_KINDS[name] == "custom_jvp",
        isolate_body=partial(isolate, names, jaxpr_as_fun(body)),
    )
