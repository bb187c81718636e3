import pytest

from tpu_tune import UserError
from tpu_tune.sharding import tpu_host


@pytest.mark.parametrize(("kind", "count"), [("0x0083", 1), ("0x007c", 1), ("0x0042", 0)])
def test_the_newest_chips_count_and_a_network_card_does_not(tmp_path, monkeypatch, kind, count):
    monkeypatch.setattr(tpu_host, "ROOT", tmp_path)
    (device := tmp_path / "sys/bus/pci/devices/0000:00:04.0").mkdir(parents=True)
    (device / "vendor").write_text("0x1ae0\n")
    (device / "device").write_text(f"{kind}\n")
    assert tpu_host.chips() == count


@pytest.mark.parametrize(
    ("in_file", "in_variable", "expected"), [("a:8471,b:8471\n", "a:8471", True), ("a:8471", "a,b", False)]
)
def test_the_file_of_addresses_is_read_first(tmp_path, monkeypatch, in_file, in_variable, expected):
    (tmp_path / "addresses").write_text(in_file)
    monkeypatch.setenv("TPU_PROCESS_ADDRESSES_PATH", str(tmp_path / "addresses"))
    monkeypatch.setenv("TPU_PROCESS_ADDRESSES", in_variable)
    assert tpu_host.has_other_hosts() == expected


def test_a_file_of_addresses_that_is_missing_or_empty(tmp_path, monkeypatch):
    monkeypatch.setenv("TPU_PROCESS_ADDRESSES_PATH", str(tmp_path / "addresses"))
    with pytest.raises(UserError, match=r"No such file.*unset TPU_PROCESS_ADDRESSES_PATH"):
        tpu_host.has_other_hosts()
    (tmp_path / "addresses").write_text("\n")
    with pytest.raises(UserError, match="It is empty"):
        tpu_host.has_other_hosts()
