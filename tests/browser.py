"""A person at a laptop, in Chromium."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

LAPTOP = {"width": 1366, "height": 680}  # 768 pixels, less the browser's own bars


@contextmanager
def logged_in(credentials, requests):
    """`requests` collects every address that the pages ask for."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport=LAPTOP)
        page.set_default_timeout(90_000)

        def only_ours(route):
            requests.append(route.request.url)
            route.continue_() if route.request.url.startswith(credentials["url"]) else route.abort()

        page.route("**/*", only_ours)
        page.goto(f"{credentials['url']}/user/login/")
        page.fill("#email", credentials["email"])
        page.fill("#password", credentials["password"])
        with page.expect_navigation():
            page.press("#password", "Enter")
        yield page
        browser.close()


@contextmanager
def opened():
    """A page for local files, and the addresses that it asks for. It can reach no other."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, requests = browser.new_context(viewport=LAPTOP, offline=True).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        yield page, requests
        browser.close()
