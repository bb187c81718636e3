"""The rank, scale and targets of a KerasHub model's LoRA, as the settings that train alike here.

Its adapters themselves cannot be taken over. For a query, key or value kernel, Keras gives each head an A of
its own, which no adapter of that rank holds. So the model merges them into its kernels when it saves itself.
"""

from typing import Any

from tpu_tune.compat import private_apis
from tpu_tune.console.display import say, warn
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.weight_table import lora_targets, weights

OUR_NAMES = {
    "query_dense": "query",
    "value_dense": "value",
    "feedforward_gate_dense": "ffw_gating",
    "feedforward_intermediate_dense": "ffw_gating_2",
    "feedforward_output_dense": "ffw_linear",
    "per_layer_input_gate": "per_layer_gate",
    "per_layer_up_proj": "per_layer_output",
    "in_proj_qkv": "recurrent_input",
    "in_proj_z": "recurrent_gate",
    "in_proj_b": "recurrent_strength",
    "in_proj_a": "recurrent_step",
    "out_proj": "recurrent_output",
}
"""For the layers that KerasHub does not call what we do."""


def lora_settings(backbone: Any, model_config: ModelConfig) -> dict[str, Any]:
    """Empty if LoRA is not enabled."""
    adapted = [
        layer for layer in private_apis.keras_sublayers(backbone) if getattr(layer, "lora_enabled", False)
    ]
    known = {weight.lora_target for weight in weights(model_config).values()}
    taken = [layer for layer in adapted if OUR_NAMES.get(layer.name, layer.name) in known]
    if others := sorted({layer.name for layer in adapted if layer not in taken}):
        warn(
            f"the model's adapters on {', '.join(others)} are merged into its weights, and train no further."
        )
    if not taken:
        return {}
    sizes = {(layer.lora_rank, layer.lora_alpha) for layer in taken}
    rank, alpha = max(sizes)
    if len(sizes) > 1:
        warn(f"the model's adapters differ in rank or alpha. All new ones get rank {rank} and alpha {alpha}.")
    if any(_is_trained(layer) for layer in taken):
        say(
            "The model's adapters are merged into its weights, which keeps its logits. New ones start on top."
        )
    names = [OUR_NAMES.get(layer.name, layer.name) for layer in taken]
    return {"lora_rank": rank, "lora_alpha": float(alpha), "lora_targets": lora_targets(names, model_config)}


def _is_trained(layer: Any) -> bool:
    return bool(layer.lora_kernel_b.value.any())
