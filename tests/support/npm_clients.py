"""The npm packages of real front ends, installed from the lockfile in `tests/web/clients`."""

import subprocess
from pathlib import Path

import pytest
from filelock import FileLock

CLIENTS_DIRECTORY = Path(__file__).parents[1] / "web" / "clients"


@pytest.fixture(scope="session")
def npm_clients():
    """The directory whose `node_modules` has ai, @ai-sdk/react, @ag-ui/client, react and esbuild."""
    lockfile = (CLIENTS_DIRECTORY / "package-lock.json").read_bytes()
    installed = CLIENTS_DIRECTORY / "node_modules" / ".installed-lockfile"
    # Not in node_modules, which `npm ci` deletes.
    with FileLock(CLIENTS_DIRECTORY / ".install.lock"):
        if not installed.exists() or installed.read_bytes() != lockfile:
            command = ["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund"]
            subprocess.run(command, cwd=CLIENTS_DIRECTORY, check=True)
            installed.write_bytes(lockfile)
    return CLIENTS_DIRECTORY
