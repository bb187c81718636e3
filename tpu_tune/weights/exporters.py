"""Writes a tuned model in the formats that other tools load."""

import contextlib
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors

from tpu_tune.data.tokenizer import Tokenizer
from tpu_tune.errors import UserError
from tpu_tune.families.family import to_hf
from tpu_tune.files import write_json
from tpu_tune.model.spec import Spec, Weight, weights
from tpu_tune.weights import tensor_files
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


def write_hf(folder: Path, source: Source, read: Read, dtype: str) -> None:
    tensor_files.write_model(folder, _tensors(source, weights(source.spec).values(), read, dtype))
    spellings = [key for key in ("torch_dtype", "dtype") if key in source.config] or ["dtype"]
    write_json(folder / "config.json", source.config | dict.fromkeys(spellings, dtype))


def write_peft(folder: Path, source: Source, spec: Spec, read: Read, dtype: str) -> None:
    assert spec.lora
    adapters = [weight for weight in weights(spec).values() if weight.is_adapter]
    tensors = {f"base_model.model.{name}": tensor for name, tensor in _tensors(source, adapters, read, dtype)}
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
        "target_modules": sorted({source.family.module(w, 0).rpartition(".")[2] for w in adapters}),
        "inference_mode": True,
    }
    write_json(folder / "adapter_config.json", config)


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
    source: Source, chosen: Iterable[Weight], read: Read, dtype: str
) -> Iterator[tuple[str, np.ndarray]]:
    for weight in chosen:
        for block, array in enumerate(read(weight)):
            yield (
                source.family.tensor_name(weight, block),
                to_hf(weight, array.astype(jnp.dtype(dtype), copy=False)),
            )
