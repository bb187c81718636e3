"""Steps on which the cost model is held against the compiler."""

from tpu_tune.config.commands import PlanSettings
from tpu_tune.config.parsing import parse

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
QV = {"lora_rank": 4, "lora_targets": "query,value"}
FULL = {"method": "full"}


def case(model, tpu, seq_len, batch_size, mesh=None, microbatch_size=None, recompute=None, **more):
    fixed = {"mesh": mesh, "microbatch_size": microbatch_size, "recompute": recompute}
    return parse(
        PlanSettings,
        {"model": model, "tpu": tpu, "seq_len": seq_len, "batch_size": batch_size} | fixed | more,
    )


# The cost model's constants were fitted to these.
FITTED = [
    case("gemma_7b_en", "v5e-8", 2048, 8, "fsdp=8", 8, "projections", **QV),
    case("gemma_7b_en", "v5e-8", 2048, 8, "fsdp=2,model=4", 8, "projections", **QV),
    case("gemma_7b_en", "v5e-8", 2048, 8, "fsdp=8", 8, "full", moments="bfloat16", **FULL),
    case("gemma_7b_en", "v5e-8", 16384, 8, "fsdp=8", 8, "full", **QV),
    case("gemma_7b_en", "v3-8", 128, 2, "model=8", 2, "projections", dtype="float32", **QV),
    case("llama3.1_8b", "v5e-8", 1024, 16, "batch=2,fsdp=4", 8, "ffw"),
    case("gemma_7b_en", "v5e-8", 1024, 8, "model=8", 8, "ffw"),
    case("llama3.1_8b", "v7x-8", 4096, 8, "batch=8", 8, "ffw", **QV),
    case(SMOLLM, "v5e-1", 1024, 8, "batch=1", 8, "projections"),
    case("llama3.1_8b", "v4-8", 2048, 8, "fsdp=4", 8, "matmuls"),
    case("llama3.2_1b", "v5e-1", 1024, 8, "batch=1", 2, "projections"),
    case("llama3.2_3b", "v5p-8", 2048, 8, "batch=2,model=2", 8, "ffw", **FULL),
    case("gemma_2b_en", "v6e-8", 1024, 16, "batch=8", 16, "projections"),
    case("llama3.2_1b", "v7x-8", 2048, 16, "fsdp=8", 8, "projections", **FULL),
    case(SMOLLM, "v5e-8", 512, 32, "batch=8", 32, "none", **FULL),
    case("llama3.2_1b", "v2-8", 512, 8, "fsdp=8", 8, "ffw"),
    case("llama3.1_70b", "v5e-256", 2048, 64, "batch=2,fsdp=32,model=4", 64, "full", **QV),
]

# These were not looked at until the constants were fixed.
UNSEEN = [
    case("gemma_7b_en", "v5e-8", 4096, 8, "fsdp=8", 8, "ffw", **QV),
    case("gemma_7b_en", "v4-8", 1024, 8, "fsdp=2,model=2", 4, "projections", **QV),
    case("mistral_0.3_7b_en", "v5e-16", 2048, 16, "fsdp=16", 16, "projections"),
    case("mistral_0.3_7b_en", "v5p-8", 1024, 8, "fsdp=4", 8, "ffw", **FULL),
    case("llama3.1_8b", "v6e-8", 2048, 8, "fsdp=4,model=2", 8, "matmuls", **QV),
    case("llama3.2_3b", "v5e-4", 2048, 8, "fsdp=4", 4, "full"),
    case("llama3.2_3b", "v3-8", 1024, 8, "batch=2,fsdp=4", 8, "projections", **QV),
    case("gemma_2b_en", "v5e-1", 2048, 4, "batch=1", 1, "ffw", **QV),
    case("gemma_2b_en", "v5e-8", 1024, 16, "fsdp=8", 16, "projections", **FULL),
    case("llama3.2_1b", "v6e-1", 2048, 4, "batch=1", 2, "matmuls", **FULL),
    case("llama3.1_70b", "v5p-32", 1024, 16, "fsdp=4,model=4", 16, "ffw", **QV),
    case("llama3.2_1b", "v5e-8", 2048, 8, "fsdp=2,model=4", 8, "projections", **QV),
    case("llama3.2_3b", "v3-8", 512, 8, "model=8", 4, "ffw", **QV),
    case("gemma_2b_en", "v2-8", 256, 8, "fsdp=8", 8, "full", **QV),
    case("llama3.1_8b", "v5e-4", 512, 4, "model=4", 2, "matmuls", **QV),
    case(SMOLLM, "v4-8", 2048, 16, "batch=4", 16, "ffw", **QV),
    case("mistral_0.3_7b_en", "v5e-8", 8192, 8, "fsdp=8", 8, "matmuls", **QV),
]

# Jobs with the mesh, the microbatch size and the policy left open, to test the model's first choice.
OPEN = [
    case("gemma_7b_en", "v5e-8", 2048, 8, **QV),
    case("llama3.2_1b", "v5e-4", 1024, 8, **FULL),
]

# Seconds a step that others measured on TPUs, each with our step for the same job.
PUBLISHED = [
    ("MaxText", 3 * 8192 / 7139, case("llama3.1_8b", "v6e-8", 8192, 24, **FULL)),
    ("MaxText", 5 * 8192 / 960, case("llama3.1_70b", "v6e-256", 8192, 1280, **FULL)),
]
