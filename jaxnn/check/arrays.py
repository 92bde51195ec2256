"""Helpers for the arrays and pytrees that the checker receives."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn.runtime.process.fork_guard import check_not_forked
from jaxnn.runtime.types import ArrayLike, PyTree

type NamedArrays = dict[str, np.ndarray]


@contextmanager
def enable_float64() -> Iterator[None]:
    """Enable float64 and full-precision matmuls in this thread, and silence NumPy's warnings."""
    check_not_forked()
    with jax.enable_x64(True), jax.default_matmul_precision("highest"), np.errstate(all="ignore"):
        yield


def is_inexact_array(leaf: object) -> bool:
    """Return whether `leaf` is a floating-point or complex array of NumPy or JAX."""
    is_array = isinstance(leaf, np.ndarray | np.generic | jax.Array)
    return is_array and jnp.issubdtype(leaf.dtype, jnp.inexact)  # type: ignore[attr-defined]


def has_inexact_dtype(leaf: object, path: str = "") -> bool:
    """Return whether `leaf` is floating-point or complex. Raise for an unsupported array-like."""
    if isinstance(leaf, np.ndarray | np.generic | jax.Array):
        if not np.ma.isMaskedArray(leaf) and leaf.dtype != object:
            return is_inexact_array(leaf)
    elif not (hasattr(leaf, "__array__") or hasattr(leaf, "toarray")):
        return isinstance(leaf, float | complex)
    raise ValueError(
        f"{path or 'The argument'} cannot be checked: it is a {type(leaf).__name__}, not a numeric "
        "NumPy or JAX array. Convert it, or close over it to hold it constant."
    )


def promote_to_float64(array: ArrayLike) -> np.ndarray:
    """Return `array` on the host as float64, or as complex128 if it is complex."""
    return np.asarray(array, np.complex128 if np.iscomplexobj(array) else np.float64)


def flatten_by_path(tree: PyTree, prefix: str = "") -> dict[str, PyTree]:
    """Return the leaves of `tree`, keyed by `prefix` and their formatted paths."""
    leaves = jax.tree.leaves_with_path(tree)
    return {prefix + jax.tree_util.keystr(path): leaf for path, leaf in leaves}


def map_arrays[T](function: Callable[[T], ArrayLike], arrays: Mapping[str, T]) -> NamedArrays:
    """Return the result of `function` for each array, in the same order."""
    return {name: np.asarray(function(array)) for name, array in arrays.items()}


def compute_max_norm(array: ArrayLike) -> float:
    """Return the largest absolute value among the finite elements of `array`."""
    magnitudes = np.abs(promote_to_float64(array))
    return float(magnitudes.max(initial=0, where=np.isfinite(magnitudes)))


def find_max_index(array: np.ndarray) -> tuple[int, ...]:
    """Return the multi-dimensional index of the first largest element of `array`."""
    return tuple(map(int, np.unravel_index(array.argmax(), array.shape)))


def copy_like(array: np.ndarray, original: PyTree) -> PyTree:
    """Return a copy of `array` with the type, device and memory order of `original`."""
    if isinstance(original, jax.Array):
        return jax.device_put(array, original.sharding if original.committed else None)
    if isinstance(original, np.ndarray):
        return np.array(array, order="F" if original.flags.fnc else "C")
    return array[()] if isinstance(original, np.generic) else array.item()


class Arguments:
    """The positional arguments of a call, flattened.

    Attributes:
        leaves: The leaves by path. A path starts with the parameter's name if `names` covers all
            arguments, and otherwise with the argument's index in brackets.
        selected: The paths inside the arguments that `argnums` selects, by default all.
    """

    def __init__(
        self,
        args: Sequence[PyTree],
        argnums: Collection[int] | None = None,
        names: Sequence[str] = (),
    ) -> None:
        self.structure, self.has_argnums = jax.tree.structure(tuple(args)), argnums is not None
        self.leaves, self.selected = dict[str, PyTree](), list[str]()
        for index, tree in enumerate(args):
            leaves = flatten_by_path(
                tree, names[index] if len(names) >= len(args) else f"[{index}]"
            )
            self.leaves |= leaves
            self.selected += leaves if argnums is None or index in argnums else []

    def get_arrays(self, promote: bool = False) -> NamedArrays:
        """Return the inexact arrays and the selected inexact scalars, in 64 bits if `promote`."""
        leaves = {
            path: leaf
            for path, leaf in self.leaves.items()
            if (has_inexact_dtype(leaf, path) if path in self.selected else is_inexact_array(leaf))
        }
        return map_arrays(promote_to_float64, leaves) if promote else map_arrays(np.asarray, leaves)

    def changes_dtypes(self, arrays: NamedArrays) -> bool:
        """Return whether any of `arrays` has another dtype than the leaf with the same path."""
        return any(x.dtype != getattr(self.leaves[p], "dtype", x.dtype) for p, x in arrays.items())

    def unflatten(self, replacements: Mapping[str, PyTree]) -> Sequence[PyTree]:
        """Return the arguments, with the leaves whose paths are in `replacements` replaced."""
        leaves = [replacements.get(path, leaf) for path, leaf in self.leaves.items()]
        return jax.tree.unflatten(self.structure, leaves)

    def unflatten_copies(self, arrays: NamedArrays) -> Sequence[PyTree]:
        """Return arguments that hold copies of `arrays`, so that a function may overwrite them."""
        return self.unflatten({path: copy_like(x, self.leaves[path]) for path, x in arrays.items()})
