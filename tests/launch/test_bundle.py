from tpu_tune.config.parsing import parse
from tpu_tune.config.settings import TrainSettings
from tpu_tune.launch.bundle import local_inputs


def test_a_worker_gets_neither_ignored_nor_held_out_files_to_train_on(tmp_path):
    for name in ("a.py", "b.py", "held.py", "keys.yaml"):
        (tmp_path / name).write_text(name)
    (tmp_path / ".gitignore").write_text("*.yaml")
    given = {"model": "a/b", "output": "run", "data": str(tmp_path), "eval_data": str(tmp_path / "held.py")}
    _, files = local_inputs(parse(TrainSettings, given))
    assert sorted(files) == ["inputs/data-0/a.py", "inputs/data-0/b.py", "inputs/eval_data-0/held.py"]
