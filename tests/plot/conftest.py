import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure


@pytest.fixture
def ax():
    """Axes that pyplot does not manage. The test must leave them in a state that renders."""
    ax = Figure().subplots()
    yield ax
    ax.figure.draw_without_rendering()
    assert not pyplot.get_fignums()


@pytest.fixture
def close_figures():
    yield
    pyplot.close("all")
