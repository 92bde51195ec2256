"""What optax's optimizers need beyond `init` and `update`, detected from their state types."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from optax import contrib

from jaxnn.runtime.pytrees import is_array
from jaxnn.runtime.signatures import get_signature, select_keywords
from jaxnn.runtime.types import PyTree
from jaxnn.storage.networks import flatten_pytree, unflatten_pytree
from jaxnn.training.config import Optimizer

# Line searches and SAM reject keyword arguments that they do not use, so an optimizer with one of
# these state types receives only the listed extra arguments.
LINE_SEARCH_ARGUMENTS = ("value", "grad", "value_fn")
EXTRA_ARGUMENTS_BY_STATE = {
    contrib.SAMState: ("grad_fn",),
    contrib.HutchinsonState: ("value", "obj_fn"),
    optax.ScaleByZoomLinesearchState: LINE_SEARCH_ARGUMENTS,
    optax.ScaleByBacktrackingLinesearchState: LINE_SEARCH_ARGUMENTS,
}
UNSUPPORTED_STATES = {
    contrib.DifferentiallyPrivateAggregateState: "it needs per-example gradients, but receives "
    "their mean. Use train(..., clip=, noise_multiplier=) instead",
    optax.LookaheadState: "it needs a pair of fast and slow parameters, but a model has one set",
}
INJECTED_STATES = optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState


class SerializedOptState(NamedTuple):
    """An optimizer state as `load_run` reads it, without knowing its structure."""

    leaves: list[np.ndarray]


def build_extra_arguments(
    cost: Array, grads: PyTree, compute_gradient: Callable[[PyTree], Sequence[PyTree]]
) -> dict[str, object]:
    """Return every extra argument that an optimizer can receive, under optax's names.

    The result of `compute_gradient` starts with the cost and the gradient. An optimizer that
    differentiates the cost function gets that gradient, so a hand-written one is used.
    """

    @jax.custom_jvp
    def compute_cost(params: PyTree) -> Array:
        return compute_gradient(params)[0]

    @compute_cost.defjvp
    def compute_cost_jvp(primals: tuple[PyTree], tangents: tuple[PyTree]) -> tuple[Array, Array]:
        cost, grads, *_ = compute_gradient(primals[0])
        products = jax.tree.map(lambda grad, tangent: (grad * tangent).sum(), grads, tangents[0])
        return cost, sum(jax.tree.leaves(products), jnp.zeros_like(cost))

    return {
        "value": cost,
        "grad": grads,
        "value_fn": compute_cost,
        "obj_fn": compute_cost,
        "grad_fn": lambda params, _: compute_gradient(params)[1],
    }


def compute_updates(
    optimizer: Optimizer,
    grads: PyTree,
    opt_state: PyTree,
    params: PyTree,
    extra_arguments: Mapping[str, object],
) -> tuple[PyTree, PyTree]:
    """Call `optimizer.update` with those of `extra_arguments` that it accepts."""
    required_names = [
        name
        for state_type, names in EXTRA_ARGUMENTS_BY_STATE.items()
        if _find_states(opt_state, state_type)
        for name in names
    ]
    try:
        if required_names and not extra_arguments:
            raise TypeError(f"it requires {required_names}")
        keywords = {name: extra_arguments[name] for name in required_names or extra_arguments}
        accepted = (
            keywords
            if has_variadic_keywords(optimizer.update)
            else select_keywords(optimizer.update, keywords)
        )
        return optimizer.update(grads, opt_state, params, **accepted)  # type: ignore[return-value]
    except jax.errors.JAXTypeError:
        raise
    except TypeError as error:
        advice = (
            "Every part of a chain must accept the extra arguments that any part needs."
            if extra_arguments
            else "With noise_multiplier, the optimizer must not read the batch's cost."
        )
        raise ValueError(f"optimizer.update failed: {error}. {advice}") from error


def has_variadic_keywords(function: object) -> bool:
    parameters = get_signature(function).parameters.values() if callable(function) else ()
    return any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)


def _find_states[T](opt_state: PyTree, state_type: type[T] | tuple[type[T], ...]) -> list[T]:
    """Return every node of `state_type` in `opt_state`, at any depth."""
    nodes = jax.tree.leaves(opt_state, lambda node: isinstance(node, state_type))
    outermost = [node for node in nodes if isinstance(node, state_type)]
    nested = [inner for node in outermost for inner in _find_states(tuple(node), state_type)]  # type: ignore[arg-type]
    return outermost + nested


def validate_opt_state(opt_state: PyTree) -> None:
    """Raise ValueError for an optimizer that cannot work as documented in this loop."""
    for state_type, reason in UNSUPPORTED_STATES.items():
        if _find_states(opt_state, state_type):
            raise ValueError(f"An optimizer with a {state_type.__name__} is unsupported: {reason}.")


def skips_non_finite(opt_state: PyTree) -> bool:
    """Return whether the optimizer handles non-finite gradients, so that training can continue."""
    guards = _find_states(opt_state, (optax.ApplyIfFiniteState, optax.ZeroNansState))
    accumulators = _find_states(opt_state, optax.MultiStepsState)
    return bool(guards) or any(state.skip_state for state in accumulators)


def has_eval_params(opt_state: PyTree) -> bool:
    """Return whether the parameters to evaluate differ from the optimizer's iterate."""
    return bool(_find_states(opt_state, (contrib.ScheduleFreeState, contrib.SAMState)))


def get_eval_params(params: PyTree, opt_state: PyTree) -> PyTree:
    """Return a schedule-free optimizer's average, or the point before SAM's adversarial step."""
    for state in [
        *_find_states(opt_state, contrib.SAMState),
        *_find_states(opt_state, contrib.ScheduleFreeState),
    ]:
        stored = state.cache if isinstance(state, contrib.SAMState) else state.z
        if is_array(stored) and not is_array(params):
            raise ValueError(
                "A schedule-free or SAM optimizer must keep the structure of params, so that the "
                "evaluation parameters can be recovered. Remove the optax.flatten around it."
            )
        if stored is not None:
            params = jax.tree.map(partial(_recover_eval_array, state), params, stored)
    return params


def _recover_eval_array(state: PyTree, iterate: Array, stored: Array) -> Array:
    if isinstance(stored, optax.MaskedNode):  # `optax.partition` gave it to another optimizer
        return iterate
    if isinstance(state, contrib.SAMState):
        return jnp.where(state.steps_since_sync == 0, iterate, stored)
    # Solve `iterate = b1 * average + (1 - b1) * z` for the average.
    return ((iterate - (1 - state.b1) * stored) / state.b1).astype(iterate.dtype)


def restore_opt_state(previous: PyTree, initial: PyTree) -> PyTree:
    """Return the state `previous` for the optimizer whose initial state is `initial`."""
    leaves, structure = jax.tree.flatten(initial)
    if isinstance(previous, SerializedOptState) and len(previous.leaves) == len(leaves):
        previous = unflatten_pytree("state", initial, flatten_pytree("state", previous))
    previous_leaves, previous_structure = jax.tree.flatten(previous)
    if (previous_structure, *map(np.shape, previous_leaves)) != (structure, *map(np.shape, leaves)):
        actual, expected = _format_state_types(previous), _format_state_types(initial)
        reason = f"it holds {actual}, but the optimizer needs {expected}"
        raise ValueError(
            "state does not match the optimizer: "
            f"{'its arrays have different shapes' if actual == expected else reason}. "
            "Use the same kind of optimizer and the same model, or omit state."
        )

    def restore_node(old: PyTree, new: PyTree) -> PyTree:
        if not isinstance(old, INJECTED_STATES):
            return old if old.dtype == new.dtype else old.astype(new.dtype)
        inner_state = restore_opt_state(old.inner_state, new.inner_state)
        return old._replace(hyperparams=new.hyperparams, inner_state=inner_state)

    return jax.tree.map(
        restore_node, previous, initial, is_leaf=lambda node: isinstance(node, INJECTED_STATES)
    )


def _format_state_types(opt_state: PyTree) -> str:
    if hasattr(opt_state, "_fields") or not isinstance(opt_state, tuple):
        return type(opt_state).__name__
    return f"({', '.join(map(_format_state_types, opt_state))})"
