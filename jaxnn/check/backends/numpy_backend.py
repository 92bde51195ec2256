"""A function with a separate `backward(upstream, *args)` as an `Operation`."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxnn.check.arrays import (
    Arguments,
    NamedArrays,
    flatten_by_path,
    has_inexact_dtype,
    map_arrays,
)
from jaxnn.check.backends.operation import Operation
from jaxnn.check.compilation import TreeFunction
from jaxnn.runtime.types import PyTree


class NumpyOperation(Operation):
    """The pair `f` and `backward`.

    Args:
        promote: Whether to convert all floating-point arrays to 64 bits.
        convert: `np.conj` if `backward` follows JAX's convention for complex gradients, and
            `np.copy` if it follows PyTorch's.
    """

    def __init__(
        self,
        f: TreeFunction,
        arguments: Arguments,
        *,
        backward: TreeFunction,
        convert: TreeFunction,
        promote: bool,
    ) -> None:
        self.f, self.backward, self.arguments, self.convert = f, backward, arguments, convert
        leaves, self.arrays = arguments.leaves, arguments.get_arrays(promote)
        self.is_promoted = arguments.changes_dtypes(self.arrays)
        self.inputs = {path: x for path, x in self.arrays.items() if path in arguments.selected}
        results = flatten_by_path(f(*self._copy_arguments(self.inputs)), "output")
        self.outputs = {p: np.array(x) for p, x in results.items() if has_inexact_dtype(x, p)}
        # A Python float for which `backward` returns no gradient is a constant.
        if scalar_paths := {path for path in self.inputs if type(leaves[path]) is float}:
            for path in scalar_paths - self._run_backward(self.inputs, {}).keys():
                del self.inputs[path]
        self.notes = []
        self.note_constants(leaves, results)

    def _copy_arguments(self, inputs: NamedArrays) -> Sequence[PyTree]:
        constants = {p: x for p, x in self.arguments.leaves.items() if type(x) is np.ndarray}
        return self.arguments.unflatten_copies(constants | self.arrays | self.round_inputs(inputs))

    def _select_outputs(self, result: PyTree) -> NamedArrays:
        results = flatten_by_path(result, "output")
        return {name: np.array(results[name]) for name in self.outputs}

    def compute_outputs(self, inputs: NamedArrays) -> NamedArrays:
        return self._select_outputs(self.f(*self._copy_arguments(inputs)))

    def _run_backward(self, inputs: NamedArrays, cotangents: NamedArrays) -> NamedArrays:
        """Return the outputs, and the gradients that `backward` returns by argument path."""
        result = self.f(*self._copy_arguments(inputs))  # `backward` may read state that `f` saved
        outputs, args = self._select_outputs(result), self._copy_arguments(inputs)
        cotangents = map_arrays(self.convert, cotangents)
        upstream = [
            np.array(cotangents.get(name, np.zeros_like(leaf)), np.asarray(leaf).dtype)[()]
            for name, leaf in flatten_by_path(result, "output").items()
        ]
        gradients = self.backward(jax.tree.unflatten(jax.tree.structure(result), upstream), *args)

        # It may return a gradient for every argument, or only for the differentiable ones.
        indices = range(len(args))
        inexact, selected = (
            [index for index in indices if any(path.startswith(f"[{index}]") for path in paths)]
            for paths in (self.arrays, self.inputs)
        )
        non_scalar = [index for index in inexact if type(args[index]) is not float]
        candidates = []
        for subset in (indices, inexact, non_scalar, selected):
            if isinstance(gradients, tuple | list) and len(gradients) == len(subset):
                candidates.append(flatten_by_path(dict(zip(subset, gradients, strict=True))))
            if len(subset) == 1:
                candidates.append(flatten_by_path({subset[0]: gradients}))
        best = max(candidates, key=lambda paths: len(paths.keys() & inputs.keys()), default={})
        if not candidates or best.keys() - self.arguments.leaves.keys():
            raise ValueError(
                f"backward must return a gradient, or None, for each of the {len(args)} arguments, "
                f"with the same pytree structure; got {jax.tree.structure(gradients)}"
            )
        return outputs | {
            path: np.asarray(self.convert(best[path])) for path in best.keys() & inputs
        }

    def run_passes(self, inputs: NamedArrays, cotangents: NamedArrays) -> NamedArrays:
        return map_arrays(np.zeros_like, self.inputs) | self._run_backward(inputs, cotangents)

    def differentiate(self) -> Operation:
        raise NotImplementedError("backward= defines no second derivative.")
