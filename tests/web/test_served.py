"""The page as the program serves it, with pico."""

import json

from browser import PageTest, main
from servers import ROOT, fetch, golden, serve_pico

KEY = "a-test-key"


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
        self.assertRegex(page.each(".answer .figures span")[0], rf"^{last['predicted_n']} tokens at [\d.,]+/s$")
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


if __name__ == "__main__":
    main()
