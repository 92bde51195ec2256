"""Runs PyTorch code on the caller's own tensors and modules, and restores them afterwards.

A tensor keeps its identity, and therefore its hooks and every reference to it, while its `data`
points to a temporary copy with the same strides. The caller's storage is never written.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor, nn

from jaxnn.check.arrays import promote_to_float64

type Tensors = dict[str, Tensor]

ALIGNMENT = 16  # in elements: a copy keeps the storage offset modulo this value


def is_inexact_tensor(value: object) -> bool:
    """Return whether `value` is a floating-point or complex tensor."""
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Return a dense copy of `tensor` on the host, in the same dtype."""
    tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
    if tensor.itemsize < 4:  # PyTorch cannot export bfloat16 or float8 to NumPy
        dtype = jnp.dtype(str(tensor.dtype).removeprefix("torch."))
        return tensor.float().numpy(force=True).astype(dtype)
    return tensor.numpy(force=True).copy()


def to_tensor(array: np.ndarray) -> Tensor:
    """Return a contiguous 64-bit copy of `array` on the CPU."""
    return torch.from_numpy(promote_to_float64(array).copy())


def has_overlapping_elements(tensor: Tensor) -> bool:
    """Return whether elements of `tensor` may share memory, as after `expand` or `unfold`."""
    extent = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += (size - 1) * stride
    return False


def copy_with_strides(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return a detached copy of `tensor`, with the same strides and alignment."""
    tensor, dtype = tensor.detach(), dtype or tensor.dtype
    is_strided = tensor.layout == torch.strided and tensor.numel()
    if not is_strided or (tensor.is_contiguous() and not tensor.storage_offset()):
        return tensor.to(dtype, copy=True)
    offset = int(tensor.storage_offset())
    new_offset = min(offset, ALIGNMENT + offset % ALIGNMENT)
    extent = new_offset + 1 + int(np.subtract(tensor.shape, 1) @ tensor.stride())
    storage = tensor.as_strided((extent,), (1,), offset - new_offset).to(dtype, copy=True)
    return storage.as_strided(tensor.shape, tensor.stride(), new_offset).detach()


def copy_arguments(tensors: Tensors) -> Tensors:
    """Return differentiable copies of all but parameters, since a function may work in place."""
    return {
        name: x if isinstance(x, nn.Parameter) else copy_with_strides(x).copy_(x)
        for name, x in tensors.items()
    }


class Sandbox:
    """The state that a function can reach: its modules, their tensors, and random generators.

    Attributes:
        values: Objects outside the modules. The tensors and generators among them are restored.
        promote: Whether floating-point tensors are given a 64-bit dtype while it is active.
        is_promoted: Whether that has changed the dtype of any tensor.
    """

    def __init__(
        self, modules: Iterable[nn.Module], values: Iterable[object], promote: bool
    ) -> None:
        self.modules = list(dict.fromkeys(part for module in modules for part in module.modules()))
        self.values, self.promote, self.is_promoted = list(values), promote, False
        self._stack, self._swapped = ExitStack(), set[Tensor]()

    @contextmanager
    def activate(self, variables: Iterable[Tensor]) -> Iterator[None]:
        """Undo on exit all changes to the state. Dropout therefore keeps one mask across calls."""
        device_generators = *torch.cuda.default_generators, *torch.xpu.default_generators
        with self._stack:
            self._swapped.clear()
            self._stack.callback(torch.clear_autocast_cache)  # it holds casts of the swapped data
            values = torch.default_generator, *device_generators, *self.values, *variables
            self._protect_state(self.modules, values)
            yield

    def record_module_calls(self) -> torch.utils.hooks.RemovableHandle:
        """Return a context manager that adds each module to the state when it is first called."""

        def add_module(module: nn.Module, _: object) -> None:
            if not torch.compiler.is_compiling() and module not in self.modules:
                parts = [part for part in module.modules() if part not in self.modules]
                self.modules += parts
                self._protect_state(parts, ())

        return nn.modules.module.register_module_forward_pre_hook(add_module)

    def copy_tensor(self, tensor: Tensor) -> Tensor:
        """Return a detached copy of `tensor`, promoted if the sandbox promotes."""
        is_promoted = self.promote and is_inexact_tensor(tensor)
        wide_dtype = torch.complex128 if tensor.is_complex() else torch.float64
        self.is_promoted |= is_promoted and tensor.dtype != wide_dtype
        return copy_with_strides(tensor, wide_dtype if is_promoted else None)

    def assign(self, tensor: Tensor, attribute: str, value: object) -> None:
        """Set an attribute of `tensor` until exit."""
        self._stack.callback(setattr, tensor, attribute, getattr(tensor, attribute))
        setattr(tensor, attribute, value)

    def _protect_state(self, modules: Iterable[nn.Module], others: Iterable[object]) -> None:
        """Save the attributes of `modules`, and all tensors and generators, until exit."""
        values = list(others)
        for module in modules:
            attributes = vars(module)
            self._stack.callback(attributes.update, attributes.copy())
            self._stack.callback(attributes.clear)
            attributes |= {
                key: x.copy() for key, x in attributes.items() if type(x) in (dict, list)
            }
            values += *module.parameters(False), *module.buffers(False), *attributes.values()
        for value in values:
            if isinstance(value, torch.Generator):
                self._stack.callback(value.set_state, value.get_state())
            elif isinstance(value, Tensor) and value.is_leaf and value not in self._swapped:
                self._swapped.add(value)
                self.assign(value, "requires_grad", value.requires_grad)
                self.assign(value, "grad", None)
                self.assign(value, "data", self.copy_tensor(value))
