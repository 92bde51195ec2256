"""Reads PyTorch's autograd graph. Each private attribute has a fallback that changes no verdict."""

import inspect
import sys
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from graphlib import TopologicalSorter

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import Node

from jaxnn.runtime.types import PyTree


def sort_graph(outputs: Iterable[object], excluded: Collection[Node] = ()) -> list[Node]:
    """Return the nodes behind the tensors `outputs` in topological order, up to `excluded`."""
    parents: dict[Node, list[Node]] = {}
    stack: list[PyTree] = [getattr(output, "grad_fn", None) for output in outputs]
    while stack:
        if (node := stack.pop()) and node not in parents and node not in excluded:
            parents[node] = [parent for parent, _ in node.next_functions]
            stack += parents[node]
    return [node for node in TopologicalSorter(parents).static_order() if node in parents]


def is_custom_node(node: Node) -> bool:
    """Return whether `node` belongs to an `autograd.Function` written in Python or C++."""
    return isinstance(node, FunctionCtx) or "CppNode" in node.name()


def get_function_class(node: Node) -> type[Function] | None:
    """Return the `autograd.Function` subclass that created `node`, if it is known."""
    return getattr(node, "_forward_cls", None)


def may_have_jvp(node: Node) -> bool:
    """Return False only if the custom `node` is known to have no forward-mode rule."""
    function = get_function_class(node)
    return isinstance(node, FunctionCtx) and (function is None or function.jvp is not Function.jvp)


def get_custom_op(function: type[Function]) -> tuple[str, PyTree] | None:
    """Return the name and backward function of the `torch.library` operator behind `function`."""
    variables = inspect.getclosurevars(inspect.unwrap(function.forward)).nonlocals
    backward = getattr(variables.get("info"), "_backward_fn", None)
    return (variables["op"].name(), backward) if backward else None


def has_accumulate_hook(tensor: Tensor) -> bool:
    """Return whether `tensor` is known to have a post-accumulate-grad hook."""
    return bool(getattr(tensor, "_post_accumulate_grad_hooks", None))


def is_inside_custom_forward() -> bool:
    """Return whether an `autograd.Function` is running. Unlike `no_grad`, it stops forward mode."""
    return not torch._C._is_fwd_grad_enabled()


def disable_compilation() -> AbstractContextManager[object]:
    """Return a context in which `torch.compile` runs eagerly, without importing the compiler."""
    is_loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_loaded else nullcontext()
