"""The model that minimises a user-defined objective, on any pytree of parameters."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnn.core import api, backpropagation, prng
from jaxnn.core.backpropagation import Batch, GradientResult
from jaxnn.core.transformations.liveness import find_differentiable_arrays
from jaxnn.runtime.pytrees import replace_float_arrays
from jaxnn.runtime.signatures import get_signature, select_keywords
from jaxnn.runtime.types import PyTree
from jaxnn.training.config import Dataset, RunConfig, StepConfig
from jaxnn.training.data.sources import get_batch_shapes
from jaxnn.training.models.base import Model, StepInputs, bind_network, transform_batch
from jaxnn.training.models.params import get_network_params


class ObjectiveModel(Model):
    """`run.params` supplies the leaves that are not floating-point arrays.

    An array that receives no gradient through its network is trained if the objective itself
    differentiates it. An array that a layer declares as fixed is never trained.
    """

    def __init__(self, config: StepConfig, run: RunConfig) -> None:
        super().__init__(config)
        self.run, self.objective = run, bind_network(config.objective, config.net)  # type: ignore[arg-type]
        leaves, structure = jax.tree.flatten(run.float_params)
        index_tree = jax.tree.unflatten(structure, range(len(leaves)))
        self.leaf_indices = {
            name: jax.tree.leaves(get_network_params(index_tree, name)) for name in self.networks
        }
        is_fixed, is_declared = np.zeros((2, len(leaves)), bool)
        for name, net in self.networks.items():
            is_fixed[self.leaf_indices[name]] = net.fixed
            is_declared[self.leaf_indices[name]] = net.declared_fixed
        if (is_fixed & ~is_declared).any():
            is_differentiated = find_differentiable_arrays(
                lambda params, batch: self.compute_cost(params, transform_batch(config, batch))[0],
                run.float_params,
                get_batch_shapes(run),
            )
            is_fixed &= is_declared | ~is_differentiated
        self.trainable = (~is_fixed).tolist()

    def compute_cost(
        self, params: PyTree, batch: Batch, step: Array | int = 0, training: bool = True
    ) -> tuple[Array, PyTree]:
        """Return the objective's cost and auxiliary values."""
        keywords = select_keywords(self.objective, {"step": jnp.int32(step), "training": training})
        all_params = replace_float_arrays(self.run.params, params)
        result = self.objective(all_params, batch.x, batch.y, batch.key, **keywords)
        match result:
            case (cost, {**auxiliary}) if getattr(cost, "shape", None) == ():
                return cost, auxiliary
            case cost if getattr(cost, "shape", None) == ():
                return cost, {}
        raise ValueError(
            "objective must return a scalar, or a scalar and a dict of auxiliary values; "
            f"got shape {jax.tree.map(jnp.shape, result)}."
        )

    def compute_gradient(self, params: PyTree, inputs: StepInputs) -> tuple[GradientResult, PyTree]:
        differentiate = partial(self._differentiate_objective, params, inputs.step)
        batch, loop_config = transform_batch(self.config, inputs.batch), self.run.job.loop_config
        last_batch_size = loop_config.row_count % loop_config.batch_size
        # Batch statistics of a few rows are unreliable, so those networks keep the padded batch.
        if not last_batch_size or self.has_statistics:
            return differentiate(batch)
        # An objective takes no sample weights, so the padding must be removed.
        x, y = jax.tree.map(lambda array: array[:last_batch_size], (batch.x, batch.y))
        return lax.cond(
            jnp.logical_not(inputs.is_padded),
            partial(differentiate, batch),
            partial(differentiate, batch._replace(x=x, y=y)),
        )

    def _differentiate_objective(
        self, params: PyTree, step: Array | int, batch: Batch
    ) -> tuple[GradientResult, PyTree]:
        def compute_cost(params: PyTree) -> tuple[Array, PyTree]:
            params = self.replace_frozen(params, lax.stop_gradient(params))
            with api.capture_training_calls(self.config.gradient == "backprop") as calls:
                cost, auxiliary = self.compute_cost(params, batch, step)
            return cost, (self._update_statistics(params, calls, batch), auxiliary)

        (cost, (params, auxiliary)), grads = jax.value_and_grad(compute_cost, has_aux=True)(params)
        return GradientResult(cost.astype(batch.normalized_weights.dtype), grads, params), auxiliary

    def _update_statistics(
        self, params: PyTree, calls: list[api.TrainingCall], batch: Batch
    ) -> PyTree:
        """Return `params` after one update of a network's statistics for each call of it."""
        leaves = dict(enumerate(jax.tree.leaves(params)))
        for name in (name for name, net in self.networks.items() if net.has_statistics):
            layers, net_params = self.networks[name].body, get_network_params(params, name)
            for x, key in self._find_network_inputs(name, net_params, calls, batch):
                forward = backpropagation.run_forward_pass(
                    layers, *lax.stop_gradient((net_params, x)), key
                )
                net_params = backpropagation.update_statistics(layers, net_params, forward)
            leaves |= zip(self.leaf_indices[name], jax.tree.leaves(net_params), strict=True)
        return jax.tree.unflatten(jax.tree.structure(params), leaves.values())

    def _find_network_inputs(
        self, name: str | None, net_params: PyTree, calls: list[api.TrainingCall], batch: Batch
    ) -> list[tuple[Array, Array | None]]:
        """Return the `(x, key)` of each call in which the objective trained the named network."""
        net, leaf_ids = self.networks[name], set(map(id, jax.tree.leaves(net_params)))
        # Equal networks are distinguished by the identity of their arrays.
        is_unique = list(self.networks.values()).count(net) == 1
        inputs: list[tuple[Array, Array | None]] = [
            (call.x, call.key)
            for call in calls
            if call.net == net
            and (is_unique or leaf_ids & set(map(id, jax.tree.leaves(call.params))))
        ]
        if inputs:
            return inputs
        if name is None and batch.x.shape[1:] == (net.inputs,):
            return [(batch.x, batch.key)]
        raise ValueError(
            f"The running statistics of {name or 'net'} cannot be updated, because the objective "
            "does not call jaxnn.forward or jaxnn.cost on its params with a key, outside any jit, "
            "vmap or grad. Add that call, or wrap the layers in jaxnn.Frozen."
        )

    def compute_validation_cost(self, params: PyTree, data: Dataset, step: Array) -> Array:
        def compute_cost(key: Array | None) -> Array:
            return self.compute_cost(params, Batch(*data, key), step, training=False)[0]

        fixed_key = prng.wrap_key_data(prng.ZERO_KEY_DATA)
        if "training" in get_signature(self.objective).parameters:
            return compute_cost(fixed_key)
        try:
            return compute_cost(None)
        except TypeError as error:  # `jax.random` rejects None as a key
            is_random = any(net.is_random for net in self.networks.values())
            if is_random or self.has_statistics or not self.networks:
                raise ValueError(
                    f"objective failed in validation, where key is None: {error} A key would "
                    "enable dropout and batch statistics. Give the objective a parameter named "
                    "training: it is False in validation, and key is then never None."
                ) from error
        return compute_cost(fixed_key)  # no layer reads the key, so it only seeds the objective
