"""No input of the command line is dropped or garbled in silence."""

from __future__ import annotations

import json
import os
import re
import unittest
import urllib.error
import urllib.request

from harness import CPU, GOLDEN, GREEDY, TIMEOUT, ProgramTest, golden

RUN = ("run", *CPU, *GREEDY)
TERSE = (*RUN, "--think", "off")
FACT, QUESTION = "The code for apple is 4821.", "What is the code for apple?"
CP1251 = "Привет мир".encode("cp1251")


class PipedText(ProgramTest):
    def test_it_goes_before_the_prompt(self):
        for source in [("-p", QUESTION), ("--prompt-file", self.write("question", QUESTION.encode()))]:
            self.assertEqual(self.output(*TERSE, *source, feed=f"{FACT}\n".encode()), f"{FACT}\n")
        for piped in [b"one", b"one\n"]:
            joined = self.output("tokenize", "-p", "two", feed=piped)
            self.assertEqual(joined, self.output("tokenize", "-p", "one\n\ntwo"))

    def test_a_slow_pipe_is_waited_for_with_a_remark(self):
        process = self.start(*TERSE, "-p", QUESTION)
        self.assertIn(b"waiting for text on standard input", process.stderr.readline())
        self.assertEqual(process.communicate(FACT.encode(), TIMEOUT)[0].decode(), f"{FACT}\n")

    def test_it_is_read_once(self):
        with self.write("text", b"one").open("rb") as text:
            out, _ = self.expect(0, "tokenize", "--prompt-file", "/dev/stdin", stdin=text, feed=None)
        self.assertEqual(out.decode(), self.output("tokenize", "-p", "one"))
        self.refused(1, "two options take standard input", "tokenize", "--config", "-", feed=b"{}")
        picture = (GOLDEN / "red_circle.png").read_bytes()
        self.assertIn("red", self.output(*TERSE, "--image", "-", "-p", "What is in this picture?", feed=picture))

    def test_the_unreadable_input_of_nohup_is_empty(self):
        with open(os.devnull, "wb") as unreadable:
            self.expect(0, "tokenize", "-p", "one", stdin=unreadable, feed=None)

    def test_it_is_refused_beside_a_whole_prompt(self):
        ids, chat = self.write("ids", b"1 2 3"), self.write("chat", b'{"messages": [{"role": "user", "content": "a"}]}')
        for line in [(*RUN, "--tokens-file", ids), ("perplexity", "--tokens-file", ids), ("tokenize", "--chat", chat)]:
            self.refused(1, "standard input would be dropped", *line, feed=b"text")


class Encodings(ProgramTest):
    def test_files_and_pipes(self):
        for bad in [CP1251, b"fine\ncut short \xe2\x82", b"\xc0\xaf", b"\xed\xa0\x80", b"\xf4\x90\x80\x80"]:
            path = self.write("bad", bad)
            for command in [TERSE, ("tokenize",), ("perplexity", *CPU)]:
                self.refused(1, r"bad, line \d: .*not in UTF-8", *command, "--prompt-file", path)
                self.refused(1, "standard input.*not in UTF-8", *command, "-p", "Hello!", feed=bad)
        self.refused(1, "not in UTF-8", *TERSE, feed=CP1251 + b"\n")
        self.refused(1, "not in UTF-8", "tokenize", feed=CP1251)
        self.refused(1, "not in UTF-8", "tokenize", "--chat", self.write("chat", b'{"messages": "%s"}' % CP1251))

    def test_arguments_and_variables(self):
        text = os.fsdecode(CP1251)
        for command, flag in [("run", "-p"), ("run", "--system"), ("tokenize", "-p"), ("serve", "--model-name")]:
            self.refused(2, f"{flag} is not in UTF-8", command, flag, text)
        for name in ["LLAMA_ARG_ALIAS", "LLAMA_API_KEY", "MORAINE_API_KEY"]:
            self.environment[name] = text
            self.refused(2, f"{name} is not in UTF-8", "serve", "--port", 0)
            del self.environment[name]

    def test_a_name_of_a_file_may_be_any_bytes(self):
        self.expect(0, "tokenize", "--prompt-file", self.write(os.fsdecode(CP1251), b"one"))


class RawPrompts(ProgramTest):
    def answer(self, ending, *options):
        text = f"<|im_start|>user\nWhat is 17 + 25?<|im_end|>\n<|im_start|>assistant\n{ending}"
        ids = self.write("ids", self.output("tokenize", "--special", "-p", text).encode())
        reply = self.report(*RUN, "--tokens-file", ids, *options)
        return reply["content"], bool(reply["reasoning_content"])

    def test_the_tokens_say_whether_the_model_is_thinking(self):
        for options in [(), ("--think", "on"), ("--think", "off")]:
            self.assertEqual(self.answer("<think>\n\n</think>\n\n", *options), ("17 + 25 = 42", False))
            self.assertEqual(self.answer("<think>\n", *options), ("17 + 25 = 42", True))

    def test_the_model_may_open_its_thinking_itself(self):
        self.assertEqual(self.answer("")[0], "17 + 25 = 42")

    def test_the_sampling_defaults_follow_them(self):
        case = golden("chats.json", "hello")
        ids = self.write("ids", json.dumps(case["prompt_tokens"]).encode())
        wild = ("run", *CPU, "--temperature", 50, "--seed", 1, "--max-new", 40)
        message = ("-p", case["messages"][-1]["content"], "--think", "off")
        self.assertEqual(self.output(*wild, "--tokens-file", ids), self.output(*wild, *message))


class Flags(ProgramTest):
    def test_none_is_dropped_for_another(self):
        for message, *line in [
            ("leave out --system", "run", "--tokens-file", "ids", "--system", "a"),
            ("only one of", "perplexity", "-p", "a", "--prompt-file", "b"),
            ("only one of", "perplexity", "-p", "a", "--tokens-file", "b"),
            ("only one of --api-key and --no-api-key", "serve", "--port", 0, "--api-key", "a", "--no-api-key"),
        ]:
            self.refused(2, message, *line)

    def test_no_key_of_a_conversation_is_dropped(self):
        chat = {"messages": [{"role": "user", "content": "a"}], "chat_template_kwargs": {"enable_thinking": False}}
        self.refused(1, "chat_template_kwargs", "tokenize", "--chat", "-", feed=json.dumps(chat).encode())

    def test_one_without_effect_says_so(self):
        self.assertIn("--prompt is given again", self.expect(0, "tokenize", "-p", "a", "-p", "b")[1])
        self.assertIn("--kv: ignored", self.expect(1, "bench", "--url", self.hub.url, "--kv", "int8")[1])


class Variables(ProgramTest):
    def serve(self, *options):
        """Returns a function from a key to the status that it gets."""
        process = self.start("serve", *CPU, "--port", 0, *options)
        url = next(found[1] for line in process.stderr if (found := re.search(rb"listening on (\S+)", line))).decode()
        next(line for line in process.stderr if b"ready" in line)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def status(key):
            request = urllib.request.Request(f"{url}/slots", headers={"Authorization": f"Bearer {key}"})
            try:
                with opener.open(request, timeout=TIMEOUT) as response:
                    return response.status
            except urllib.error.HTTPError as error:
                error.close()
                return error.code

        return status

    def test_llamas_key_is_the_key_unless_there_is_another(self):
        self.environment["LLAMA_API_KEY"] = "theirs"
        self.assertEqual(list(map(self.serve(), ["theirs", "other"])), [200, 401])
        self.environment["MORAINE_API_KEY"] = "ours"
        self.assertEqual(list(map(self.serve(), ["ours", "theirs"])), [200, 401])

    def test_any_key_of_llamas_list_will_do(self):
        self.environment["LLAMA_API_KEY"] = ",one,,two,"
        self.assertEqual(list(map(self.serve(), ["one", "two", "", "one,,two,", "on"])), [200, 200, 401, 401, 401])
        self.environment["MORAINE_API_KEY"] = "one,two"
        self.assertEqual(list(map(self.serve(), ["one,two", "one"])), [200, 401])

    def test_a_list_with_quotes_or_without_a_key_is_refused_and_not_shown(self):
        for keys in ['secret1,"secret,2"', ","]:
            self.environment["LLAMA_API_KEY"] = keys
            err = self.expect(2, "serve", "--port", 0)[1]
            self.assertIn("LLAMA_API_KEY must list keys", err)
            self.assertNotIn("secret", err)

    def test_they_count_after_flags_and_the_config_file(self):
        self.environment |= {"LLAMA_ARG_CTX_SIZE": "300", "LLAMA_ARG_N_PARALLEL": "2", "LLAMA_ARG_PORT": "1"}
        out, err = self.expect(0, "plan", *CPU, "--json")
        self.assertEqual([json.loads(out)[key] for key in ["max_context", "batch"]], [300, 2])
        self.assertIn("$LLAMA_ARG_CTX_SIZE sets --max-context", err)
        plan = self.report("plan", *CPU, "-c", 400, "--config", self.write("config", b'{"batch": 3}'))
        self.assertEqual([plan["max_context"], plan["batch"]], [400, 3])

    def test_they_shape_the_answer(self):
        self.environment |= {"LLAMA_ARG_N_PREDICT": "2", "LLAMA_ARG_REASONING": "false", "LLAMA_ARG_TEMPERATURE": "0"}
        self.assertEqual(self.output("run", *CPU, "-p", "Hello!"), "Hello!\n")
        self.environment["LLAMA_ARG_MODEL"] = str(self.folder / "absent.gguf")
        self.refused(1, "absent.gguf", "run", *CPU, "-p", "Hello!")

    def test_one_that_cannot_be_honoured_is_refused(self):
        for (
            name
        ) in "API_KEY_FILE SSL_KEY_FILE CHAT_TEMPLATE CONTEXT_SHIFT MODEL_URL API_PREFIX NO_JINJA FUTURE".split():
            self.environment[f"LLAMA_ARG_{name}"] = "1"
            self.refused(2, f"LLAMA_ARG_{name}", "serve", "--port", 0)
            del self.environment[f"LLAMA_ARG_{name}"]

    def test_a_needless_one_gets_a_notice(self):
        names = ["FLASH_ATTN", "N_GPU_LAYERS", "BATCH", "CACHE_RAM", "LOG_COLORS", "NO_KV_OFFLOAD", "SPEC_DRAFT_N_MAX"]
        self.environment |= {f"LLAMA_ARG_{name}": "1" for name in names}
        self.environment |= {"LLAMA_ARG_CONTEXT_SHIFT": "0", "LLAMA_ARG_SSL_KEY_FILE": "for servers"}
        err = self.expect(0, "plan", *CPU)[1]
        self.assertEqual(sorted(re.findall(r"\$LLAMA_ARG_(\w+).*ignored", err)), sorted([*names, "CONTEXT_SHIFT"]))


if __name__ == "__main__":
    unittest.main(verbosity=2)
