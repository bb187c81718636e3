"""`.keras` and `.weights.h5` files."""

import shutil
import subprocess
import zipfile

import jax
import keras
import numpy as np
import pytest

import tpu_tune
from tests.support import models, presets, runs, warm
from tests.support.cases import long
from tpu_tune.api.keras import saving
from tpu_tune.checkpoints.opening import detached, open_model

IN_A_NEW_PROCESS = """
import numpy as np
from tpu_tune import CausalLM
import keras
lm = keras.saving.load_model("1.keras", safe_mode=True)
assert isinstance(lm, CausalLM) and len(lm.weights[0].value.devices()) == 8
print(lm.fit("rows.jsonl", batch_size=8, initial_epoch=1, epochs=2, verbose=0).history["loss"][0])
"""


def present(lm):
    return jax.device_get(lm.snapshot()[2])


@pytest.mark.parametrize(
    "settings", [{}, long({"quantize": "int4", "dtype": "bfloat16"})], ids=["plain", "qlora"]
)
def test_a_saved_model_needs_no_source_and_loads_on_another_mesh(mixtral, tmp_path, settings):
    lm = tpu_tune.load(shutil.copytree(mixtral, tmp_path / "base"), simulate=1, **settings)
    lm.backbone.enable_lora(2, ["key", "feedforward_output_dense"], lora_alpha=6)
    lm.preprocessor.sequence_length = 24
    lm.compile(sampler="random")
    lm.save(tmp_path / "m.keras")
    shutil.rmtree(tmp_path / "base")
    with zipfile.ZipFile(tmp_path / "m.keras") as archive:
        assert str(tmp_path) not in archive.read("config.json").decode()
    again = tpu_tune.load(tmp_path / "m.keras", mesh="expert=2,fsdp=4")
    assert again.snapshot()[1] == lm.snapshot()[1]
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), present(again), present(lm))
    assert again.weights[0].value.addressable_shards[0].data.shape == (301, 12)
    assert [v.path for v in again.trainable_variables] == [v.path for v in lm.trainable_variables]
    assert (again.preprocessor.sequence_length, again.sampling) == (24, {"temperature": 1.0})
    assert again.preprocessor.tokenizer("<end>") == [models.TURN_END]


@pytest.mark.slow
def test_a_checkpoint_goes_on_in_a_new_process_as_the_run_did(tmp_path):
    presets.save(tmp_path / "preset", "gemma")
    data = models.write_rows(tmp_path / "rows.jsonl", [{"text": text} for text in presets.TEXT])
    lm = tpu_tune.load(tmp_path / "preset", simulate=1)
    lm.backbone.enable_lora(2)
    lm.preprocessor.sequence_length = 32
    lm.compile(keras.optimizers.AdamW(0.01))
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras")
    losses = lm.fit(data, batch_size=8, epochs=2, callbacks=[checkpoint], verbose=0).history["loss"]
    shutil.rmtree(tmp_path / "preset")
    setup = "import jax; jax.config.update('jax_num_cpu_devices', 8)"
    printed = subprocess.check_output(
        [*warm.python(), "-c", setup + IN_A_NEW_PROCESS], cwd=tmp_path, text=True
    )
    assert float(printed) == pytest.approx(losses[1], abs=1e-4)


def test_weights_load_only_into_a_model_with_the_same_adapters(llama, tmp_path):
    lm, other = (tpu_tune.load(llama, mesh=mesh) for mesh in ("fsdp=8", "fsdp=4,model=2"))
    lm.backbone.enable_lora(2)
    row = lm.backbone.get_layer("decoder_block_1").trainable_weights[1]
    row.assign(np.ones(row.shape))
    lm.save_weights(tmp_path / "m.weights.h5")
    with pytest.raises(ValueError, match=r"Only the file has .*lora_a\. Call backbone\.enable_lora"):
        other.load_weights(tmp_path / "m.weights.h5")
    other.backbone.enable_lora(2)
    other.load_weights(tmp_path / "m.weights.h5")
    adapter = runs.weights(other)["decoder_block/attention/query/lora_b"]
    assert np.asarray(adapter).mean(axis=(1, 2, 3)).tolist() == [0, 1]

    rescaled = tpu_tune.load(llama, mesh="fsdp=8")
    rescaled.backbone.enable_lora(2, lora_alpha=8)
    with pytest.raises(ValueError, match="trained with a scale of 1, and this model's have 4"):
        rescaled.load_weights(tmp_path / "m.weights.h5")
    assert not np.any(runs.weights(rescaled)["decoder_block/attention/query/lora_b"])


@pytest.mark.slow
@pytest.mark.long
def test_a_model_of_single_layers_loads_with_one_backbone(llama, tmp_path):
    backbone, ids = tpu_tune.load(llama, simulate=1).backbone, np.arange(8)[None]
    inputs = keras.Input((None,), dtype="int32")
    model = keras.Model(inputs, backbone.get_layer("decoder_block_1")(backbone.token_embedding(inputs)))
    model.save(tmp_path / "m.keras")
    again = tpu_tune.load(tmp_path / "m.keras", simulate=1)
    assert again.layers[1].backbone is again.layers[2].backbone
    np.testing.assert_array_equal(again(ids), model(ids))


def test_other_files_are_refused(tmp_path):
    (tmp_path / "cut.keras").write_bytes(b"PK")
    with zipfile.ZipFile(tmp_path / "other.keras", "w") as archive:
        archive.writestr("config.json", "{}")
    for name, message in [
        ("no", "does not exist"),
        ("cut", "not a whole"),
        ("other", "no model of tpu-tune's"),
    ]:
        with pytest.raises(tpu_tune.UserError, match=message):
            tpu_tune.load(tmp_path / f"{name}.keras")
    with pytest.raises(tpu_tune.UserError, match="loads as it was saved"):
        tpu_tune.load(tmp_path / "other.keras", quantize="int8")


def test_a_source_without_a_tokenizer_still_has_its_config_to_save_once_its_folder_is_gone(llama, tmp_path):
    (folder := tmp_path / "m").mkdir()
    shutil.copy(llama / "config.json", folder)
    stored = detached(open_model(str(folder)))
    shutil.rmtree(folder)
    saving.save_source_files(stored, str(tmp_path))
    assert (tmp_path / "config.json").read_bytes() == (llama / "config.json").read_bytes()
