"""Differentially private training: DP-SGD and its accountant."""
