"""Fails a test that calls `verify()` without running the verifier to a terminal step."""

from collections.abc import Generator

import pytest

from reactive_chat.testing.verifier import unfinished


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Generator[None]:
    try:
        yield
    finally:
        messages = list(unfinished.values())
        unfinished.clear()
    if messages:
        pytest.fail("\n".join(messages), pytrace=False)
