import pytest

from tpu_tune import UserError
from tpu_tune.checkpoints.runs import source_files
from tpu_tune.storage.places import Place

FILES = {"config.json": b"{}", "assets/tokenizer/merges.txt": b"a b\n"}


def test_a_new_run_in_the_folder_keeps_nothing_of_an_abandoned_one(tmp_path):
    copy = Place.of(tmp_path)
    source_files.keep({"config.json": b"old", "chat_template.jinja": b"old"}, copy)
    source_files.keep(FILES, copy)
    assert {name: (copy / name).read() for name in copy.files()} == FILES


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda copy: (copy / "assets/tokenizer/merges.txt").write(b"a c\n"), r"merges\.txt is not what"),
        (lambda copy: (copy / "chat_template.jinja").write(b"new"), r"chat_template\.jinja is not what"),
        (lambda copy: copy.remove(), r"merges\.txt, which is missing.*from someone/model"),
    ],
)
def test_a_copy_that_is_not_the_recorded_one_is_refused(tmp_path, damage, message):
    copy, recorded = Place.of(tmp_path), source_files.digests(FILES)
    source_files.keep(FILES, copy)
    (copy / ".DS_Store").write(b"")
    assert source_files.open_kept(copy, recorded, "someone/model").folder == tmp_path
    damage(copy)
    with pytest.raises(UserError, match=message):
        source_files.open_kept(copy, recorded, "someone/model")
