"""`plan` and `list` for other PCs, on the releases' real headers."""

import json
import re
import unittest

from harness import ProgramTest

TABLES = {
    "coder-iq1_m": "gsq-rco-coder-iq1_m",
    "q2_0": "gsq-rco-q2_0",
    "iq3_s": "gsq-rco-iq3_s",
    "ud-iq4_xs": "unsloth-ud-iq4_xs",
    "draft": "unsloth-mtp-shared-q4_k_m",
}
GIB = 2**30


def pc(vram, ram_gib):
    return ("--assume-vram", vram, "--assume-ram", f"{ram_gib}G")


class Assumptions(ProgramTest):
    def test_the_gpus_are_those_named(self):
        self.assertIsNone(self.report("plan", *pc("none", 8))["device"])
        self.assertIsNone(self.report("plan", *pc("12G", 8), "--devices", "cpu")["device"])
        plan = self.report("plan", *pc("12G", 8))
        self.assertEqual([plan[key] for key in ["fits", "mode", "vram_total"]], [True, "vram", 12 * GIB])
        gpus = self.report("plan", *pc("unified,12G", 16), "--devices", "0,1")["cards"]
        self.assertEqual([(gpu["unified"], gpu["mode"]) for gpu in gpus], [(True, "ram"), (False, "vram")])
        self.assertRegex(self.output("plan", *pc("12G", 8), "--expert-cache", 20), r"VRAM +#{10}\.{30} +20 +25%")

    def test_sizes_may_be_spelt_as_on_the_box(self):
        for size in ["12GB", "12gb", "12GiB", "12288MB"]:
            self.assertEqual(self.report("plan", *pc(size, 8))["vram_total"], 12 * GIB)

    def test_mistakes_are_refused(self):
        for vram in ["12", "12G,", "big", "1G," * 8 + "1G"]:
            self.refused(2, "--assume-vram takes", "plan", "--assume-vram", vram)
        self.refused(1, "GPU 1, but --assume-vram has 1", "plan", "--assume-vram", "12G", "--devices", "1")

    def test_a_refusal_has_its_figures(self):
        out, err = self.expect(1, "plan", *pc("600M", 8), "--json")
        plan = json.loads(out)
        self.assertEqual((plan["fits"], plan["experts"]), (False, {"total": 80, "vram": 0, "ram": 0, "disk": 80}))
        short = -(-(plan["vram_bytes"] - plan["vram_limit"]) // 2**20)
        self.assertIn(f"{short} MiB short", plan["refusal"])
        self.assertIn(plan["refusal"], err)


class Releases(ProgramTest):
    def setUp(self):
        super().setUp()
        self.models = {}

    def model(self, name):
        if name not in self.models:
            self.models[name] = self.sparse_model(TABLES[name])
        return self.models[name]

    def plan(self, name, *options):
        draft = "off" if name == "coder-iq1_m" else self.model("draft")
        return self.report("plan", self.model(name), "--mtp", draft, *options)

    def test_the_disk_mode_says_when_only_evicted_experts_need_the_disk(self):
        for ram, meaning in [(32, "until a long KV cache"), (16, "the disk holds those")]:
            self.assertRegex(self.output("plan", self.model("q2_0"), *pc("12G", ram)), f"Mode +disk: .*{meaning}")

    def test_usual_pcs_keep_every_expert_in_memory(self):
        cases = [
            ("coder-iq1_m", "8G", 32, "ram"),
            ("q2_0", "12G", 64, "ram"),
            ("iq3_s", "12G", 64, "ram"),
            ("ud-iq4_xs", "24G", 96, "ram"),
            ("iq3_s", "24G", 96, "ram", "--max-context", 262144),
            ("iq3_s", "32G", 47, "resident"),
            ("q2_0", "unified", 64, "ram"),
            ("ud-iq4_xs", "unified,32G", 124, "ram"),
            ("ud-iq4_xs", "unified,32G", 124, "ram", "--devices", "0,1"),
            ("q2_0", "80G", 128, "resident", "--vram", "24G", "--ram", "20G"),
        ]
        for name, vram, ram, mode, *more in cases:
            with self.subTest(f"{name} on {vram} and {ram}G {more}"):
                plan = self.plan(name, *pc(vram, ram), *more)
                experts, gpus = plan["experts"], plan["cards"] or [plan]
                self.assertEqual((plan["fits"], plan["mode"], experts["disk"]), (True, mode, 0))
                self.assertEqual(experts["vram"] + experts["ram"], experts["total"])
                self.assertGreaterEqual(plan["max_context"], 65536)
                shared = sum(gpu["vram_bytes"] for gpu in gpus if gpu["unified"])
                self.assertLessEqual(plan["ram_bytes"] + shared, (ram - 4) * GIB)
                self.assertTrue(all(gpu["vram_bytes"] < gpu["vram_total"] for gpu in gpus))

    def test_a_release_has_the_same_plan_before_its_download(self):
        for name, vram, ram in [
            ("q2_0", "8G", 32),
            ("q2_0", "none", 64),
            ("iq3_s", "12G", 64),
            ("ud-iq4_xs", "24G", 48),
        ]:
            with self.subTest(f"{name} on {vram}"):
                real = self.plan(name, *pc(vram, ram))
                early = self.report("plan", name, "--mmproj", "off", *pc(vram, ram))
                self.assertRegex(early["model"]["draft_path"], f"home/models/{name}/mtp-")
                self.assertEqual(early | {"model": None}, real | {"model": None})
        self.assertEqual(self.hub.requests, [])

    def test_list_shows_the_plans(self):
        self.environment["TMPDIR"] = str(self.folder / "temporary")
        listed = {release["name"]: release for release in self.report("list", *pc("12G", 64))["releases"]}
        for name in ["q2_0", "iq3_xxs", "ud-q4_k_xl", "qwen3.6-35b-a3b-ud-q4_k_xl"]:
            plan, release = self.report("plan", name, *pc("12G", 64)), listed[name]
            self.assertEqual(release["max_context"], plan["max_context"])
            self.assertEqual(release["tier"] == "disk", plan["mode"] == "disk" or plan["experts"]["disk"] > 0)
            share = plan["experts"]["vram"] / plan["experts"]["total"]
            self.assertAlmostEqual(release["expert_bytes_in_vram"] / release["expert_bytes"], share)
            self.assertTrue(plan["model"]["draft_path"] and plan["model"]["vision_path"])
            size = sum(file["size"] for file in release["files"] if not re.search("mtp-|mmproj", file["path"]))
            self.assertAlmostEqual(plan["model"]["file_bytes"] / size, 1, delta=0.005)
        self.assertNotIn(None, [release["tier"] for release in listed.values()])
        self.assertEqual(list((self.folder / "temporary").iterdir()), [])

    def test_the_recommendation_weighs_speed(self):
        cases = {("16G", 32): "q2_0", ("24G", 96): "iq3_s", ("96G", 96): "ud-q4_k_xl", ("none", 4): None}
        for (vram, ram), name in (cases | {("12G", 16): "qwen3.6-35b-a3b-ud-q4_k_xl"}).items():
            self.assertEqual(self.report("list", *pc(vram, ram))["recommended"], name, (vram, ram))


if __name__ == "__main__":
    unittest.main(verbosity=2)
