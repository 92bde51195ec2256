"""Transformations of the passes: per-example gradients, custom derivatives and code analysis."""
