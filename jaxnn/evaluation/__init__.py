"""Test-set metrics with confidence intervals, leakage diagnostics and the HTML report."""
