"""The checks that `check_vjp` applies to an `Operation`."""
