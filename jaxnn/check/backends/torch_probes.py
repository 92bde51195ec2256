"""Runs a PyTorch backward pass under the conditions that it meets inside a larger model."""

import warnings
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from jaxnn.check.arrays import NamedArrays, map_arrays
from jaxnn.check.backends.operation import Probe
from jaxnn.check.backends.torch_state import Tensors, copy_arguments, to_numpy

if TYPE_CHECKING:
    from jaxnn.check.backends.torch_backend import TorchOperation

ROW_PADDING = 16  # in elements, so that padded rows keep their alignment


class _DropGradient(torch.autograd.Function):
    """The identity, whose backward pass returns an undefined gradient."""

    @staticmethod
    def forward(ctx: FunctionCtx, tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: FunctionCtx, *upstream: Tensor) -> None:
        """Return None."""


def _reverse_strides(tensor: Tensor) -> Tensor:
    """Return the same values in column-major order, with a gap after each element."""
    axes = tuple(reversed(range(tensor.ndim)))
    return torch.stack([tensor.permute(axes)] * 2, dim=-1)[..., 0].permute(axes)


def _pad_rows(tensor: Tensor) -> Tensor:
    """Return the same values as a slice of a wider tensor, as the gradient of `cat` is."""
    padded = torch.nn.functional.pad(torch.atleast_1d(tensor), (0, ROW_PADDING))
    return padded[..., :-ROW_PADDING].view(tensor.shape)


def _run_passes(
    operation: TorchOperation,
    relayout: Callable[[Tensor], Tensor] = Tensor.contiguous,
    unused_names: Collection[str] = (),
) -> Tensors:
    """Return the gradients, and the cotangents as the backward pass left them."""
    outputs = operation.call()
    outputs |= {name: _DropGradient.apply(outputs[name]) for name in unused_names}
    cotangents = {name: relayout(x) for name, x in operation.convert_cotangents(outputs).items()}
    return operation.backpropagate(outputs, cotangents) | cotangents


def _read_arguments_after_forward(operation: TorchOperation) -> Tensors:
    """Return the arguments for which autograd recorded no in-place operation."""
    arguments = copy_arguments(operation.variables)
    nodes = {name: tensor.grad_fn for name, tensor in arguments.items() if tensor.grad_fn}
    operation.function(arguments)
    return {name: arguments[name] for name in nodes if arguments[name].grad_fn is nodes[name]}


def _run_backward_twice(operation: TorchOperation) -> Tensors:
    outputs = operation.call()
    try:
        operation.backpropagate(outputs, operation.convert_cotangents(outputs), retain_graph=True)
    except RuntimeError:  # torch.compile rejects retain_graph once it has donated buffers
        operation.notes.append("Not checked: a second backward pass, as retain_graph raises.")
        return {}
    return operation.backpropagate(outputs, operation.convert_cotangents(outputs))


def _run_with_one_variable(operation: TorchOperation, name: str) -> Tensors:
    for other_name, variable in operation.variables.items():
        operation.sandbox.assign(variable, "requires_grad", other_name == name)
    try:
        outputs = {} if operation.is_reentrant else operation.call()
    except RuntimeError:  # for example, f calls autograd.grad on another argument
        outputs = {}
    if not outputs:
        operation.notes.append("Not checked: each argument alone requiring a gradient.")
        return {}
    return operation.backpropagate(outputs, operation.convert_cotangents(outputs))


def iterate_probes(operation: TorchOperation) -> Iterator[Probe]:
    """Yield a probe for each condition that a single forward and backward pass does not cover."""

    def run_in_sandbox(function: Callable[..., Tensors], **options: object) -> NamedArrays:
        # Module backward hooks warn when no input requires a gradient.
        ignore_warnings = warnings.catch_warnings(action="ignore", category=UserWarning)
        with operation.substitute({}), ignore_warnings:
            return map_arrays(to_numpy, function(operation, **options))

    yield Probe(
        "it modifies this output's upstream gradient in place, which other operations may share",
        partial(run_in_sandbox, _run_passes),
        operation.cotangents,
    )
    yield Probe(
        "its forward pass overwrites this argument without calling ctx.mark_dirty",
        partial(run_in_sandbox, _read_arguments_after_forward),
        operation.inputs,
    )
    for relayout in (_reverse_strides, _pad_rows):
        yield Probe(
            "it needs a contiguous upstream gradient, which it will not always get: call "
            "contiguous on it, and use reshape instead of view",
            partial(run_in_sandbox, _run_passes, relayout=relayout),
            operation.gradients,
        )
    yield Probe(
        "it is wrong in a second backward pass (retain_graph=True): the first changes saved state",
        partial(run_in_sandbox, _run_backward_twice),
        operation.gradients,
    )
    for name in operation.variables if len(operation.variables) > 1 else []:
        yield Probe(
            f"it is wrong when only {name} requires a gradient: check ctx.needs_input_grad",
            partial(run_in_sandbox, _run_with_one_variable, name=name),
            operation.gradients,
        )
    yield Probe(
        "it is wrong when no output receives a gradient, so that the upstream one is None or zero",
        partial(run_in_sandbox, _run_passes, unused_names=operation.outputs),
        map_arrays(np.zeros_like, operation.gradients),
    )
    for name, cotangent in operation.cotangents.items() if len(operation.outputs) > 1 else []:
        yield Probe(
            f"it is wrong when {name} is unused, so that its upstream gradient is None",
            partial(run_in_sandbox, _run_passes, unused_names=[name]),
            operation.compute_vjp(operation.inputs, operation.cotangents | {name: 0 * cotangent}),
        )
