"""Framework-independent records of one run of a function."""

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxnn.check.backends.operation import Operation
from jaxnn.runtime.types import PyTree

CHECKER_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep


class RuleCall(NamedTuple):
    """One call of a custom derivative rule.

    Attributes:
        kind: The mechanism that defines the rule, such as "custom_vjp".
        source_location: The "file:line" of the rule's function.
        isolate: Returns the call as an operation, at the arguments that it received.
        details: A sentence on where the derivative is defined and where the rule was called.
        is_builtin: Whether the rule belongs to the framework.
        isolate_body: Returns the same operation, differentiated without the rule.
    """

    kind: str
    name: str
    source_location: str
    isolate: Callable[[], Operation]
    details: str = ""
    is_builtin: bool = False
    isolate_body: Callable[[], Operation] | None = None


@dataclass(eq=False)
class GraphNode:
    """An operation in the computation graph.

    Attributes:
        role: "input", "rule", "stop" if it stops the gradient, or "" for any other operation.
        cotangent: The gradient of `output`. It is None if it cannot be measured.
        non_finite_parents: The parents to which it passes a gradient that is not finite.
    """

    name: str
    source_location: str = ""
    role: str = ""
    parents: Sequence[GraphNode] = ()
    output: PyTree = 0.0
    cotangent: PyTree = None
    non_finite_parents: Sequence[GraphNode] = ()


def get_source_location(function: Callable[..., object]) -> str:
    """Return the "file:line" where `function` is defined, or "" if it is not Python code."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""
