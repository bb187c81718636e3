"""`layout`: shows how each weight would be sharded."""

import dataclasses
from typing import Any

from tpu_tune.api.auto_config import slice_of
from tpu_tune.api.given_model import given_model
from tpu_tune.config.commands import LayoutSettings
from tpu_tune.config.settings import JobSettings
from tpu_tune.model.tuned_config import tuned_config
from tpu_tune.model.variables import lay_out
from tpu_tune.planning.search import ranked
from tpu_tune.sharding.devices import find_target
from tpu_tune.sharding.distribution import devices_for, parse_with_distribution
from tpu_tune.sharding.layout import Layout
from tpu_tune.sharding.mesh import absent_mesh
from tpu_tune.sharding.rules import read_rules
from tpu_tune.train import defaults


def describe_layout(model: Any, **settings: Any) -> Layout:
    """The layout that `finetune` would use. A mesh that is given needs no devices, so any size can be tried.

    Takes the settings of `tpu-tune layout` as keywords.
    """
    with given_model(model, settings, config_only=True) as source:
        named = source.training_settings(LayoutSettings, settings)
        given, arranged = parse_with_distribution(LayoutSettings, named)
        rules = read_rules(given.layout)
        model_config = source.model_config(given)
    platform: str
    if given.mesh and not (given.simulate or arranged):
        platform = "tpu" if given.device == "auto" else given.device
        shape = given.mesh
    else:
        devices = devices_for(given, arranged)
        job = JobSettings(**dataclasses.asdict(given))
        target = find_target(devices, given.simulate)
        platform = target.platform
        shape = (
            arranged.shape
            if arranged
            else ranked(job, model_config, slice_of(target, devices))[0].workload.mesh
        )
    model_config = tuned_config(model_config, defaults.with_method(given, model_config))
    return lay_out(
        model_config, rules, absent_mesh(shape), defaults.dtype(given.dtype, platform), training=True
    )
