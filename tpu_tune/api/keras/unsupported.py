"""What Keras and KerasHub have and this model lacks, each with the way to do it here."""

from typing import Any, NoReturn

from tpu_tune.errors import UserError

_ADAPTERS = "tpu_tune.export(model, folder, format='peft') writes the adapters, and tpu_tune.load reads them."
_DECODING = "generate has a decoding loop of its own, and score gives logits."
_INSTEAD = {
    "save_to_preset": "Use tpu_tune.export(model, folder, format='keras-hub').",
    "export_to_transformers": "Use tpu_tune.export(model, folder, format='hf').",
    "save_lora_weights": _ADAPTERS,
    "load_lora_weights": _ADAPTERS,
    "from_preset": "Use tpu_tune.load(name).",
    "get_layout_map": "Use tpu_tune.load(name, layout=...), whose default splits every model.",
    "generate_step": _DECODING,
    "call_with_cache": _DECODING,
}


class Refusals:
    """Comes before the Keras class among a layer's bases."""

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        del vars(self)["quantize"]  # Keras's wrapper, which would lock the layer's state.

    def quantize(self, *_: Any, **__: Any) -> NoReturn:
        raise UserError(
            "Keras's quantize does not apply to this model. Quantize it as it loads: "
            "tpu_tune.load(name, quantize='int8') or 'int4'. enable_lora then gives QLoRA."
        )

    def export(self, *_: Any, **__: Any) -> NoReturn:
        raise UserError(
            "Keras's export does not apply to this model. Use tpu_tune.export(model, folder, format='hf'), "
            "or 'peft' or 'keras-hub'."
        )

    def __getattr__(self, name: str) -> Any:
        if name in _INSTEAD:
            raise AttributeError(f"tpu-tune's {type(self).__name__} has no {name}. {_INSTEAD[name]}")
        return object.__getattribute__(self, name)
