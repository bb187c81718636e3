"""Exporting a run. The weights stay on the host, so no accelerator is needed."""

from pathlib import Path
from typing import Any

from tpu_tune.display import warn
from tpu_tune.errors import UserError
from tpu_tune.files import user_path
from tpu_tune.parsing import PathLike, parse
from tpu_tune.settings import ExportSettings
from tpu_tune.train.run_folder import RunFolder
from tpu_tune.train.stored import open_run
from tpu_tune.weights import exporters


def export(run: PathLike, output: PathLike, **settings: Any) -> Path:
    """Writes the run's model to the new folder `output`. Takes `format`, `dtype` and `checkpoint`."""
    given = parse(ExportSettings, {"output": output, **settings})
    stored = open_run(RunFolder(user_path(run)), given.checkpoint)
    if given.format == "peft" and stored.tuned:
        raise UserError(
            f"The run {run} has fully tuned weights, which a PEFT adapter cannot hold. Use --format hf."
        )
    if stored.spec.experts and stored.spec.experts.bias_rate:
        warn(
            "this family's files cannot hold the routers' bias, "
            "so the export will route some tokens differently from the run."
        )
    source = stored.source
    destination = user_path(given.output).resolve()
    with exporters.whole_or_nothing(destination) as folder:
        if given.format == "hf":
            exporters.write_hf(
                folder,
                source.family,
                source.spec,
                source.config,
                stored.read_merged,
                given.dtype or source.dtype,
            )
        else:
            exporters.write_peft(folder, stored.source, stored.spec, stored.read, given.dtype or "float32")
        exporters.write_tokenizer(folder, stored.source, stored.tokenizer() if stored.chat else None)
    return destination
