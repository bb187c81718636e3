"""A run's copy of its source's small files: the config, the tokenizer and the chat template.

The run reads them from that copy, so an edit to the source changes nothing that it has trained.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from tpu_tune.checkpoints.sources.location import Location
from tpu_tune.data.chat import templates
from tpu_tune.errors import UserError
from tpu_tune.storage.folders import cached, key_of
from tpu_tune.storage.places import Place

Files = Mapping[str, bytes]
"""Each file's content, by its path in the model's folder."""
Digests = Mapping[str, str]


def digests(files: Files) -> dict[str, str]:
    return {name: _digest(content) for name, content in files.items()}


def keep(files: Files, copy: Place) -> None:
    """Makes `copy` hold these files alone. A file that is right already is not touched."""
    for name in copy.files().keys() - files.keys():
        (copy / name).remove()
    for name, content in files.items():
        if (copy / name).read() != content:
            (copy / name).write(content)


def open_kept(copy: Place, recorded: Digests, source: str) -> Location:
    """Opens the run's copy, after checking it against the `recorded` digests."""
    fix = f"Copy it again from the original run, or from {source} as it was at the run's start."
    if missing := recorded.keys() - copy.files().keys():
        raise UserError(f"The run needs {copy / min(missing)}, which is missing. {fix}")
    location = Location(copy.name)
    location.required(list(recorded))
    if edited := differing(location.folder, recorded):
        raise UserError(f"{copy / edited[0]} is not what the run was trained with. {fix}")
    return location


def differing(folder: Path, recorded: Digests) -> list[str]:
    """The files in `folder` that are not the recorded ones. A newly added chat template counts too."""
    names = [name for name in sorted({*recorded, templates.FILE}) if (folder / name).is_file()]
    return [name for name in names if _digest((folder / name).read_bytes()) != recorded.get(name)]


def in_cache(files: Files) -> Location:
    """A copy of `files` in the cache, which outlasts the run's folder."""
    folder = cached("source-files", key_of(digests(files)), lambda new: keep(files, Place(str(new))))
    return Location(str(folder))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
