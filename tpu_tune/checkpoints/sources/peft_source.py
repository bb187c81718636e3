"""Reads a PEFT LoRA adapter, to evaluate it or to go on training it."""

import dataclasses
import hashlib
import math
import re

import numpy as np

from tpu_tune.checkpoints.formats import peft_modules, safetensors_files
from tpu_tune.checkpoints.formats.mapped_tensors import MappedTensor
from tpu_tune.checkpoints.formats.peft_modules import ADAPTER_FILE, BASE_FOLDER, PeftModule
from tpu_tune.checkpoints.sources.location import ADAPTER_CONFIG, Location
from tpu_tune.checkpoints.sources.source import Source
from tpu_tune.console.display import say
from tpu_tune.data.chat import templates
from tpu_tune.errors import UserError
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.model.lora import Lora, initial_adapter
from tpu_tune.model.weight import Weight
from tpu_tune.model.weight_table import lora_targets, weights
from tpu_tune.storage.files import read_json, read_text
from tpu_tune.storage.folders import key_of

# The tensors say which modules have adapters. The other fields affect only initialization, or options
# that are refused if they are on.
_IGNORED_FIELDS = (
    r"task_type|inference_mode|auto_mapping|(target|exclude)_modules|layers_(to_transform|pattern)"
    r"|megatron_core|qalora_group_size|eva_config|runtime_config|ensure_weight_tying"
)


class PeftAdapter:
    def __init__(self, location: Location) -> None:
        self._location = location
        config = self._config = ConfigReader(
            read_json(location.folder / ADAPTER_CONFIG), f"{ADAPTER_CONFIG} of {location.name}"
        )
        config.allow(_IGNORED_FIELDS + "|r|lora_alpha|use_rslora|(rank|alpha)_pattern|target_parameters")
        if config.get("peft_type") != "LORA":
            config.refuse("peft_type", "tpu-tune reads LORA adapters only")
        if config.get("bias", "none") != "none":
            config.refuse("bias", "tpu-tune reads adapters that leave the biases alone")
        if config.get("init_lora_weights") not in (True, False, None, "gaussian", "eva", "orthogonal"):
            config.refuse(
                "init_lora_weights", "that start changes the base model. Merge the adapter with PEFT"
            )
        self.base, self.revision = config.get("base_model_name_or_path"), config.get("revision")
        if (location.folder / BASE_FOLDER / "config.json").is_file():
            self.base = str(location.folder / BASE_FOLDER)
        if not self.base or not isinstance(self.base, str):
            config.refuse("base_model_name_or_path", "it must name the model that the adapter was made for")
        config.refuse_unread()
        self.dropouts = config.dropouts()
        self._arrays: dict[str, np.ndarray] = {}

    def template(self) -> str | None:
        """The chat template that was saved beside the adapter."""
        named = {}
        for name in ("default", "tool_use"):
            for file in self._location.files([templates.file_of(name)]):
                named[name] = read_text(file)
        if named:
            return templates.joined(named)
        for file in self._location.files(["tokenizer_config.json"]):
            if isinstance(text := read_json(file).get("chat_template"), str):
                return text
        return None

    def attach(self, source: Source) -> Lora:
        """Reads the tensors as adapters of `source`, and gives their rank, alpha and targets.

        Lower ranks are padded to the highest, and each module's scale goes into its B.
        """
        found = self._find_pairs(source)
        ranks = {key: int(self._pattern("rank_pattern", *key, "r")) for key in found}
        rank = max(ranks.values())
        usual_scale = self._scale(self._config.number("lora_alpha"), self._config.count("r"))
        names = [str(kernel.lora_target) for module, _ in found for kernel in module.kernels]
        lora = Lora(rank, usual_scale * rank, lora_targets(names, source.model_config))
        table = weights(dataclasses.replace(source.model_config, lora=lora))
        self._arrays = {path: initial_adapter(w, 0) for path, w in table.items() if w.is_adapter}
        for (module, layer), pair in found.items():
            own_rank = ranks[module, layer]
            own_scale = self._scale(self._pattern("alpha_pattern", module, layer, "lora_alpha"), own_rank)
            self._fill(module, layer, own_rank, pair, own_scale / usual_scale)
        # A target covers the dense MLPs and the experts alike, where PEFT may have adapted only one of them.
        skips_layers = len(names) < sum(len(w.layers) for w in table.values() if lora.adapts(w))
        if skips_layers or len(set(ranks.values())) > 1:
            say(f"The adapter's ranks or layers are uneven. All get rank {rank}, with the same logits.")
        return lora

    def read(self, weight: Weight) -> np.ndarray:
        return self._arrays[weight.path]

    def digest(self) -> str:
        return key_of([hashlib.sha256(array.tobytes()).hexdigest() for array in self._arrays.values()])

    def _find_pairs(self, source: Source) -> dict[tuple[PeftModule, int], list[MappedTensor]]:
        """A and B, by module and layer. A file that holds anything else is refused."""
        (file,) = self._location.weight_files(ADAPTER_FILE, f"{ADAPTER_FILE}.index.json")
        family, _ = source.as_hf()
        listed = safetensors_files.list_tensors(file)
        tensors = {name.replace(*family.loaded_as, 1): tensor for name, tensor in listed.items()}
        for name in [name for name in tensors if "vision_tower" in name and ".lora_B." in name]:
            if not tensors[name].map().any():  # Text gave this adapter no gradient, so it does nothing.
                del tensors[name]
                tensors.pop(name.replace(".lora_B.", ".lora_A."), None)
        every = peft_modules.modules(family, source.model_config)
        parameters = tuple(map(str, self._config.get("target_parameters") or ()))
        adapted = [module for module in every if not module.per_expert or module.name.endswith(parameters)]
        found = {}
        for module in adapted:
            for layer in module.layers:
                names = peft_modules.tensor_names(module, adapted, layer)
                if all(name in tensors for name in names):
                    found[module, layer] = [tensors.pop(name) for name in names]
        fix = f"Merge it into {source.name} with PEFT, and give that model."
        if tensors:
            raise UserError(f"{file} holds {min(tensors)}, which tpu-tune has no adapter for. {fix}")
        if not found:
            raise UserError(f"{file} holds no adapter. {fix}")
        return found

    def _fill(
        self, module: PeftModule, layer: int, rank: int, pair: list[MappedTensor], scale: float
    ) -> None:
        """Writes one module's A and B of one layer into the first `rank` ranks of our adapters."""
        a, b = module.stored(rank)
        for stored, tensor in zip((a, b), pair, strict=True):
            if tensor.shape != stored.shape:
                raise UserError(
                    f"{tensor.file}: an adapter of {module.name.format(layer)} has shape {tensor.shape}, not "
                    f"{stored.shape}. Check r and base_model_name_or_path in {ADAPTER_CONFIG}."
                )
        ranks = np.s_[:, :rank] if module.per_expert else np.s_[:rank]
        row = module.layers.index(layer)
        for kernel in module.kernels:
            own_a, own_b = kernel.adapters(rank)
            self._arrays[own_a.path][row][..., :rank] = a.part(pair[0].map(), a.parts[0])
            self._arrays[own_b.path][row][ranks] = b.part(pair[1].map(), own_b).astype(np.float32) * scale

    def _pattern(self, field: str, module: PeftModule, layer: int, usual: str) -> float:
        """The value of the first regex in `field` that matches the module's name, or else that of `usual`."""
        patterns = self._config.part(field)
        for key in self._config.get(field) or ():
            try:
                if re.fullmatch(rf"(.*\.)?({key})", module.name.format(layer)):
                    return patterns.number(key)
            except re.error:
                patterns.refuse(key, "that key is not a valid regex")
        return self._config.number(usual)

    def _scale(self, alpha: float, rank: int) -> float:
        return alpha / (math.sqrt(rank) if self._config.switch("use_rslora", False) else rank)
