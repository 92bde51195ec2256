"""Adapters from JAX, PyTorch and NumPy functions to the `Operation` interface."""
