"""The page as the program serves it, with pico."""

import json
import re

from browser import PageTest, main
from servers import ROOT, fetch, golden, serve_pico

KEY = "a-test-key"
CIRCLE, TRIANGLE = json.loads((ROOT / "tests" / "golden" / "images.json").read_bytes())
QUESTION = CIRCLE["messages"][0]["content"][1]["text"]
STORED = """new Promise((resolve) => (indexedDB.open("moraine").onsuccess = ({target}) =>
    (target.result.transaction("pictures").objectStore("pictures").count().onsuccess =
        (event) => resolve(event.target.result))))"""


def bring(page, how, case):
    data = (ROOT / "tests" / "golden" / case["image"]).read_bytes() if case else bytes(3)
    page.bring(how, ("x.png", "image/png", data))


class Served(PageTest):
    def test_from_the_key_to_the_monitor(self):
        url = serve_pico(self, "--api-key", KEY, "--max-context", 2048)
        files = [file for file in (ROOT / "web").rglob("*") if file.suffix in (".html", ".css", ".js", ".svg")]
        for file in files:
            status, _, body = fetch(f"{url}/{file.relative_to(ROOT / 'web')}")
            self.assertEqual((status, body), (200, file.read_bytes()), file)

        page = self.open(url)
        page.click("#notice button")
        page.fill("#key", KEY)
        page.choose("[data-setting=temperature]", "0")
        page.press("Enter")
        page.wait_for("#welcome-model", "This is pico")

        chat = golden("chats.json", "sum_think_xhigh")
        self.assertEqual(page.ask(chat["messages"][0]["content"]), chat["content"])
        self.assertEqual(page.each(".thinking p", "e.textContent.trim()"), [chat["reasoning"]])
        page.choose("[data-setting=effort]", "none")
        page.click("#new-chat")
        page.wait_for(".welcome")
        chat = golden("chats.json", "emoji")
        self.assertEqual(page.ask(chat["messages"][0]["content"]), chat["content"])
        last = json.loads(fetch(f"{url}/status", KEY)[2])["recent"][0]
        self.assertRegex(page.each(".answer .figures span")[0], rf"^decode {last['predicted_n']} tokens at [\d.,]+/s$")
        page.ask("Hello! " * 3000)
        self.assertRegex(page.each(".error")[0], "2048")

        page.click("#to-monitor")
        page.wait_for("#map-shape", "4 layers of 16 experts")
        self.assertEqual(sum(map(int, page.each("#map-legend b"))), 64)
        self.assertEqual(page.each("#requests .state"), ["Done", "Done"])
        self.assertNotRegex(page.each("#monitor")[0], "undefined|null|NaN")
        page.click("#to-connect")
        page.wait_for("#client", f"ANTHROPIC_BASE_URL={url}\n")
        page.wait_for("#client .warning", "2,048")

    def test_the_agents_settings_are_those_of_launch(self):
        url = serve_pico(self, "--max-context", 131072, "--model-name", 'it\'s "{{key}}" $& é')
        page = self.open(url, "#connect")
        for place, name in enumerate(json.loads((ROOT / "web" / "agents.json").read_bytes())):
            page.click(f"#clients label:nth-child({place + 1})")
            page.wait_for("#client", f"moraine launch {name}")
            command, script = page.each("#client pre")
            printed = re.sub(r"\[\s+\]", "[]", self.output(*command.split()[1:], "--print"))  # as json-c writes it
            self.assertEqual(f"{script}\n", printed.replace(f"{self.folder}/home/launch/{name}", "/YOUR_FOLDER"))

    def test_a_dropped_file_is_read_after_an_unload(self):
        url = serve_pico(self, "--api-key", KEY, "--max-context", 2048, "--temperature", 0)
        page = self.open(url)
        page.choose("#key", KEY)
        page.choose("[data-setting=effort]", "none")

        def unload():
            page.wait("!document.querySelector('#unload').disabled")
            page.click("#unload")
            page.wait_for("#notice", "The model is unloaded")
            self.assertEqual(json.loads(fetch(f"{url}/status", KEY)[2])["state"], "unloaded")

        unload()
        page.click("#load")
        unload()
        page.click("#to-monitor")
        page.wait_for("#map-shape", "4 layers")
        self.assertNotRegex(page.each("#monitor")[0], "undefined|null|NaN")
        page.click("#to-chat")
        page.bring("drop", ("codes.txt", "text/plain", b"The code for apple is 4821."))
        page.wait_for("#tray", "codes.txt")
        self.assertIn("4821", page.ask("What is the code for apple?"))
        page.wait_for("#status", "Ready")
        self.assertEqual(page.each("#notice"), [""])

    def test_images(self):
        page = self.open(serve_pico(self, "--max-context", 2048, "--temperature", 0))
        page.choose("[data-setting=effort]", "none")
        page.wait_for("#status", "Ready")
        bring(page, "drop", None)
        page.wait_for(".toast", "x.png is not an image")
        bring(page, "drop", TRIANGLE)
        page.click("#tray button")
        self.assertEqual(page.each("#tray li"), [])
        for how, case in [("choose", CIRCLE), ("paste", TRIANGLE), ("drop", CIRCLE)]:
            page.click("#new-chat")
            page.wait_for(".welcome")
            bring(page, how, case)
            page.wait_for("#tray canvas")
            self.assertEqual(page.ask(QUESTION) + "<|im_end|>", case["reply"])

        page.reload()
        page.wait("document.querySelector('.pictures canvas')?.width === 320")
        page.click(".answer [title=Regenerate]")
        page.wait_for(".answer:not([aria-busy]) .versions", "2 of 2")
        self.assertEqual(page.each(".answer .markdown")[0] + "<|im_end|>", CIRCLE["reply"])

        page.run("URL.createObjectURL = (blob) => ((window.exported = blob), '#chat')")
        page.run("HTMLAnchorElement.prototype.click = () => {}")
        page.click("#export")
        exported = page.wait("window.exported?.text()")
        self.assertEqual(page.run(STORED), 3)
        page.run("Object.keys(localStorage).forEach((key) => key.includes('.chat.') && localStorage.removeItem(key))")
        page.reload()
        self.assertEqual(page.run(STORED), 0)
        page.run(f"import('./store.js').then((store) => store.importAll({json.dumps(exported)}))")
        page.wait(f"{STORED}.then((count) => count === 3)")


if __name__ == "__main__":
    main()
