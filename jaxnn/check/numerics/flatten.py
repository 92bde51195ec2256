"""A scalar function of named arrays and its claimed gradient, as functions of a float64 vector."""

from collections.abc import Callable, Mapping
from functools import cached_property
from types import EllipsisType

import numpy as np

from jaxnn.check.arrays import NamedArrays, map_arrays, promote_to_float64
from jaxnn.check.diagnosis.error_patterns import describe_shape_error
from jaxnn.check.report import Failure, Report, find_non_finite, format_path_note
from jaxnn.runtime.types import PyTree

type GradientFunction = Callable[[NamedArrays], Mapping[str, PyTree]]
type Index = int | slice | np.ndarray | EllipsisType
type Step = float | np.ndarray

# Attention masks often use the largest float32 as infinity, so it is treated as non-finite.
MAX_FINITE_VALUE = float(np.finfo(np.float32).max)


class FlatGradientProblem:
    """A scalar function `value_fn` and its claimed `gradient_fn`, at the point `arrays`.

    The gradient at a complex `x + iy` is `df/dx + i df/dy`, as in PyTorch.

    Attributes:
        point: The arrays as one vector. A complex number takes two elements.
        spans: The slice of that vector for each non-empty array.
        is_masked: The non-finite elements. They are held constant, and are 0 in `point`.
    """

    def __init__(
        self,
        value_fn: Callable[[NamedArrays], float],
        gradient_fn: GradientFunction,
        arrays: NamedArrays,
    ) -> None:
        self.value_fn, self.gradient_fn = value_fn, gradient_fn
        self.arrays = map_arrays(promote_to_float64, arrays)
        vectors = {path: x.ravel().view(float) for path, x in self.arrays.items() if x.size}
        ends = dict(zip(vectors, np.cumsum([*map(len, vectors.values())]).tolist(), strict=True))
        self.spans = {path: slice(end - len(vectors[path]), end) for path, end in ends.items()}
        self.original_point = np.concatenate([*vectors.values()])
        self.is_masked = ~(np.abs(self.original_point) < MAX_FINITE_VALUE)
        self.point = np.where(self.is_masked, 0, self.original_point)
        masked_paths = [path for path, span in self.spans.items() if self.is_masked[span].any()]
        self.notes = format_path_note("Non-finite elements were held constant in", masked_paths)

    @cached_property
    def value(self) -> float:
        return self.value_fn(self.perturb_arrays())

    @cached_property
    def gradients(self) -> Mapping[str, PyTree]:
        return self.gradient_fn(self.perturb_arrays())

    def perturb_arrays(self, index: Index = 0, step: Step = 0) -> NamedArrays:
        """Return new arrays, with `step` added to the elements `index` of the vector."""
        point = self.original_point.copy()
        point[index] += step  # a masked element is too large for this to change it
        return self.arrays | {
            path: point[span].view(self.arrays[path].dtype).reshape(self.arrays[path].shape)
            for path, span in self.spans.items()
        }

    def flatten_gradients(self, gradients: Mapping[str, PyTree]) -> np.ndarray:
        """Return `gradients` as a vector like `point`."""
        vector = np.empty(len(self.point))
        for path, span in self.spans.items():
            gradient, is_complex = np.ravel(gradients[path]), self.arrays[path].dtype.kind == "c"
            vector[span] = np.array(gradient, complex).view(float) if is_complex else gradient.real
        return np.where(self.is_masked, 0, vector)

    def compute_value(self, index: Index, step: Step) -> float:
        """Return the value at the perturbed arrays, or NaN outside the function's domain."""
        try:
            return self.value_fn(self.perturb_arrays(index, step))
        except ArithmeticError, ValueError:  # for example math.log(-1)
            return np.nan

    def compute_gradient(self, index: Index, step: Step) -> np.ndarray:
        """Return the claimed gradient at the perturbed arrays, or NaNs outside the domain."""
        try:
            return self.flatten_gradients(self.gradient_fn(self.perturb_arrays(index, step)))
        except ArithmeticError, ValueError:
            return np.full(len(self.point), np.nan)

    def check_results(self, rtol: float = 1e-6) -> Report:
        """Return a report that is `ok` if the results are finite, well-formed and repeatable.

        Two calls may differ by `rtol`, as sums that are accumulated in any order do.
        """
        if not np.isfinite(self.value):
            failure = Failure("", None, f"the function's value is {self.value}", is_finite=False)
            return Report(find_non_finite(self.arrays, "parameter") or (failure,))
        problems = {path: self._describe_defect(path) for path in [*self.spans, *self.gradients]}
        if failures := tuple(Failure(path, None, text) for path, text in problems.items() if text):
            return Report(failures)
        if not np.isfinite(self.flatten_gradients(self.gradients)).all():
            unmasked = {
                path: np.where(abs(self.arrays[path]) < MAX_FINITE_VALUE, self.gradients[path], 0)
                for path in self.spans
            }
            return Report(find_non_finite(unmasked, "gradient"))
        if not abs(self.value - self.compute_value(0, 0)) <= rtol * abs(self.value):
            return Report(inconclusive="the function is not deterministic. Fix its random seed")
        return Report()

    def _describe_defect(self, path: str) -> str | None:
        """Describe what is wrong with the structure, shape or dtype of the gradient at `path`."""
        if path not in self.arrays:
            return "wrong structure: no such parameter"
        if path not in self.gradients:
            return "wrong structure: it has no gradient"
        array, gradient = self.arrays[path], np.asarray(self.gradients[path])
        if gradient.shape != array.shape:
            return describe_shape_error(gradient.shape, array.shape)
        if gradient.dtype.kind == "c" and array.dtype.kind != "c":
            rounding_error = 100 * np.finfo(gradient.dtype).eps * np.abs(gradient).max(initial=0)
            if not (np.abs(gradient.imag) <= rounding_error).all():  # an FFT leaves this much
                return "a non-zero imaginary part in the gradient of a real array"
        return None
