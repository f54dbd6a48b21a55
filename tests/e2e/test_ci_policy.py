"""The hooks in tests/conftest.py: which tests a command selects, and when a skip is a failure."""

import os
import subprocess
import sys

import pytest

from tests.conftest import ROOT, SLOW_MODULES

SKIPPING_MODULES = {
    "test_collection.py": "import pytest\npytest.importorskip('missing_package')",
    "test_fixture.py": "import pytest\n@pytest.fixture\ndef a(): pytest.skip()\ndef test(a): pass",
    "test_marker.py": "import pytest\n@pytest.mark.skip(reason='no recordings')\ndef test(): pass",
    "test_body.py": "import pytest\ndef test(): pytest.skip()",
}


def run_pytest(directory, *arguments, ci=""):
    environment = os.environ | {"CI": ci, "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "--color=no", "-p", "tests.conftest", *arguments]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("ci", "exit_code", "summary"), [("", 0, "4 skipped"), ("true", 1, "1 failed, 3 errors")]
)
def test_every_kind_of_skip_fails_only_in_ci(tmp_path, ci, exit_code, summary):
    for name, source in SKIPPING_MODULES.items():
        (tmp_path / name).write_text(source)
    result = run_pytest(tmp_path, "--continue-on-collection-errors", ci=ci)
    assert result.returncode == exit_code and result.stdout.splitlines()[-1].startswith(summary), (
        result.stdout
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [([], ["fast"]), (["-m", "slow"], ["browser"]), (["test_example.py"], ["fast", "browser"])],
)
def test_slow_tests_are_selected_only_by_marker_or_file_name(tmp_path, arguments, expected):
    (tmp_path / "test_example.py").write_text("def test_fast(): pass\ndef test_browser(browser): pass")
    lines = run_pytest(tmp_path, "--collect-only", *arguments).stdout.splitlines()
    assert [line.partition("::test_")[2] for line in lines if "::test_" in line] == expected


def test_every_listed_slow_module_exists():
    assert [name for name in SLOW_MODULES if not (ROOT / name).is_file()] == []
