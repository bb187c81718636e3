"""Loading, evaluating and prompting a model, and showing its layout."""

import dataclasses
from typing import Any

from tpu_tune.api.fitting import slice_of
from tpu_tune.data.batches import Batches
from tpu_tune.data.examples import read_examples
from tpu_tune.data.rows import read_prompts
from tpu_tune.display import say
from tpu_tune.files import require_file, user_path
from tpu_tune.model.decoder import Decoder
from tpu_tune.model.forward import Execution
from tpu_tune.model.variables import lay_out
from tpu_tune.parsing import PathLike, mesh_text, parse
from tpu_tune.planning.search import ranked
from tpu_tune.planning.sizes import spec_of
from tpu_tune.settings import (
    EvalSettings,
    GenerateSettings,
    JobSettings,
    LayoutSettings,
    LoadSettings,
    SamplingSettings,
)
from tpu_tune.sharding.devices import find_devices
from tpu_tune.sharding.mesh import absent_mesh, make_mesh
from tpu_tune.sharding.placement import Layout
from tpu_tune.sharding.rules import read_rules
from tpu_tune.train import defaults
from tpu_tune.train.evaluation import mean_loss
from tpu_tune.train.stored import StoredModel, open_model, tuned_spec
from tpu_tune.weights import live


def load(model: Any, **settings: Any) -> Decoder:
    """A model as a sharded `keras.Model` that maps token ids to logits, and has `generate`.

    `model` is anything that `--model` takes, or a KerasHub `CausalLM`. Takes `mesh`, `layout`, `dtype`,
    `checkpoint`, `device` and `simulate`.
    """
    with live.named(model) as name:
        needs_tokenizer = live.is_live(model) and getattr(model, "preprocessor", None) is not None
        return _load(parse(LoadSettings, {"model": name, **settings}), needs_tokenizer)


def evaluate(model: Any, data: PathLike, **settings: Any) -> dict[str, Any]:
    """The mean `loss` per target token of `data`, the count of those `tokens`, and the examples `skipped`.

    Takes the settings of `tpu-tune eval` as keywords.
    """
    with live.named(model) as name:
        return _evaluate(parse(EvalSettings, {"model": name, "data": data, **settings}))


def _evaluate(given: EvalSettings) -> dict[str, Any]:
    require_file(user_path(given.data))
    stored = open_model(given.model, given.checkpoint)
    how, layout = _arrange(given, stored, given.batch_size)
    rows = defaults.batch_size(given.batch_size, layout.mesh_shape)
    trained_at = stored.run_settings.seq_len if stored.run_settings else None
    seq_len = defaults.seq_len(given.seq_len or trained_at, stored.spec)
    examples = read_examples(given.data, given, stored.spec.vocab, stored.tokenizer).fitted(seq_len)
    batches = Batches(examples.items, seq_len, rows, given.packing, seed=0)
    say(f"Evaluating {len(examples.items):,} examples in {batches.per_epoch:,} batches.")
    loss, tokens = mean_loss(stored.spec, how, stored.load(stored.spec, layout.arrays), batches)
    return {"loss": loss, "tokens": tokens, "skipped": examples.skipped}


def generate(**settings: Any) -> list[tuple[str, str]]:
    """Each prompt with its completion."""
    given = parse(GenerateSettings, settings)
    prompts = (
        read_prompts(user_path(given.prompts), given.prompt_column) if given.prompts else [str(given.prompt)]
    )
    sampling = {name: getattr(given, name) for name in SamplingSettings.__dataclass_fields__}
    return list(zip(prompts, _load(given, needs_tokenizer=True).generate(prompts, **sampling), strict=True))


def describe_layout(**settings: Any) -> Layout:
    """The layout that `train` would use. A mesh that is given needs no devices, so any size can be tried."""
    given = parse(LayoutSettings, settings)
    rules = read_rules(given.layout)
    spec = spec_of(given.model, given.checkpoint)
    if given.mesh and not given.simulate:
        platform, shape = "tpu" if given.device == "auto" else given.device, given.mesh
    else:
        devices = find_devices(given.device, given.simulate)
        job = JobSettings(**dataclasses.asdict(given))
        platform, shape = devices[0].platform, ranked(job, spec, slice_of(devices))[0].workload.mesh
    spec = tuned_spec(spec, defaults.with_method(given, spec))
    return lay_out(
        spec, rules, absent_mesh(shape, platform), defaults.dtype(given.dtype, platform), training=True
    )


def _load(settings: LoadSettings, needs_tokenizer: bool = False) -> Decoder:
    stored = open_model(settings.model, settings.checkpoint)
    how, layout = _arrange(settings, stored, rows=None)
    if needs_tokenizer:
        stored.tokenizer()  # A missing one is reported before the weights are fetched.
    return Decoder(stored.spec, how, stored.load(stored.spec, layout.arrays), stored.tokenizer)


def _arrange(settings: LoadSettings, stored: StoredModel, rows: int | None) -> tuple[Execution, Layout]:
    rules = read_rules(settings.layout)
    devices = find_devices(settings.device, settings.simulate)
    mesh = make_mesh(
        settings.mesh or defaults.inference_mesh(len(devices), rows, rules, stored.spec), devices
    )
    dtype = defaults.dtype(settings.dtype, devices[0].platform)
    layout = lay_out(stored.spec, rules, mesh, dtype, training=False)
    say(f"Devices: {len(devices)} × {devices[0].device_kind}, mesh {mesh_text(layout.mesh_shape)}, {dtype}.")
    for note in layout.warnings():
        say(note)
    return Execution(mesh.backend_mesh, dtype), layout
