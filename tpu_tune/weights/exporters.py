"""Writes a tuned model in the formats that other tools load."""

import contextlib
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from tpu_tune.data.tokenizer import Tokenizer
from tpu_tune.errors import UserError
from tpu_tune.families.family import Family, to_hf
from tpu_tune.files import write_json
from tpu_tune.model.spec import Spec, Weight, weights
from tpu_tune.weights import tensor_files
from tpu_tune.weights.peft_experts import expert_adapters
from tpu_tune.weights.source import Source

Read = Callable[[Weight], Iterable[np.ndarray]]
"""Gives a weight's array for each block."""


@contextlib.contextmanager
def whole_or_nothing(output: Path) -> Iterator[Path]:
    """A scratch folder that becomes `output` once everything is written."""
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} exists and is not an empty folder. Remove it, or choose another --output.")
    scratch = output.with_name(f".{output.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        scratch.mkdir(parents=True)
        yield scratch
        scratch.rename(output)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Could not write {output}: {error}. Check its permissions and free space.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_hf(
    folder: Path, family: Family, spec: Spec, config: dict[str, Any], read: Read, dtype: str
) -> None:
    tensor_files.write_model(folder, _tensors(family, weights(spec), read, dtype))
    spellings = [key for key in ("torch_dtype", "dtype") if key in config] or ["dtype"]
    write_json(folder / "config.json", config | dict.fromkeys(spellings, dtype))


def write_peft(folder: Path, source: Source, spec: Spec, read: Read, dtype: str) -> None:
    assert spec.lora
    adapters = {path: w for path, w in weights(spec).items() if w.is_adapter and not w.is_bank}
    of_experts, experts_config = expert_adapters(source.family, spec, read)
    named = dict(_tensors(source.family, adapters, read, dtype)) | of_experts
    tensors = {
        f"base_model.model.{name}": np.ascontiguousarray(t, jnp.dtype(dtype)) for name, t in named.items()
    }
    tensor_files.write_file(folder / "adapter_model.safetensors", tensors)
    alpha = float(spec.lora.alpha)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source.name,
        "revision": source.revision,
        "r": spec.lora.rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted({source.family.module(w, 0).rpartition(".")[2] for w in adapters.values()}),
        "inference_mode": True,
    }
    write_json(folder / "adapter_config.json", config | experts_config)


def write_tokenizer(folder: Path, source: Source, chat: Tokenizer | None) -> None:
    """Copies the source's tokenizer. After training on chats, adds the template and end token they used."""
    for file in source.companions:
        shutil.copyfile(file, folder / file.name)
    if chat and not chat.has_own_template:
        (folder / "chat_template.jinja").write_text(chat.template, encoding="utf-8")
    if chat and set(chat.stop_ids) != set(source.end_ids):
        write_json(
            folder / "generation_config.json", source.generation_config | {"eos_token_id": chat.stop_ids}
        )


def _tensors(
    family: Family, chosen: Mapping[str, Weight], read: Read, dtype: str
) -> Iterator[tuple[str, np.ndarray]]:
    for path, weight in chosen.items():
        sharers = family.sharers(weight)
        if path != sharers[0]:
            continue
        for block, arrays in enumerate(zip(*(read(chosen[sharer]) for sharer in sharers), strict=True)):
            parts = [to_hf(weight, np.asarray(array, jnp.dtype(dtype))) for array in arrays]
            tensor = np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
            yield from zip(
                family.tensor_names(weight, block),
                tensor if family.stores_apart(weight) else [tensor],
                strict=True,
            )
