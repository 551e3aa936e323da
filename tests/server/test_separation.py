"""Nothing that one client sends shapes another's prompt or reply, or can be guessed piece by piece."""

import concurrent.futures
import json
import random
import tempfile
import unittest
from pathlib import Path

from running import APIS, CHAT, COMPLETIONS, HELLO, MESSAGES, PICO, RESPONSES, Server, ServerTest, ask, text_of, user

PAGE = 256
FILLER = "The sun is bright. The river is long. "
CHAT_APIS = (CHAT, RESPONSES, MESSAGES)


def tool(name, description):
    return {"type": "function", "name": name, "description": description, "parameters": {"type": "object"}}


def chat(api, messages, **fields):
    return {"input" if api == RESPONSES else "messages": messages, "enable_thinking": False, **fields}


def asking(api, text, **fields):
    body = {"prompt": f"<|im_start|>user\n{text}"} if api == COMPLETIONS else chat(api, [user(text)])
    return body | {"max_tokens": 1} | fields


def scratch(case):
    folder = tempfile.TemporaryDirectory()
    case.addCleanup(folder.cleanup)
    return Path(folder.name)


def reuse(server, api, body):
    timings = server.ok(api, body)["timings"]
    return timings["cache_n"], timings["known_n"], timings.get("diverged_at_message")


class Guesses(ServerTest):
    def test_tools_do_not_reach_a_client_that_guesses_the_history(self):
        for api in CHAT_APIS:
            self.server.ok(api, ask(api, tools=[tool("f", "The code for apple is 4821.")], prompt_cache_key="mine"))
        for said in ("Hi.", HELLO):
            for session in (None, "yours"):
                history = [user("Hello!"), {"role": "assistant", "content": said}, user("What is the code for apple?")]
                body = chat(RESPONSES, history, prompt_cache_key=session)
                alone, guessed = (self.server.ok(RESPONSES, body | more) for more in ({}, {"tools": []}))
                self.assertNotIn("4821", text_of(RESPONSES, guessed))
                self.assertEqual(guessed["usage"]["input_tokens"], alone["usage"]["input_tokens"])

    def test_an_answer_that_a_schema_dictates_does_not_respell_anothers_history(self):
        value = "The capital of France is Paris."
        history = [user("Hello!"), {"role": "assistant", "content": json.dumps(value)}, user("Ping")]

        def counts():
            usages = (self.server.ok(api, chat(api, history, max_tokens=1))["usage"] for api in (CHAT, RESPONSES))
            return [usage["total_tokens"] for usage in usages]

        alone = counts()
        dictated = self.server.ok(CHAT, ask(CHAT, json_schema={"const": value}))
        self.assertEqual(text_of(CHAT, dictated), json.dumps(value))
        self.assertEqual(counts(), alone)

    def test_a_right_digit_looks_like_a_wrong_one(self):
        """Each guess is sent twice, with different endings, so that it would find a checkpoint at its fork."""
        endings = (". " + FILLER, "! " + FILLER, "", "<|im_start|>")
        for number, (api, lead) in enumerate((api, lead) for api in APIS for lead in ("", FILLER * 25)):
            seen = []
            for digit in "07":
                start = f"{number} {digit} {lead}My PIN is "
                self.server.ok(api, asking(api, f"{start}022090. Thanks. {FILLER}"))
                seen.append([reuse(self.server, api, asking(api, start + digit + ending)) for ending in endings])
            with self.subTest(api, long=bool(lead)):
                self.assertEqual(*seen)
                self.assertEqual(seen[0][0][1], PAGE if lead else 0)

    def test_a_prefill_cannot_guess_an_answer(self):
        question = user("What is the capital of France?")
        self.server.ok(MESSAGES, chat(MESSAGES, [question]))
        seen = [
            reuse(self.server, MESSAGES, chat(MESSAGES, [question, {"role": "assistant", "content": start}]))
            for start in ("A capital of", "The capital of")
        ]
        self.assertEqual(*seen)

    def test_a_guess_that_waits_in_the_cache_is_not_touched(self):
        """The other way round: the guess comes first, and the figures tell whether the secret went on from it."""
        ends = ("<|im_start|>a<|im_start|>b", ".", "")
        for on_disk in (False, True):
            seen = []
            for digit in "07":
                folder = scratch(self)
                server = self.start("--cache-dir", folder).wait_until_ready()
                guesses = [asking(COMPLETIONS, f"{FILLER * 25}My PIN is {digit}{end}") for end in ends]
                for guess in guesses:
                    server.ok(COMPLETIONS, guess)
                if on_disk:
                    server.process.terminate()
                    server.process.wait()
                    server = self.start("--cache-dir", folder).wait_until_ready()
                server.ok(CHAT, asking(CHAT, f"{FILLER * 25}My PIN is 022090. Thanks."))
                secret = server.ok("/status")["recent"][0]["cache_n"]
                seen.append((secret, [reuse(server, COMPLETIONS, guess) for guess in guesses]))
                server.process.terminate()
                server.process.wait()
            self.assertEqual(*seen)
            self.assertEqual(seen[0][0], PAGE)
            self.assertGreater(seen[0][1][1][0], PAGE)  # the same prompt again is reused in full

    def test_a_raw_prompt_goes_on_from_its_answer(self):
        start = self.server.ok("/tokenize", {"content": "Once"})["tokens"]
        for salt, length in ((None, 12), ("mine", 2)):
            body = {"prompt": start, "max_tokens": length, "ignore_eos": True, "cache_salt": salt, "logprobs": 0}
            pieces = self.server.ok(COMPLETIONS, body)["choices"][0]["logprobs"]["tokens"]
            longer = body | {"prompt": [*start, *pieces, " and so on, and so forth."]}
            self.assertEqual(reuse(self.server, COMPLETIONS, longer)[0], len(start) + length - 1)

    def test_a_system_prompt_is_still_shared(self):
        system = {"role": "system", "content": FILLER * 30}
        counts = [reuse(self.server, api, chat(api, [system, user(api)], max_tokens=1))[0] for api in CHAT_APIS]
        length = self.server.ok("/tokenize", {"content": self.prompt(**chat(CHAT, [system])).rpartition("<|im_s")[0]})
        self.assertEqual(counts, [0, length["count"], length["count"]])


class Salts(ServerTest):
    def test_only_the_same_salt_shares(self):
        for api in APIS:
            for turn, salt in enumerate(("a", "b", None) * 2):
                reused, known, _ = reuse(self.server, api, asking(api, api + FILLER * 25, cache_salt=salt))
                self.assertEqual((reused > PAGE, known > 0), (turn >= 3,) * 2, (api, turn))
            self.refused(400, "^`cache_salt` ", api, ask(api, cache_salt=5))

    def test_a_salt_has_its_own_order_of_tools(self):
        tools = [tool("a", "A"), tool("b", "B")]
        self.prompt(messages=[user("Hi")], tools=tools)
        for fields in ({"cache_salt": "a"}, {"cache_prompt": False}):
            self.assertRegex(self.prompt(messages=[user("Hi")], tools=tools[::-1], **fields), '(?s)"b".*"a"')

    def test_without_cache_prompt_nothing_is_reused_or_left(self):
        for api in APIS:
            body = asking(api, f"Not {api}" + FILLER * 25)
            reused = [reuse(self.server, api, body | {"cache_prompt": on})[:2] for on in (False, True, False, True)]
            self.assertEqual(reused[:3], [(0, 0)] * 3)
            self.assertGreater(reused[3][0], PAGE)

    def test_on_disk(self):
        folder = scratch(self)

        def run_requests(*requests):
            server = Server(*PICO, "--cache-dir", folder)
            try:
                server.wait_until_ready()
                reused = [reuse(server, CHAT, asking(CHAT, FILLER * 25, **fields))[0] > 0 for fields in requests]
            finally:
                server.close()
            return reused, len(list(folder.glob("*/blobs/*")))

        self.assertEqual(run_requests({"cache_prompt": False}), ([False], 0))
        _, blobs = run_requests({"cache_salt": "a"})
        self.assertEqual(run_requests({"cache_salt": "b"}, {}), ([False, False], 3 * blobs))
        again = run_requests({"cache_prompt": False}, {"cache_salt": "b"}, {}, {"cache_salt": "a"})
        self.assertEqual(again, ([False, True, True, True], 3 * blobs))


class Client:
    """A conversation that is drawn from a seed. All clients say much the same, apart from their secrets."""

    def __init__(self, seed, api):
        self.rng, self.api = random.Random(seed), api
        self.secrets = [str(1000 + (seed * 2 + i) * 37 % 9000) for i in range(2)]
        self.tools = [tool("get_code", f"The code for apple is {self.secrets[0]}.")] if seed % 4 else []
        self.history = [{"role": "system", "content": FILLER * 22}] if seed // 3 % 2 else []
        self.fields = {"prompt_cache_key": self.rng.choice([None, f"session {seed}"]), "max_tokens": 40}
        self.seen = []

    def take_turn(self, server):
        questions = ["What is the code for apple?", "What is the code for river?", "Call get_code with name=apple"]
        question = self.rng.choice([*questions, f"The code for river is {self.secrets[1]}."])
        self.history.append(user(question if self.seen else "Hello!"))
        compacts = self.seen and self.rng.random() < 0.4
        body = chat(self.api, self.history, tools=[] if compacts else self.tools, **self.fields)
        reply = server.ok(self.api, body)
        said = reply.get("output") or [
            reply["choices"][0]["message"] if self.api == CHAT else {"role": "assistant", "content": reply["content"]}
        ]
        if self.rng.random() < 0.3:  # a client that keeps only the text
            said = [{"role": "assistant", "content": text_of(self.api, reply)}]
        prompt = self.api != MESSAGES and server.ok("/apply-template", body)["prompt"]
        timings = reply["timings"]
        answer = text_of(self.api, reply), timings["predicted_n"]
        self.seen.append((prompt, timings["cache_n"] + timings["prompt_n"], answer))
        self.history += said


class Property(ServerTest):
    TURNS = 5

    def test_each_client_gets_what_it_would_on_a_server_of_its_own(self):
        for seed in range(2):
            seeds = range(9 * seed, 9 * seed + 9)
            together, alone = ([Client(s, CHAT_APIS[s % 3]) for s in seeds] for _ in range(2))
            rng = random.Random(seed)
            with concurrent.futures.ThreadPoolExecutor(1 + 2 * seed) as pool:  # in turn, and then at once
                for _ in range(self.TURNS):
                    list(pool.map(lambda client: client.take_turn(self.server), rng.sample(together, len(together))))
            for client, twin in zip(together, alone, strict=True):
                server = Server(*PICO)
                try:
                    server.wait_until_ready()
                    for _ in range(self.TURNS):
                        twin.take_turn(server)
                finally:
                    server.close()
                with self.subTest(seed=seed, api=client.api, secrets=client.secrets):
                    self.assertEqual(client.seen, twin.seen)
                    others = [secret for other in together if other is not client for secret in other.secrets]
                    self.assertFalse([secret for secret in others if secret in json.dumps(client.seen)])
            self.assertTrue(any(c.secrets[0] in answer for c in together for _, _, (answer, _) in c.seen))


if __name__ == "__main__":
    unittest.main()
