import ml_dtypes
import numpy as np
import pytest

from tpu_tune.checkpoints import rounding


def rounded(values, dtype, name="a"):
    (layer,) = rounding.stochastically([np.asarray(values, np.float32)], dtype, name)
    assert layer.dtype.name == dtype
    return layer


@pytest.mark.parametrize(("dtype", "spacing"), [("bfloat16", 2**-7), ("float16", 2**-10)])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("share", [0.02, 0.5, 0.9])
def test_a_value_goes_to_each_neighbour_as_often_as_it_is_near(dtype, spacing, sign, share):
    values = rounded(np.full(100_001, sign * (1 + share * spacing)), dtype).astype(np.float64)
    assert set(np.unique(values)) == {sign, sign * (1 + spacing)}
    assert np.mean(values != sign) == pytest.approx(share, abs=0.005)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_value_that_the_type_holds_keeps_its_bits(dtype):
    magnitudes = np.arange(np.array(ml_dtypes.finfo(dtype).max).view(np.uint16) + 1, dtype=np.uint16)
    bits = np.concatenate([magnitudes, magnitudes | 0x8000])
    np.testing.assert_array_equal(rounded(bits.view(dtype), dtype).view(np.uint16), bits)


def test_the_noise_depends_on_the_name_and_the_layer_but_not_on_the_order_in_memory():
    values = np.random.default_rng(0).normal(size=(30, 20)).astype(np.float32)
    first, second = rounding.stochastically([values, values], "bfloat16", "a")
    np.testing.assert_array_equal(rounded(np.asfortranarray(values), "bfloat16"), first)
    assert (first != second).any()
    assert (first != rounded(values, "bfloat16", "b")).any()
