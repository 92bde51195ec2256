"""Checkpoints: the directory, the stored format and the identity of a training job."""
