"""The names that get advice, against the classes that have them."""

import dataclasses
import inspect

import peft
import trl

from tpu_tune.config.trl_names import ADVICE

OF_EARLIER_RELEASES = {"max_seq_length", "warmup_ratio", "evaluation_strategy", "torch_dtype"}
OF_EARLIER_RELEASES |= {"overwrite_output_dir"}


def test_each_name_is_one_of_theirs():
    classes = (trl.SFTConfig, trl.ModelConfig, trl.ScriptArguments, peft.LoraConfig)
    theirs = {field.name for kind in classes for field in dataclasses.fields(kind)}
    theirs |= set(inspect.signature(trl.SFTTrainer.__init__).parameters)
    assert {name for names in ADVICE for name in names.split()} - theirs == OF_EARLIER_RELEASES
