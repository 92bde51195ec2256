"""Estimators for tables, with the interface of scikit-learn."""
