"""`report`: one HTML page that shows a run, or compares several."""

import html
import os
from dataclasses import dataclass
from typing import Any

from tpu_tune.api.live import is_run
from tpu_tune.api.report_samples import samples_of
from tpu_tune.config.commands import ReportSettings
from tpu_tune.config.parsing import parse
from tpu_tune.console.display import warn
from tpu_tune.errors import UserError
from tpu_tune.reporting.page import page
from tpu_tune.reporting.run_summary import RunSummary
from tpu_tune.sharding import hosts
from tpu_tune.storage.places import Place


@dataclass(frozen=True, repr=False)
class Report:
    """`path` is the page's file: a `Path`, or text for gs://. A notebook shows the page itself."""

    path: Any
    _page: str

    def __repr__(self) -> str:
        return f"Report({str(self.path)!r})"

    def _repr_html_(self) -> str:
        size = "width:100%;height:720px;border:0"
        return f'<iframe sandbox title="Report" style="{size}" srcdoc="{html.escape(self._page)}"></iframe>'


def report(*runs: Any, **settings: Any) -> Report:
    """Writes one HTML page that shows these runs or folders, to `output` or to report.html in the first.

    Takes the settings of `tpu-tune report` as keywords.
    """
    given = parse(ReportSettings, settings)
    if not runs:
        raise UserError("Name the folder of a run, or of several to compare.")
    found = [RunSummary.read(_folder_of(run)) for run in runs]
    output = Place.of(given.output) if given.output else found[0].folder.place / "report.html"
    if given.samples != 0:
        for run in found:
            _add_samples(run, given)
    text = page(found)
    try:
        if hosts.is_first():
            output.write(text.encode(errors="backslashreplace"))
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}. Choose another --output.") from None
    return Report(output.path or output.name, text)


def _folder_of(run: Any) -> Any:
    if is_run(run):
        if run.unsaved_model():
            warn(f"the report shows the folder {run.path}, whose last weights are not the run's in memory.")
        return run.path
    if not isinstance(run, str | os.PathLike):
        raise UserError(
            f"A report shows what finetune has recorded, and a {type(run).__name__} has no such record. Give "
            "a run, or its folder."
        )
    return run


def _add_samples(run: RunSummary, given: ReportSettings) -> None:
    """Samples that cannot be made are an error only if `--samples` asked for them."""
    try:
        run.samples, run.samples_note = samples_of(run.folder, given)
    except UserError as error:
        if given.samples:
            raise
        run.samples_note = f"There are no samples. {error}"
        warn(f"the report has no samples of {run.folder}. {error}")
