"""`grow`: a new model made from another. The weights stay on the host."""

from pathlib import Path
from typing import Any

from tpu_tune import families
from tpu_tune.display import warn
from tpu_tune.files import user_path
from tpu_tune.moe.experts import Experts
from tpu_tune.parsing import PathLike, parse
from tpu_tune.settings import GrowSettings
from tpu_tune.train.stored import open_model
from tpu_tune.weights import exporters, growing


def grow(model: PathLike, output: PathLike, **settings: Any) -> Path:
    """Writes a mixture of `experts` that starts with the dense `model`'s logits. Also takes `top_k`."""
    given = parse(GrowSettings, {"model": model, "output": output, **settings})
    experts = Experts(given.experts, given.top_k)
    if experts.top_k == 1:
        warn("with --top-k 1 a token's one weight is always 1, so only the balance loss trains the router.")
    stored = open_model(given.model, given.checkpoint)
    config = growing.grown_config(stored.source.config, stored.spec, experts)
    family, spec = families.recognize(config, given.model)
    destination = user_path(given.output).resolve()
    with exporters.whole_or_nothing(destination) as folder:
        # Merged adapters, tuned weights and Gemma's norms plus 1 would all be rounded in a narrower type.
        exact = "float32" if stored.run_settings or stored.spec.norm_offset else stored.source.dtype
        read = growing.grown_weights(stored.spec, stored.read_merged, given.seed)
        exporters.write_hf(folder, family, spec, config, read, given.dtype or exact)
        exporters.write_tokenizer(folder, stored.source, stored.tokenizer() if stored.chat else None)
    return destination
