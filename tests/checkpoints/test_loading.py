import mmap

import jax
import numpy as np
import pytest

from tpu_tune.checkpoints import loading
from tpu_tune.ops import quantized


@pytest.mark.parametrize("is_quantized", [False, True])
def test_the_pages_of_a_mapped_file_are_released_once_they_are_read(tmp_path, monkeypatch, is_quantized):
    advice = []

    class Watched(mmap.mmap):
        def madvise(self, option):
            advice.append(option)

    monkeypatch.setattr(mmap, "mmap", Watched)
    np.ones((8, 32), "f").tofile(tmp_path / "kernel")
    kernel = np.memmap(tmp_path / "kernel", "f", "r", shape=(8, 32)).T
    if is_quantized:
        kernel = quantized.LazyQuantized(kernel, 32, "int8", gives_scales=False)
    sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    loading.place([kernel], jax.ShapeDtypeStruct((32, 8), "int8" if is_quantized else "f", sharding=sharding))
    assert advice == [mmap.MADV_DONTNEED]
