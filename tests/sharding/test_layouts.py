"""Layouts on our own decoder."""

import itertools

import pytest
import yaml

from tests.support import models
from tpu_tune import UserError, describe_layout

EVEN = models.GEMMA | {"vocab_size": 320, "num_attention_heads": 16, "num_key_value_heads": 8}
MESHES = [(b, f, 8 // (b * f)) for b, f in itertools.product((1, 2, 4, 8), repeat=2) if b * f <= 8]


def lay_out(folder, config, mesh, rules=None, **settings):
    if rules is not None:
        settings["layout"] = folder / "rules.yaml"
        settings["layout"].write_text(rules if isinstance(rules, str) else yaml.safe_dump({"rules": rules}))
    return describe_layout(model=models.write_config(folder, config), mesh=mesh, **settings)


def axes_of(layout):
    return {v["path"].removeprefix("decoder_block/"): v["axes"] for v in layout.to_dict()["variables"]}


def test_the_tutorials_rules_work_unchanged(tmp_path):
    layout = lay_out(tmp_path, EVEN, "model=8", layout="gemma-tutorial", lora_targets="query,ffw_linear")
    assert {path: axes for path, axes in axes_of(layout).items() if "model" in axes} == {
        "token_embedding/embeddings": ["model", None],
        "attention/query/kernel": [None, "model", None, None],
        "attention/query/lora_b": [None, None, "model", None],
        "attention/key/kernel": [None, "model", None, None],
        "attention/value/kernel": [None, "model", None, None],
        "attention/attention_output/kernel": [None, "model", None, None],
        "ffw_gating/kernel": [None, None, "model"],
        "ffw_gating_2/kernel": [None, None, "model"],
        "ffw_linear/kernel": [None, "model", None],
        "ffw_linear/lora_a": [None, "model", None],
    }
    assert layout.to_dict()["variables"][0]["bytes_per_device"] == 320 * 72 * 2 // 8
    assert layout.warnings() == []


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (8, 1), (8, 2)])
@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_the_default_splits_every_kernel_on_every_mesh(tmp_path, heads, kv_heads, mesh):
    config = models.LLAMA | {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    layout = lay_out(tmp_path, config, dict(zip(("batch", "fsdp", "model"), mesh, strict=True)))
    large = [p for p in layout.placements if p.variable.path.endswith(("kernel", "embeddings"))]
    assert [layout.shards(p) for p in large] == [8 // mesh[0]] * 9
    assert (f"token_embedding/embeddings: model={mesh[2]} does not divide 301" in str(layout)) == (
        mesh[2] > 1
    )


def test_an_axis_that_divides_nothing_is_dropped_aloud(tmp_path):
    text = str(lay_out(tmp_path, models.LLAMA, "model=5"))
    assert "ffw_linear/kernel: model=5 does not divide 64, so it is not split" in text
    assert "Warning: replicated" in text


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"decoder_block(.*": [None]}, r"rule 'decoder_block\(\.\*' is not a valid regex"),
        (
            {".*ffw_linear/kernel": ["modle", None]},
            "rule '.*ffw_linear/kernel' .*'modle'.*'model'.*block/ffw_linear/kernel",
        ),
        (
            {".*query/kernel": ["model", None]},
            "rule '.*query/kernel' has 2 axes, but decoder_block/attention/query/kernel has the 3",
        ),
        (
            {".*ffw_linear.*": ["model", None], ".*linear/kernel": [None, None]},
            "rules '.*ffw_linear.*' and '.*linear/kernel' both match decoder_block/ffw_linear/kernel",
        ),
        (
            {".*ffw_liner/kernel": ["model", None]},
            "rule '.*ffw_liner/kernel' matches no variable; the nearest is decoder_block/ffw_linear/kernel",
        ),
        (
            {"query/kernel": [None] * 3},
            "rule 'query/kernel' .* whole path, as in decoder_block/attention/query/kernel",
        ),
        (
            {".*key/kernel": ["model", None, None]},
            "rule '.*key/kernel' splits dimension 0 of .*attention/key/kernel .* does not divide 3",
        ),
        ({".*ffw_linear/kernel": ["model", "model"]}, "two dimensions of decoder_block/ffw_linear/kernel"),
        (
            {"decoder_block_1/ffw_linear/kernel": ["model", None]},
            "in some layers only. The layers are stacked",
        ),
        ({".*lora_a": ["model", None]}, "adapters follow their kernel"),
        ({".*kernel": "model"}, "Give a list"),
        ("rules:\n  a: [model]\n  a: [null]\n", "line 3.*appears twice"),
        ("rules:\n  .*embeddings: [None, model]\n", "Write null"),
        (".*kernel: [model, null]\n", "Write 'rules:'"),
        ("version: 2\nrules: {}\n", "Upgrade"),
    ],
    ids=range(15),
)
def test_errors_name_the_rule_and_the_variable(tmp_path, rules, message):
    with pytest.raises(UserError, match=message):
        lay_out(tmp_path, models.GEMMA, "model=8", rules)


def test_a_rule_written_for_numbered_blocks_works(tmp_path):
    layout = lay_out(
        tmp_path, models.GEMMA, "model=8", {r"decoder_block_\d+/ffw_linear/kernel": ["model", None]}
    )
    assert axes_of(layout)["ffw_linear/kernel"] == [None, "model", None]


def test_a_loose_kernel_rule_never_catches_adapters(tmp_path):
    layout = lay_out(tmp_path, models.GEMMA, "model=8", {".*ffw_linear.*": [None, "model"]})
    assert [axes_of(layout)[f"ffw_linear/lora_{x}"] for x in "ab"] == [[None] * 3, [None, None, "model"]]


def test_large_replicated_variables_and_unused_rules_are_reported(tmp_path):
    layout = lay_out(tmp_path, EVEN | {"tie_word_embeddings": False}, "model=8", layout="gemma-tutorial")
    assert layout.to_dict()["replicated"] == ["token_embedding/reverse_embeddings"]
    assert "reverse_embeddings" in str(lay_out(tmp_path, EVEN, "model=8")).partition("does not need: ")[2]


def test_adapters_that_no_rule_could_split_get_a_note_and_no_warning():
    (note,) = describe_layout(model="google/gemma-4-31B", mesh="fsdp=8", lora_targets="ffw_linear").warnings()
    assert note.startswith(f"{60 * 21_504 * 16 * 4 / 2**20:.1f} MiB of adapters and scales are replicated")
