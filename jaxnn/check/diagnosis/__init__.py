"""Root-cause analysis of a failed check. It adds a cause to a report and never changes its verdict.

The checker's uses of private JAX and PyTorch APIs are confined to this package.
"""
