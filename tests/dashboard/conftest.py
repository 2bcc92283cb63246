import re

import pytest

from tests.support.fake_runner import FakeRunner
from tests.support.models import tiny_gguf
from tests.support.programs import require
from tests.support.server import Server

PATIENCE_MS = 30_000
# Chromium drops its pending requests, even to loopback, when another test brings up a container's network.
NETWORK_CHANGED = "ERR_NETWORK_CHANGED"
LOAD_ATTEMPTS = 5
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--no-proxy-server"]


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Shared, so each test makes resources, jobs and workers under names of its own."""
    folder = tmp_path_factory.mktemp("dashboard")
    model = f'[models.tiny]\nsource = "{tiny_gguf(folder / "tiny.gguf")}"\nmemory = "256MiB"\n'
    config = '[server]\ndurability = "process"\n' + FakeRunner(folder).config(memory_budget="1GiB") + model
    with Server(folder, config, env={"CUDA_VISIBLE_DEVICES": ""}) as server:
        yield server


# Not for the session: while Playwright runs, its event loop keeps async tests from starting theirs.
@pytest.fixture(scope="module")
def browser():
    executable = require("chromium")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS)
        yield browser.new_context(color_scheme="light")
        browser.close()


@pytest.fixture
def visit(browser):
    """Opens a view in a new tab. The test fails if the page logs an error or calls another origin."""
    from playwright.sync_api import Error

    pages, problems = [], []

    def visit(server, view="", *, grant=None, link=None, tolerate=None):
        interrupted = []

        def heard(message):
            if NETWORK_CHANGED in message.text:
                interrupted.append(message.text)
            elif message.type in ("error", "warning") and not (
                tolerate and re.search(tolerate, message.text)
            ):
                problems.append(message.text)

        pages.append(page := browser.new_page())
        page.on("console", heard)
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on(
            "request", lambda request: request.url.startswith(f"{server.url}/") or problems.append(request)
        )
        if grant:
            page.add_init_script(f"sessionStorage.setItem('slotwise.grant', '{grant}')")
        for _ in range(LOAD_ATTEMPTS):
            interrupted.clear()
            try:
                page.goto(link or f"{server.url}/#/{view}")
            except Error as error:
                if NETWORK_CHANGED not in error.message:
                    raise
            else:
                if not interrupted:
                    return page
            page.goto("about:blank")
        pytest.fail("the machine's network changed during every attempt to load the page")

    yield visit
    for page in pages:
        page.close()
    assert not problems
