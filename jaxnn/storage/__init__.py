"""Versioned array archives with atomic writes: the format of model files and checkpoints."""
