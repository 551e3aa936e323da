"""Headless Chromium, driven through its DevTools pipe with the standard library alone."""

import base64
import json
import os
import select
import shutil
import subprocess
import sys
import tempfile
import unittest

from servers import TIMEOUT, ProgramTest, eventually

PROGRAM = next(filter(None, map(shutil.which, ["chromium-headless-shell", "chromium", "google-chrome"])), None)
FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-software-rasterizer",
    "--renderer-process-limit=1",
    "--disable-features=SpareRendererForSitePerProcess",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--blink-settings=primaryHoverType=2,primaryPointerType=4",  # a mouse
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),  # Chromium does not start as root otherwise
]
KEYS = {"Enter": 13, "Escape": 27, "Tab": 9, "ArrowRight": 39, "ArrowDown": 40}


class Browser:
    def __init__(self):
        self.profile = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        # Chromium reads commands from descriptor 3 and answers on 4.
        launch = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", PROGRAM]
        self.process = subprocess.Popen(
            [*launch, *FLAGS, f"--user-data-dir={self.profile.name}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"HOME": self.profile.name},
        )
        self.received, self.count, self.events = b"", 0, []

    def close(self):
        self.process.communicate(timeout=TIMEOUT)  # it exits when its pipe closes
        self.profile.cleanup()

    def call(self, method, session=None, **parameters):
        self.count += 1
        command = {"id": self.count, "method": method, "params": parameters}
        self.process.stdin.write(json.dumps(command | ({"sessionId": session} if session else {})).encode() + b"\0")
        self.process.stdin.flush()
        while True:
            while b"\0" not in self.received:
                assert select.select([self.process.stdout], [], [], TIMEOUT)[0], f"no answer to {method}"
                data = os.read(self.process.stdout.fileno(), 1 << 20)
                assert data, "Chromium has exited"
                self.received += data
            text, self.received = self.received.split(b"\0", 1)
            message = json.loads(text)
            if message.get("id") == self.count:
                assert "error" not in message, f"{method}: {message['error']}"
                return message["result"]
            self.events.append(message)


class Page:
    def __init__(self, browser, url, width=900, height=600, theme="light", scale=1):
        self.browser = browser
        self.target = browser.call("Target.createTarget", url="about:blank")["targetId"]
        self.session = browser.call("Target.attachToTarget", targetId=self.target, flatten=True)["sessionId"]
        for domain in ["Runtime", "Log", "Network", "Page"]:
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        self.emulate(width, height, theme, scale)
        self.load("Page.navigate", url=url)

    def close(self):
        self.browser.call("Target.closeTarget", targetId=self.target)

    def call(self, method, **parameters):
        return self.browser.call(method, self.session, **parameters)

    def emulate(self, width, height, theme="light", scale=1):
        phone = width < 500
        self.call(
            "Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=scale, mobile=phone
        )
        if phone:
            self.call("Emulation.setTouchEmulationEnabled", enabled=True)
        features = {"prefers-color-scheme": theme, "prefers-reduced-motion": "reduce"}
        self.call("Emulation.setEmulatedMedia", features=[{"name": k, "value": v} for k, v in features.items()])

    def run(self, script):
        reply = self.call("Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True)
        assert "exceptionDetails" not in reply, reply["exceptionDetails"]
        return reply["result"].get("value")

    def wait(self, script):
        return eventually(lambda: self.run(script), script)

    def each(self, selector, script="e.textContent"):
        """The value of `script` for every element `e` that matches."""
        return self.run(f"[...document.querySelectorAll({json.dumps(selector)})].map((e) => {script})")

    def wait_for(self, selector, text=""):
        """Until a visible element matches and holds the text."""
        shown = f"e.checkVisibility() && e.textContent.includes({json.dumps(text)})"
        eventually(lambda: any(self.each(selector, shown)), f"{text!r} in {selector}")

    def click(self, selector):
        """With the mouse, on the last visible element that matches."""
        self.wait_for(selector)
        x, y = self.run(f"""{{
            const e = [...document.querySelectorAll({json.dumps(selector)})].findLast((e) => e.checkVisibility());
            e.scrollIntoView({{block: "nearest"}});
            e.focus();
            const box = e.getBoundingClientRect();
            [box.x + box.width / 2, box.y + box.height / 2];
        }}""")
        for kind in ["mousePressed", "mouseReleased"]:
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def press(self, key, shift=False):
        common = {"key": key, "windowsVirtualKeyCode": KEYS[key], "modifiers": 8 * shift}
        self.call("Input.dispatchKeyEvent", type="keyDown", text="\r" * (key == "Enter"), **common)
        self.call("Input.dispatchKeyEvent", type="keyUp", **common)

    def fill(self, selector, text):
        self.each(selector, "(e.focus(), e.select())")
        self.call("Input.insertText", text=text)

    def choose(self, selector, value):
        self.each(selector, f"(e.value = {json.dumps(value)}, e.dispatchEvent(new Event('change')))")

    def bring(self, how, *files, target="prompt"):
        """Gives the page files, each a name, type and bytes, as when the user chooses, pastes or drops them."""
        encoded = [[name, kind, base64.b64encode(data).decode()] for name, kind, data in files]
        self.run(f"""{{
            const data = new DataTransfer();
            for (const [name, type, bytes] of {json.dumps(encoded)})
                data.items.add(new File([Uint8Array.from(atob(bytes), (c) => c.charCodeAt(0))], name, {{type}}));
            const [prompt, chooser] = ["{target}", "attach-file"].map((id) => document.getElementById(id));
            ({{
                choose: () => Object.assign(chooser, {{files: data.files}}).dispatchEvent(new Event("change")),
                paste: () => prompt.dispatchEvent(new ClipboardEvent("paste", {{clipboardData: data}})),
                drop: () => prompt.dispatchEvent(new DragEvent("drop", {{dataTransfer: data, bubbles: true}})),
            }}).{how}();
        }}""")

    def send(self, text):
        self.fill("#prompt", text)
        self.click("#send:enabled")

    def wait_for_answers(self, count):
        self.wait(f"document.querySelectorAll('.answer:not([aria-busy])').length == {count}")

    def ask(self, text):
        """Returns the answer's text."""
        count = len(self.each(".answer"))
        self.send(text)
        self.wait_for_answers(count + 1)
        return self.each(".answer .markdown")[-1]

    def load(self, method, **parameters):
        """Runs no script until the new document has come, since Chromium fails one that the change interrupts."""

        def documents():
            self.browser.call("Browser.getVersion")  # takes in the events
            return sum(event["frame"]["url"] != "about:blank" for event in self.received("Page.frameNavigated"))

        before = documents()
        self.call(method, **parameters)
        eventually(lambda: documents() > before, method)
        self.wait("document.querySelector('#status')?.dataset.state")

    def reload(self):
        self.load("Page.reload")

    def events(self, method):
        self.run("0")
        return self.received(method)

    def received(self, method):
        mine = [event for event in self.browser.events if event.get("sessionId") == self.session]
        return [event["params"] for event in mine if event["method"] == method]

    def requests(self):
        return [event["request"]["url"] for event in self.events("Network.requestWillBeSent")]

    def complaints(self):
        """Exceptions, and whatever the console shows other than failed requests."""
        entries = [event["entry"] for event in self.events("Log.entryAdded")]
        errors = [entry for entry in entries if entry["level"] == "error" and entry["source"] != "network"]
        return errors + self.events("Runtime.exceptionThrown")

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))


class PageTest(ProgramTest):
    @classmethod
    def setUpClass(cls):
        cls.browser = Browser()
        cls.addClassCleanup(cls.browser.close)

    def open(self, url, path="", **options):
        """No test may end with an error in the console, or with a request to another server."""
        page = Page(self.browser, f"{url}/{path}", **options)
        self.addCleanup(page.close)
        self.addCleanup(page.call, "Storage.clearDataForOrigin", origin=url, storageTypes="local_storage,indexeddb")
        self.addCleanup(lambda: self.assertEqual(page.complaints(), []))
        self.addCleanup(lambda: self.assertEqual([u for u in page.requests() if not u.startswith(f"{url}/")], []))
        return page


def main():
    if not PROGRAM:
        print("skipped: the page's tests need Chromium (Debian: chromium-headless-shell)")
        sys.exit(77)
    unittest.main()
