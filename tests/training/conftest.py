import pytest

# These reproduce reference results or compare bits with a subprocess, so they use the real options.
OPTIMIZED_MODULES = {"test_experiments", "test_processes"}


@pytest.fixture(autouse=True)
def skip_optimization(request):
    """Most tests take a few steps on a few rows, so compilation is nearly all of their time."""
    if request.path.stem not in OPTIMIZED_MODULES:
        request.getfixturevalue("unoptimized_xla")
