"""start.sh and test.sh on machines that lack things. Every program that they could change a machine with is a mock."""

import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
REAL_PROGRAMS = ["awk", "bash", "cat", "cp", "dirname", "env", "grep", "mkdir", "nproc", "rm", "sed", "touch"]
REAL_PROGRAMS += ["ls", "sort", "uniq"]
LIBRARIES = ["cmocka", "hwloc", "json-c", "libedit", "libpcre2-8", "libutf8proc", "libzstd"]
LIBRARIES += ["libcrypto", "libcurl", "libjpeg", "libmicrohttpd", "libpng", "libwebp", "libxxhash"]

# Installing a package copies its folder under packages/ over the machine. An unknown package fails them all.
MANAGER = """
echo "${0##*/} $*" | tee_log
cat >/dev/null
[[ $1 != update ]] || touch "$M/updated"
names=()
for word; do [[ $word == -* || $word == install || $word == update ]] || names+=("$word"); done
for name in "${names[@]}"; do [[ -d $M/packages/$name ]] || exit 100; done
for name in "${names[@]}"; do cp -r "$M/packages/$name/." "$M"; done
"""
APT_CACHE = """
[[ -e $M/updated ]] || exit 0
ls "$M/packages" | grep -E "$3" | sed 's/$/ - a description, version 99/'
"""
CMAKE = """
echo "cmake $*" | tee_log
if [[ $1 == -S ]]; then touch "$4/CMakeCache.txt"; else cp "$M/bin/built" "$2/moraine"; fi
"""
CTEST = """
mkdir -p "$2/Testing/Temporary"
cat >"$2/Testing/Temporary/LastTest.log" <<END
1/1 Test: gpu/port
[ RUN      ] needs_a_gpu
skipped: no driver
[  SKIPPED ] needs_a_gpu
[  SKIPPED ] 1 test(s), listed below:
[  SKIPPED ] needs_a_gpu
END
exit 8
"""
NVIDIA_SMI = '[[ ${1-} == -L ]] && echo "GPU 0: Mock" || echo "| Driver Version: 550.1  CUDA Version: 12.4 |"'
NVIDIA_SMI_610 = NVIDIA_SMI.replace(
    "Driver Version: 550.1  CUDA Version: 12.4", "KMD Version: 610.43.02     CUDA UMD Version: 13.3    "
)


class Machine:
    """A folder with a PATH of its own, on which nothing is missing until a test says so."""

    def __init__(self, case, manager="apt-get", user=0):
        self.root = Path(tempfile.mkdtemp())
        case.addCleanup(shutil.rmtree, self.root)
        for name in ["start.sh", "test.sh", "tools/setup.sh"]:
            shutil.copy(ROOT / name, self.place(f"clone/{name}"))
        for name in REAL_PROGRAMS:
            self.place(f"bin/{name}").symlink_to(shutil.which(name))
        for name in LIBRARIES:
            self.place(f"lib/{name}").touch()
        programs = dict.fromkeys(["cc", "c++", "ninja", "python3"], "true") | {
            manager: MANAGER,
            "apt-cache": APT_CACHE,
            "cmake": CMAKE,
            "ctest": CTEST,
            "id": f"echo {user}",
            "pkg-config": "[[ -e $M/lib/$2 ]]",
            "tee_log": 'line=$(cat); echo "$line"; echo "$line" >>"$M/log"',
            "built": 'echo "moraine $* <$(cat)"',
        }
        for name, text in programs.items():
            self.program(f"bin/{name}", text)

    def place(self, name):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def program(self, name, text):
        self.place(name).write_text(f"#!{shutil.which('bash')}\n{text}\n")
        self.place(name).chmod(0o755)

    def lacks(self, name, package=None):
        """Removes a file, which `package` would bring back."""
        if package:
            self.place(name).rename(self.place(f"packages/{package}/{name}"))
        else:
            self.place(name).unlink()

    def add_amd_gpu(self):
        self.lacks("bin/grep")
        self.program("bin/grep", f'[[ $2 != *gfx_target* ]] || exit 0; exec {shutil.which("grep")} "$@"')

    def offers_clang(self, *suffixes):
        for suffix in suffixes:
            self.program(f"packages/clang{suffix}/bin/clang++{suffix}", "true")
            self.program(f"packages/lld{suffix}/bin/ld.lld{suffix}", "true")

    def run(self, script, *arguments, stdin=""):
        self.place("log").write_text("")
        environment = {"PATH": str(self.root / "bin"), "M": str(self.root), "CUDA_HOME": str(self.root / "cuda")}
        command = [self.root / "clone" / script, *arguments]
        return subprocess.run(command, env=environment, input=stdin, capture_output=True, text=True, check=False)

    def calls(self, program):
        return [line for line in self.place("log").read_text().splitlines() if line.startswith(program)]


class SetUp(unittest.TestCase):
    def test_installs_only_what_is_missing_and_keeps_the_standard_streams_clean(self):
        for manager, package in [("apt-get", "libhwloc-dev"), ("dnf", "hwloc-devel"), ("pacman", "hwloc")]:
            with self.subTest(manager):
                machine = Machine(self, manager)
                machine.lacks("lib/hwloc", package)
                machine.lacks("lib/cmocka")
                result = machine.run("start.sh", "run", "--prompt-file", "-", stdin="Hello")
                self.assertEqual(result.stdout, "moraine run --prompt-file - <Hello\n")
                self.assertIn(f"Installing with {manager}: {package}\n", result.stderr)

    def test_a_second_start_only_builds(self):
        machine = Machine(self)
        machine.lacks("lib/libedit")
        self.assertIn("no line editing", machine.run("start.sh", "plan").stderr)
        self.assertEqual(len(machine.calls("cmake -S")), 1)
        self.assertEqual(machine.run("start.sh", "plan").returncode, 0)
        self.assertEqual(machine.calls(""), machine.calls("cmake --build"))

    def test_without_arguments_it_answers_and_shows_the_real_model(self):
        result = Machine(self).run("start.sh", stdin="the rest of a script")
        self.assertRegex(result.stdout, "^moraine run .* -p .* <\n$")
        self.assertIn("./start.sh run q2_0", result.stderr)

    def test_uses_sudo_unless_root(self):
        machine = Machine(self, "dnf", user=1000)
        machine.lacks("bin/ninja", "ninja-build")
        result = machine.run("start.sh", "plan")
        self.assertEqual((result.returncode, machine.calls("dnf")), (1, []))
        self.assertIn("there is no sudo", result.stderr)
        machine.program("bin/sudo", 'echo "sudo $*" | tee_log; "$@"')
        self.assertEqual(machine.run("start.sh", "plan").returncode, 0)
        self.assertEqual(machine.calls("sudo"), ["sudo dnf install -q -y ninja-build"])

    def test_names_what_it_cannot_install(self):
        for manager in ["apt-get", "an-unknown-manager"]:
            machine = Machine(self, manager)
            machine.lacks("lib/libzstd")
            result = machine.run("start.sh", "plan")
            self.assertEqual((result.returncode, result.stdout), (1, ""))
            self.assertIn("try again: libzstd-dev", result.stderr)

    def test_a_gpu_gets_its_compiler(self):
        for manager, compiler, others in [
            ("apt-get", "cuda-nvcc-12-4", ["g++", "cuda-cudart-dev-12-4"]),
            ("apt-get", "nvidia-cuda-toolkit", ["g++"]),
            ("dnf", "cuda-nvcc-12-4", ["gcc-c++", "cuda-cudart-devel-12-4"]),
            ("pacman", "cuda", []),
        ]:
            with self.subTest(manager=manager, compiler=compiler):
                machine = Machine(self, manager)
                machine.program(f"packages/{compiler}/cuda/bin/nvcc", "true")
                for name in others:
                    machine.place(f"packages/{name}/{name}").touch()
                machine.run("start.sh", "plan")
                self.assertEqual(machine.calls(manager), [])
                machine.program("bin/nvidia-smi", NVIDIA_SMI)
                self.assertNotIn("without nvcc", machine.run("start.sh", "plan").stderr)
                self.assertTrue(machine.place("cuda/bin/nvcc").exists())
                self.assertEqual(len(machine.calls("cmake -S")), 1)

    def test_reads_the_cuda_release_of_drivers_from_610_on(self):
        machine = Machine(self, "dnf")
        machine.program("bin/nvidia-smi", NVIDIA_SMI_610)
        machine.run("start.sh", "plan")
        self.assertEqual(machine.calls("dnf"), ["dnf install -q -y gcc-c++ cuda-nvcc-13-3 cuda-cudart-devel-13-3"])

    def test_an_amd_gpu_gets_the_newest_clang_that_has_its_linker(self):
        for manager, packages in [("apt-get", "clang-22 lld-22"), ("dnf", "clang lld"), ("pacman", "clang lld")]:
            with self.subTest(manager):
                machine = Machine(self, manager)
                machine.offers_clang("", "-9", "-19", "-22", "-23")
                shutil.rmtree(machine.place("packages/lld-23"))
                for name in ["clang++-19", "ld.lld-19"]:
                    machine.program(f"bin/{name}", "true")
                self.assertNotIn("Installing", machine.run("start.sh", "plan").stderr)
                machine.add_amd_gpu()
                result = machine.run("start.sh", "run", stdin="Hello")
                self.assertIn(f"Installing with {manager}: {packages}\n", result.stderr)
                self.assertEqual(result.stdout, "moraine run <Hello\n")
                shutil.rmtree(machine.place("clone/build"))
                self.assertEqual((machine.run("start.sh", "plan").returncode, machine.calls(manager)), (0, []))

    def test_an_amd_gpu_gets_no_clang_that_is_too_old(self):
        machine = Machine(self)
        machine.offers_clang("", "-14", "-18")
        machine.add_amd_gpu()
        for calls in [["apt-get update -qq"], []]:
            self.assertEqual((machine.run("start.sh", "plan").returncode, machine.calls("apt-get")), (0, calls))

    def test_a_clang_that_is_upgraded_in_place_is_examined_again(self):
        machine = Machine(self, "pacman")
        for version, runs in [("21.1.0", 1), ("21.1.0", 0), ("22.1.0", 1)]:
            machine.program("bin/clang++", f"echo {version}")
            machine.run("start.sh", "plan")
            self.assertEqual(len(machine.calls("cmake -S")), runs)

    def test_runs_without_a_compiler_that_cannot_be_had(self):
        machine = Machine(self, "dnf")
        machine.program("bin/nvidia-smi", NVIDIA_SMI)
        for attempts in [1, 0]:
            result = machine.run("start.sh", "plan")
            self.assertEqual((result.returncode, len(machine.calls("dnf"))), (0, attempts))
            self.assertIn("without nvcc", result.stderr)

    def test_a_failed_build_runs_nothing(self):
        machine = Machine(self)
        machine.run("start.sh", "plan")
        machine.program("bin/cmake", "exit 1")
        result = machine.run("start.sh", "plan")
        self.assertEqual((result.returncode, result.stdout), (1, ""))

    def test_tests_get_their_packages_show_skips_and_keep_their_status(self):
        machine = Machine(self)
        machine.run("start.sh", "plan")
        machine.lacks("lib/cmocka", "libcmocka-dev")
        result = machine.run("test.sh")
        self.assertIn("-DMORAINE_TESTS=ON", machine.calls("cmake -S")[0])
        self.assertEqual((result.returncode, result.stdout), (8, "Skipped: gpu/port: needs_a_gpu (no driver)\n"))


if __name__ == "__main__":
    unittest.main()
