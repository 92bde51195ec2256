"""Training: the update step, the loop, data sources, checkpoints and differential privacy."""
