"""The web console in headless Chromium, used as a person would: by roles, labels and visible text."""

import contextlib
import http.server
import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from accounts import password_of

POLL_MS = 2000
WAIT_MS = 10_000  # longest wait for the page to show something
QUIET_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
]

expect.set_options(timeout=WAIT_MS)


@contextlib.contextmanager
def chromium():
    program = shutil.which("chromium") or pytest.fail("the console's tests need chromium on PATH")
    with sync_playwright() as playwright:
        with playwright.chromium.launch(executable_path=program, args=QUIET_FLAGS) as browser:
            yield browser


class Console:
    """One tab. `faults` collects script errors, breaches of the content policy, and requests to other hosts."""

    def __init__(self, context):
        self.url = None
        self._origins = ()
        self.faults = []
        self.page = context.new_page()
        self.page.set_default_timeout(WAIT_MS)
        self.page.clock.install()
        self.page.on("pageerror", lambda error: self.faults.append(error))
        self.page.on("console", self._note_message)
        self.page.on("request", self._note_request)
        self.dialog = self.page.get_by_role("dialog")
        self.main = self.page.get_by_role("main")

    def _note_message(self, message):
        refused_by_api = message.text.startswith("Failed to load resource") and "/api/" in message.location["url"]
        if message.type == "error" and not refused_by_api:
            self.faults.append(f"{message.location['url']}: {message.text}")

    def _note_request(self, request):
        if not request.url.startswith(self._origins):
            self.faults.append(f"request to {request.url}")

    def open(self, url):
        """Another broker is another origin, so nothing of the last one's login or pages remains."""
        self.url = url
        self._origins += (f"{url}/",)
        self.page.goto(url)

    def try_login(self, name, password):
        self.page.get_by_label("User name").fill(name)
        self.page.get_by_label("Password").fill(password)
        self.page.keyboard.press("Enter")

    def log_in(self, name="guest"):
        self.try_login(name, password_of(name))
        expect(self.page.get_by_role("navigation")).to_be_visible()

    def follow(self, *links):
        """Clicks an entry of the menu, then links on the pages that follow."""
        self.page.get_by_role("navigation").get_by_role("link", name=links[0]).click()
        self.expect_page(links[0])
        for link in links[1:]:
            self.main.get_by_role("link", name=link, exact=True).first.click()
            self.expect_page(link)

    def expect_page(self, title):
        expect(self.page.get_by_role("heading", level=1)).to_have_text(title)

    def press(self, label, within=None):
        (within or self.main).get_by_role("button", name=label, exact=True).click()

    def fill(self, values):
        """Sets the open dialog's inputs, by label. Of several with one label, the last is meant."""
        for label, value in values.items():
            control = self.dialog.get_by_label(label, exact=True).last
            if isinstance(value, bool):
                control.set_checked(value)
            elif control.evaluate("control => control.tagName") == "SELECT":
                control.select_option(value)
            else:
                control.fill(value)

    def add_pair(self, noun, name, value, type=None):
        """Without a type, the editor chooses one."""
        self.press(f"Add {noun}", self.dialog)
        self.fill({f"Name of {noun}": name, f"Value of {noun}": value})
        if type:
            self.fill({f"Type of {noun}": type})

    def submit(self, values=None):
        self.fill(values or {})
        self.dialog.locator("[type=submit]").click()

    def finish(self, values=None):
        """Submits the open dialog, which must then close."""
        self.submit(values)
        expect(self.dialog).to_have_count(0)

    def do(self, button, values=None, within=None):
        self.press(button, within)
        self.finish(values)

    def card(self, title):
        return self.main.get_by_role("region", name=title, exact=True)

    def row(self, text):
        return self.main.get_by_role("row").filter(has_text=text)

    def expect_depth(self, ready, unacked):
        for label, value in {"Ready": ready, "Unacked": unacked, "Total": ready + unacked}.items():
            expect(self.main.locator(f".tiles dt:text-is('{label}') + dd")).to_have_text(str(value))

    def skip_to_next_poll(self):
        self.page.clock.fast_forward(POLL_MS)

    def set_hidden(self, hidden):
        """A headless tab is never hidden, so this tells the page what the browser would."""
        self.page.evaluate(
            """value => {
                Object.defineProperty(document, "hidden", {value, configurable: true});
                document.dispatchEvent(new Event("visibilitychange"));
            }""",
            hidden,
        )


@contextlib.contextmanager
def other_site():
    """Serves an empty page on another loopback port, and gives its URL."""

    class EmptyPage(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(b"<!doctype html><title>Another site</title><body>")

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), EmptyPage) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
