"""Command lines written for Strata and llama.cpp."""

import contextlib
import http.client
import itertools
import json
import re
import shlex
import struct
import unittest

from harness import CPU, GOLDEN, GREEDY, ROOT, SHARDS, TIMEOUT, ProgramTest

STRATA = f"""--pack pack/full --native {SHARDS[0]} --ple-gguf {SHARDS[1]}
    --expert-cache auto --vram-reserve-mib 700 --mmap-experts --resident-experts --pool-workers 0 --pcie-frac 0.3
    --prefill auto:32768 --mtp {ROOT}/docs --spec 4 --spec-min-p 0.5 --max-context 512
    --kv fp16 --kv-resident 0 --kv-grow --slots 2 --vision --cvec-mode add --max-new 16 --stop-eos --temperature 0"""
SERVER = """--port 0 --tools get_info --jinja --n-gpu-layers all --n-cpu-moe 0 --parallel 1 --no-kv-unified --kv-offload
    --load-mode mmap --fit off --flash-attn on --cache-type-k q8_0 --ctx-size 512 --no-op-offload --lazy-mode on
    --repeat-penalty 1.00 --min-p 0.0 --reasoning on --chat-template-kwargs '{"reasoning_effort": "xhigh"}'
    --reasoning-budget 3 --reasoning-preserve --sleep-idle-seconds 600 --seed 3407
    --no-repack --cache-ram -1 --timeout 3600 -lv 4 --spec-ngram-mod-n-min 48"""


class CompatFlags(ProgramTest):
    def plan(self, line):
        return self.report("plan", *CPU, "--ram", "1G", *shlex.split(line))  # whatever is free at the moment

    def strata_files(self, experts=16):
        pairs = [number for expert in range(experts) for layer in range(4) for number in (layer, expert)]
        profile = struct.pack(f"<4s5I{len(pairs)}H", b"STRP", 1, 4, experts, 4 * experts, 4 * experts, *pairs)
        ids = struct.pack("<640i", *range(0, 1280, 2))
        return "--expert-profile", self.write("profile", profile), "--mtp-draft-vocab", self.write("vocabulary", ids)

    def test_stratas_files_must_suit_the_model(self):
        self.refused(1, "profile ranks 4 layers of 32 experts", "plan", *CPU, *self.strata_files(32))
        self.refused(1, "is not a draft vocabulary", "plan", *CPU, "--mtp-draft-vocab", self.write("ids", b"1,2"))
        _, err = self.expect(0, "plan", *CPU, *self.strata_files(), "--mtp", "off")
        self.assertIn("--mtp-draft-vocab: ignored; there is no MTP layer", err)

    def test_a_strata_line_answers_and_says_what_differs(self):
        ask = ("--devices", "cpu", "--think", "off", "-p", "What is 17 + 25?")
        out, err = self.expect(0, "run", *STRATA.split(), *self.strata_files(), *ask)
        self.assertEqual(out.decode(), self.output("run", *CPU, *GREEDY, *ask))
        noticed = "--pack --ple-gguf --mtp --kv-grow --stop-eos --resident-experts"
        self.assertEqual(re.findall(r"(?m)^moraine: (--[\w-]+)", err), noticed.split())

    def test_serve_takes_the_same_line(self):
        self.assertIn("Usage:", self.output("serve", *STRATA.split(), "--tokens-file", "ids", "--help"))

    def test_each_flag_has_its_meaning(self):
        cases = {
            "--pool-workers 2": "--threads 3",
            "--prefill 0": "--prefill 1",
            "--prefill 7 --prefill auto": "",
            "--prefill 7 --prefill auto:100": "--prefill 100",
            "--spec 0": "--spec 1",
            "--slots 3": "--batch 3",
            "--slots -np 2 --no-slots --slots": "--batch 2",
            "--kv int8 --kv=fp16": "--kv f16",
            "--kv q4_0": "--kv int8",
            "--kv k8v4": "--kv int8",
            "-c 300 -t 2 -np 2": "--max-context 300 --threads 2 --batch 2",
            "--ctx-size 300 --ctx-size 0": "",
            "-ctk q8_0 -ctv q8_0": "--kv int8",
            "-ngl 99 -ot exps=CPU -fa on --jinja -b 2048 --no-mmap -fa": "",
            "--devices reference -ngl 0": "",
            "--devices reference -dev none": "",
            "-np 16": "--batch 8",
            "--ctx_size 300 --kv-unified-per-slot 200": "--max-context 200",
            "--serve --resident-budget-gib 40 --no-repack --cache-ram 8192 --dry-multiplier 0.0 -fa true": "",
            "--spec-type none": "--spec 1",
            "--spec-type draft-mtp --spec-draft-n-max 3 -dev CUDA0 --fit -tb 8 --cache-reuse 256 --metrics": "",
            "-c 2k --prefill 1K": "--max-context 2048 --prefill 1024",
        }
        for theirs, ours in cases.items():
            with self.subTest(theirs):
                self.assertEqual(self.plan(theirs), self.plan(ours))

    def test_flags_that_name_the_model(self):
        for flags in ["--native", "--ple-gguf", "-m", "-fa", "--slots"]:
            self.refused(1, "absent.gguf", "plan", flags, self.folder / "absent.gguf")

    def test_llama_cpp_sampling(self):
        def answer(line):
            report = self.report("run", *CPU, "--think", "off", *shlex.split(line))
            return report["content"], report["seed"], report["timings"]["prompt_n"]

        text = self.write("text", b"Count from 1 to 30.")
        self.assertEqual(
            answer(f"-f {text} -sys Hi -n 9 -s 5 --temp 3 --repeat-penalty 1.5"),
            answer(f"--prompt-file {text} --system Hi --max-new 9 --seed 5 --temperature 3 --repetition-penalty 1.5"),
        )

    def test_llama_cpp_reasoning(self):
        cases = {"-rea off": False, "--reasoning-budget 0": False, "--think off --reasoning auto": True}
        cases |= {"--reasoning false": False, '--chat-template-kwargs {"enable_thinking":false}': False}
        for line, thinks in (cases | {"--reasoning-budget -1 --reasoning-format deepseek": True}).items():
            report = self.report("run", *CPU, *GREEDY, "-p", "Hello!", *line.split())
            self.assertEqual(bool(report["reasoning_content"]), thinks, line)

    def test_a_prompt_of_token_ids(self):
        text = "<|im_start|>user\nWhat is 17 + 25?<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
        ids = self.write("ids", self.output("tokenize", "--special", "-p", text).encode())
        self.assertIn("17 + 25 = 42", self.output("run", *CPU, *GREEDY, "--think", "off", "--tokens-file", ids))

    def test_what_would_change_the_answers_is_refused(self):
        cases = {
            "--lora a.gguf": "--lora: adapters",
            "--reasoning-budget 100": "only `serve` has a budget",
            "--reasoning-format none": "separately from the content",
            "--dry-multiplier 0.8": "the samplers are",
            "--typical 0.9": "the samplers are",
            "--serve": "use `moraine serve`",
            '--chat-template-kwargs {"tone":1}': "tone: the template takes only",
            '--chat-template-kwargs {"reasoning_effort":"vast"}': "reasoning_effort takes low",
            "--chat-template-kwargs []": "takes a JSON object",
            "-sysf absent": "-sysf: .*absent",
            "--pack pack/full": "pack/full is in Strata's own format",
            "--native a.gguf b.gguf": "one argument too many",
            "--pool-workers many": "--pool-workers takes a whole number",
            "--prefill auto:": "--prefill takes",
            "-c big": "-c takes a whole number",
            "-ctk q2_k": "-ctk takes f16 or int8",
            "--kv-grow=yes": "--kv-grow takes no value",
            "--pack": "--pack needs a value",
            "--slots=": "--slots needs a value",
            "--vision=": "--vision needs a value",
        }
        for line, message in cases.items():
            with self.subTest(line):
                self.refused(2, message, "run", *line.split())

    def test_template_arguments_and_a_system_file_reach_the_prompt(self):
        def length(*line):
            return self.report("run", *CPU, "-n", 1, "-p", "Hi", *line)["timings"]["prompt_n"]

        medium = length("--reasoning-effort", "medium")
        self.assertNotEqual(medium, length())
        self.assertEqual(length("--chat-template-kwargs", '{"reasoning_effort": "medium"}'), medium)
        self.assertEqual(length("-sysf", self.write("system", b"Be brief.\n")), length("-sys", "Be brief."))

    def test_a_servers_line_starts(self):
        keys = self.write("keys", b"# ours\r\none\r\n\r\ntwo\r\n")
        process = self.start("serve", *CPU, *shlex.split(SERVER), "--api-key-file", keys)
        url = next(found[1] for line in process.stderr if (found := re.search(rb"listening on http://(\S+)", line)))
        next(line for line in process.stderr if b"ready" in line)
        for key, status in {"one": 200, "two": 200, "# ours": 401, "": 401}.items():
            with contextlib.closing(http.client.HTTPConnection(url.decode(), timeout=TIMEOUT)) as connection:
                connection.request("GET", "/slots", headers={"Authorization": f"Bearer {key}"})
                self.assertEqual(connection.getresponse().status, status, key)
        with contextlib.closing(http.client.HTTPConnection(url.decode(), timeout=TIMEOUT)) as connection:
            body = {"messages": [{"role": "user", "content": "What is 17 + 25?"}], "temperature": 0, "max_tokens": 99}
            headers = {"Authorization": "Bearer one", "Content-Type": "application/json"}
            thoughts = []
            for more in [{}, {"reasoning_budget_tokens": 3}, {"reasoning_budget_tokens": 50}]:
                connection.request("POST", "/v1/chat/completions", json.dumps(body | more), headers)
                thoughts.append(json.load(connection.getresponse())["choices"][0]["message"]["reasoning_content"])
        self.assertEqual([thought == thoughts[0] for thought in thoughts], [True, True, False])
        self.refused(2, "the file has no key", "serve", "--api-key-file", self.write("keys", b"# none\n"))

    def test_the_server_can_drop_earlier_reasoning(self):
        process = self.start("serve", *CPU, "--port", 0, "--chat-template-kwargs", '{"preserve_thinking": false}')
        url = next(found[1] for line in process.stderr if (found := re.search(rb"listening on http://(\S+)", line)))
        next(line for line in process.stderr if b"ready" in line)
        user, answer = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi."}
        body = {"messages": [user, answer | {"reasoning_content": "A greeting."}, user], "max_tokens": 1}
        lengths = []
        with contextlib.closing(http.client.HTTPConnection(url.decode(), timeout=TIMEOUT)) as connection:
            for more in [{}, {"preserve_thinking": False}, {"preserve_thinking": True}]:
                connection.request(
                    "POST", "/v1/chat/completions", json.dumps(body | more), {"Content-Type": "application/json"}
                )
                lengths.append(json.load(connection.getresponse())["usage"]["prompt_tokens"])
        self.assertTrue(lengths[0] == lengths[1] < lengths[2], lengths)

    def test_every_flag_and_variable_of_llama_cpp_is_known(self):
        """The file has the flags of llama-server and llama-cli at f5e6915: names, values taken, and variable."""
        table = json.loads((GOLDEN / "llama_flags.json").read_bytes())
        flags = [[name, *["1"] * count] for names, count, _ in table for name in names.split()]
        while flags:  # each run gets as far as the next flag that is refused, or takes no 1
            err = self.expect(2, "serve", *itertools.chain(*flags[:40]), "--no-such-flag")[1].splitlines()[-2]
            if "unknown option '--no-such-flag'" in err:
                del flags[:40]
            elif "one argument too many" in err and ["--model", "1"] in flags:
                flags.remove(["--model", "1"])
            else:
                stopped = re.match(r"moraine: (-[\w.-]+)(:| takes (?!no )| belongs)", err)
                self.assertTrue(stopped, err)
                del flags[: [flag[0] for flag in flags].index(stopped[1]) + 1]
        self.environment |= {
            variable: "1" for _, _, variable in table if variable and not variable.endswith("_PROXY")
        } | {"LLAMA_ARG_FUTURE": "1"}
        while "LLAMA_ARG_FUTURE" in self.environment:
            err = self.expect(2, "serve")[1].splitlines()[-2]
            variable = re.match(r"moraine: \$(\w+)", err)[1]
            self.assertEqual("may change the output" in err, variable == "LLAMA_ARG_FUTURE", err)
            del self.environment[variable]

    def test_the_table_is_printed(self):
        table = self.output("--generate", "flags")
        self.assertIn("| `--temp` | `*` | `--temperature` |", table)
        self.assertRegex(table, r"`--lora-scaled` .* refused; adapters")
        self.assertIn("`$LLAMA_ARG_N_PARALLEL`", table)


if __name__ == "__main__":
    unittest.main(verbosity=2)
