"""A headless Chromium fixture."""

import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    """Module-scoped, because Playwright keeps an event loop running on this thread."""
    executable = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    offline_flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=offline_flags)
