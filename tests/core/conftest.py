import pytest


@pytest.fixture(autouse=True)
def disable_xla_optimizations(unoptimized_xla):
    """Shorten compilation, which dominates these tests because each program runs only once."""
