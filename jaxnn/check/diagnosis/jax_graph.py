"""Finds the calls of `custom_vjp` and `custom_jvp` functions, and traces the computation graph."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, partialmethod
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxnn.check.arrays import Arguments, flatten_by_path, is_inexact_array
from jaxnn.check.backends.jax_backend import Arrays, JaxOperation, build_operation
from jaxnn.check.compilation import TreeFunction, compile_with_cache
from jaxnn.check.diagnosis import jax_internals
from jaxnn.check.diagnosis.graph import GraphNode, RuleCall, get_source_location
from jaxnn.check.diagnosis.jax_internals import LIBRARY_DIRECTORIES
from jaxnn.runtime.precision import is_traced
from jaxnn.runtime.signatures import get_signature
from jaxnn.runtime.types import PyTree

type Value = GraphNode | PyTree  # a node if it depends on the differentiated inputs, else an array

type Caller = tuple[str, str] | None  # the name of a function and the "file:line" of its call


def _get_array(value: Value) -> PyTree:
    return value.output if isinstance(value, GraphNode) else value


def _evaluate_equation(equation: JaxprEqn, *arrays: PyTree) -> list[PyTree]:
    with equation.ctx.manager:
        params = equation.primitive.get_bind_params(equation.params)
        return jax.tree.leaves(equation.primitive.bind(*arrays, **params))


def _call_on_variables(
    function: TreeFunction, inputs: Sequence[Value], *variables: Array
) -> PyTree:
    """Call `function` on `inputs`, with `variables` in place of the nodes among them."""
    remaining = iter(variables)
    return function(*(next(remaining) if isinstance(x, GraphNode) else x for x in inputs))


def _select_rows(is_active: np.ndarray, new: Array, old: Array) -> list[Array]:
    trailing_axes = tuple(range(is_active.ndim, jnp.ndim(new)))
    return [jnp.where(np.expand_dims(is_active, trailing_axes), new, old)]


def _get_row(index: int, array: Array) -> list[Array]:
    return [array[index]]


class Tape:
    """One forward pass of `operation`, interpreted one equation at a time.

    A `caller` is the enclosing function of JAX's own library, if there is one. Such a function's
    trace is cached with the source lines of its first call, so its equations' lines are ignored.

    Attributes:
        sources: For each node, the function of its parents' outputs, and the index of its result.
        rules: For each node, the call of the custom rule that returns it, or None.
        nodes: The results that a gradient reaches, in order.
    """

    def __init__(self, operation: JaxOperation) -> None:
        self.enable_x64 = operation.enable_x64
        self.sources: dict[GraphNode, tuple[TreeFunction, int]] = {}
        self.rules: dict[GraphNode, RuleCall | None] = {}
        arrays = jax.tree.leaves(operation.convert_inputs(operation.inputs))
        self.inputs = [GraphNode("input", role="input", output=x, cotangent=0) for x in arrays]
        self.outputs = self._run_jaxpr(operation.jaxprs[0], self.inputs, None)
        reached = {value for value in self.outputs if isinstance(value, GraphNode)}
        for node in reversed(self.sources):
            if node in reached and node.role != "stop":
                reached.update(node.parents)
        self.nodes = [node for node in self.sources if node in reached]

    def _run_jaxpr(self, jaxpr: Jaxpr, inputs: Sequence[Value], caller: Caller) -> list[Value]:
        values = [*jaxpr.consts, *inputs]
        environment = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))

        def read_vars(variables: Sequence[Var | Literal]) -> list[Value]:
            return [x.val if isinstance(x, Literal) else environment[x] for x in variables]

        for equation in jaxpr.eqns:
            results = self._run_equation(equation, read_vars(equation.invars), caller)
            environment.update(zip(equation.outvars, results, strict=True))
        return read_vars(jaxpr.outvars)

    def _run_equation(self, equation: JaxprEqn, inputs: list[Value], caller: Caller) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        evaluate = partial(_evaluate_equation, equation)
        if not any(isinstance(value, GraphNode) for value in inputs):
            return evaluate(*inputs)
        location = caller[1] if caller else jax_internals.get_call_location(equation)
        if body := jax_internals.get_called_jaxpr(equation):
            function_name, definition = jax_internals.get_definition(body)
            if not caller and name == "jit" and definition.startswith(jax_internals.JAX_DIRECTORY):
                caller = function_name.strip("_"), location
            return self._run_jaxpr(body, inputs, caller)
        if name == "cond":
            branch = params["branches"][int(_get_array(inputs[0]))]
            return self._run_jaxpr(branch, inputs[1:], caller)
        if name == "while":
            return self._run_while(params, inputs, caller)
        if name == "scan" and params["length"]:
            return self._run_scan(equation, inputs, caller)

        def isolate_call(names: list[str], function: TreeFunction = evaluate) -> JaxOperation:
            pairs = zip(names, inputs, strict=True)
            variables = {key: x.output for key, x in pairs if isinstance(x, GraphNode)}

            def compute_outputs(arrays: Arrays) -> Arrays:
                outputs = _call_on_variables(function, inputs, *(arrays[key] for key in variables))
                return flatten_by_path([*filter(is_inexact_array, outputs)], "output")

            # The iterations of a loop differ only in their arrays, so they share compiled code.
            return JaxOperation(compute_outputs, variables, self.enable_x64, compile_with_cache)

        rule = jax_internals.get_rule_info(equation, location, isolate_call)
        label, role = (rule.name, "rule") if rule else (name, "")
        label += f" in {caller[0]}" if caller and caller[0] != label else ""
        role = "stop" if name == "stop_gradient" else role
        return self._record(GraphNode(label, location, role), evaluate, inputs, rule)

    def _run_while(self, params: PyTree, inputs: list[Value], caller: Caller) -> list[Value]:
        body_start, carry_start = np.cumsum([params["cond_nconsts"], params["body_nconsts"]])
        constants, carry = inputs[body_start:carry_start], inputs[carry_start:]
        while True:
            results = self._run_jaxpr(params["cond_jaxpr"], inputs[:body_start] + carry, caller)
            is_active = np.asarray(results[0])
            if not is_active.any():
                return carry
            updated = self._run_jaxpr(params["body_jaxpr"], constants + carry, caller)
            # Under `vmap` there is one predicate per row, and a finished row keeps its carry.
            select = partial(_select_rows, is_active)
            pairs = zip(updated, carry, strict=True)
            carry = [self._record(GraphNode("while"), select, pair)[0] for pair in pairs]

    def _run_scan(self, equation: JaxprEqn, inputs: list[Value], caller: Caller) -> list[Value]:
        body, direction = equation.params["jaxpr"], -1 if equation.params["reverse"] else 1
        # The constants and the carry have the same rank inside and outside the body.
        xs_start, carry_count = (
            sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))  # type: ignore[attr-defined]
            for outer, inner in ((equation.invars, body.invars), (equation.outvars, body.outvars))
        )
        carry_start = xs_start - carry_count
        constants, carry, ys = inputs[:carry_start], inputs[carry_start:xs_start], []
        for index in range(equation.params["length"])[::direction]:
            get_row = partial(_get_row, index)
            rows = [self._record(GraphNode("scan"), get_row, [x])[0] for x in inputs[xs_start:]]
            results = self._run_jaxpr(body, [*constants, *carry, *rows], caller)
            carry = results[:carry_count]
            ys.append(results[carry_count:])
        return carry + [
            self._record(GraphNode("scan"), lambda *rows: [jnp.stack(rows)], column)[0]
            for column in zip(*ys[::direction], strict=True)
        ]

    def _record(
        self,
        template: GraphNode,
        function: TreeFunction,
        inputs: Sequence[Value],
        rule: RuleCall | None = None,
    ) -> list[Value]:
        """Return the results of `function`, with a node like `template` for each variable one."""
        parents = [value for value in inputs if isinstance(value, GraphNode)]
        results = list(function(*map(_get_array, inputs)))
        for index, output in enumerate(results):
            if parents and is_inexact_array(output):
                node = replace(template, parents=parents, output=output, cotangent=0)
                self.sources[node] = partial(_call_on_variables, function, inputs), index
                self.rules[node] = rule
                results[index] = node
        return results


def _accumulate_gradients(values: Sequence[Value], gradients: Sequence[PyTree]) -> None:
    for value, gradient in zip(values, gradients, strict=True):
        if isinstance(value, GraphNode):
            value.cotangent = np.asarray(value.cotangent + gradient, value.output.dtype)


def trace_graph(operation: JaxOperation) -> list[GraphNode]:
    """Return the nodes of one forward and backward pass, or none if it cannot be traced."""
    if not operation.jaxprs:
        return []
    with jax.enable_x64(operation.enable_x64):
        tape = Tape(operation)
        _accumulate_gradients(tape.outputs, [*map(np.conj, jax.tree.leaves(operation.cotangents))])
        for node in reversed(tape.nodes):
            evaluate, index = tape.sources[node]
            arrays = map(_get_array, node.parents)
            _, vjp_fn = jax.vjp(lambda *xs: evaluate(*xs)[index], *arrays)  # noqa: B023
            gradients = vjp_fn(node.cotangent)
            _accumulate_gradients(node.parents, gradients)
            pairs = zip(node.parents, gradients, strict=True)
            node.non_finite_parents = [parent for parent, x in pairs if not np.isfinite(x).all()]
    return tape.inputs + tape.nodes


def _intercept_rule_calls(operation: JaxOperation) -> list[RuleCall]:
    """Return the calls of custom rules in an untraceable function, except those under `vmap`."""
    calls, thread_id, enable_x64 = [], threading.get_ident(), operation.enable_x64
    build = partial(build_operation, promote=False, enable_x64=enable_x64, hold_scalars=True)

    def record_call(rule: PyTree, call: TreeFunction, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        if threading.get_ident() == thread_id and not is_traced((args, kwargs)):
            bound = get_signature(rule.fun).bind(*args, **kwargs)
            isolate = partial(build, rule, Arguments(bound.args, names=[*bound.arguments]))
            location = get_source_location(rule.fun)
            is_builtin = location.startswith(LIBRARY_DIRECTORIES)
            kind = type(rule).__name__
            calls.append(RuleCall(kind, rule.fun.__name__, location, isolate, "", is_builtin))
        return call(rule, *args, **kwargs)

    with jax.disable_jit(), ExitStack() as stack:
        for rule_class in jax.custom_vjp, jax.custom_jvp:
            method = partialmethod(record_call, rule_class.__call__)
            stack.enter_context(patch.object(rule_class, "__call__", method))
        operation.f(operation.convert_inputs(operation.inputs))
    return calls


def find_rule_calls(operation: JaxOperation) -> list[RuleCall]:
    """Return the calls of custom rules, in the order of the backward pass."""
    with jax.enable_x64(operation.enable_x64):
        if not operation.jaxprs:
            return _intercept_rule_calls(operation)[::-1]
        tape = Tape(operation)
    calls = [call for node in reversed(tape.nodes) if (call := tape.rules[node])]
    return list(dict.fromkeys(calls))  # a rule with several outputs has several nodes
