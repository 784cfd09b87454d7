import shutil

import pytest


@pytest.fixture(scope="module")
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("there is no chromium on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(chromium):
    """Opens a page with the network off, and fails the test on any error or outside request."""
    pages, faults = [], []

    def open_page(address, **device):
        pages.append(page := chromium.new_page(offline=True, **device))
        page.on("pageerror", faults.append)
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda x: x.is_navigation_request() or faults.append(x.url))
        page.goto(address if isinstance(address, str) else address.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not faults
