"""Stock KerasHub's own train step, lowered for devices that are not here. No weight is allocated."""

import tpu_tune  # isort: skip (It chooses Keras's backend.)

from concurrent.futures import ThreadPoolExecutor

import jax
import keras
import keras_hub
from jax.sharding import NamedSharding, PartitionSpec

from tpu_tune.sharding.mesh import make_mesh


def lower_gemma(model_config, devices, *, rows, seq_len, lora_rank, dtype, layout="gemma-tutorial"):
    """The step that `fit` would compile on the tutorial's mesh, with AdamW. No rank means full tuning."""
    mesh = make_mesh({"model": len(devices)}, devices)
    rules = tpu_tune.layout_map(mesh, layout)
    with ThreadPoolExecutor(1) as thread:  # Keras's list of uninitialized variables dies with the thread.
        model = thread.submit(_build, model_config, lora_rank, dtype).result()

    def array(shape, dtype, axes=()):
        return jax.ShapeDtypeStruct(
            shape, dtype, sharding=NamedSharding(mesh.backend_mesh, PartitionSpec(*axes))
        )

    axes = {v.path: rules[v.path].axes for v in model.weights if rules[v.path]}
    for slots in (model.optimizer._momentums, model.optimizer._velocities):
        axes |= {
            slot.path: axes.get(v.path, ()) for slot, v in zip(slots, model.trainable_variables, strict=True)
        }
    groups = (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )
    state = tuple([array(v.shape, v.dtype, axes.get(v.path, ())) for v in group] for group in groups)
    ids, mask = (array((rows, seq_len), kind) for kind in ("int32", "bool"))
    shardings = (None, (*jax.tree.map(lambda a: a.sharding, state[:3]), None))
    step = jax.jit(model.train_step, donate_argnums=0, out_shardings=shardings)
    return step.lower(state, ({"token_ids": ids, "padding_mask": mask}, ids, mask))


def _build(model_config, lora_rank, dtype):
    keras.config.set_dtype_policy(dtype)
    layer = model_config.layers[0]
    with keras.StatelessScope(initialize_variables=False):
        backbone = keras_hub.models.GemmaBackbone(
            vocabulary_size=model_config.vocab,
            num_layers=len(model_config.layers),
            num_query_heads=layer.mixer.heads,
            num_key_value_heads=layer.mixer.kv_heads,
            hidden_dim=model_config.hidden,
            intermediate_dim=2 * layer.mlp.width,
            head_dim=layer.mixer.head_dim,
        )
        if lora_rank:
            backbone.enable_lora(lora_rank)
    model = keras_hub.models.GemmaCausalLM(backbone, preprocessor=None)
    model.compile(
        optimizer=keras.optimizers.AdamW(5e-5, weight_decay=0.01),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        weighted_metrics=None,
    )
    with keras.StatelessScope(initialize_variables=False):
        model.optimizer.build(model.trainable_variables)
    return model
