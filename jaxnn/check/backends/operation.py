"""The framework-independent interface of a function under test."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from functools import cached_property, partial
from types import MethodType
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxnn.check.arrays import NamedArrays, map_arrays, promote_to_float64
from jaxnn.check.compilation import TreeFunction
from jaxnn.check.report import format_path_note

MAX_OUTPUT_WEIGHT = 100  # larger outputs get smaller cotangents, so that they do not dominate


class Probe(NamedTuple):
    """A computation, and the `problem` to report if a result differs from that in `expected`."""

    problem: str
    compute: Callable[[], NamedArrays]
    expected: NamedArrays


class Operation(ABC):
    """A function from named floating-point inputs to named floating-point outputs.

    No output has the name of an input. Complex gradients follow PyTorch's convention.

    Attributes:
        inputs: The arrays to differentiate, in the dtypes that the function receives.
        outputs: The results for `inputs`.
        notes: What is held constant or is not checked.
        detached_outputs: The names of the outputs that the function declares non-differentiable.
        is_promoted: Whether any of the caller's arrays was converted to a 64-bit dtype.
        has_custom_rules: Whether the backward pass may run code other than the framework's.
    """

    inputs: NamedArrays
    outputs: NamedArrays
    notes: list[str]
    detached_outputs: Collection[str] = ()
    is_promoted = False
    has_custom_rules = True

    @cached_property
    def cotangents(self) -> NamedArrays:
        return self.sample_cotangents(np.random.default_rng(0))

    @cached_property
    def first_pass(self) -> NamedArrays:
        return self.run_passes(self.inputs, self.cotangents)

    @cached_property
    def gradients(self) -> NamedArrays:
        return {name: promote_to_float64(self.first_pass[name]) for name in self.inputs}

    @cached_property
    def epsilon(self) -> float:
        """The machine epsilon of the least precise dtype that the function is known to use."""
        dtypes = {array.dtype for array in (self.inputs | self.outputs).values()}
        return max(float(jnp.finfo(dtype).eps) for dtype in dtypes)

    @property
    def differentiable_outputs(self) -> NamedArrays:
        return {name: x for name, x in self.outputs.items() if name not in self.detached_outputs}

    def sample_cotangents(self, rng: np.random.Generator) -> NamedArrays:
        """Return random upstream gradients that are exact in the outputs' dtypes.

        They have either sign and are bounded away from 0, except that they are 0 for infinite
        elements and for detached outputs.
        """
        cotangents = {}
        for name, output in self.outputs.items():
            parts = rng.uniform(-1, 1, (1 + (output.dtype.kind == "c"), *output.shape))
            parts += np.copysign(0.6, parts)
            weights = parts[0] + 1j * parts[1] if len(parts) == 2 else parts[0]
            weights = weights / np.fmax(1, abs(promote_to_float64(output)) / MAX_OUTPUT_WEIGHT)
            cotangents[name] = np.asarray(
                weights * (name not in self.detached_outputs), output.dtype
            )
        return map_arrays(promote_to_float64, cotangents)

    def round_inputs(self, inputs: NamedArrays) -> NamedArrays:
        """Return `inputs` as the function would receive them, in the dtypes of `self.inputs`."""
        return {name: np.asarray(inputs[name], array.dtype) for name, array in self.inputs.items()}

    def compute_vjp(self, inputs: NamedArrays, cotangents: NamedArrays) -> NamedArrays:
        """Return the vector-Jacobian product: the gradient of each input, in float64."""
        results = self.run_passes(inputs, cotangents)
        return {name: promote_to_float64(results[name]) for name in self.inputs}

    def note_constants(self, argument_paths: Iterable[str], output_paths: Iterable[str]) -> None:
        """List in `notes` the arguments and outputs among these that are not differentiated."""
        constants = [path for path in argument_paths if path not in self.inputs]
        differentiable = self.differentiable_outputs
        outputs = [x.removeprefix("output") for x in output_paths if x not in differentiable]
        self.notes += format_path_note("Held constant", constants)
        self.notes += format_path_note("Outputs with no gradient", outputs)

    @abstractmethod
    def compute_outputs(self, inputs: NamedArrays) -> NamedArrays:
        """Run the forward pass."""

    @abstractmethod
    def run_passes(self, inputs: NamedArrays, cotangents: NamedArrays) -> NamedArrays:
        """Run both passes. Return the outputs, and the gradients under their inputs' names."""

    @abstractmethod
    def differentiate(self) -> Operation:
        """Return the VJP as an operation of the inputs and the cotangents."""

    def compute_jvp(self, tangents: NamedArrays) -> NamedArrays | None:
        """Return the Jacobian-vector product at `inputs`, or None if there is no rule to check."""
        return None

    def iterate_probes(self) -> Iterable[Probe]:
        """Yield the consistency checks that are specific to the framework."""
        return ()

    def find_intermediate_epsilon(self) -> float:
        """Return the largest machine epsilon among the forward pass's visible intermediates."""
        return 0.0


def find_owner(f: TreeFunction) -> object:
    """Return the object that may hold parameters for `f`, looking through partials and methods."""
    if type(f) is partial:
        return find_owner(f.func)
    return f.__self__ if isinstance(f, MethodType) else f
