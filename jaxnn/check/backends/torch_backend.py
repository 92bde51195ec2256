"""A PyTorch function or module as an `Operation`. Imported only if the caller uses PyTorch."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import Function, forward_ad
from torch.overrides import TorchFunctionMode

from jaxnn.check.arrays import Arguments, NamedArrays, flatten_by_path, map_arrays
from jaxnn.check.backends.operation import Operation, Probe, find_owner
from jaxnn.check.backends.torch_probes import iterate_probes
from jaxnn.check.backends.torch_state import (
    Sandbox,
    Tensors,
    copy_arguments,
    copy_with_strides,
    has_overlapping_elements,
    is_inexact_tensor,
    to_numpy,
    to_tensor,
)
from jaxnn.check.compilation import TreeFunction
from jaxnn.check.diagnosis import torch_internals
from jaxnn.check.report import format_path_note
from jaxnn.runtime.types import PyTree


class TorchOperation(Operation):
    """`function(tensors)` as an operation of the leaf tensors `variables`, run inside `sandbox`.

    Attributes:
        nodes: The autograd graph of the first call.
        has_jvp: Whether a custom function may have a forward rule. PyTorch's own forward rules
            take a second to load, so they are not checked alone.
    """

    def __init__(
        self, function: Callable[[Tensors], Tensors], variables: Tensors, sandbox: Sandbox
    ) -> None:
        self.function, self.variables, self.sandbox, self.notes = function, variables, sandbox, []
        # PyTorch warns about any global module hook when it calls a compiled module.
        ignore_warnings = warnings.catch_warnings(action="ignore", category=UserWarning)
        with self.substitute({}), sandbox.record_module_calls(), ignore_warnings:
            self.inputs, outputs = map_arrays(to_numpy, variables), self.call()
            self.outputs = map_arrays(to_numpy, outputs)
        if any(output.requires_grad for output in outputs.values()):
            self.detached_outputs = [name for name in outputs if not outputs[name].requires_grad]
        self.is_promoted = sandbox.is_promoted
        self.nodes = torch_internals.sort_graph(outputs.values())
        self.has_custom_rules = any(map(torch_internals.is_custom_node, self.nodes))
        self.has_jvp = any(map(torch_internals.may_have_jvp, self.nodes))
        self.is_reentrant = any(node.name() == "CheckpointFunctionBackward" for node in self.nodes)
        self.graph_leaves = {node.variable for node in self.nodes if hasattr(node, "variable")}

    @contextmanager
    def substitute(self, inputs: NamedArrays) -> Iterator[None]:
        """Activate the sandbox, with the values in `inputs` assigned to the variables."""
        with self.sandbox.activate(self.variables.values()):
            for name, array in inputs.items():
                self.variables[name].data.copy_(to_tensor(array))
            yield

    def call(self, tensors: Tensors | None = None) -> Tensors:
        """Run the forward pass on `tensors`, by default the variables, in the active sandbox."""
        return self.function(copy_arguments(tensors or self.variables))

    def convert_cotangents(
        self, outputs: Tensors, cotangents: NamedArrays | None = None
    ) -> Tensors:
        """Return `cotangents`, by default the operation's own, as tensors like `outputs`."""
        arrays = cotangents or self.cotangents
        return {name: to_tensor(arrays[name]).to(output) for name, output in outputs.items()}

    def backpropagate(
        self, outputs: Tensors, cotangents: Tensors, leaves: PyTree = None, **options: bool
    ) -> PyTree:
        """Return the gradients of the dict `leaves`, by default the variables that require one."""
        names = [name for name, output in outputs.items() if output.requires_grad]
        roots, upstream = [outputs[n] for n in names], [cotangents[n] for n in names]
        leaves = leaves or {name: x for name, x in self.variables.items() if x.requires_grad}
        gradients: Iterable[Tensor | None] = [None] * len(leaves)
        if roots and self.is_reentrant:  # a reentrant checkpoint rejects `autograd.grad`
            for leaf in {*self.graph_leaves, *leaves.values()}:
                self.sandbox.assign(leaf, "grad", None)
            torch.autograd.backward(roots, upstream, **options)  # type: ignore[arg-type]
            gradients = [leaf.grad for leaf in leaves.values()]
        elif roots:
            inputs = [*leaves.values()]
            gradients = torch.autograd.grad(roots, inputs, upstream, allow_unused=True, **options)
        return {
            name: torch.zeros_like(leaf) if gradient is None else gradient
            for (name, leaf), gradient in zip(leaves.items(), gradients, strict=True)
        }

    def compute_outputs(self, inputs: NamedArrays) -> NamedArrays:
        try:
            with self.substitute(inputs):
                return map_arrays(to_numpy, self.call())
        except torch.linalg.LinAlgError as error:  # a finite-difference step left the domain
            raise ValueError(str(error)) from error

    def run_passes(self, inputs: NamedArrays, cotangents: NamedArrays) -> NamedArrays:
        with self.substitute(inputs):
            outputs = self.call()
            output_arrays = map_arrays(to_numpy, outputs)  # before `backward` can overwrite them
            gradients = self.backpropagate(outputs, self.convert_cotangents(outputs, cotangents))
            return output_arrays | map_arrays(to_numpy, gradients)

    def compute_jvp(self, tangents: NamedArrays) -> NamedArrays | None:
        if not self.has_jvp:
            return None
        with self.substitute({}), forward_ad.dual_level(), suppress(NotImplementedError):
            duals = {
                leaf: forward_ad.make_dual(leaf, to_tensor(tangents[name]).to(leaf))
                for name, leaf in self.variables.items()
            }
            caller = _Caller(self.sandbox.modules)
            parameters = {name: duals[p] for name, p in caller.named_parameters() if p in duals}
            call = partial(self.call, {name: duals[leaf] for name, leaf in self.variables.items()})
            outputs = torch.func.functional_call(caller, parameters, (call,))
            pairs = {name: forward_ad.unpack_dual(output) for name, output in outputs.items()}
            return {name: to_numpy(0 * x if dx is None else dx) for name, (x, dx) in pairs.items()}
        self.notes.append("One operation has no forward rule, so no forward rule was checked.")
        return None

    def iterate_probes(self) -> Iterable[Probe]:
        return iterate_probes(self)

    def find_intermediate_epsilon(self) -> float:
        with self.substitute({}), torch_internals.disable_compilation(), _EpsilonRecorder() as mode:
            self.call()
        return mode.epsilon

    def differentiate(self) -> Operation:
        def compute_gradients(tensors: Tensors) -> Tensors:
            outputs = self.call({name: tensors[name] for name in self.variables})
            upstream = {name: tensors[f"upstream of {name}"].to(x) for name, x in outputs.items()}
            gradients = self.backpropagate(outputs, upstream, create_graph=True)
            return {f"gradient of {name}": gradient for name, gradient in gradients.items()}

        with self.substitute({}):
            cotangents = self.convert_cotangents(self.call())
        leaves = {f"upstream of {name}": x.requires_grad_() for name, x in cotangents.items()}
        derivative = TorchOperation(compute_gradients, self.variables | leaves, self.sandbox)
        # The probes and the forward rules were checked at first order.
        derivative.has_custom_rules = derivative.has_jvp = False
        derivative.detached_outputs = ()
        return derivative


class _Caller(nn.ModuleList):
    """Calls a function, so that `functional_call` can replace the parameters of many modules."""

    def forward(self, function: Callable[[], Tensors]) -> Tensors:
        return function()


class _EpsilonRecorder(TorchFunctionMode):
    """Records the largest machine epsilon among the differentiable intermediate tensors."""

    epsilon = 0.0

    def __torch_function__(
        self, func: TreeFunction, types: object, args: PyTree = (), kwargs: PyTree = None
    ) -> PyTree:
        result = func(*args, **kwargs or {})
        # Inside a custom function no tensor requires a gradient, so all of them count.
        if is_inexact_tensor(result) and (result.requires_grad or not torch.is_grad_enabled()):
            self.epsilon = max(self.epsilon, torch.finfo(result.dtype).eps)
        return result


def _convert_to_pytree(result: PyTree) -> PyTree:
    """Convert PyTorch's containers to plain tuples and dicts, and Python floats to tensors."""
    if isinstance(result, tuple | list):
        return tuple(map(_convert_to_pytree, result))
    if isinstance(result, Mapping) or dataclasses.is_dataclass(result):
        fields = result if isinstance(result, Mapping) else vars(result)
        return {key: _convert_to_pytree(value) for key, value in fields.items()}
    return to_tensor(np.array(result)) if isinstance(result, float) else result


def _get_variable(tensor: Tensor, path: str, existing: set[Tensor]) -> Tensor:
    """Return `tensor` if it is an independent leaf that requires a gradient, or else a copy."""
    if tensor.layout != torch.strided:
        raise ValueError(
            f"{path} cannot be checked: it is sparse. Make it dense, or exclude it with argnums."
        )
    if has_overlapping_elements(tensor):
        return tensor.detach().contiguous().requires_grad_()
    is_independent = tensor.is_leaf and tensor.requires_grad and tensor not in existing
    return tensor if is_independent else copy_with_strides(tensor).requires_grad_()


def build_operation(
    f: PyTree, arguments: Arguments, *, promote: bool, default_owner: object = None
) -> TorchOperation:
    """Return `f` as an operation of the selected tensors and of the parameters of its modules.

    Without `argnums`, and as in `gradcheck`, tensors that do not require a gradient are constants
    if another one does. If `f` is not a module, it may use the parameters of `default_owner`.
    """
    if isinstance(f, type) and issubclass(f, Function):
        f = f.apply  # type: ignore[attr-defined]
    leaves = arguments.leaves
    owners = [*leaves.items(), ("", default_owner), ("", find_owner(f))]
    modules = {path: owner for path, owner in owners if isinstance(owner, nn.Module)}
    generators = [leaf for leaf in leaves.values() if isinstance(leaf, torch.Generator)]
    bound = [*f.args, *f.keywords.values()] if isinstance(f, partial) else []
    sandbox = Sandbox(modules.values(), [*generators, *bound], promote)
    tensors = {
        path: leaf if isinstance(leaf, Tensor) else torch.from_numpy(leaf.copy())
        for path, leaf in leaves.items()
        if isinstance(leaf, Tensor | np.ndarray)
    }
    paths = [path for path in arguments.selected if is_inexact_tensor(tensors.get(path))]
    if not arguments.has_argnums:
        paths = [path for path in paths if tensors[path].requires_grad] or paths

    parameter_names, constant_paths = dict[Tensor, str](), [p for p in leaves if p not in modules]
    for path, module in modules.items():
        for name, parameter in module.named_parameters(path):
            if parameter.requires_grad and path in ("", *arguments.selected):
                parameter_names.setdefault(parameter, name)
            else:
                constant_paths.append(name)
    variables: Tensors = {}
    for path in paths:
        existing = {*parameter_names, *variables.values()}
        variables[path] = _get_variable(tensors[path], path, existing)
    variables |= {name: parameter for parameter, name in parameter_names.items()}
    is_inexact: dict[str, bool] = {}

    def call_function(inputs: Tensors) -> Tensors:
        constants = {p: sandbox.copy_tensor(x) for p, x in tensors.items() if p not in inputs}
        result = _convert_to_pytree(f(*arguments.unflatten(constants | inputs)))
        results = flatten_by_path(result, "output").items()
        return {p: x for p, x in results if is_inexact.setdefault(p, is_inexact_tensor(x))}

    operation = TorchOperation(call_function, variables, sandbox)
    non_leaf_paths = [path for path in paths if tensors[path].grad_fn]
    if shared := [path for path in non_leaf_paths if tensors[path].grad_fn in operation.nodes]:
        raise ValueError(
            f"f closes over argument {shared[0]}, so it must be a leaf tensor. Detach it."
        )
    overlapping_paths = [path for path in paths if has_overlapping_elements(tensors[path])]
    hooked_paths = [name for name, x in variables.items() if torch_internals.has_accumulate_hook(x)]
    operation.note_constants(constant_paths, is_inexact)
    operation.notes += [
        *format_path_note("Detached from their history and hooks", non_leaf_paths),
        *format_path_note("Made contiguous, because their elements overlap", overlapping_paths),
        *format_path_note("Not checked: the post-accumulate-grad hooks of", hooked_paths),
    ]
    if closed_over := operation.graph_leaves - set(variables.values()):
        operation.notes.append(
            f"Not checked: the tensors that f closes over, {len(closed_over)} of which require a "
            "gradient. To check one, also pass it, or its module, as an argument."
        )
    return operation
