"""DoRA, rsLoRA and LoRA dropout on the Keras model, against `finetune`."""

import keras
import numpy as np
import pytest

import tpu_tune
from tests.support import models, runs

ROWS = models.random_examples(40)
IDS = np.random.default_rng(0).integers(0, models.VOCAB, (2, 12))
VARIANTS = {"use_dora": True, "use_rslora": True, "lora_dropout": 0.3}


@pytest.mark.slow
def test_magnitudes_start_from_the_present_kernels_and_only_training_drops(llama):
    lm = tpu_tune.load(llama, mesh="fsdp=4,model=2")
    kernel = lm.backbone.by_path["decoder_block/attention/value/kernel"]
    kernel.assign(2 * kernel.value)
    before = lm(IDS)
    lm.backbone.enable_lora(4, **VARIANTS)
    np.testing.assert_allclose(lm(IDS), before, atol=1e-5)

    b = lm.backbone.by_path["decoder_block/attention/value/lora_b"]
    b.assign(b.value + 0.1)
    np.testing.assert_array_equal(lm(IDS), lm(IDS))
    assert np.abs(lm(IDS, training=True) - lm(IDS, training=True)).max() > 0.01


@pytest.mark.slow
@pytest.mark.long
def test_fit_has_the_masks_of_finetune_and_goes_on_with_them_from_a_file(llama, tmp_path):
    plain = {"schedule": "constant", "warmup_steps": 0, "weight_decay": 0, "max_grad_norm": 0}
    lora = {"lora_rank": 4, "lora_targets": "query,value"} | VARIANTS
    run = runs.train(llama, ROWS, tmp_path / "run", steps=4, **lora, **plain)

    def losses(lm, **keywords):
        fit = lm.fit(ROWS, batch_size=8, seq_len=32, steps_per_epoch=1, verbose=0, **keywords)
        return fit.history["loss"]

    lm = tpu_tune.load(llama, simulate=1)
    lm.backbone.enable_lora(4, **VARIANTS)
    lm.compile(keras.optimizers.Adam(1e-2, epsilon=1e-9))
    first = losses(lm, epochs=2)
    lm.save(tmp_path / "model.keras")
    rest = losses(lm, epochs=4, initial_epoch=2)
    np.testing.assert_allclose(first + rest, runs.losses(run), atol=2e-3)
    assert lm.train_function._jitted._cache_size() == 1

    exported = tpu_tune.export(lm, tmp_path / "hf", format="hf")
    np.testing.assert_allclose(tpu_tune.load(exported, simulate=1)(IDS), lm(IDS), atol=1e-4)
    loaded = tpu_tune.load(tmp_path / "model.keras", simulate=1)
    assert losses(loaded, epochs=4, initial_epoch=2) == rest
