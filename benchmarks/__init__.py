"""Benchmarks beside peers. docs/benchmarks.md has the methods and the results."""
