"""Downloads from the Hugging Face Hub, with the next step for each way that it fails."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from tpu_tune.errors import UserError


def fetch_config(model: str, revision: str | None) -> Path:
    """The cached config.json, or else an adapter's.

    Its folder is named after the commit that it belongs to.
    """
    with _explained(model):
        try:
            config = Path(huggingface_hub.hf_hub_download(model, "config.json", revision=revision))
        except errors.EntryNotFoundError:
            return Path(huggingface_hub.hf_hub_download(model, "adapter_config.json", revision=revision))
    with contextlib.suppress(OSError, errors.EntryNotFoundError):  # Some tools upload both.
        huggingface_hub.hf_hub_download(model, "adapter_config.json", revision=config.parent.name)
    return config


def fetch(model: str, revision: str, names: Sequence[str]) -> None:
    """Puts those of `names` that the model has beside its config.json. Files are asked for only once."""

    with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
        offered = {file.path for file in huggingface_hub.get_cached_repo_tree(model, revision=revision)}
        cached = functools.partial(huggingface_hub.try_to_load_from_cache, model, revision=revision)
        if all(map(cached, offered.intersection(names))):
            return
    with _explained(model):
        huggingface_hub.snapshot_download(model, revision=revision, allow_patterns=list(names))


@contextlib.contextmanager
def _explained(model: str) -> Iterator[None]:
    unknown = (
        f"'{model}' is neither a folder here nor a model that the Hugging Face Hub offers you. Check the "
        "spelling (an id looks like HuggingFaceTB/SmolLM2-135M). For a private model, set HF_TOKEN."
    )
    try:
        yield
    except errors.GatedRepoError:
        raise UserError(
            f"{model} is gated. Accept its terms at https://huggingface.co/{model}, then set HF_TOKEN."
        ) from None
    except errors.LocalEntryNotFoundError as error:
        if getattr(getattr(error.__cause__, "response", None), "status_code", None) in (401, 403, 404):
            raise UserError(unknown) from None
        raise UserError(
            f"'{model}' is not a folder here or in the download cache, and the Hugging Face Hub cannot be "
            "reached. Check the spelling and the network (on Kaggle, turn Internet on)."
        ) from None
    except (errors.HFValidationError, errors.RepositoryNotFoundError, errors.EntryNotFoundError):
        raise UserError(unknown) from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        raise UserError(
            f"The Hugging Face Hub answered {status} for {model}. Check HF_TOKEN, and try again."
        ) from None
    except OSError as error:
        raise UserError(
            f"Could not download {model}: {error.strerror or type(error).__name__}. Check the network and "
            "the free space; HF_HOME moves the cache."
        ) from None
