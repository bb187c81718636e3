"""Rules that would match for ever, and the words in which mistakes are told."""

import keras
import pytest

from tests.support import models
from tests.support.cases import slow
from tpu_tune import UserError, check_layout, describe_layout, layout_map

ENDLESS = r"decoder_block_(\w|[^!])*!"


def mesh():
    return keras.distribution.DeviceMesh((2, 4), ("batch", "model"))


def build():
    inputs = keras.Input((8,))
    return keras.Model(inputs, keras.layers.Dense(6, name="decoder_block_" + "wide" * 12)(inputs))


def lay_out(folder, rule):
    (folder / "rules.yaml").write_text(f"extends: default\nrules:\n  ? '{rule}'\n  : [null]\n")
    return describe_layout(
        models.write_config(folder, models.GEMMA), mesh="model=2", layout=folder / "rules.yaml"
    )


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (ENDLESS, r"rule 'decoder_block_\(.*' takes too long"),
        slow(".*" * 30 + "!", "takes too long"),
        slow("(){4000000000}!", "takes too long"),
        ("a{99999999999999}", "not a valid regex"),
        ("(" * 499 + ")" * 499, "not a valid regex|matches no"),
        ("a|" * 5000, "over 1,000 characters"),
    ],
    ids=range(6),
)
def test_a_rule_that_would_not_end_is_refused(tmp_path, rule, message):
    with pytest.raises(UserError, match=message):
        lay_out(tmp_path, rule)


def test_a_harmless_repeat_inside_a_repeat_works(tmp_path):
    rule = r"(\w+/)+scale"
    assert rule in {p.rule for p in lay_out(tmp_path, rule).placements}


@pytest.mark.slow
def test_keras_is_never_given_such_a_rule():
    rules = {ENDLESS: [None, None]}
    own = keras.distribution.LayoutMap(mesh())
    own[ENDLESS] = (None, None)
    for call in (
        lambda: layout_map(mesh(), rules),
        lambda: layout_map(mesh(), rules, build),
        lambda: check_layout(own, build),
    ):
        with pytest.raises(UserError, match="takes too long"):
            call()


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ("model", r"such as \['model', None\]"),
        (["null", None], "Write None"),
        (["model"], "one axis or None"),
        ([None, "model"], r"does not divide 6\. Split another dimension, or change the mesh\.$"),
    ],
)
def test_a_mapping_is_told_of_in_python_and_not_in_yaml(axes, message):
    with pytest.raises(UserError, match=message):
        layout_map(mesh(), {".*/kernel": axes}, build)
