"""Under LoRA, `fit` trains the rows of chat markers that the model never learnt, as `finetune` does."""

import dataclasses

from tpu_tune.api import new_tokens
from tpu_tune.api.keras.backbone import Backbone
from tpu_tune.checkpoints.live_weights import LiveWeights
from tpu_tune.checkpoints.loading import load_weights
from tpu_tune.config.settings import ChatSettings
from tpu_tune.data.batching.corpus import Corpus
from tpu_tune.errors import UserError
from tpu_tune.model.variables import lay_out
from tpu_tune.model.weight_table import TOKEN_ROWS


def train_untrained_markers(backbone: Backbone, corpus: Corpus, given: ChatSettings, has_slots: bool) -> None:
    """It goes by the present weights. `has_slots` says that the optimizer can take no further variable."""
    config = backbone.model_config
    if not (config.lora and backbone.trainable_variables) or backbone.token_embedding.embeddings.trainable:
        return
    present = LiveWeights(backbone.params())
    has_adapted = has_slots or backbone.stored.adapters or config.trainable_tokens or config.modules_to_save
    stored = dataclasses.replace(
        backbone.stored.with_chat_settings(given),
        model_config=config,
        tuned=present,
        adapters=present if has_adapted else None,
    )
    doubtful = new_tokens.doubtful_markers(stored, config, corpus)
    if doubtful:
        stored = new_tokens.with_untrained_markers(stored, doubtful, corpus, train=True)
    if stored.model_config == config:
        return
    if has_slots:
        raise UserError(
            "The chat template's untrained markers need variables that the optimizer lacks. Call compile "
            "again with a new optimizer, and then fit."
        )
    config, old = stored.model_config, backbone.layout
    layout = lay_out(config, old.rules, old.mesh, backbone.execution.dtype, training=False)
    rows = {path: like for path, like in layout.arrays.items() if path in TOKEN_ROWS.values()}
    others = [layer for layer in backbone.layers if layer is not backbone.token_embedding]
    # The layers come first, since each passes its choice on to its variables.
    chosen = [(each, each.trainable) for each in (*others, *backbone.weights)]
    backbone.token_embedding.trainable = True  # Keras freezes whatever a frozen layer gains.
    backbone.extend(config, layout, load_weights(stored, config, rows))
    for each, is_trainable in chosen:
        each.trainable = is_trainable
