"""The decoder as a `keras.Model`."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras

from tpu_tune.checkpoints.stored_model import StoredModel
from tpu_tune.config.parsing import parse
from tpu_tune.config.settings import SamplingSettings
from tpu_tune.data.chat.prompts import from_python, is_chat
from tpu_tune.generation.engine import Generation
from tpu_tune.model import forward
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.execution import Execution
from tpu_tune.model.weight import Params
from tpu_tune.model.weight_table import quantized_paths, trained_paths, weights
from tpu_tune.ops.quantized import SCALES
from tpu_tune.ops.sequence_layout import SequenceLayout


class Part(keras.layers.Layer):
    """The variables whose paths start with this layer's name. It adopts the sharded arrays it is given."""

    def __init__(self, name: str, arrays: Params, trained: Sequence[str]) -> None:
        super().__init__(name=name)
        self.held = [_variable(path, array, path in trained) for path, array in arrays.items()]
        self.built = True


def _variable(path: str, array: jax.Array, trainable: bool) -> keras.Variable:
    *parents, layer, name = path.split("/")
    with keras.name_scope(layer, override_parent="/".join(parents)):
        # With a layout, later assignments are sharded the same way.
        return keras.Variable(array, name=name, trainable=trainable, autocast=False, layout=array.sharding)


class CausalLM(keras.Model):
    """A causal language model: token ids (rows, tokens) to float32 logits (rows, tokens, vocab).

    For packed rows, call it with a dict of `token_ids`, `positions` and `segment_ids`.
    """

    def __init__(self, stored: StoredModel, execution: Execution, params: Params) -> None:
        super().__init__(name="causal_lm")
        model_config = stored.model_config
        self._stored, self._tokenizer = stored, stored.tokenizer
        self._model_config, self._execution = model_config, execution
        self._shardings = {path: array.sharding for path, array in params.items()}
        trained = trained_paths(model_config)
        # Keras has no 4-bit variables, so quantized kernels are held beside its own.
        apart = {
            path: params[path]
            for kernel in quantized_paths(model_config)
            for path in (kernel, kernel + SCALES)
        }
        self._quantized = lambda: apart
        params = {path: array for path, array in params.items() if path not in apart}
        self.parts = [
            Part(name, {path: a for path, a in params.items() if path.startswith(f"{name}/")}, trained)
            for name in dict.fromkeys(path.partition("/")[0] for path in weights(model_config))
        ]
        self.built = True

    def call(self, inputs: Any) -> jax.Array:
        given = inputs if isinstance(inputs, dict) else {"token_ids": inputs}
        if "token_ids" not in given or set(given) - {"token_ids", "positions", "segment_ids"}:
            raise ValueError(f"Give token_ids, and optionally positions and segment_ids, not {list(given)}.")
        tokens = jnp.asarray(given["token_ids"], jnp.int32)
        if "positions" not in given:
            self._model_config.require_positions(tokens.shape[1], "Give shorter rows.")
        positions = given.get("positions", jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape))
        segments = given.get("segment_ids", jnp.zeros_like(tokens)) + 1  # Inside, 0 would mean padding.
        return _logits(
            self._model_config, self._execution, self._params(), tokens, SequenceLayout(positions, segments)
        )

    def generate(self, prompts: str | Mapping[str, Any] | Sequence[Any], **settings: Any) -> Any:
        """The completion of a prompt, or a list of them for a list.

        A prompt is a text, a chat's list of messages, or a dict with a row's columns: `messages` and `tools`,
        or a prompt (or a `prompt_template`'s fields) with any `system` and `history`.
        Takes `max_new_tokens`, `temperature`, `top_p`, `seed`, `batch_size` and `chat`.
        """
        sampling = parse(SamplingSettings, settings)
        tokenizer, params = self._tokenizer(), self._params()
        template = tokenizer.prompting.prompt_template
        is_single = isinstance(prompts, str | Mapping) or is_chat(prompts, template)
        if is_single:
            asked = [from_python(prompts, "The prompt", template)]
        else:
            asked = [from_python(value, f"prompts[{n}]", template) for n, value in enumerate(prompts)]
        generation = Generation(self._model_config, self._execution, params, tokenizer, asked, sampling)
        completions = generation.run(params)
        return completions[0] if is_single else completions

    def snapshot(self) -> tuple[StoredModel, ModelConfig, Params]:
        """What the model was loaded from, its present config, and its present arrays by path."""
        return self._stored, self._model_config, self._params()

    def _params(self) -> Params:
        # On one device, Keras's `assign` leaves an array off the mesh, which would compile everything again.
        return {
            v.path: jax.device_put(v.value, self._shardings[v.path]) for v in self.weights
        } | self._quantized()


@jax.jit(static_argnums=(0, 1))
def _logits(
    model_config: ModelConfig, execution: Execution, params: Params, tokens: jax.Array, layout: SequenceLayout
) -> jax.Array:
    hidden, _ = forward.hidden_states(model_config, execution, params, tokens, layout)
    return forward.logits(model_config, params, hidden)
