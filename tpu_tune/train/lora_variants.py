"""What DoRA and LoRA dropout leave out on a model with experts, and what a run says about its adapters.

PEFT holds an expert's adapter as one of a parameter, and not of a module. Those take neither.
"""

from collections.abc import Sequence

from tpu_tune.errors import UserError
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.weight import Role
from tpu_tune.model.weight_table import EVERY_TARGET, lora_targets, weights


def targets_under(use_dora: bool, names: Sequence[str], model_config: ModelConfig) -> tuple[str, ...]:
    """As `lora_targets`. Under DoRA, `all` passes over the projections that only experts have."""
    targets = lora_targets(names, model_config)
    only_in_experts = _only_in_experts(targets, model_config) if use_dora else []
    if only_in_experts and not set(names) & set(EVERY_TARGET):
        raise UserError(
            f"Only this model's experts have {only_in_experts[0]}, and PEFT has no DoRA for experts. Take "
            "it out of --lora-targets, or drop --use-dora."
        )
    return tuple(target for target in targets if target not in only_in_experts)


def require_place_for_dropout(targets: Sequence[str], model_config: ModelConfig) -> None:
    if len(_only_in_experts(targets, model_config)) == len(targets):
        raise UserError(
            "--lora-dropout would have no effect: these --lora-targets are all in the experts, whose "
            "adapters take no dropout. Drop it, or add a target such as query."
        )


def adapter_notes(model_config: ModelConfig) -> list[str]:
    """Nothing for plain LoRA."""
    lora = model_config.lora
    if not lora or not (lora.use_dora or lora.use_rslora or lora.dropout):
        return []
    scale = f"{lora.scale:.3g}" + (" (rsLoRA)" if lora.use_rslora else "")
    notes = [f"Adapters: {lora.name} of rank {lora.rank}, scale {scale}, dropout {lora.dropout:g}."]
    if lora.use_dora and model_config.experts:
        notes.append("The experts get no adapters and stay frozen, since PEFT has no DoRA for them.")
    if lora.dropout and _adapts_experts(model_config):
        notes.append("The experts' adapters train without dropout, since PEFT has none for them.")
    return notes


def _adapts_experts(model_config: ModelConfig) -> bool:
    return any(weight.per_expert and weight.role is Role.LORA_A for weight in weights(model_config).values())


def _only_in_experts(targets: Sequence[str], model_config: ModelConfig) -> list[str]:
    kernels = weights(model_config).values()
    in_experts = {kernel.lora_target for kernel in kernels if kernel.per_expert}
    elsewhere = {kernel.lora_target for kernel in kernels if not kernel.per_expert}
    return [target for target in targets if target in in_experts - elsewhere]
