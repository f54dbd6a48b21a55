"""The short form of each check in `tests.stress`."""

import subprocess
import sys

import pytest

from tests.benchmarks.runner import ROOT
from tests.stress.__main__ import SIZES


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", SIZES)
def test_stress_check_passes(name, pytestconfig):
    if name == "fuzz":
        pytest.importorskip("atheris")  # It has no build for Python 3.15.
    command = [sys.executable, "-m", "tests.stress", "--short", name]
    command += ["--uvloop"] if pytestconfig.getoption("--uvloop") else []
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
