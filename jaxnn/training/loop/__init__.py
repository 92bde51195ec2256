"""The training loop: compiled steps, and the host code that schedules and logs them."""
