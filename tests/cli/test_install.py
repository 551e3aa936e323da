"""An installation in a scratch folder, used from outside the checkout."""

import gzip
import os
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

from harness import CPU, GREEDY, TIMEOUT, ProgramTest

BUILD = Path(os.environ["MORAINE"]).resolve().parent
CLIENT = rb"""
#include <moraine.h>
#include <stdio.h>
#include <string.h>

static bool print(void *model, moraine_token token) {
    size_t length;
    const char *text = moraine_token_text(model, token, &length);
    return fwrite(text, 1, length, stdout) == length;
}

int main(void) {
    const char *text = "<|im_start|>user\nWhat is 17 + 25?<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";
    moraine_options options = MORAINE_OPTIONS_INIT;
    moraine_request request = MORAINE_REQUEST_INIT;
    moraine_tokens tokens = {0};
    moraine_model *model;
    moraine_engine *engine;
    moraine_job *job;
    moraine_error error;
    options.devices = "cpu";
    options.threads = 1;
    if (moraine_model_open(NULL, &model, &error) || moraine_engine_open(model, &options, &engine, &error) ||
        moraine_tokenize(model, text, strlen(text), true, &tokens, &error))
        return fputs(error.message, stderr), 1;
    request.prompt = tokens.ids;
    request.prompt_count = tokens.count;
    request.user = model;
    request.on_token = print;
    if (moraine_job_start(engine, &request, &job, &error))
        return fputs(error.message, stderr), 1;
    while (moraine_engine_step(engine))
        continue;
    moraine_job_free(job);
    moraine_tokens_free(&tokens);
    moraine_engine_close(engine);
    moraine_model_close(model);
}
"""


def needs(program):
    return unittest.skipUnless(shutil.which(program), f"needs {program}")


class Installed(ProgramTest):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        first = Path(folder.name, "first")
        install = ["cmake", "--install", BUILD, "--prefix", first]
        subprocess.run(install, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"DESTDIR": ""})
        cls.prefix = first.rename(first.with_name("moved"))

    def setUp(self):
        super().setUp()
        self.program = self.prefix / "bin" / "moraine"

    def find(self, pattern):
        (path,) = self.prefix.rglob(pattern)
        return path

    def tool(self, *command, feed=""):
        """Runs in the scratch folder, and must succeed without a warning."""
        options = {"env": self.environment, "cwd": self.folder, "timeout": TIMEOUT}
        done = subprocess.run(command, input=feed, capture_output=True, text=True, **options)
        self.assertEqual((done.returncode, done.stderr), (0, ""))
        return done.stdout

    def options(self, command):
        return set(re.findall(r"(?m)^  (?:-\w+, )?(--[\w-]+)", self.output(command, "--help")))

    def test_the_program_answers(self):
        out, _ = self.expect(0, "run", *CPU, *GREEDY, "--think", "off", "-p", "What is 17 + 25?", cwd=self.folder)
        self.assertIn(b"42", out)

    def test_a_client_builds_with_pkg_config_and_answers(self):
        self.environment["PKG_CONFIG_PATH"] = str(self.find("moraine.pc").parent)
        self.environment["LD_LIBRARY_PATH"] = str(self.find("libmoraine.so").parent)
        self.assertIn("moraine " + self.tool("pkg-config", "--modversion", "moraine"), self.output("--version"))
        flags = self.tool("pkg-config", "--cflags", "--libs", "moraine").split()
        needed = self.tool("readelf", "--dynamic", self.find("libmoraine.so"))
        self.assertNotRegex(needed, "libcurl|libmicrohttpd")
        self.assertIn("[libmoraine.so.0]", needed)
        flags += [
            f"-fsanitize={kind}" for name, kind in [("libasan", "address"), ("libtsan", "thread")] if name in needed
        ]
        self.tool("cc", "-std=c99", "-Wall", "-pedantic", self.write("client.c", CLIENT), "-o", "client", *flags)
        self.assertIn("17 + 25 = 42", self.tool("./client"))

    def test_the_library_exports_just_what_the_header_declares(self):
        exported = self.tool("nm", "--dynamic", "--defined-only", self.find("libmoraine.so"))
        declared = re.findall(r"\b(moraine_\w+)\((?!\*)", self.find("moraine.h").read_text("utf-8"))
        self.assertEqual({line.split()[-1] for line in exported.splitlines()}, set(declared))

    @needs("groff")
    def test_the_manual_page_has_every_option(self):
        source = gzip.decompress(self.find("moraine.1.gz").read_bytes()).decode()
        page = self.tool("groff", "-man", "-Tascii", "-ww", "-P-cbou", feed=source)
        for command in re.findall(r"(?m)^  (\w+) ", self.output("--help")):
            self.assertRegex(page, rf"(?m)^ +{command} [\[A-Z]")
            self.assertLessEqual(self.options(command), set(re.findall(r"(?m)^ +(?:-\w+, )?(--[\w-]+)", page)))

    def check_completions(self, complete):
        self.assertEqual(complete("moraine se"), {"serve"})
        self.assertEqual(complete("moraine pull iq3"), {"iq3_s", "iq3_xxs"})
        self.assertEqual(complete("moraine run --reasoning-effort "), {"low", "medium", "xhigh"})
        for command in ["serve", "tokenize"]:
            self.assertEqual(complete(f"moraine {command} --"), self.options(command))

    def test_bash_completes(self):
        script = """source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
                    _moraine moraine "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}" """
        path = self.find("completions/moraine")
        self.check_completions(lambda line: set(self.tool("bash", "-c", script, path, *line.split(" ")).split()))

    @needs("fish")
    def test_fish_completes(self):
        def complete(line):
            script = f"source {self.find('moraine.fish')}; complete --do-complete '{line}'"
            words = {row.split("\t")[0] for row in self.tool("fish", "--no-config", "-c", script).splitlines()}
            return {word for word in words if word.startswith(line.split(" ")[-1])}  # fish also matches inside words

        self.check_completions(complete)

    @needs("zsh")
    def test_zsh_is_given_every_option(self):
        script = 'words=(moraine serve --); CURRENT=3; _arguments() { print -rl -- "$@" }; f() { source $1 }; f $1'
        specifications = self.tool("zsh", "-f", "-c", script, "zsh", self.find("_moraine"))
        self.assertEqual(set(re.findall(r"(?m)^(--[\w-]+)=?\[.*\]", specifications)), self.options("serve"))


class Packaged(ProgramTest):
    @needs("dpkg-shlibdeps")
    def test_the_debian_package_answers_and_names_its_libraries(self):
        pack = ["cpack", "-G", "DEB", "--config", BUILD / "CPackConfig.cmake", "-B", self.folder]
        subprocess.run(pack, check=True, stdout=subprocess.DEVNULL, cwd=self.folder)
        (package,) = self.folder.glob("*.deb")
        self.assertIn(b"libcurl", subprocess.check_output(["dpkg-deb", "--field", package, "Depends"]))
        subprocess.run(["dpkg-deb", "--extract", package, self.folder / "root"], check=True)
        self.program = self.folder / "root" / "usr" / "bin" / "moraine"
        out, _ = self.expect(0, "run", *CPU, *GREEDY, "--think", "off", "-p", "What is 17 + 25?", cwd=self.folder)
        self.assertIn(b"42", out)


if __name__ == "__main__":
    unittest.main(verbosity=2)
