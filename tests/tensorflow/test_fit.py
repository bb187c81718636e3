"""`fit` and `generate` on tf.data."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

import tpu_tune
from tests.support import tutorial


def test_the_gemma_tutorial_trains_on_its_data_set(tmp_path, monkeypatch, capsys):
    def load(name, split, as_supervised, batch_size):
        return tf.data.Dataset.from_tensor_slices((tutorial.REVIEWS, [0, 1] * 4)).batch(batch_size)

    monkeypatch.setattr(tfds, "load", load)
    names = tutorial.run(tmp_path, EPOCHS=3)
    assert "Data: 8 examples" in capsys.readouterr().err
    losses = names["history"].history["loss"]
    assert losses[-1] < losses[0]
    tutorial.assert_placed_by_the_rules(names["lm"])


def test_batched_or_not_a_data_set_is_its_texts_or_its_token_ids(llama, capsys):
    lm, texts = tpu_tune.load(llama, simulate=1), ["One film.", "Two films.", "Three.", "Four."]
    lm.preprocessor.sequence_length = 16
    data = tf.data.Dataset.from_tensor_slices(texts)
    expected = lm.evaluate(texts, batch_size=2, verbose=0)
    for given in (data, data.batch(2)):
        np.testing.assert_allclose(lm.evaluate(given, batch_size=2, verbose=0), expected, rtol=1e-6)
    ids = tf.data.Dataset.from_tensor_slices(lm.preprocessor(texts)).batch(4)
    lm.compile(loss=keras.losses.SparseCategoricalCrossentropy(True, reduction="mean_with_sample_weight"))
    np.testing.assert_allclose(lm.evaluate(ids, verbose=0)[0], expected[0], rtol=1e-5)
    lm.fit(data.batch(3), verbose=0)
    assert "steps of 3 rows" in capsys.readouterr().err
    assert lm.generate(data.batch(3), max_new_tokens=2) == lm.generate(texts, max_new_tokens=2)
    with pytest.raises(tpu_tune.UserError, match="tuples that are not a prompt and its response"):
        lm.fit(tf.data.Dataset.from_tensor_slices((texts, [0, 1, 0, 1])).batch(2))
