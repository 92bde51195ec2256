"""The gradient checker. docs/checker.md describes its method."""

from jaxnn.check.functions import check_function
from jaxnn.check.layers import check_layer
from jaxnn.check.networks import check_gradients
from jaxnn.check.report import Failure, Report
from jaxnn.check.vjp import check_vjp

__all__ = ["Failure", "Report", "check_function", "check_gradients", "check_layer", "check_vjp"]
