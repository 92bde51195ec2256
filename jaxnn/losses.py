"""Losses with settings. They compare equal by value, pickle, and are saved with their settings."""

from jaxnn.core.losses import CrossEntropy, Gaussian, Huber, Poisson, Quantile

__all__ = ["CrossEntropy", "Gaussian", "Huber", "Poisson", "Quantile"]
