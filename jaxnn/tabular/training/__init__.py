"""Training of an ensemble. `pipeline.py` has the steps of a fit in order."""
