"""Adapters from each form of model that `train` accepts to the one that the loop uses."""
