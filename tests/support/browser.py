"""Chromium, on the status page."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def chromium():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("BATCHING_NEVER_SKIP") else pytest.skip)("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*OFFLINE, "--disable-sync", "--no-first-run"])


@contextmanager
def checked_page(browser):
    """Fails the test on a script's error, on whatever the page's policy blocks, and on a second host."""
    page, problems, hosts = browser.new_page(), [], set()
    page.on("pageerror", problems.append)
    page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
    page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
    yield page
    page.close()
    assert not problems and len(hosts) == 1


def visit(page, url):
    page.goto(url)
    expect(page.locator("#health")).to_have_text("ready")
