"""Says why a resumed run's data gives other tokens than it did."""

from typing import Any

from tpu_tune.checkpoints.runs.run_folder import RunRecord
from tpu_tune.config.parsing import flag, flag_value
from tpu_tune.config.settings import ReadSettings, TrainSettings
from tpu_tune.data.batching.corpus import Corpus
from tpu_tune.data.chat.templates import Prompting


def causes(
    before: TrainSettings, record: RunRecord, now: TrainSettings, prompting: Prompting, corpus: Corpus
) -> list[str]:
    """One phrase for each cause. `before` and `record` are the stored run's, the rest this command's."""
    found = [
        difference(name, getattr(before, name), getattr(now, name))
        for name in ReadSettings.__dataclass_fields__
        if getattr(before, name) != getattr(now, name)
    ]
    if prompting.system != record.system:
        found.append(difference("system", record.system, prompting.system))
    if prompting.chat_template != record.chat_template:
        if now.chat_template == before.chat_template:
            found.append(f"the --chat-template {now.chat_template} has been edited")
        else:
            found.append(difference("chat_template", before.chat_template, now.chat_template))

    data = flag_value(now.data)
    if record.rows_sha256 and record.rows_sha256 != corpus.rows_digest():
        return [*found, f"{data} does not hold the rows that it was trained on"]
    if found:
        return found
    if record.rows_sha256:
        return [
            f"the rows of {data} are the same, but this version of tpu-tune or of the tokenizer turns them "
            "into other tokens"
        ]
    return [
        f"{data} does not give the tokens that it was trained on. Either the data has changed, or a fix in "
        "tpu-tune now tokenizes it differently (see its CHANGELOG.md)"
    ]


def difference(name: str, before: Any, now: Any) -> str:
    return f"{flag(name)} was {_shown(before)} and is now {_shown(now)}"


def _shown(value: Any) -> str:
    return "not set" if value is None else flag_value(value)
