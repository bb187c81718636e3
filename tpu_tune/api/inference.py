"""Loading a model, and evaluating it."""

from collections.abc import Callable
from typing import Any

import jax

from tpu_tune.api.batch_sizing import row_lengths
from tpu_tune.api.data_loading import read_corpus
from tpu_tune.api.given_model import GivenModel, given_model
from tpu_tune.api.inference_setup import inference_setup
from tpu_tune.api.keras import saving
from tpu_tune.api.keras.backbone import Backbone
from tpu_tune.api.keras.causal_lm import CausalLM
from tpu_tune.checkpoints.loading import load_weights
from tpu_tune.checkpoints.stored_model import StoredModel
from tpu_tune.config.commands import EvalSettings
from tpu_tune.config.parsing import parse
from tpu_tune.config.settings import LoadSettings
from tpu_tune.console.display import say
from tpu_tune.data.batching.sizing import step_sizes, with_least_padding
from tpu_tune.data.sources import python_objects
from tpu_tune.data.sources.source import require_data
from tpu_tune.errors import UserError
from tpu_tune.model.execution import Execution
from tpu_tune.objectives import DEFAULT_OBJECTIVE, OBJECTIVES
from tpu_tune.sharding import hosts
from tpu_tune.sharding.distribution import parse_with_distribution
from tpu_tune.sharding.layout import Layout
from tpu_tune.sharding.mesh import ArrangedDevices
from tpu_tune.train import defaults
from tpu_tune.train.batch_source import eval_batches
from tpu_tune.train.compiling import is_out_of_memory
from tpu_tune.train.evaluation import evaluate_batches

_PLACING = ("mesh", "layout", "dtype", "quantize", "device", "simulate")
"""The settings that say how a model lies on the devices."""


def load(model: Any, **settings: Any) -> CausalLM:
    """A model as a sharded `keras.Model` that maps token ids to logits, and has `generate`.

    `model` is anything that `--model` takes, or a `.keras` file. A run, or our or KerasHub's `CausalLM`, is
    copied as it is now. Takes `mesh`, `layout`, `dtype`, `checkpoint`, `device` and `simulate`.
    """
    if saving.is_keras_file(model):
        return saving.load_file(model, settings)
    with given_model(model, settings) as source:
        given, arranged = parse_with_distribution(LoadSettings, {"model": source.name, **settings})
        return _load(given, arranged, source)


def evaluate(model: Any, data: Any, **settings: Any) -> dict[str, Any]:
    """The mean `loss` per target token of `data`, the count of those `tokens`, and the examples `skipped`.

    Takes the settings of `tpu-tune eval` as keywords. A model that is on the devices is evaluated where it
    lies, unless they ask for another mesh, layout or type.
    """
    with given_model(model, settings) as source:
        named = python_objects.with_names({"model": source.name, "data": data, **settings})
        live = source.live
        if live and live.is_on_devices and all(settings.get(name) is None for name in _PLACING):
            given = parse(EvalSettings, named)
            require_data(given.data)
            return _evaluate(given, live.without_weights(), live.execution, lambda: dict(live.arrays))
        given, arranged = parse_with_distribution(EvalSettings, named)
        require_data(given.data)
        stored = source.open(given)
        execution, layout = inference_setup(given, stored, given.batch_size, arranged)
        return _evaluate(given, stored, execution, lambda: _load_together(stored, layout))


def _evaluate(
    given: EvalSettings, stored: StoredModel, execution: Execution, get_params: Callable[[], Any]
) -> dict[str, Any]:
    """`get_params` is called once the data has been checked."""
    stored = stored.with_chat_settings(given)
    defaults.check_seq_len(given.seq_len, stored.model_config)
    with hosts.together():
        corpus = read_corpus(given.data, given, stored)
        # A run's own row length plays no part, so that it and its base are scored on the same examples.
        lengths = row_lengths(given, stored.model_config, [corpus])
        rows = defaults.eval_batch_size(given.batch_size, dict(execution.mesh.shape), lengths[0])
        seq_len, _ = with_least_padding(corpus, step_sizes(lengths, [rows]), given.packing)
        defaults.require_possible_batch(seq_len, rows)
        corpus = corpus.fitted(seq_len)
        batches = corpus.batches(seq_len, rows, given.packing, pack_len=given.pack_len)
        say(f"Evaluating {sum(map(len, corpus.sources)):,} examples in {batches.per_epoch:,} batches.")
    params = get_params()
    if hosts.count() > 1:
        hosts.require_same({"their data": corpus.fingerprint()})
    objective = OBJECTIVES[DEFAULT_OBJECTIVE]()
    on_devices = eval_batches(batches, execution.mesh)
    try:
        result = evaluate_batches(objective, stored.model_config, execution, params, on_devices)
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            f"{rows} row(s) of {seq_len:,} tokens do not fit in the devices' memory. Lower --batch-size, or "
            "give a shorter --seq-len, which leaves longer chats out."
        ) from None
    return {**result.metrics, "tokens": result.normalizers["loss"], "skipped": corpus.skipped}


def _load(settings: LoadSettings, arranged: ArrangedDevices | None, source: GivenModel) -> CausalLM:
    stored = source.open_with_adapters(settings)
    execution, layout = inference_setup(settings, stored, rows=None, arranged=arranged)
    if source.is_keras_hub and stored.source.tokenizer_files:
        stored.tokenizer().encode("a")  # A damaged one is reported before the weights are loaded.
    params = _load_together(stored, layout)
    return CausalLM(Backbone(source.lasting(stored), execution, layout, params), source.seq_len)


def _load_together(stored: StoredModel, layout: Layout) -> dict[str, jax.Array]:
    with hosts.together():
        return load_weights(stored, stored.model_config, layout.arrays)
