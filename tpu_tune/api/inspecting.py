"""`data inspect`: shows the tokens, masks and batches that a run would train on."""

import dataclasses
from typing import Any

from tpu_tune.api.data_loading import read_corpus
from tpu_tune.api.given_model import given_model
from tpu_tune.api.new_tokens import with_new_tokens
from tpu_tune.config.commands import InspectSettings
from tpu_tune.config.parsing import parse
from tpu_tune.data.inspection import Inspection, inspect
from tpu_tune.data.sources import python_objects
from tpu_tune.train import defaults


def inspect_data(model: Any, data: Any, **settings: Any) -> Inspection:
    """What `finetune` would train on. Takes the settings of `tpu-tune data inspect`, and loads no weights."""
    with given_model(model, settings) as source:
        named = source.training_settings(InspectSettings, {"data": data, **settings})
        given = parse(InspectSettings, python_objects.with_names(named))
        stored = with_new_tokens(source.without_weights(given), given)
        defaults.check_seq_len(given.seq_len, stored.model_config)
        if given.fim_rate:
            given = dataclasses.replace(given, seq_len=defaults.seq_len(given.seq_len, stored.model_config))
        corpus = read_corpus(given.data, given, stored, given.data_weights)
        return inspect(corpus, given, stored.model_config.max_positions, stored.decode)
