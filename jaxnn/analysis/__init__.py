"""Per-example gradients, kernels, curvature and influence scores.

Every function is pure, takes `(net, params, ...)`, runs the network in inference mode, and can be
used in `record`. A per-example gradient is the gradient of one row's loss, without the penalties
and not divided by the row count. Frozen parameters and running statistics are treated as constants.
"""

from jaxnn.analysis.approximations import (
    KroneckerFactors,
    compute_curvature_diagonal,
    kronecker_factors,
)
from jaxnn.analysis.curvature import curvature_product, sharpness
from jaxnn.analysis.gradients import (
    compute_per_example_losses,
    gradient_variance,
    input_gradient,
    row_norms,
)
from jaxnn.analysis.influence import compute_influence_scores, solve_gauss_newton
from jaxnn.analysis.kernels import row_products, tangent_kernel
from jaxnn.core.factors import Outer

__all__ = [
    "KroneckerFactors", "Outer", "compute_curvature_diagonal", "compute_influence_scores",
    "compute_per_example_losses", "curvature_product", "gradient_variance", "input_gradient",
    "kronecker_factors", "row_norms", "row_products", "sharpness", "solve_gauss_newton",
    "tangent_kernel",
]  # fmt: skip
