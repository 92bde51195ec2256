"""Type aliases for arrays and pytrees."""

from typing import Any

import numpy as np
import numpy.typing as npt
from jax import Array

type ArrayLike = npt.ArrayLike  # a JAX or NumPy array, a data frame, or nested lists
type HostOrDeviceArray = Array | np.ndarray  # a validated array, on a device or on the host
type Shape = tuple[int, ...]
type PyTree = Any  # arrays nested in lists, tuples, dicts or other registered containers
