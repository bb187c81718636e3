import pytest

from tpu_tune import UserError
from tpu_tune.sharding.hardware import parse_slice


@pytest.mark.parametrize(
    ("name", "devices", "torus"),
    [
        ("v3-8", 8, (2, 2)),
        ("v4-8", 4, (2, 2, 1)),
        ("V5litepod-8", 8, (2, 4)),
        ("v5e", 1, (1, 1)),
        ("v5e-256", 256, (16, 16)),
        ("v5p-64", 32, (2, 4, 4)),
        ("v7x", 8, (2, 2, 1)),
    ],
)
def test_slices_by_their_cloud_names(name, devices, torus):
    assert (parse_slice(name).devices, parse_slice(name).torus) == (devices, torus)


@pytest.mark.parametrize(("name", "message"), [("h100", "generations are v2, v3"), ("v5e-6", "v5e-4, v5e-8")])
def test_an_unknown_slice_lists_the_known(name, message):
    with pytest.raises(UserError, match=message):
        parse_slice(name)
