"""Code that depends on the machine or on the JAX or Python version."""
