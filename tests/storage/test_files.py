import pytest

from tpu_tune import UserError
from tpu_tune.storage.files import read_json, read_text, read_yaml

CONTENT = '{\r\n"system": "Café"}'  # It is both YAML and JSON.


def saved(folder, encoding):
    (folder / "file").write_bytes(CONTENT.encode(encoding))
    return folder / "file"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("read", [read_yaml, read_json])
def test_yaml_and_json_are_read_in_the_encodings_of_their_standards(tmp_path, read, encoding):
    assert read(saved(tmp_path, encoding)) == {"system": "Café"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_loses_only_its_byte_order_mark(tmp_path, encoding):
    assert read_text(saved(tmp_path, encoding)) == CONTENT


@pytest.mark.parametrize(
    ("read", "encoding", "cause"),
    [
        (read_text, "cp1252", ", line 2: this is not UTF-8"),
        (read_yaml, "cp1252", ", line 2: this is not UTF-8"),
        (read_json, "cp1252", ", line 2: this is not UTF-8"),
    ],
)
def test_another_encoding_is_refused_with_the_fix(tmp_path, read, encoding, cause):
    with pytest.raises(UserError, match=f"file{cause} text. Save the file as UTF-8"):
        read(saved(tmp_path, encoding))


def test_utf_16_without_a_mark_is_not_misread(tmp_path):
    (tmp_path / "file").write_bytes("steps: 3".encode("utf-16-le"))
    with pytest.raises(UserError, match="the file as UTF-8"):
        read_yaml(tmp_path / "file")
    assert read_text(tmp_path / "file") == "steps: 3"
