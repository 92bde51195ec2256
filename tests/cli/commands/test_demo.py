import re
from pathlib import Path

import pytest


@pytest.mark.slow
def test_demo_checks_the_gradient_trains_and_plots(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("demo")
    assert result.status == 0 and "Gradient check: OK" in result.out
    assert float(re.search(r"Accuracy: ([\d.]+)%", result.out)[1]) > 95
    assert Path("cost.png").read_bytes().startswith(b"\x89PNG")
