import os
import shutil
from pathlib import Path
from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright

# No name resolves, so neither the browser nor a page can reach beyond the machine.
OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-quic"]
# Without a GPU, one spinner on Airflow's page keeps a core busy.
STILL = """
const sheet = new CSSStyleSheet();
sheet.replaceSync("*, ::before, ::after { animation: none !important; transition: none !important }");
document.adoptedStyleSheets.push(sheet);
"""
# What reaches past the window's edge, and the words that are spread over two lines although one line has room for them.
LAYOUT_FAULTS = """async () => {
    await new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)));
    const edge = document.documentElement.clientWidth, faults = [];
    for (const node of document.querySelectorAll("main :is(td, th, a, p, dd, button, select)"))
        if (node.getBoundingClientRect().right > edge) faults.push(`cut off: ${node.textContent}`);
    const texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
    // An id of 32 hex digits is wider than Airflow's frame on a phone.
    const words = /(?<![a-z0-9])(?![a-f0-9]{32})[a-z0-9]{2,32}(?![a-z0-9])/gi;
    while (texts.nextNode())
        for (const word of texts.currentNode.data.matchAll(words)) {
            const range = new Range();
            range.setStart(texts.currentNode, word.index);
            range.setEnd(texts.currentNode, word.index + word[0].length);
            const lines = new Set([...range.getClientRects()].map(({ top }) => Math.round(top)));
            if (lines.size > 1) faults.push(`broken: ${word[0]}`);
        }
    return faults;
}"""


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("there is no `chromium` on PATH to look at Airflow's UI with")
    expect.set_options(timeout=400_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*OFFLINE, "--disable-gpu"])


class Visitor:
    """One person with a browser. `trouble` collects what our pages must never cause."""

    def __init__(self, browser, airflow, user):
        self.airflow, self.trouble = airflow, []
        self.context = browser.new_context(
            viewport={"width": 1600, "height": 1150}, permissions=["clipboard-read", "clipboard-write"]
        )
        self.context.set_default_timeout(400_000)
        self.context.add_init_script(STILL)
        self.page = self.context.new_page()
        self.page.on("dialog", lambda dialog: self.trouble.append(dialog.message) or dialog.dismiss())
        self.page.on("pageerror", lambda error: "/rayxla/" in (error.stack or "") and self.trouble.append(error.stack))
        self.page.on("request", self._check_request)
        if user:
            self.page.goto(f"{airflow.url}/auth/login")
            self.page.locator("[name=username]").fill(user)
            self.page.locator("[name=password]").fill(airflow.password)
            self.page.locator("[type=submit]").click()
            self.page.wait_for_url(lambda url: "/auth/" not in url)

    def _check_request(self, request):
        if "/rayxla/" in request.frame.url and not request.url.startswith(f"{self.airflow.url}/"):
            self.trouble.append(request.url)

    def training_tab(self, dag_id, run_id, task_id, map_index=-1):
        mapped = f"/mapped/{map_index}" * (map_index >= 0)
        self.page.goto(f"{self.airflow.url}/dags/{dag_id}/runs/{quote(run_id, safe='')}/tasks/{task_id}{mapped}")
        self.page.get_by_role("link", name="Training").click()
        return self.tab

    @property
    def tab(self):
        return self.page.frame_locator("iframe[title=Training]").locator("main")

    def models_page(self):
        self.page.goto(f"{self.airflow.url}/dags")
        self.page.get_by_role("link", name="Models").click()
        return self.page.frame_locator("iframe[title=Models]").locator("main")

    def alone(self, address):
        """One of our pages, without Airflow's around it."""
        self.page.goto(f"{self.airflow.url}/rayxla/{address}")
        return self.page.locator("main")

    def layout_faults(self, main):
        """By the width of the window."""
        size, faults = self.page.viewport_size, {}
        for width in (390, 600, 800, 1024, 1280, 1440):
            self.page.set_viewport_size({"width": width, "height": 900})
            faults[width] = main.evaluate(LAYOUT_FAULTS)
            if folder := os.environ.get("RAYXLA_SCREENSHOTS"):
                name = Path(main.evaluate("location.pathname")).stem
                self.page.screenshot(path=Path(folder, f"{name}-{width}.png"), full_page=True)
        self.page.set_viewport_size(size)
        return {width: found for width, found in faults.items() if found}

    def screenshot(self, name):
        """In light, dark and narrow, if RAYXLA_SCREENSHOTS names a folder for them."""
        if folder := os.environ.get("RAYXLA_SCREENSHOTS"):
            size = self.page.viewport_size
            for look, scheme, width in (("dark", "dark", 1600), ("narrow", "light", 900), ("light", "light", 1600)):
                self.page.emulate_media(color_scheme=scheme)
                self.page.set_viewport_size({"width": width, "height": 1700})
                expect(self.page.frame_locator("iframe").locator("html.dark")).to_have_count(int(scheme == "dark"))
                self.page.screenshot(path=Path(folder, f"{name}-{look}.png"), animations="disabled")
            self.page.set_viewport_size(size)


@pytest.fixture
def visit(browser, airflow):
    visitors = []

    def start(user=airflow.username):
        visitors.append(Visitor(browser, airflow, user))
        return visitors[-1]

    yield start
    for visitor in visitors:
        visitor.context.close()
        assert visitor.trouble == []
