"""Conversion of scikit-learn's multilayer perceptrons."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxnn.core.activations import Activation, ActivationLike
from jaxnn.core.losses import Loss
from jaxnn.core.mlp import mlp
from jaxnn.core.network import Network
from jaxnn.core.types import Params
from jaxnn.core.validation import validate_params
from jaxnn.runtime.precision import run_in_dtype

ACTIVATIONS: dict[str, ActivationLike] = {
    "logistic": "sigmoid",
    "exp": Activation("exp", jnp.exp, jnp.exp),
}
# scikit-learn's Poisson model returns the rate, whereas the built-in loss takes its logarithm.
POISSON_RATE_LOSS = Loss("poisson_rate", lambda a, y: a - y * jnp.log(a), lambda a, y: 1 - y / a)


def from_sklearn(model: Any) -> tuple[Network, Params]:
    """Convert a fitted `MLPClassifier` or `MLPRegressor` from scikit-learn to a network.

    `forward` returns the result of `predict` for a regressor and of `predict_proba` for a
    classifier. A binary classifier has one output, the probability of `classes_[1]`. The penalty
    `alpha` is not converted, because scikit-learn divides it by the batch size.

    Args:
        model: The fitted estimator. Its parameters are copied.

    Returns:
        `(net, params)`, in the dtype of the estimator's coefficients.

    >>> from sklearn.neural_network import MLPRegressor
    >>> model = MLPRegressor(hidden_layer_sizes=[4], solver="lbfgs").fit([[0], [1]], [0, 0])
    >>> net, params = jaxnn.from_sklearn(model)
    >>> np.allclose(jaxnn.forward(net, params, [[0.5]]), model.predict([[0.5]]))
    True
    """
    if not hasattr(model, "coefs_"):
        raise ValueError(
            "model must be a fitted MLPClassifier or MLPRegressor from sklearn.neural_network; "
            f"got a {type(model).__name__} without the attribute coefs_."
        )
    params = [(W.copy(), b.copy()) for W, b in zip(model.coefs_, model.intercepts_, strict=True)]
    net = mlp(
        sizes=[len(model.coefs_[0]), *map(len, model.intercepts_)],
        activation=ACTIVATIONS.get(model.activation, model.activation),
        output=ACTIVATIONS.get(model.out_activation_, model.out_activation_),
        loss=POISSON_RATE_LOSS if model.out_activation_ == "exp" else None,
    )
    return net, run_in_dtype(validate_params(net, params), lambda: jax.device_put(params))
