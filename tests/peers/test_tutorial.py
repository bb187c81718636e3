"""The Gemma notebook's export, in transformers."""

import numpy as np
import torch

from tests.peers.saved import loaded
from tests.support import models, tutorial


def test_the_tuned_models_export_gives_its_logits(tmp_path):
    data = models.write_rows(tmp_path / "reviews.jsonl", [{"text": text} for text in tutorial.REVIEWS])
    names = tutorial.run(tmp_path, DATA=str(data), EPOCHS=10, FORMAT="hf")
    lm, ids = names["lm"], np.arange(4, 44).reshape(2, 20)
    tutorial.assert_placed_by_the_rules(lm)
    tuned = np.asarray(lm(ids))
    with torch.no_grad():
        np.testing.assert_allclose(loaded(names["exported"])(torch.tensor(ids)).logits, tuned, atol=1e-4)
    for adapter in lm.trainable_variables:
        adapter.assign(np.zeros(adapter.shape, "f"))
    assert np.abs(lm(ids) - tuned).max() > 1e-3
