"""Finds why a gradient is wrong: a custom rule, a stopped gradient, or the origin of a NaN."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from types import ModuleType

import numpy as np

from jaxnn.check.arrays import compute_max_norm
from jaxnn.check.backends.jax_backend import JaxOperation
from jaxnn.check.backends.numpy_backend import NumpyOperation
from jaxnn.check.backends.operation import Operation
from jaxnn.check.compilation import TreeFunction
from jaxnn.check.diagnosis.graph import GraphNode, RuleCall
from jaxnn.check.operations.cotangent_checks import check_operation
from jaxnn.check.report import Report, format_path_note
from jaxnn.runtime.signatures import get_signature

MAX_RULE_CALLS = 1000  # that are checked in isolation
_SELECT_NAMES = "where", "select_n", "masked_fill"
_ROOT_NAMES = "sqrt", "pow", "rsqrt"
_REDUCTION_NAMES = "sum", "add", "dot", "matmul", "mean", "div", "var"


def name_wrong_array(report: Report, functions: Sequence[TreeFunction]) -> Report:
    """Return `report` with a cause that names an argument as the first of `functions` can."""
    path, names = report.failures[0].path, dict[int, str]()
    for function in reversed(functions):
        with suppress(TypeError, ValueError):  # builtins have no signature
            parameters = enumerate(get_signature(function).parameters.values())
            names |= {i: x.name for i, x in parameters if x.kind < inspect.Parameter.VAR_POSITIONAL}
    subject = (
        f"The forward pass's {path}" if path.startswith("output") else f"The gradient of {path}"
    )
    for index in [index for index in names if path.startswith(f"[{index}]")]:
        subject = subject.replace(f"[{index}]", names[index], 1) + f" (argument {index})"
    return replace(report, cause=f"{subject} differs from the reference: {report.failures[0]}")


def add_root_cause(operation: Operation, rtol: float, report: Report) -> Report:
    """Return the failed `report` of `operation` with its cause, if one is found."""
    if isinstance(operation, NumpyOperation):
        return report
    failure = report.failures[0]
    diagnosis = _find_wrong_rule(operation, failure.order, rtol) if failure.is_finite else None
    if diagnosis is None and (failure.differences is not None or not failure.is_finite):
        for _ in range(failure.order - 1):
            operation = operation.differentiate()
        nodes = _get_tracer(operation).trace_graph(operation)
        if failure.is_finite:
            diagnosis = _find_stopped_gradient(nodes)
        elif failure.path in operation.inputs:
            diagnosis = _find_nan_gradient_origin(nodes)
        else:
            diagnosis = _find_nan_value_origin(nodes)
    diagnosis = Report() if diagnosis is None else diagnosis
    notes = (*diagnosis.notes, *report.notes)
    return replace(diagnosis, failures=report.failures, coverage=report.coverage, notes=notes)


def _get_tracer(operation: Operation) -> ModuleType:
    """Return the module with `find_rule_calls` and `trace_graph` for the operation's framework."""
    name = "jax_graph" if isinstance(operation, JaxOperation) else "torch_graph"
    return import_module(f"jaxnn.check.diagnosis.{name}")


def _format_location(item: GraphNode | RuleCall) -> str:
    return f"{item.name} at {item.source_location}" if item.source_location else item.name


def _find_wrong_rule(operation: Operation, order: int, rtol: float) -> Report | None:
    """Return the first wrong rule in the backward pass, trying user-defined rules first."""
    calls: list[RuleCall] = _get_tracer(operation).find_rule_calls(operation)
    for is_builtin in (False, True):
        diagnoses: dict[str, Report] = {}
        for call in [call for call in calls if call.is_builtin == is_builtin][:MAX_RULE_CALLS]:
            label = _format_location(call)
            if label not in diagnoses and (result := _check_rule(call, order, rtol)) is not None:
                diagnoses[label] = result
        if diagnoses:
            first, *others = diagnoses
            notes = format_path_note("Other wrong rules", others)
            return replace(diagnoses[first], notes=tuple(notes))
    return None


def _check_rule(call: RuleCall, order: int, rtol: float) -> Report | None:
    """Return the diagnosis of `call` if it is wrong, or of a rule whose error it only repeats."""
    isolated = call.isolate()
    if not (failures := isolated.inputs and check_operation(isolated, order, rtol).failures):
        return None
    if body := call.isolate_body and call.isolate_body():
        outer_errors, inner_errors = (
            [(failure.path, failure.index, failure.problem) for failure in group]
            for group in (failures, check_operation(body, order, rtol).failures)
        )
        inner = _find_wrong_rule(body, order, rtol) if outer_errors == inner_errors else None
        if inner is not None:
            return inner
    path = failures[0].path
    argument = f", in its gradient of {path}" if path in isolated.inputs else ""
    cause = f"The error starts in the {call.kind} {_format_location(call)}{argument}: {failures[0]}"
    cause += " when the rule is checked alone" if failures[0].claimed is not None else ""
    cause += f". {call.details}" if call.details else ""
    return Report(cause=cause, source=call.name, location=call.source_location)


def _build_node_report(node: GraphNode, cause: str, notes: Sequence[str] = ()) -> Report:
    source, location = node.name if node.role == "rule" else None, node.source_location or None
    return Report(cause=cause, source=source, location=location, notes=tuple(notes))


def _find_stopped_gradient(nodes: list[GraphNode]) -> Report | None:
    """Find a node that stops a non-zero gradient, unlike that on the maximum in a softmax."""
    input_norms = [compute_max_norm(node.cotangent) for node in nodes if node.role == "input"]
    atol = 1e-6 * max(input_norms, default=0) + 1e-12
    stops = [node for node in nodes if node.role == "stop"]
    measured = [x for x in reversed(stops) if x.cotangent is not None]
    effective = [node for node in measured if compute_max_norm(node.cotangent) > atol]
    suspects = effective or [node for node in stops if node.cotangent is None]
    if not suspects:
        return None
    first, *others = dict.fromkeys(map(_format_location, suspects))
    cause = f"No custom rule is wrong, but {first} stops part of the gradient"
    return _build_node_report(suspects[0], cause, format_path_note("So does", others))


def _find_first_ancestor(node: GraphNode, candidates: set[GraphNode]) -> GraphNode:
    """Follow the parents of `node` while they are among `candidates`."""
    while parent := next((x for x in node.parents if x in candidates), None):
        node = parent
    return node


def _find_nan_value_origin(nodes: list[GraphNode]) -> Report | None:
    if not (nan_nodes := [node for node in nodes if np.isnan(node.output).any()]):
        return None
    if (node := _find_first_ancestor(nan_nodes[-1], set(nan_nodes))).role == "input":
        return Report(cause="The value is NaN, and so is an element of an argument")
    cause = f"The value is NaN. The first operation to return NaN is {_format_location(node)}"
    return _build_node_report(node, cause)


def _find_nan_gradient_origin(nodes: list[GraphNode]) -> Report | None:
    sources = {parent: node for node in nodes for parent in node.non_finite_parents}
    if (node := next((x for x in nodes if x.role == "input" and x in sources), None)) is None:
        return None
    while node in sources:
        node = sources[node]
    descendants = {node}
    for other in nodes:
        descendants |= set() if descendants.isdisjoint(other.parents) else {other}
    is_masked = np.any(node.cotangent == 0)
    feeds_select = any(other.name.startswith(_SELECT_NAMES) for other in descendants - {node})
    # A derivative may be another node's output, as the derivative of x * y in x is y.
    non_finite = {x for x in nodes if x.role != "input" and not np.isfinite(x.output).all()}
    node = _find_first_ancestor(node, non_finite)
    cause = "The gradient is not finite. The first operation to make it so is "
    cause += _format_location(node)
    if is_masked and feeds_select:
        cause += (
            ". It is in the unused branch of a where, whose zero gradient times infinity or NaN is "
            "NaN. Give that branch a safe input with a second where"
        )
    if any(map(_is_norm_of_zero, [node, *node.parents])):
        cause += (
            ". It takes the norm of zero, which has no derivative. Add an epsilon under the root"
        )
    return _build_node_report(node, cause)


def _is_norm_of_zero(node: GraphNode) -> bool:
    parents = list(node.parents)
    parents += [source for x in parents if "broadcast" in x.name for source in x.parents]
    follows_reduction = any(name in x.name for x in parents for name in _REDUCTION_NAMES)
    is_norm = any(name in node.name for name in ("norm", "std", "hypot"))
    is_singular = bool(np.any(node.output == 0) or np.isinf(node.output).any())
    return is_singular and (is_norm or (node.name.startswith(_ROOT_NAMES) and follows_reduction))
