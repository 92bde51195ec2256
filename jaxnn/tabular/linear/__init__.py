"""The linear models that run beside the networks."""
