"""Downloads from the Hugging Face Hub, and turns each failure into an error with its fix.

huggingface_hub resumes a transfer that is cut, and gives up after five tries in a row that bring nothing.
"""

import contextlib
import errno
import functools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors, utils

from tpu_tune.console.display import printable, warn
from tpu_tune.errors import UserError
from tpu_tune.storage import disk


class HubDownload:
    """One commit of a model. Opening it fetches config.json alone, or else an adapter's config."""

    def __init__(self, name: str, revision: str | None, substitutes: Sequence[str] = ()) -> None:
        """A repository without either config is opened if it has one of the files `substitutes`."""
        self.name = name.removeprefix("hf://")
        self.offline: UserError | None = None
        """Set once the Hub cannot be reached: the error to raise for a file that is not in the cache."""
        self.folder = self._fetch_config(revision, substitutes).parent
        self.revision = self.folder.name

    def fetch(self, names: Sequence[str]) -> None:
        """Puts those of `names` that the model has beside its config.json. Files are asked for only once."""
        if self.offline or self._has_all(names):
            return
        download: Any = functools.partial(
            huggingface_hub.snapshot_download, self.name, revision=self.revision, allow_patterns=list(names)
        )
        with _explained(self.name):
            try:
                files = download(dry_run=True, tqdm_class=_NoBar)
            except errors.DryRunError as error:  # Another library may have cached all that is needed.
                self.offline = _explanation(self.name, error)
                if not constants.HF_HUB_OFFLINE:
                    warn(f"the Hub does not list the files of {self.name}, so only the cached ones are used.")
                return
            missing_bytes = sum(file.file_size or 0 for file in files if file.will_download)
            disk.require_download_space(self.name, missing_bytes, _cache(), _cache_variable())
            download()
        # If its own listing is cut, snapshot_download returns as though it were done.
        if not all((self.folder / file.filename).is_file() for file in files):
            raise _interrupted(self.name, "no list of files")

    def _fetch_config(self, revision: str | None, substitutes: Sequence[str]) -> Path:
        download = functools.partial(huggingface_hub.hf_hub_download, self.name)
        with _explained(self.name):
            try:
                config = Path(download("config.json", revision=revision))
            except errors.EntryNotFoundError:
                return self._fetch_without_config(revision, substitutes)
            with contextlib.suppress(OSError, errors.EntryNotFoundError):  # Some tools upload both.
                download("adapter_config.json", revision=config.parent.name)
        return config

    def _fetch_without_config(self, revision: str | None, substitutes: Sequence[str]) -> Path:
        download = functools.partial(huggingface_hub.hf_hub_download, self.name, revision=revision)
        try:
            return Path(download("adapter_config.json"))
        except errors.EntryNotFoundError as error:
            is_unreachable = isinstance(error, errors.LocalEntryNotFoundError)
            for name in substitutes:
                with contextlib.suppress(errors.EntryNotFoundError):
                    return Path(download(name, local_files_only=is_unreachable))
            raise

    def _has_all(self, names: Sequence[str]) -> bool:
        try:
            tree = huggingface_hub.get_cached_repo_tree(self.name, revision=self.revision)
        except errors.CachedRepoTreeNotFoundError:
            return False
        return all((self.folder / file.path).is_file() for file in tree if file.path in names)


class _NoBar(utils.tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def _cache() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser()


def _cache_variable() -> str:
    return "HF_HUB_CACHE" if "HF_HUB_CACHE" in os.environ else "HF_HOME"


@contextlib.contextmanager
def _explained(model: str) -> Iterator[None]:
    try:
        yield
    # The HTTP client's errors are no OSErrors. Xet, which carries large files, raises RuntimeErrors.
    except (OSError, errors.HFValidationError, utils.httpx.HTTPError, RuntimeError) as error:
        raise _explanation(model, error) from None


def _explanation(model: str, error: BaseException) -> UserError:
    if isinstance(error, errors.LocalEntryNotFoundError | errors.DryRunError):
        if isinstance(error.__cause__, errors.HfHubHTTPError):
            return _refusal(model, error.__cause__)
        return UserError(
            f"'{model}' is not a folder here or in the download cache, and the Hugging Face Hub cannot be "
            "reached. Check the spelling and the network (on Kaggle, turn Internet on)."
        )
    if isinstance(error, errors.HFValidationError):
        return _unknown(model)
    if isinstance(error, errors.HfHubHTTPError):
        return _refusal(model, error)
    if re.search("No space left|[Qq]uota exceeded", str(error)):  # Xet gives no errno.
        return UserError(
            f"The disk of {_cache()} filled up while {model} was downloading. "
            f"{disk.space_fix(_cache_variable())}"
        )
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR):
        return UserError(
            f"Cannot write {model} to {_cache()}: {error.strerror}. Check its permissions, or move the cache "
            f"with {_cache_variable()}."
        )
    return _interrupted(model, f"{type(error).__name__}: {_quoted(str(error))}")


def _refusal(model: str, error: errors.HfHubHTTPError) -> UserError:
    status = error.response.status_code
    reason = f' The Hub says: "{_quoted(error.server_message)}"' if error.server_message else ""
    page = f"https://huggingface.co/{model}"
    if isinstance(error, errors.GatedRepoError):
        fix = "with the account of your token" if status == 403 else "then set HF_TOKEN"
        return UserError(f"{model} is gated. Accept its terms at {page}, {fix}.{reason}")
    if status == 403:
        return UserError(
            f"The Hugging Face Hub refused {model} (403). A fine-grained token must be allowed to read gated "
            f"repositories: check yours at https://huggingface.co/settings/tokens, and {page} for terms to "
            f"accept.{reason}"
        )
    if status == 404 or isinstance(error, errors.RepositoryNotFoundError):
        return _unknown(model)
    fix = "Check HF_TOKEN" if status == 401 else "Try again later"
    return UserError(f"The Hugging Face Hub answered {status} for {model}. {fix}.{reason}")


def _unknown(model: str) -> UserError:
    return UserError(
        f"'{model}' is neither a folder here nor a model that the Hugging Face Hub offers you. Check the "
        "spelling (an id looks like HuggingFaceTB/SmolLM2-135M). For a private model, set HF_TOKEN."
    )


def _interrupted(model: str, detail: str) -> UserError:
    return UserError(
        f"The download of {model} was cut off ({detail}). Check the network, and run the same command "
        "again: the files that are whole stay in the cache."
    )


def _quoted(text: str) -> str:
    """A server's or library's text as one short line, without the token or a URL's signature."""
    if token := huggingface_hub.get_token():
        text = text.replace(token, "[token]")
    text = re.sub(r"(https?://[^\s?]+)\?\S+", r"\1", text)
    return printable(" ".join(text.split())[:400])
