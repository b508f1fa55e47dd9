"""A real Chromium with no network, for pages on disk."""

import shutil
from contextlib import contextmanager

from tests.support.services import unavailable


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    if program is None:
        unavailable("Chromium is not installed")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as it:
        yield it


@contextmanager
def open_report(browser, path):
    """Open a report, and fail on any error, dialog or request for anything but the page."""
    faults = []
    with browser.new_context(offline=True, viewport={"width": 1400, "height": 1300}) as context:
        page = context.new_page()
        page.set_default_timeout(90_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda said: said.type == "error" and faults.append(said.text))
        page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
        page.on("request", lambda asked: "://" in asked.url and faults.append(asked.url))
        page.goto(path.as_uri())
        page.wait_for_function("() => Bokeh.documents[0]?.is_idle")
        yield page
    assert faults == [path.as_uri()]
