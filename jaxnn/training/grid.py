"""A sweep's grid: its points, and the function or argument that receives each of its keys."""

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from jaxnn.runtime.signatures import get_signature, select_keywords
from jaxnn.training.config import Networks, StepConfig
from jaxnn.training.models.base import select_arguments
from jaxnn.training.optimizers import has_variadic_keywords

type Settings = dict[str, Any]

TRAINING_ARGUMENT_KEYS = ("clip", "noise_multiplier", "batch_size")


class Grid:
    """The settings of a sweep.

    Attributes:
        points: Every combination of values, with the last key varying fastest.
        float_names: The keys with several float values that do not affect the model's structure.
    """

    def __init__(
        self, grid: Mapping[str, Iterable[Any]], step: StepConfig, model_functions: list[object]
    ) -> None:
        """`model_functions` are the network factory and `init_fn`."""
        values = {name: list_values(grid[name], f"grid[{name!r}]", "values") for name in grid}
        self.points = [dict(zip(grid, point, strict=True)) for point in product(*values.values())]
        self.float_names = [
            name
            for name, items in values.items()
            if len(items) > 1
            and set(map(type, items)) in ({float}, {int, float})
            and name not in select_arguments(model_functions, values)
        ]
        functions = [
            *model_functions,
            step.optimizer,
            step.objective,
            step.transform,
        ]
        self._step = step
        self._other_names = [
            name for name in grid if name not in select_arguments(functions, values)
        ]
        # An optimizer factory with **kwargs receives the keys that no function names.
        for name in () if has_variadic_keywords(step.optimizer) else self._other_names:
            if name not in TRAINING_ARGUMENT_KEYS:
                raise ValueError(
                    f"grid key {name!r} is not a parameter of the network factory, init_fn, "
                    f"optimizer, objective or transform, nor one of {TRAINING_ARGUMENT_KEYS}. To "
                    "vary an optimizer's settings, pass its factory, such as optimizer=optax.adam."
                )
            if getattr(step, name) is not None:
                raise ValueError(f"{name} must be in grid or an argument of sweep; got both.")

    def apply_settings(self, net: Networks, point: Settings, /, **overrides: Any) -> StepConfig:
        """Return the step of the single `train` call at `point`, updated with `overrides`."""
        step, settings = self._step, point | overrides
        others = {name: settings[name] for name in self._other_names}
        keywords, changes = (others, {}) if has_variadic_keywords(step.optimizer) else ({}, others)
        if callable(step.optimizer):
            changes["optimizer"] = call_factory(step.optimizer, "optimizer", settings, **keywords)
        for name in "objective", "transform":
            if callable(function := getattr(step, name)):
                changes[name] = partial(function, **select_keywords(function, settings))
        return copy.replace(step, net=net, **changes)


def call_factory(
    factory: Callable[..., Any], name: str, settings: Settings, /, *args: Any, **kwargs: Any
) -> Any:
    """Call `factory` with the arguments, and with the `settings` that it has parameters for."""
    kwargs |= select_keywords(factory, settings)
    try:
        get_signature(factory).bind(*args, **kwargs)
    except TypeError as error:
        raise ValueError(f"{name} cannot be called with the grid's settings: {error}.") from None
    return factory(*args, **kwargs)


def list_values(values: Any, name: str, description: str) -> list[Any]:
    """Return the argument `name` as a non-empty list, with NumPy scalars as Python numbers."""
    items = list(values) if np.iterable(values) and not isinstance(values, str) else []
    if not items:
        raise ValueError(f"{name} must list one or more {description}; got {values!r}.")
    return [item.item() if getattr(item, "shape", None) == () else item for item in items]
