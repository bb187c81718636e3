"""In an environment with the extras that bring TensorFlow."""

import subprocess
import sys

import keras_hub
import numpy as np
import tensorflow as tf

import tpu_tune
from tests.support import kaggle, models, presets, runs
from tests.support.processes import users_environment

WHOLE_JOB = """
import sys, tpu_tune
run = tpu_tune.finetune(model="gemma_instruct_2b_en", data="a.jsonl", output="run", steps=1, seq_len=32)
run.generate("Who?", max_new_tokens=2)
for kind in ("hf", "peft", "keras-hub"):
    run.export(kind, format=kind)
assert "tensorflow" not in sys.modules
"""


def test_a_whole_job_from_a_presets_name_never_imports_it(tmp_path):
    presets.causal_lm("gemma").save_to_preset(str(tmp_path / "preset"))
    models.write_rows(tmp_path / "a.jsonl", [{"prompt": "Who?", "response": "The fox."}])
    environment = users_environment(KAGGLEHUB_CACHE=str(tmp_path / "cache"))
    with kaggle.serving(tmp_path / "preset"):
        subprocess.run([sys.executable, "-c", WHOLE_JOB], cwd=tmp_path, env=environment, check=True)
    exported = keras_hub.models.CausalLM.from_preset(str(tmp_path / "keras-hub"))
    assert exported.generate("The quick", max_length=12).startswith("The quick")


def test_with_a_model_in_memory_it_is_kept_off_the_accelerators(monkeypatch):
    hidden = []
    monkeypatch.setattr(
        tf.config, "set_visible_devices", lambda devices, kind: hidden.append((devices, kind))
    )
    model, ids = presets.causal_lm("gemma3"), np.arange(4, 24)[None]
    np.testing.assert_allclose(
        tpu_tune.load(model, simulate=1)(ids), presets.logits(model.backbone, ids), atol=1e-4
    )
    assert hidden[:2] == [([], "GPU"), ([], "TPU")]


def test_a_multimodal_model_goes_through_transformers_form_and_back(id_rows, tmp_path):
    presets.save(
        tmp_path / "preset",
        "gemma3",
        vision_encoder=presets.vision_encoder(),
        image_size=16,
        final_logit_soft_cap=None,
    )
    hf = runs.train(tmp_path / "preset", id_rows, tmp_path / "first", steps=1).export(tmp_path / "hf")
    out = runs.train(hf, id_rows, tmp_path / "second", steps=1).export(tmp_path / "out", format="keras-hub")
    model = keras_hub.models.CausalLM.from_preset(str(out))
    prompt = {"prompts": "The <start_of_image> fox", "images": np.zeros((20, 20, 3), "f")}
    assert model.generate(prompt, max_length=24).startswith("The")
