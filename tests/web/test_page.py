"""The page against a mock server, for what pico cannot do: Markdown, hostile answers, failures, a full-size map."""

import json
import shlex
import threading
from pathlib import Path

from browser import PageTest, main
from mock_moraine import MockMoraine
from servers import TIMEOUT, eventually

HERE = Path(__file__).parent
SAMPLE = (HERE / "sample.md").read_text("utf-8")
FIXTURE = (HERE / "chat_version1.json").read_text("utf-8")

# Renders text in steps of so many characters, as a stream would.
RENDER = """import("./markdown.js").then(({Markdown}) => window.render = (text, step = text.length) => {
    const markdown = new Markdown();
    for (let at = 0; at < text.length; at += step) markdown.append(text.slice(at, at + step));
    markdown.end();
    return markdown.element;
}).then(() => 0)"""


class MockTest(PageTest):
    def setUp(self):
        super().setUp()
        self.server = MockMoraine()
        self.addCleanup(self.server.close)

    def page(self, path="", **options):
        return self.open(self.server.url, path, **options)

    def hold_answer(self, text):
        """The next answer stalls after `text` until the returned event is set, and then ends with " The end."."""
        release = threading.Event()
        self.addCleanup(release.set)

        def script(request):
            self.server.script = self.server.echo
            request.begin(200, "text/event-stream")
            request.delta(content=text)
            release.wait(TIMEOUT)
            request.delta("stop", content=" The end.")
            request.event("[DONE]")

        self.server.script = script
        return release

    def sent(self):
        return [message["content"] for message in self.server.bodies[-1]["messages"]]


class Markdown(MockTest):
    def test_blocks(self):
        page = self.page()
        page.ask(SAMPLE)
        expected = {
            "h4": ["How a glacier builds a moraine"],
            "strong": ["plucks"],
            "em": ["floor"],
            "p code": ["the <snout> & sides"],
            "ol ul li": ["Water enters a crack", "It freezes"],
            ".formula": ["$v_a * t_b * 2$"],
            "td.right": ["120", "45"],
            "figcaption": ["make", "go"],
            "pre": [
                "all:\n\tcarry rock",
                "func ridge(years int) int {\n\n\treturn years * 3 // ``` and **stars**\n}\n",
            ],
            "blockquote": ["A moraine marks where the ice stood still."],
            "li:has(> :checked)": ["Survey the ridge"],
            "p:dir(rtl)": [SAMPLE.splitlines()[-1]],
        }
        self.assertEqual({selector: page.each(f".markdown {selector}") for selector in expected}, expected)
        self.assertEqual(page.each(".markdown ol", "e.children.length"), [3])
        self.assertEqual(page.each(".markdown a", "e.href"), ["https://example.org/?a=1&b=2"])
        self.assertEqual(page.each(".thinking", "[e.open, e.lastChild.textContent]"), [[False, "Let me <b>think</b>."]])
        figures = ["decode 80 tokens at 61.5/s", "prefill 100 at 476/s", "3,900 cached", "70.0% of drafts accepted"]
        self.assertEqual(page.each(".answer .figures span"), figures)

        self.browser.call("Browser.grantPermissions", permissions=["clipboardReadWrite", "clipboardSanitizedWrite"])
        for label, text in [("Copy code", expected["pre"][-1]), ("Copy answer", SAMPLE)]:
            page.click(f"[title='{label}']")
            page.wait(f"navigator.clipboard.readText().then((text) => text == {json.dumps(text)})")

        page.run(RENDER)
        forms = page.run(f"[1, 2, 3, 50, 1e6].map((step) => render({json.dumps(SAMPLE)}, step).innerHTML)")
        self.assertEqual(forms, forms[-1:] * 5)

    def test_marks_do_not_flash_by(self):
        text = "Parts:\n- **Old ice** and `rock` here\n- Sand\n\n## Next\n```sh\nls\n```"
        frames = self.page().run(f"""import("./markdown.js").then(({{Markdown}}) => {{
            const markdown = new Markdown();
            return [...{json.dumps(text)}].map((c) => (markdown.append(c), markdown.element.cloneNode(true)))
                .map((frame) => [frame.querySelector("p").textContent, frame.textContent]);
        }})""")
        self.assertEqual(frames[-1][1], "Parts:Old ice and rock hereSandNextshls\n")
        for first, whole in frames:
            self.assertTrue("Parts:".startswith(first), first)
            self.assertNotRegex(whole, r"[-*#`]")

    def test_answers_stay_text(self):
        bait = f"{self.server.url}/bait"
        lines = [
            "<script>window.hit = 1</script>",
            '<img src="bait" onerror="window.hit = 1">',
            '<iframe src="bait"></iframe> <style>* {{ display: none }}</style> <!-- hidden -->',
            "[a](javascript:window.hit=1) [b](JaVaScRiPt:1) [c](data:text/html,x) [d](/status) [e](//localhost/)",
            "[f](&#106;avascript:1) <javascript:window.hit=1> ![g](data:image/png;base64,AAAA)",
            "[name]: javascript:window.hit=1",
            "</think><|im_end|>",
        ]
        page = self.page()
        page.ask("\n\n".join([*lines, f"![picture]({bait}) <me@example.org>", '```"><img src=x>\n<b>\n```']))
        self.assertEqual(page.each(".markdown p")[:-1], lines)
        links = [[bait, "Image: picture"], ["mailto:me@example.org", "me@example.org"]]
        self.assertEqual(page.each("#thread a[rel='noopener noreferrer']", "[e.href, e.text]"), links)
        self.assertEqual(len(page.each("#thread a")), 2)
        tags = set(page.each(".markdown *", "e.localName"))
        self.assertEqual(tags, set("div p a figure figcaption span button svg use pre code".split()))
        self.assertEqual(page.each("#chats a"), [" ".join("\n\n".join(lines)[:100].split())])
        self.assertIsNone(page.run("window.hit"))
        self.assertNotIn(bait, page.requests())

    def test_tangled_text_is_shown_whole(self):
        page = self.page()
        page.run(RENDER)
        for unit, times in [("> ", 5000), ("- ", 3000), ("[", 5000), ("*a ", 2000), ("x", 200000)]:
            with self.subTest(unit):
                text = page.run(f"render({json.dumps(unit)}.repeat({times}) + 'end').textContent")
                self.assertTrue(text.endswith("end"))
                self.assertGreater(len(text), times)
        wide = json.dumps("|a" * 300 + "|\n" + "|-" * 300 + "|\n" + "|b|\n" * 300)
        self.assertLess(page.run(f"render({wide}).querySelectorAll('*').length"), 100)

    def test_work_grows_in_step_with_the_answer(self):
        page = self.page()
        page.run(RENDER)
        page.run("""import("./vendor/marked.js").then(({Lexer}) => {
            const lex = Lexer.prototype.lex;
            Lexer.prototype.lex = function (text) {
                window.longest = Math.max(longest, text.length);
                return lex.call(this, text);
            };
        })""")
        words = "word " * 20
        for head, unit, tag in [
            ("", f"{words}\n\n", "p"),
            ("", f"1. {words}\n", "li"),
            ("a | b\n--|--\n", f"{words} | b\n", "tbody tr"),
        ]:
            with self.subTest(tag):
                text = json.dumps(head + unit * 200)
                self.assertEqual(page.run(f"longest = 0; render({text}, 500).querySelectorAll('{tag}').length"), 200)
                self.assertIn(page.run("longest"), range(100, 4500))
        code = f"{words}\n" * 2000
        shown = page.run(f"longest = 0; render('```\\n' + {json.dumps(code)}, 500).querySelector('pre').textContent")
        self.assertEqual((shown, page.run("longest")), (code, 0))


class Chat(MockTest):
    def test_streaming_keeps_nodes_and_the_reader_s_place(self):
        page = self.page()
        release = self.hold_answer("Line.\n\n" * 80 + "The **last** one.")
        page.send("Go")
        page.wait_for("strong", "last")
        page.wait_for("#stop")
        self.assertGreater(page.run("document.querySelector('#thread-scroller').scrollTop"), 1000)
        page.run("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
        page.run("getSelection().selectAllChildren(document.querySelector('strong'))")
        page.each("#thread-scroller", "e.scrollTop = 100")
        page.wait_for("#to-end")
        release.set()
        page.wait_for_answers(1)
        self.assertEqual(page.each(".markdown p")[-1], "The last one. The end.")
        self.assertEqual(page.run("String(getSelection())"), "last")
        self.assertEqual(page.each("#thread-scroller", "e.scrollTop"), [100])

    def test_stop_edit_and_regenerate_lose_nothing(self):
        page = self.page()
        self.hold_answer("Half")
        page.fill("#prompt", "one")
        page.press("Enter", shift=True)
        page.press("Enter")
        page.wait_for(".markdown", "Half")
        page.press("Escape")
        page.wait_for(".ending", "Stopped")
        page.click("[title=Regenerate]")
        page.wait_for(".answer .versions", "2 of 2")
        page.ask("two")
        self.assertEqual(self.sent(), ["one\n", "one\n", "two"])
        self.assertEqual(self.server.bodies[-1]["messages"][1]["reasoning_content"], "Let me <b>think</b>.")

        page.click("[title=Edit]")
        page.fill(".question textarea", "three")
        page.press("Enter")
        page.wait_for(".answer:not([aria-busy])", "three")
        self.assertEqual(self.sent(), ["one\n", "one\n", "three"])
        page.reload()
        page.click(".question [title='Previous version']")
        self.assertEqual(page.each(".markdown"), ["one", "two"])
        page.click(".answer [title='Previous version']")
        self.assertEqual(page.each(".markdown"), ["Half"])

    def test_failures_are_explained(self):
        def stream(*events):
            def script(request):
                request.begin(200, "text/event-stream")
                request.delta(content="Partial")
                for event in events:
                    request.event(event)

            return script

        page = self.page()
        for script, kept, ending in [
            (lambda request: request.refuse(400, "<b>too long</b>"), "", "<b>too long</b>"),
            (lambda request: request.begin(502, "text/html"), "", "status 502"),
            (stream(), "Partial", "connection broke"),
            (stream("{"), "Partial", "connection broke"),
            (stream({"error": {"message": "GPU lost"}}), "Partial", "GPU lost"),
            (stream({"choices": [{"finish_reason": "length"}]}, "[DONE]"), "Partial", "Cut off"),
        ]:
            self.server.script = script
            self.assertEqual(page.ask("Go"), kept)
            self.assertIn(ending, page.each(".ending")[-1])

    def test_loading_the_key_and_an_outage(self):
        self.server.loading, self.server.key = {"stage": "experts", "done": 12, "total": 48}, "secret"
        page = self.page()
        page.fill("#prompt", "Early")
        page.click("#notice button")
        page.fill("#key", "wrong")
        page.press("Enter")
        page.wait_for("#notice", "refuses this key")
        page.click("#notice button")
        page.fill("#key", "secret")
        page.press("Enter")
        page.wait_for("#notice", "experts")
        self.assertEqual(page.each("progress", "e.value"), [0.25])
        self.assertEqual(page.each("#send", "e.disabled"), [True])
        self.server.loading = None
        page.reload()
        page.click("#send:enabled")
        page.wait_for(".markdown", "Early")
        self.server.down = True
        page.wait_for("#notice", "does not answer")
        self.server.down = False
        page.wait("!document.querySelector('#notice').textContent")

    def test_settings(self):
        page = self.page()
        page.ask("Hi")
        self.assertFalse({"temperature", "max_tokens"} & set(self.server.bodies[-1]))
        chosen = {"system": "Be brief.", "effort": "none", "temperature": "0", "maxTokens": "9", "theme": "dark"}
        for name, value in [*chosen.items(), ("temperature", "-1")]:
            page.choose(f"[data-setting={name}]", value)
        page.reload()
        page.ask("Hi")
        body = self.server.bodies[-1]
        self.assertEqual(body["messages"][0], {"role": "system", "content": "Be brief."})
        self.assertEqual([body["reasoning_effort"], body["temperature"], body["max_tokens"]], ["none", 0, 9])
        self.assertEqual(page.each("html", "getComputedStyle(e).colorScheme"), ["dark"])


class History(MockTest):
    def store(self, page, items):
        page.run(f"Object.assign(localStorage, {json.dumps(items)}), 0")
        page.reload()

    def stored(self, page):
        return page.run("({...localStorage})")

    def test_version_1_is_read_and_the_unreadable_kept(self):
        page = self.page()
        chat = json.loads(FIXTURE)
        loop = [chat["messages"][0] | {"parent": 0}]
        unreadable = {
            "moraine.chat.cut": FIXTURE[:100],
            "moraine.chat.later": json.dumps(chat | {"id": "later", "version": 2}),
            "moraine.chat.loop": json.dumps(chat | {"id": "loop", "messages": loop, "leaf": 0}),
            "moraine.chat.leaf": json.dumps(chat | {"id": "leaf", "leaf": 3}),
        }
        settings = '{"version": 1, "system": "Be brief.", "effort": "low", "temperature": 7, "theme": "mauve"}'
        self.store(page, unreadable | {"moraine.chat.fixture1": FIXTURE, "moraine.settings": settings})
        page.wait_for("#chats", "4 chats cannot be read")
        page.click("#chats a")
        page.wait_for("strong", "debris")
        self.assertEqual(page.each(".thinking summary, .versions"), ["Thought for 2.5 s", "2 of 2"])
        self.assertEqual(page.each("[data-setting]", "e.value"), ["low", "Be brief.", "", "", "", "auto"])
        page.ask("More")
        self.assertLessEqual(unreadable.items(), self.stored(page).items())

        self.store(page, {"moraine.settings": "{damaged"})
        page.choose("[data-setting=effort]", "none")
        self.assertEqual(json.loads(self.stored(page)["moraine.settings.unreadable"]), "{damaged")

        self.browser.call("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(self.folder))
        page.click("#export")
        export = self.folder / "moraine-chats.json"
        eventually(lambda: export.exists() and export.stat().st_size, "the export")
        self.assertEqual(json.loads(export.read_text("utf-8"))["unreadable"], unreadable)

        page.run("localStorage.clear()")
        self.store(page, {"moraine.chat.fixture1": FIXTURE})
        field = page.call("Runtime.evaluate", expression="document.querySelector('#import-file')")["result"]
        for file, outcome in [(HERE / "sample.md", "not an export"), (export, "1 new chat"), (export, "0 new chats")]:
            page.call("DOM.setFileInputFiles", files=[str(file)], objectId=field["objectId"])
            page.wait_for(".toast", outcome)
        self.assertEqual(self.stored(page)["moraine.chat.fixture1"], FIXTURE)
        self.assertEqual(len(page.each("#chats a")), 2)

    def test_full_storage_loses_nothing(self):
        page = self.page()
        self.store(page, {"moraine.chat.fixture1": FIXTURE})
        page.run("""for (let size = 1 << 23, i = 0; size; size >>= 1)
            try { localStorage.setItem(`filler${i++}`, "x".repeat(size)); } catch {}""")
        self.assertEqual(page.ask("Unsaved"), "Unsaved")
        page.wait_for(".toast", "not saved")
        self.assertEqual(page.run("localStorage['moraine.chat.fixture1']"), FIXTURE)
        page.run("localStorage.removeItem('filler1')")
        page.click("[title^='Delete \"What is']")
        page.reload()
        self.assertEqual(page.each(".markdown"), ["Unsaved"])

    def test_search_delete_and_undo(self):
        page = self.page()
        page.ask("Granite")
        page.click("#new-chat")
        page.wait_for(".welcome")
        page.ask("Basalt")
        self.assertEqual(page.each("#chats a"), ["Basalt", "Granite"])
        self.assertEqual(page.each("#chats", "e.scrollWidth - e.clientWidth"), [0])
        page.fill("#search", "gran")
        page.click("#chats button")
        self.assertEqual((page.each("#chats a"), len(self.stored(page))), ([], 1))
        page.click(".toast > button:not(.quiet)")
        self.assertEqual((page.each("#chats a"), len(self.stored(page))), (["Granite"], 2))

    def test_two_tabs_that_write_to_one_chat_both_keep_their_messages(self):
        first = self.page()
        release = self.hold_answer("Slow")
        first.send("From the first")
        first.wait_for(".markdown", "Slow")
        second = self.page(first.run("location.hash"))
        second.ask("From the second")
        first.wait("document.querySelectorAll('#chats a').length == 2")
        release.set()
        first.wait_for_answers(1)
        last = [json.loads(chat)["messages"][-1]["content"] for chat in self.stored(first).values()]
        self.assertCountEqual(last, ["Slow The end.", "From the second"])


class Files(MockTest):
    def test_text_files_are_sent_shown_and_kept(self):
        page = self.page()
        source, notes = "let a = '<img src=x>';\r\n", "````\nпривет"
        page.bring("drop", ("a.ts", "video/mp2t", source.encode()), ("gone.txt", "text/plain", b"x"))
        page.click("[title='Remove gone.txt']")
        page.bring("paste", ("<b>.md", "", b"\xef\xbb\xbf" + notes.encode()))
        page.wait_for("#tray", "2 lines")
        page.bring("choose", ("c.svg", "image/svg+xml", b"<svg/>"))
        page.wait_for("#tray", "c.svg")
        page.ask("Why?")
        files = f"a.ts:\n```\n{source}```\n\n<b>.md:\n`````\n{notes}\n`````\n\nc.svg:\n```\n<svg/>\n```"
        self.assertEqual((self.sent(), page.each("#tray li")), ([f"{files}\n\nWhy?"], []))

        page.reload()
        page.wait_for("#status", "tokens/s")
        self.assertEqual(page.each(".question .file b"), ["a.ts", "<b>.md", "c.svg"])
        self.assertEqual(page.each(".question .file pre"), [source, notes, "<svg/>"])
        page.click(".question [title=Edit]")
        page.each(".question textarea", "e.value = ''")
        page.press("Enter")
        page.wait_for(".question .versions", "2 of 2")
        page.wait_for_answers(1)
        self.assertEqual((self.sent(), page.each("#chats a")), ([files], ["a.ts"]))

        page.click(".question [title=Edit]")  # as after a file that the context cannot hold
        page.click(".kept input")
        page.click(".question .primary")
        page.wait_for(".question .versions", "3 of 3")
        page.wait_for_answers(1)
        self.assertEqual(self.sent(), [files.partition("\n\nc.svg")[0]])

    def test_a_file_may_be_dropped_on_any_view(self):
        page = self.page()
        page.click("#to-connect")
        page.wait_for("#connect")
        page.bring("drop", ("a.c", "", b"int a;"), target="connect")
        page.wait_for("#tray", "a.c")

    def test_each_file_that_cannot_be_sent_is_named(self):
        page = self.page()
        refused = {
            ("old.txt", "text/plain", "привет".encode("cp1251")): "old.txt is neither an image nor text in UTF-8",
            ("a.out", "", b"\x7fELF\0"): "a.out is neither",
            ("big.log", "", b"x" * (2**20 + 1)): "big.log is over 1.0 MiB",
            ("x.png", "image/png", b"x"): "x.png is an image, and this server reads only text",
        }
        page.bring("drop", *refused, ("good.c", "", b"int a;"))
        for message in refused.values():
            page.wait_for(".toast", message)
        self.assertEqual(page.each("#tray b"), ["good.c"])


class Views(MockTest):
    def test_monitor(self):
        page = self.page("#monitor")
        page.wait_for("#map-shape", "48 layers of 512 experts")
        self.assertEqual(page.each(".gauge b"), ["58.5", "476", "91.0%"])
        self.assertEqual(page.each(".tier p"), ["10.0 GiB of 11.0 GiB", "44.0 GiB of 56.0 GiB", "39.0 GiB"])
        self.assertEqual(page.each("#requests .state"), ["Prefill, 25.0%", "Done", "Failed"])
        self.assertEqual(page.each("#map-legend b"), [f"{''.join(self.server.layers).count(t):,}" for t in "VRD"])

        drawn = """{
            const map = document.querySelector("#map"), pen = map.getContext("2d");
            const colours = [...document.querySelectorAll("#map-legend i")].map((swatch) => {
                const sample = new OffscreenCanvas(1, 1).getContext("2d");
                sample.fillStyle = getComputedStyle(swatch).backgroundColor;
                sample.fillRect(0, 0, 1, 1);
                return String(sample.getImageData(0, 0, 1, 1).data);
            });
            [...Array(48).keys()].map((layer) => {
                const row = pen.getImageData(0, (layer + 0.4) * map.height / 48, map.width, 1).data;
                const starts = [...Array(512).keys()].map((expert) => 4 * expert * map.width / 512);
                return starts.map((at) => "VRDM"[colours.indexOf(String(row.slice(at, at + 4)))]).join("");
            });
        }"""
        self.assertEqual(page.run(drawn), self.server.layers)
        page.click("#map-sorted")
        self.assertEqual(page.run(drawn), ["".join(sorted(row, reverse=True)) for row in self.server.layers])
        page.click("#map-sorted")
        page.each("#map", "e.focus()")
        for key in ["ArrowDown", "ArrowDown", "ArrowRight"]:
            page.press(key)
        self.server.layers = [self.server.layers[0], "RD" + "V" * 510, *self.server.layers[2:]]
        page.wait_for("#map-readout", "Layer 1, expert 1: SSD. The layer has 510 in VRAM, 1 in RAM, 1 in SSD.")

    def test_settings_for_clients(self):
        self.server.key, self.server.model, self.server.context = "it's $HOME", 'a "b" `c`', 40000
        page = self.page("#connect")
        page.choose("#key", self.server.key)
        names = ["Claude Code", "Codex", "OpenCode", "Hermes", "aider", "Open WebUI", "Cursor", "Your own code"]
        page.wait_for("#client", "=YOUR_KEY")
        self.assertEqual(page.each("#clients label"), names)
        page.wait_for("#fill-key")
        page.each("#fill-key", "e.click()")  # the mouse could miss, since the view moves when the key's notice goes
        blocks, warned = {}, []
        for place, name in enumerate(names):
            page.each(f"#clients label:nth-child({place + 1})", "e.click()")
            blocks[name] = page.each("#client pre")
            warned += [name] * len(page.each("#client .warning"))
        self.assertEqual(warned, ["Claude Code", "Hermes"])
        variables = dict(word.split("=", 1) for word in shlex.split(blocks["Claude Code"][1]) if "=" in word)
        wanted = {"BASE_URL": self.server.url, "AUTH_TOKEN": self.server.key, "MODEL": self.server.model}
        self.assertEqual({name: variables[f"ANTHROPIC_{name}"] for name in wanted}, wanted)
        provider = json.loads(shlex.split(blocks["OpenCode"][1])[1].partition("=")[2])["provider"]["moraine"]
        self.assertEqual(provider["options"], {"baseURL": f"{self.server.url}/v1", "apiKey": self.server.key})
        self.assertEqual(provider["models"][self.server.model]["limit"]["context"], 40000)
        self.assertIn(f"model={json.dumps(self.server.model)}", shlex.split(blocks["Codex"][1].split("\nEND\n")[1]))
        launch = f"moraine launch codex --port {self.server.server_port}".split()
        self.assertEqual(shlex.split(blocks["Codex"][0]), ["export", f"MORAINE_API_KEY={self.server.key}", *launch])
        self.assertIn(f"host.docker.internal:{self.server.server_port}/v1", blocks["Open WebUI"][1])
        self.assertEqual(json.loads(shlex.split(blocks["Your own code"][1])[-1])["model"], self.server.model)

    def test_a_phone_fits_every_view_and_every_control_has_a_name(self):
        page = self.page(width=320, height=640, theme="dark")
        page.ask(SAMPLE + "x" * 200)
        for link, shown in [
            ("#to-monitor", "#map-legend li"),
            ("#to-connect", "#client pre"),
            ("#to-chat", ".markdown"),
            ("#history-toggle", "#chats a"),
            ("#open-settings", "#key"),
        ]:
            page.click(link)
            page.wait_for(shown)
            boxes = "html, .top, main, #thread-scroller, dialog"
            self.assertEqual(set(page.each(boxes, "e.scrollWidth <= Math.min(e.clientWidth, 320)")), {True}, link)
            nodes = [node for node in page.call("Accessibility.getFullAXTree")["nodes"] if not node["ignored"]]
            roles = "button link textbox searchbox combobox checkbox radio spinbutton application".split()
            names = [node["name"]["value"] for node in nodes if node["role"]["value"] in roles]
            self.assertTrue(names and all(names), (link, names))


if __name__ == "__main__":
    main()
