"""The test environment, the selection of slow tests, and the rule that a skip fails CI."""

import os
import signal
from fnmatch import fnmatch
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.browser import browser  # noqa: F401
from tests.support.llamacpp_server import llamacpp  # noqa: F401
from tests.support.loops import use_uvloop
from tests.support.offline import OFFLINE_ENVIRONMENT
from tests.support.ollama_server import ollama  # noqa: F401
from tests.support.server import Server
from tests.support.stores import database, postgres_url, redis_url, store  # noqa: F401

ROOT = Path(__file__).parents[1]
DEFAULT_SELECTION = "not slow"
# The default run does not import these modules, so they may import packages of the `test-slow` extra.
SLOW_MODULES = {
    "tests/benchmarks/test_benchmarks.py",
    "tests/contract/test_typing.py",
    "tests/e2e/test_chat_app.py",
    "tests/e2e/test_chat_service.py",
    "tests/e2e/test_dask_example.py",
    "tests/e2e/test_jupyterlab.py",
    "tests/e2e/test_notebooks.py",
    "tests/e2e/test_web_browser.py",
    "tests/e2e/test_web_recipes.py",
    "tests/integration/test_gevent.py",
    "tests/integration/test_live_ollama.py",
    "tests/integration/test_live_requests.py",
    "tests/integration/test_scaling.py",
    "tests/models/test_local.py",
    "tests/stress/test_stress.py",
}
# These fixtures start a program that pip does not install.
SLOW_FIXTURES = {"browser", "llamacpp", "ollama", "postgres_url", "redis_url", "screen"}
SLOW_NODE_IDS = (
    "tests/cli/*::*default_model*",
    "tests/cli/*::*local_model*",
    "*[[]*redis*",  # A parameter that selects the Redis store.
    "*[[]*postgres*",
)

os.environ.update(OFFLINE_ENVIRONMENT)
os.environ.pop("REACTIVE_CHAT_MODEL", None)
# A shell starts a background job with SIGINT ignored, and some tests send that signal.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    max_examples=60,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--uvloop", action="store_true", help="run each event loop of this process on uvloop")


def pytest_configure(config):
    """Deselect the slow tests, unless the command line has `-m` or names a test file."""
    if not config.option.markexpr and not any(".py" in Path(argument).name for argument in config.args):
        config.option.markexpr = DEFAULT_SELECTION
    if config.getoption("--uvloop"):
        use_uvloop()


def pytest_ignore_collect(collection_path, config):
    if config.option.markexpr == DEFAULT_SELECTION and is_slow_module(collection_path):
        return True
    return None


def pytest_itemcollected(item):
    if (
        is_slow_module(item.path)
        or SLOW_FIXTURES.intersection(item.fixturenames)
        or any(fnmatch(item.nodeid, pattern) for pattern in SLOW_NODE_IDS)
    ):
        item.add_marker("slow")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_if_skipped_in_ci((yield))


def is_slow_module(path):
    return Path(os.path.relpath(path, ROOT)).as_posix() in SLOW_MODULES


def fail_if_skipped_in_ci(report):
    """CI provides every dependency and the recordings, so a skip there means that a test was lost."""
    if os.environ.get("CI") and report.skipped:
        report.outcome = "failed"
        report.longrepr = f"Skipped in CI: {report.longrepr}"
    return report


@pytest.fixture
def server():
    with Server() as running_server:
        yield running_server
