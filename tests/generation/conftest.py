"""A small chat model, on disk and loaded."""

import pytest

import tpu_tune
from tests.support import models, styles


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = models.LLAMA | {"max_position_embeddings": 1024}
    return models.write_model(tmp_path_factory.mktemp("chatty"), config, styles.GEMMA)


@pytest.fixture(scope="module")
def model(folder):
    return tpu_tune.load(folder, simulate=1)
