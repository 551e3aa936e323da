"""The layouts that publishers use all give the same logits, and bad files are refused by name."""

import array
import dataclasses
import json
import math
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tests" / "tools"))

import random_model  # noqa: E402
from gguf_writer import text, typed  # noqa: E402

VARIANT = random_model.VARIANTS["b"]
KEYS = random_model.model_keys(VARIANT)
TENSORS = random_model.Builder(VARIANT).model()
BY_NAME = {tensor.name: tensor for tensor in TENSORS}
TABLE = "per_layer_token_embd.weight"
NEXTN = "qwen4exp.nextn_predict_layers"
FLOAT_BYTES = {0: 4, 1: 2, 30: 2}
ZERO = random_model.Tensor("", (1,), 0, bytes(4))


def changed(changes):
    """The model's keys with some replaced, or removed by None."""
    keys = KEYS | {name if name in KEYS else f"qwen4exp.{name}": value for name, value in changes.items()}
    return {name: value for name, value in keys.items() if value is not None}


def without(part):
    return [tensor for tensor in TENSORS if part not in tensor.name]


def replaced(name, **fields):
    return [*(tensor for tensor in TENSORS if tensor.name != name), BY_NAME[name]._replace(**fields)]


def renamed(name, new_name):
    return [*(tensor for tensor in TENSORS if tensor.name != name), BY_NAME[name]._replace(name=new_name)]


def unfused(tensor):
    if "gate_up" not in tensor.name:
        return [tensor]
    cols, rows, experts = tensor.dims
    size = cols * rows // 2 * FLOAT_BYTES[tensor.type_id]
    halves = [tensor.data[i * size : (i + 1) * size] for i in range(2 * experts)]
    return [
        tensor._replace(
            name=tensor.name.replace("gate_up", role), dims=(cols, rows // 2, experts), data=b"".join(halves[i::2])
        )
        for i, role in enumerate(("gate", "up"))
    ]


def mtp_layer():
    own = [t._replace(name=t.name.replace("blk.3.", "blk.5.")) for t in TENSORS if t.name.startswith("blk.3.")]
    return [*own, BY_NAME["output_hc_norm.weight"]._replace(name="blk.5.nextn.hnorm.weight")]


MTP_KEYS = changed({
    "block_count": ("u32", 6),
    "nextn_predict_layers": ("u32", 1),
    "attention.compress_ratios": ("i32[]", [0, 4, 0, 4, 0, 4]),
})  # fmt: skip


class Files(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)
        (self.folder / "tokens").write_text(" ".join(str(7 * i) for i in range(26)))

    def write(self, keys=KEYS, tensors=TENSORS):
        path = self.folder / "model.gguf"
        random_model.write_file(path, keys, tensors)
        return path

    def write_set(self, groups):
        paths = [self.folder / f"set-{n + 1:05}-of-{len(groups):05}.gguf" for n in range(len(groups))]
        for number, (path, tensors) in enumerate(zip(paths, groups, strict=True)):
            split = {
                "split.no": ("u16", number),
                "split.count": ("u16", len(groups)),
                "split.tensors.count": ("i32", len(TENSORS)),
            }
            random_model.write_file(path, split if number else KEYS | split, tensors)
        return paths

    def run_model(self, path):
        return self.run_program(
            "logits", path, "--tokens-file", self.folder / "tokens", "--out", self.folder / "logits"
        )

    def run_program(self, *arguments):
        return subprocess.run(
            [os.environ["MORAINE"], *arguments, "--devices", "reference", "--threads", "1"],
            stdin=subprocess.DEVNULL,
            env=os.environ | {"MORAINE_HOME": str(self.folder)},
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )

    def logits(self, path):
        result = self.run_model(path)
        self.assertEqual(result.returncode, 0, result.stderr)
        return (self.folder / "logits").read_bytes()

    def assert_refused(self, path, *parts):
        result = self.run_model(path)
        self.assertEqual(result.returncode, 1, result.stderr)
        for part in (path.name, *parts):
            self.assertIn(part, result.stderr)
        self.assertEqual("download" in result.stderr, "truncated" in parts, result.stderr)

    def test_keys_in_other_forms(self):
        expected = self.logits(self.write())
        other_type = {"u32": "i64", "i32[]": "u32[]", "u64[]": "i64[]"}
        forms = {
            "other integer types": {name: (other_type.get(kind, kind), v) for name, (kind, v) in KEYS.items()},
            "a list for a scalar": changed({"expert_feed_forward_length": ("u8[]", [21] * 5)}),
            "a scalar for a list": changed({"attention.compress_ratios": ("u32", 4)}),
            "recurrent layers alone": changed({
                "attention.recurrent_layers": ("bool[]", [1, 0, 1, 0, 1]), "full_attention_interval": None
            }),
            "recurrent layers win": changed({
                "attention.recurrent_layers": ("bool[]", [1, 0, 1, 0, 1]), "full_attention_interval": ("u32", 4)
            }),
            "defaults spelt out": changed({
                "expert_gating_func": ("u32", 1), "expert_weights_norm": ("bool", True),
                "rope.scaling.type": ("str", "none"), "ple.image_token_id": ("u32", 300),
            }),
            "factors that change nothing": changed({
                "rope.scaling.type": ("str", "linear"), "rope.scaling.factor": ("f32", 1),
                "expert_weights_scale": ("f32", 0), "attention.scale": ("f32", 1 / 16),
            }),
            "a factor without scaling": changed({
                "rope.scaling.type": ("str", "none"), "rope.scaling.factor": ("f32", 4)
            }),
            "misleading labels": KEYS | {"general.file_type": ("u32", 41), "general.size_label": ("str", "512x")},
            "another alignment": KEYS | {"general.alignment": ("u32", 4096)},
        }  # fmt: skip
        for name, keys in forms.items():
            with self.subTest(name):
                self.assertTrue(self.logits(self.write(keys)) == expected)

    def test_tensors_in_other_forms(self):
        expected = self.logits(self.write())
        forms = {
            "separate gate and up": (KEYS, [part for tensor in TENSORS for part in unfused(tensor)]),
            "an output of its own": (KEYS, [*TENSORS, BY_NAME["token_embd.weight"]._replace(name="output.weight")]),
            "a vector as one row": (KEYS, replaced("blk.0.ffn_gate_inp_shexp.weight", dims=(75, 1))),
            "a norm with a row for each stream": (KEYS, replaced("blk.0.hc_attn_norm.weight", dims=(75, 4))),
            "an MTP layer": (MTP_KEYS, TENSORS + mtp_layer()),
            "an MTP layer that was left out": (MTP_KEYS, TENSORS),
        }
        for name, (keys, tensors) in forms.items():
            with self.subTest(name):
                self.assertTrue(self.logits(self.write(keys, tensors)) == expected)

    def test_ollamas_layout(self):
        expected = self.logits(self.write())
        keys = changed({
            "attention.head_count_kv": ("u32[]", [0, 1, 0, 1, 0]), "rope.dimension_sections": ("i32[]", [11, 11, 10]),
            "ssm.v_head_reordered": ("bool", True), "vision.block_count": ("u32", 1), "full_attention_interval": None,
        })  # fmt: skip
        tensors = [tensor._replace(name=tensor.name.replace("ssm_dt.bias", "ssm_dt")) for tensor in TENSORS]
        extra = [ZERO._replace(name=name) for name in ("v.blk.0.attn_q.weight", "mm.0.bias", "mtp.fc.weight")]
        blob = self.write(keys, tensors + extra).rename(self.folder / f"sha256-{'0' * 64}")
        self.assertTrue(self.logits(blob) == expected)
        self.assertRegex(self.run_model(blob).stderr, r"vision encoder .*--mmproj.*\n.*MTP layer .*--mtp")
        for name, value in {
            "attention.head_count_kv": ("u32[]", [1, 0, 0, 1, 0]),
            "ssm.v_head_reordered": ("bool", False),
            "norm_top_k_prob": ("bool", False),
        }.items():
            self.assert_refused(self.write(keys | {f"qwen4exp.{name}": value}, tensors), name)

    def test_scales_multiply_their_matrices(self):
        def scaled(role, *values):
            return ZERO._replace(name=f"{role}.scale", dims=(len(values),), data=array.array("f", values).tobytes())

        def as_f32(name, factor):
            tensor = BY_NAME[name]
            values = array.array("f", random_model.noise(name, "F32", math.prod(tensor.dims), 0.1, 0))
            return tensor._replace(type_id=0, data=array.array("f", (factor * value for value in values)).tobytes())

        roles = {"per_layer_token_embd": 1, "blk.1.attn_v": 1, "blk.0.ffn_gate_up_exps": 13, "blk.4.ffn_down_exps": 13}
        others = [tensor for tensor in TENSORS if tensor.name.removesuffix(".weight") not in roles]
        expected = self.logits(self.write(KEYS, others + [as_f32(f"{role}.weight", 1) for role in roles]))
        tensors = [as_f32(f"{role}.weight", 4) for role in roles] + [scaled(r, *[0.25] * n) for r, n in roles.items()]
        self.assertTrue(self.logits(self.write(KEYS, others + tensors)) == expected)

    def test_shards_that_were_joined_with_cat(self):
        for groups in ([without(TABLE), [BY_NAME[TABLE]]], [[], TENSORS]):
            first, second = self.write_set(groups)
            start = first.stat().st_size
            first.write_bytes(first.read_bytes() + second.read_bytes())
            second.unlink()
            self.assert_refused(first, "joined with cat", f"from byte {start} on")
            self.assert_refused(first.rename(self.folder / "joined.gguf"), "joined with cat")

    def test_the_indexers_tensors_decide_whether_attention_is_sparse(self):
        sparse = self.logits(self.write())
        everything = self.logits(self.write(changed({"attention.indexer.top_k": ("u32", 2048)})))
        self.assertTrue(sparse != everything)
        for ratios in [("i32[]", [0] * 5), ("i32[]", [0, 4, 0, 0, 0]), ("u32", 0), None]:
            with self.subTest(ratios):
                path = self.write(changed({"attention.compress_ratios": ratios}))
                self.assertTrue(self.logits(path) == sparse)
                self.assertIn("compress_ratios gives no ratio", self.run_model(path).stderr)
        dense = changed({"attention.compress_ratios": ("i32[]", [0] * 5)})
        self.assertTrue(self.logits(self.write(dense, without("indexer"))) == everything)
        self.assert_refused(self.write(KEYS, without("indexer")), "attention.compress_ratios")

    def test_the_layers_that_the_keys_count_are_those_of_the_file(self):
        no_nextn = mtp_layer()[:-1]
        cases = [
            (5, 1, TENSORS, "5 layers and 0 MTP"),
            (4, None, TENSORS, "5 layers and 0 MTP"),
            (4, 0, TENSORS, "5 layers and 0 MTP"),
            (6, 1, TENSORS + no_nextn, "6 layers and 0 MTP"),
            (6, 2, TENSORS + mtp_layer(), "5 layers and 1 MTP"),
            (6, None, TENSORS + mtp_layer(), "5 layers and 1 MTP"),
            (5, 0, TENSORS + mtp_layer(), "5 layers and 1 MTP"),
            (6, None, TENSORS, "5 layers and 0 MTP"),
            (6, 1, [*TENSORS, *mtp_layer(), no_nextn[0]._replace(name="blk.6.x")], "5 layers and 2 MTP"),
        ]
        for blocks, drafts, tensors, message in cases:
            with self.subTest(blocks=blocks, drafts=drafts, message=message):
                keys = MTP_KEYS | {"qwen4exp.block_count": ("u32", blocks), NEXTN: ("u32", drafts)}
                keys = {name: value for name, value in keys.items() if value[1] is not None}
                self.assert_refused(self.write(keys, tensors), f"block_count is {blocks}", NEXTN, message)

    def test_an_mtp_layer_that_cannot_be_used_is_named(self):
        result = self.run_model(self.write(MTP_KEYS, TENSORS + mtp_layer()))
        self.assertRegex(result.stderr, "without an MTP layer.*blk.5.nextn.enorm.weight is missing")

    def test_a_key_that_the_tensors_contradict_is_named(self):
        cases = {
            "embedding_length": ("u32", 74), "attention.head_count": ("u32", 4), "attention.head_count_kv": ("u32", 5),
            "attention.indexer.head_count": ("u32", 2), "ssm.group_count": ("u32", 1), "expert_count": ("u32", 12),
            "expert_feed_forward_length": ("u32", 20), "expert_shared_feed_forward_length": ("u32", 37),
            "hyper_connection.low_rank": ("u32", 10), "embedding_length_per_layer_input": ("u32", 12),
            "ple.layers": ("i32[]", [0]), "full_attention_interval": ("u32", 3),
            "attention.recurrent_layers": ("bool[]", [1, 0, 1, 1, 1]),
            "ple.head_offsets": ("u64[]", [0] * 6), "ple.head_vocab_sizes": ("u64[]", [50] * 6),
        }  # fmt: skip
        for name, value in cases.items():
            with self.subTest(name):
                self.assert_refused(self.write(changed({name: value})), name)
        half_the_table = {
            "ple.head_offsets": ("u64[]", range(0, 300, 50)),
            "ple.head_vocab_sizes": ("u64[]", [50] * 6),
        }
        self.assert_refused(self.write(changed(half_the_table)), "ple.head_vocab_sizes calls for [13, 300]")

    def test_a_key_that_would_change_the_answer_is_named(self):
        own = {
            "rope.scaling.factor": ("f32", 4), "rope.scale_linear": ("f32", 2), "attention.causal": ("bool", False),
            "rope.scaling.attn_factor": ("f32", 1.25), "expert_weights_scale": ("f32", 2.5),
            "expert_group_count": ("u32", 4), "attention.scale": ("f32", 1), "attention.sliding_window": ("u32", 8),
            "logit_scale": ("f32", 2), "embedding_scale": ("f32", 12), "residual_scale": ("f32", 0.25),
            "final_logit_softcapping": ("f32", 30), "swiglu_clamp_exp": ("f32[]", [0, 0, 0, 7, 7]),
        }  # fmt: skip
        flags = ["add_bos_token", "add_eos_token", "add_space_prefix", "normalizer.lowercase"]
        cases = {f"qwen4exp.{name}": value for name, value in own.items()}
        cases |= {f"tokenizer.ggml.{name}": ("bool", True) for name in flags}
        cases |= {"tokenizer.ggml.suppress_tokens": ("i32[]", [7]), "prism.hadamard.version": ("u32", 1)}
        for name, value in cases.items():
            with self.subTest(name):
                self.assert_refused(self.write(KEYS | {name: value}), name)

    def test_the_tokenizer_follows_its_keys(self):
        def timings(keys, *prompt):
            options = ("--temperature", "0", "--presence-penalty", "0", "--max-new", "3", "--json")
            return json.loads(self.run_program("run", self.write(KEYS | keys), *prompt, *options).stdout)["timings"]

        decomposed, accent = {"tokenizer.ggml.normalizer.nfc": ("bool", False)}, ("-p", "e\u0301", "--think", "off")
        self.assertEqual(timings(decomposed, *accent)["prompt_n"], timings({}, *accent)["prompt_n"] + 1)
        last = array.array("f", self.logits(self.write()))[-VARIANT.vocabulary :]
        ending = {"tokenizer.ggml.eot_token_id": ("u32", last.index(max(last)))}
        tokens = ("--tokens-file", self.folder / "tokens")
        self.assertLess(timings(ending, *tokens)["predicted_n"], timings({}, *tokens)["predicted_n"])

    def test_an_encoders_keys_are_checked_too(self):
        pico = ROOT / "models" / "pico"
        cases = [
            ("clip.use_gelu", "bool", True, False),
            ("clip.has_vision_encoder", "bool", True, False),
            ("clip.vision.is_deepstack_layers", "bool[]", [False, False], [False, True]),
            ("clip.vision.block_count", "u32", 2, 1),
            ("clip.vision.block_count", "u32", 2, 3),
        ]
        sound, path = (pico / "mmproj-pico-BF16.gguf").read_bytes(), self.folder / "mmproj.gguf"
        for key, kind, old, new in cases:
            with self.subTest(key):
                path.write_bytes(sound.replace(text(key) + typed(kind, old), text(key) + typed(kind, new)))
                result = self.run_program("plan", pico, "--mmproj", path)
                self.assertEqual(result.returncode, 1)
                self.assertIn(key, result.stderr)

    def test_tensors_in_any_shard(self):
        paths = self.write_set([[], *(TENSORS[first::32] for first in range(32))])
        from_folder = self.logits(self.folder)
        self.assertTrue(self.logits(paths[20]) == from_folder)
        self.assertTrue(self.logits(self.write()) == from_folder)

    def test_a_missing_or_truncated_shard(self):
        first, second = self.write_set([without(TABLE), [BY_NAME[TABLE]]])
        os.truncate(second, 1000)
        self.assert_refused(second, "truncated", TABLE, "1000")
        second.unlink()
        result = self.run_model(first)
        self.assertEqual(result.returncode, 1)
        self.assertIn(f"{second.name}: No such file or directory. It is shard 2 of 2", result.stderr)

    def test_files_that_are_no_main_model(self):
        self.assert_refused(ROOT / "CMakeLists.txt", "not a GGUF")
        self.assert_refused(ROOT / "models/pico/mmproj-pico-BF16.gguf", "mmproj)")
        self.assert_refused(ROOT / "models/pico/mtp-pico-shared-Q4_K_M.gguf", "MTP")
        self.assert_refused(self.write(changed({"general.architecture": ("str", "gemma3")})), '"gemma3"')
        self.assert_refused(self.write(KEYS | {"general.type": ("str", "adapter")}), "general.type is adapter")

    def test_unsupported_values_are_named(self):
        cases = {
            "block_count": ("u32", 4_000_000_000), "embedding_length": ("i32", -75), "context_length": ("u32", 0),
            "nextn_predict_layers": ("u32", 5), "hyper_connection.count": ("u32", 2),
            "attention.key_length": ("u32", 128), "attention.value_length": ("u32", 512),
            "attention.head_count_kv": ("u32", 0), "attention.indexer.head_count": ("u32", 9),
            "attention.indexer.key_length": ("u32", 64), "attention.indexer.top_k": ("u32", 13),
            "attention.compress_ratios": ("i32", 8), "attention.layer_norm_rms_epsilon": ("f32", -1),
            "full_attention_interval": ("u32", 0), "rope.dimension_count": ("u32", 128),
            "rope.freq_base": ("f32", float("nan")), "rope.scaling.type": ("str", "longrope"),
            "ssm.state_size": ("u32", 64), "ssm.conv_kernel": ("u32", 3), "ssm.time_step_rank": ("u32", 4),
            "ssm.inner_size": ("u32", 512), "expert_count": ("u32", 1025), "expert_used_count": ("u32", 14),
            "expert_gating_func": ("u32", 2), "ple.layers": ("i32", 5), "ple.ngram_size": ("u32", 4),
            "ple.conv_kernel": ("u32", 5), "ple.heads_per_ngram": ("u32", 33), "ple.eos_token_id": ("u32", 301),
        }  # fmt: skip
        for name, (kind, value) in cases.items():
            with self.subTest(name):
                self.assert_refused(self.write(changed({name: (kind, value)}), TENSORS[:40]), name, str(value))

    def test_bad_keys_are_named(self):
        sizes = random_model.HEAD_SIZES[:-1]
        cases = [
            ({"expert_count": None}, "expert_count is missing"),
            ({"expert_count": ("f32", 13)}, "expert_count should hold integers"),
            ({"expert_feed_forward_length": ("u32[]", [21, 21, 22])}, "both 21 and 22"),
            ({"attention.head_count": ("u32", 17)}, "per KV head is 17"),
            ({"attention.head_count_kv": ("u32", 2)}, "head_count is 5"),
            ({"attention.compress_ratios": ("i32[]", [0, 4])}, "length of qwen4exp.attention.compress_ratios is 2"),
            ({"ple.layer_multipliers": ("u64[]", [1, 2])}, "length of qwen4exp.ple.layer_multipliers is 2"),
            ({"ple.head_vocab_sizes": ("u64[]", [0] * 6)}, "head_vocab_sizes is 0"),
            ({"ple.head_vocab_sizes": ("u64[]", [*sizes, 700])}, f"{TABLE} has the shape [13, 768]"),
            ({"ple.head_vocab_sizes": ("u64[]", [*sizes, 2**32 - 1])}, f"{TABLE} needs 4294967828 rows"),
            ({"expert_count": ("u32", 12)}, "[75, 13], but expert_count calls for [75, 12]"),
        ]
        for changes, message in cases:
            with self.subTest(message):
                self.assert_refused(self.write(changed(changes)), message)

    def test_bad_tensors_are_named(self):
        fewer_tokens = random_model.Builder(dataclasses.replace(VARIANT, vocabulary=300)).model()
        cases = [
            (without("blk.3.attn_k."), "blk.3.attn_k.weight is missing"),
            (replaced("blk.2.ssm_out.weight", dims=(75, 384)), "blk.2.ssm_out.weight has the shape [75, 384]"),
            (replaced("blk.2.ssm_out.weight", type_id=101), "blk.2.ssm_out.weight has the unknown type 101"),
            (renamed(TABLE, "ple_ngram_embd.0.weight"), "splits the n-gram table"),
            ([*TENSORS, BY_NAME["blk.0.ssm_a"]._replace(name="blk.1.attn_q.bias")], "blk.1.attn_q.bias"),
            ([*TENSORS, BY_NAME["blk.0.ssm_a"]._replace(name="blk.1.attn_q.scale")], "blk.1.attn_q.scale"),
            ([*TENSORS, ZERO._replace(name="blk.1.attn_q.scale")], "blk.1.attn_q.scale has the scale 0"),
            ([*TENSORS, ZERO._replace(name="blk.1.hc_attn_up.scale")], "blk.1.hc_attn_up.scale has no place"),
            ([*TENSORS, ZERO._replace(name="token_embd.scale")], "token_embd.scale has no place"),
            (replaced("blk.2.ssm_out.weight", type_id=43, data=bytes(75 * 384)), "ssm_out.weight is in FP8"),
            (replaced("blk.2.ssm_out.weight", type_id=34), "in llama.cpp's type TQ1_0"),
            (replaced("blk.2.ssm_out.weight", type_id=35), "in llama.cpp's type TQ2_0"),
            (replaced("blk.2.ssm_out.weight", type_id=41), "in llama.cpp's type Q1_0"),
            (replaced("blk.2.ssm_out.weight", type_id=139), "in ik_llama.cpp's type IQ4_K"),
            (replaced("blk.2.ssm_out.weight", type_id=212), "in ik_llama.cpp's type Q4_K_R4"),
            ([*TENSORS, BY_NAME["blk.0.ssm_a"]._replace(name="blk.0.indexer.k_norm.weight")], "blk.0.indexer"),
            (fewer_tokens, "token_embd.weight has the shape [75, 300]"),
        ]
        for tensors, message in cases:
            with self.subTest(message):
                self.assert_refused(self.write(KEYS, tensors), message)


if __name__ == "__main__":
    unittest.main()
