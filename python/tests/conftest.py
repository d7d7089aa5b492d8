import json
import subprocess
import sys

import pytest
import torch

pytest_plugins = ["pytester"]


@pytest.fixture(autouse=True)
def seeded():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture
def command(tmp_path):
    """Runs `python -m gradzoo` in a folder of its own. The result has `r.json` as its `report`."""

    def run(*arguments):
        line = [sys.executable, "-m", "gradzoo", *map(str, arguments)]
        result = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        path = tmp_path / "r.json"
        result.report = json.loads(path.read_text()) if path.exists() else None
        return result

    return run
