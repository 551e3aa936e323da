"""Writes the README's screenshot to the path given: the server with pico, a light chat and a dark monitor."""

import base64
import sys
import time
import unittest
from pathlib import Path

from browser import PageTest
from servers import serve_pico

JOIN = """(async (shots) => {
    const images = await Promise.all(shots.map((shot) =>
        createImageBitmap(new Blob([Uint8Array.from(atob(shot), (c) => c.charCodeAt(0))]))));
    const canvas = document.createElement("canvas");
    [canvas.width, canvas.height] = [images[0].width + images[1].width, images[0].height];
    images.forEach((image, i) => canvas.getContext("2d").drawImage(image, i * images[0].width, 0));
    return canvas.toDataURL().split(",")[1];
})"""


class Screenshot(PageTest):
    def test_take(self):
        page = self.open(serve_pico(self), width=880, height=860)
        page.choose("[data-setting=temperature]", "0")
        page.choose("[data-setting=effort]", "none")
        for question in ["Count from 1 to 120.", "Tell me a long story about a robot.", "Say hello in Russian."]:
            page.ask(question)
            page.click("#new-chat")
            page.wait_for(".welcome")
        page.ask("Tell me a story about a fox.")
        page.ask("What is the capital of France?")
        page.choose("[data-setting=effort]", "xhigh")
        page.ask("What is 58 + 67?")
        page.each(".thinking", "e.open = true")
        page.wait_for("#status", "Ready")
        chat = page.call("Page.captureScreenshot")["data"]
        page.emulate(920, 860, "dark")
        page.click("#to-monitor")
        page.wait_for("#map-legend li")
        time.sleep(1)
        monitor = page.call("Page.captureScreenshot")["data"]
        Path(sys.argv[1]).write_bytes(base64.b64decode(page.run(f"{JOIN}({[chat, monitor]})")))


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
