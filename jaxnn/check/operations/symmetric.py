"""Functions that read only one triangle of a symmetric matrix, such as `cholesky` and `eigh`.

By convention, their gradient is valid only for symmetric perturbations.
"""

from collections.abc import Collection

import numpy as np

from jaxnn.check.arrays import NamedArrays, compute_max_norm, map_arrays, promote_to_float64
from jaxnn.check.backends.operation import Operation


def symmetrize_arrays(arrays: NamedArrays, names: Collection[str]) -> NamedArrays:
    """Return `arrays` with the matrices `names` replaced by their Hermitian parts."""
    return arrays | {name: (arrays[name] + arrays[name].conj().mT) / 2 for name in names}


def find_triangular_inputs(operation: Operation) -> list[str]:
    """Return the names of the symmetric inputs of which exactly one triangle is ignored."""
    inputs = map_arrays(promote_to_float64, operation.inputs)

    def is_ignored(name: str, mask: np.ndarray) -> bool:
        perturbed = inputs[name] + 1e-6 * mask * compute_max_norm(inputs[name])
        outputs = operation.compute_outputs(inputs | {name: perturbed})
        return all(np.array_equal(outputs[key], operation.outputs[key]) for key in outputs)

    square = {name: x for name, x in inputs.items() if x.ndim > 1 and x.shape == x.mT.shape}
    masks = {
        name: np.tri(x.shape[-1], k=-1)
        for name, x in square.items()
        if compute_max_norm(x - x.conj().mT) <= 2e-6 * compute_max_norm(x)
    }
    return [name for name, x in masks.items() if is_ignored(name, x) != is_ignored(name, x.T)]
