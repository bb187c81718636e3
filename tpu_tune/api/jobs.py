"""From settings and devices to the `Job` that the train step is compiled for."""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

import jax

from tpu_tune.api import defaults
from tpu_tune.model.forward import Execution
from tpu_tune.model.spec import Spec
from tpu_tune.model.variables import lay_out
from tpu_tune.settings import JobSettings
from tpu_tune.sharding.mesh import make_mesh
from tpu_tune.sharding.rules import read_rules
from tpu_tune.train.optimizer import AdamW
from tpu_tune.train.step import Job
from tpu_tune.train.stored import lora_of

Settings = TypeVar("Settings", bound=JobSettings)


def make_job(settings: Settings, spec: Spec, devices: Sequence[jax.Device]) -> tuple[Settings, Job]:
    """The job, and `settings` with the defaults that it took."""
    settings = defaults.with_lora(settings, spec)
    spec = spec.with_lora(lora_of(settings))
    rules = read_rules(settings.layout)
    shape = settings.mesh or defaults.mesh(
        len(devices), settings.microbatch_size or settings.batch_size, rules
    )
    mesh = make_mesh(shape, devices)
    dtype = defaults.dtype(settings.dtype, devices[0].platform)
    batch_size = defaults.batch_size(settings.batch_size, shape, settings.microbatch_size)
    job = Job(
        spec,
        Execution(mesh.backend_mesh, dtype, settings.recompute or "ffw"),
        lay_out(spec, rules, mesh, dtype, training=True),
        AdamW(settings.weight_decay, settings.max_grad_norm, settings.moments),
        defaults.seq_len(settings.seq_len, spec),
        batch_size,
        settings.microbatch_size or batch_size,
    )
    taken = dataclasses.replace(
        settings,
        mesh=shape,
        dtype=dtype,
        seq_len=job.seq_len,
        batch_size=batch_size,
        microbatch_size=job.microbatch_size,
        recompute=job.how.recompute,
    )
    return taken, job
