"""Finds the calls of `autograd.Function`s, and traces PyTorch's computation graph."""

import inspect
import os
import traceback
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial, update_wrapper
from itertools import takewhile
from unittest.mock import patch

import jax
import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import Node, get_gradient_edge
from torch.overrides import TorchFunctionMode, handle_torch_function

from jaxnn.check.arrays import Arguments
from jaxnn.check.backends.torch_backend import TorchOperation, build_operation
from jaxnn.check.backends.torch_state import copy_with_strides, is_inexact_tensor, to_numpy
from jaxnn.check.compilation import TreeFunction
from jaxnn.check.diagnosis import torch_internals
from jaxnn.check.diagnosis.graph import CHECKER_DIRECTORY, GraphNode, RuleCall, get_source_location
from jaxnn.check.diagnosis.torch_internals import get_function_class, sort_graph
from jaxnn.runtime.signatures import get_signature
from jaxnn.runtime.types import PyTree

_LIBRARY_DIRECTORIES = os.path.dirname(torch.__file__) + os.sep, CHECKER_DIRECTORY
_DETACH_NAMES = {Tensor.detach: "detach", torch.detach: "detach", Tensor.data.__get__: ".data"}  # type: ignore[attr-defined]
_CONVERSIONS = (
    Tensor.item,
    Tensor.numpy,
    Tensor.tolist,
    Tensor.__float__,
    Tensor.__array__,
    torch.tensor,
)


def _get_class_location(function: type[Function]) -> str:
    with suppress(OSError, TypeError):  # a notebook keeps no source for classes
        return f"{inspect.getsourcefile(function)}:{inspect.getsourcelines(function)[1]}"
    return get_source_location(function.forward)


def _describe_call(function: type[Function], args: Sequence[PyTree], kwargs: PyTree) -> RuleCall:
    start = int(function.setup_context is Function.setup_context)  # skips `ctx`
    copies = [
        copy_with_strides(x).requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x
        for x in args[start:]
    ]
    arguments = Arguments(copies, names=list(get_signature(function.forward).parameters)[start:])
    isolate = partial(build_operation, partial(function.apply, **kwargs), arguments, promote=False)
    if custom_op := torch_internals.get_custom_op(function):
        return RuleCall("custom operator", custom_op[0], get_source_location(custom_op[1]), isolate)
    details = f"Its backward is at {get_source_location(function.backward)}"
    location = _get_class_location(function)
    return RuleCall("autograd.Function", function.__name__, location, isolate, details)


def find_rule_calls(operation: TorchOperation) -> list[RuleCall]:
    """Return the calls of user-defined functions, in the order of the backward pass."""
    calls = []

    def record_call(function: type[Function], /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        if any(getattr(argument, "requires_grad", False) for argument in args):
            calls.append(_describe_call(function, args, kwargs))
        return forwards[function](*args, **kwargs)

    # `forward` is patched because `apply` may have aliases. From these attributes of `forward`,
    # `apply` resolves keyword arguments.
    attributes = "__name__", "__code__", "__defaults__", "__kwdefaults__"
    with torch_internals.disable_compilation(), ExitStack() as stack:
        nodes = TorchOperation(operation.function, operation.variables, operation.sandbox).nodes
        functions: PyTree = [get_function_class(x) for x in nodes if isinstance(x, FunctionCtx)]
        forwards = {function: function.forward for function in functions}
        for function, forward in forwards.items():
            wrapper = update_wrapper(partial(record_call, function), forward, attributes)
            stack.enter_context(patch.object(function, "forward", staticmethod(wrapper)))
        operation.compute_outputs({})
    # PyTorch's own functions, such as checkpoints, only wrap the user's code.
    return [x for x in calls[::-1] if not x.source_location.startswith(_LIBRARY_DIRECTORIES)]


def _get_call_location(func: TreeFunction) -> str:
    """Return the "file:line" of the user's call of `func`, else of PyTorch's, else ""."""
    stack = traceback.walk_stack(inspect.currentframe())
    frames = takewhile(lambda item: item[0].f_code is not trace_graph.__code__, stack)
    locations = [
        f"{frame.f_code.co_filename}:{line_number}"
        for frame, line_number in frames
        if not frame.f_code.co_filename.startswith(CHECKER_DIRECTORY)
        and frame.f_code not in (handle_torch_function.__code__, getattr(func, "__code__", None))
    ]
    return min(locations, key=lambda x: x.startswith(_LIBRARY_DIRECTORIES), default="")


def _concatenate_tensors(values: Sequence[PyTree]) -> np.ndarray:
    """Return the elements of the inexact tensors among `values`."""
    return np.concatenate([[], *(to_numpy(x).ravel() for x in values if is_inexact_tensor(x))])


class _GraphRecorder(TorchFunctionMode):
    """Records a `GraphNode` for each autograd node.

    A detached tensor becomes a new leaf, so that the gradient that would reach it is measured.
    """

    def __init__(self) -> None:
        self.nodes, self.leaves = dict[Node, GraphNode](), dict[GraphNode, Tensor]()
        self.conversions: list[GraphNode] = []

    def add_leaf(self, tensor: Tensor, name: str, location: str, role: str) -> None:
        """Record `tensor` as a node whose gradient is measured."""
        node = GraphNode(name, location, role, (), to_numpy(tensor))
        self.leaves[node] = tensor.requires_grad_()
        self.nodes[get_gradient_edge(tensor).node] = node

    def __torch_function__(
        self, func: TreeFunction, types: object, args: PyTree = (), kwargs: PyTree = None
    ) -> PyTree:
        tracked = [x for x in jax.tree.leaves(args) if getattr(x, "requires_grad", False) is True]
        for tensor in tracked:  # the results of custom functions are first seen as arguments
            self.record_nodes([tensor])
        name = getattr(func, "__name__", "").strip("_")
        is_recorded = tracked and not torch_internals.is_inside_custom_forward()
        if not is_recorded or not (location := _get_call_location(func)):
            return func(*args, **kwargs or {})
        if func in _CONVERSIONS:
            source = self.nodes.get(get_gradient_edge(tracked[0]).node)
            if source and source.role == "stop":
                name, location = source.name, source.source_location
            self.conversions.append(GraphNode(name, location, "stop"))
            return func(tracked[0].detach(), *args[1:], **kwargs or {})
        result = func(*args, **kwargs or {})
        is_cut = func in _DETACH_NAMES or not torch.is_grad_enabled()
        if is_cut and is_inexact_tensor(result) and not result.requires_grad:
            label = _DETACH_NAMES.get(func, f"{name} under no_grad")
            self.add_leaf(result, label, location, "stop")
        self.record_nodes(result if isinstance(result, tuple | list) else [result], name, location)
        return result

    def record_nodes(self, results: Sequence[object], name: str = "", location: str = "") -> None:
        """Record the new nodes behind `results` as parts of the call of `name` at `location`."""
        for node in sort_graph(results, self.nodes):
            labels = name or node.name(), location, ""
            if function := get_function_class(node):
                labels = function.__name__, _get_class_location(function), "rule"
            parents = [self.nodes[parent] for parent, _ in node.next_functions if parent]
            self.nodes[node] = GraphNode(*labels, parents, _concatenate_tensors(results))

    def record_gradients(
        self, node: Node, gradients: Sequence[Tensor | None], cotangents: Sequence[Tensor | None]
    ) -> None:
        """Record the gradients that pass through `node`. This is its backward hook."""
        self.nodes[node].non_finite_parents = [
            self.nodes[parent]
            for (parent, _), gradient in zip(node.next_functions, gradients, strict=True)
            if parent and gradient is not None and not np.isfinite(to_numpy(gradient)).all()
        ]
        self.nodes[node].cotangent = _concatenate_tensors(cotangents)


def trace_graph(operation: TorchOperation) -> list[GraphNode]:
    """Return the nodes of one forward and backward pass, in forward order."""
    with operation.substitute({}), torch_internals.disable_compilation(), ExitStack() as hooks:
        recorder = _GraphRecorder()
        for variable in operation.variables.values():
            recorder.add_leaf(variable, "input", "", "input")
        with recorder:
            outputs = operation.call()
        for output in outputs.values():
            recorder.record_nodes([output])
        nodes = sort_graph(outputs.values())
        for node in [node for node in nodes if node.next_functions]:
            hooks.enter_context(node.register_hook(partial(recorder.record_gradients, node)))
        cotangents = operation.convert_cotangents(outputs)
        for leaf, gradient in operation.backpropagate(outputs, cotangents, recorder.leaves).items():
            leaf.cotangent = to_numpy(gradient)
    return [recorder.nodes[node] for node in nodes] + recorder.conversions
