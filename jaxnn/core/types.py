"""Type aliases for network parameters, and helpers for the constructors of immutable objects."""

import math
from collections.abc import Callable
from dataclasses import FrozenInstanceError
from numbers import Integral, Real
from typing import SupportsFloat

from jax import Array

from jaxnn.runtime.types import PyTree

type Params = list[PyTree]  # one entry per layer
type ParameterPair = tuple[Array, Array | None]  # (W, b), (gain, shift) or (table, None)


class WriteOnce:
    """An object whose attributes cannot be reassigned, because its value keys compiled code."""

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self):
            raise FrozenInstanceError(f"cannot assign to field {name!r}")
        super().__setattr__(name, value)


def validate_integer(value: object, name: str, minimum: int = 1) -> int:
    """Return `value` as an int, or raise a ValueError that names the parameter `name`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}; got {value!r}.")
    return int(value)


def validate_float(
    value: SupportsFloat, name: str, is_valid: Callable[[float], bool], requirement: str
) -> float:
    """Return `value` as a float, or raise a ValueError. `requirement` describes `is_valid`."""
    is_number = isinstance(value, Real) or getattr(value, "shape", None) == ()
    if not (is_number and is_valid(float(value))):
        raise ValueError(f"{name} must be a number that is {requirement}; got {value!r}.")
    return float(value)


def validate_non_negative(value: SupportsFloat, name: str) -> float:
    return validate_float(value, name, lambda v: 0 <= v < math.inf, "finite and not negative")


def validate_fraction(value: SupportsFloat, name: str) -> float:
    return validate_float(value, name, lambda v: 0 <= v < 1, "at least 0 and less than 1")
