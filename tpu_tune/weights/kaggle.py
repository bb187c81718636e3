"""Downloads from Kaggle through kagglehub, with the next step for each way that it fails."""

import contextlib
import errno
import importlib.util
import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import requests

from tpu_tune.display import warn
from tpu_tune.errors import UserError, suggest

PREFIX = "kaggle://"

# In a process of its own, so that TensorFlow stays out of this one and JAX off the accelerator.
_LIST_PRESETS = """
import json, sys
sys.modules["tensorflow"] = sys.modules["tensorflow_text"] = None
import keras_hub
print("\\n" + json.dumps({n: p["kaggle_handle"] for n, p in keras_hub.models.CausalLM.presets.items()}))
"""
_LOG_IN = (
    "Set KAGGLE_API_TOKEN, or KAGGLE_USERNAME and KAGGLE_KEY, from https://www.kaggle.com/settings; in a "
    "notebook, kagglehub.login() works too."
)


def preset_handle(name: str) -> str:
    """The Kaggle handle that the installed KerasHub has for a preset's name."""
    start = f"'{name}' is not a folder here, nor a Hugging Face id such as HuggingFaceTB/SmolLM2-135M"
    if importlib.util.find_spec("keras_hub") is None:
        raise UserError(
            f"{start}. If it is a KerasHub preset, run: pip install --no-deps keras-hub (which leaves out "
            "TensorFlow), or give its kaggle:// handle."
        )
    environment = os.environ | {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        [sys.executable, "-P", "-c", _LIST_PRESETS], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise UserError(
            f"{start}, and keras-hub cannot list its presets ({done.stderr.strip().splitlines()[-1:]}). "
            "Install the versions that go together with: pip install 'tpu-tune[keras-hub]', or give a "
            "kaggle:// handle."
        )
    handles = json.loads(done.stdout.splitlines()[-1])
    if name not in handles:
        near = suggest(name, handles)
        raise UserError(
            f"{start}, nor a KerasHub preset. {near if near.endswith('?') else 'Check the spelling.'}"
        )
    return handles[name]


class Download:
    """One version of a Kaggle model. Opening it fetches config.json alone."""

    def __init__(self, name: str) -> None:
        self._handle = name.removeprefix(PREFIX)
        if not re.fullmatch(r"[\w-][\w.-]*(/[\w-][\w.-]*){3}(/\d+)?", self._handle):
            raise UserError(
                f"{name} is no Kaggle handle. One looks like kaggle://keras/gemma/keras/gemma_2b_en/3."
            )
        self.offline: UserError | None = None
        try:
            config = self._get("config.json")
        except _Unreachable as error:
            config, self.offline = (
                self._get(None) / "config.json",
                error,
            )  # A whole model in the cache needs no network.
        except FileNotFoundError:
            raise UserError(
                f"Kaggle has no model {name} with a config.json. Check the spelling and the version."
            ) from None
        self.folder = config.parent
        if self._handle.count("/") == 3 and self.folder.name.isdecimal():
            self._handle += f"/{self.folder.name}"
        self.name = PREFIX + self._handle

    def fetch(self, names: Sequence[str]) -> None:
        """Puts those of `names` that the model has beside its config.json."""
        for name in names:
            try:
                if not self.offline:
                    self._get(name)
            except FileNotFoundError:
                pass
            except _Unreachable as error:
                self.offline = error
                warn(f"Kaggle cannot be reached, so only the files of {self.name} in the cache are used.")

    def _get(self, path: str | None) -> Path:
        with contextlib.redirect_stdout(sys.stderr):  # Its progress would mix with our results.
            import kagglehub

            try:
                return Path(kagglehub.model_download(self._handle, path))
            except Exception as error:  # Each of its three resolvers has errors of its own.
                raise self._explained(error) from None

    def _explained(self, error: Exception) -> Exception:
        from kagglehub.config import get_kaggle_credentials

        status = getattr(getattr(error, "response", None), "status_code", None)
        name, page = (
            PREFIX + self._handle,
            "https://www.kaggle.com/models/" + "/".join(self._handle.split("/")[:2]),
        )
        if status == 404 or "is not present in the model files" in str(error):
            return FileNotFoundError()
        if status in (401, 403) and not get_kaggle_credentials():
            return UserError(
                f"{name} needs your Kaggle credentials. {_LOG_IN} Then accept its terms at {page}."
            )
        if status == 401:
            return UserError(f"Kaggle refused your credentials. {_LOG_IN}")
        if status == 403 or "consent" in str(error).lower():
            return UserError(
                f"{name} is gated or private. Accept its terms at {page}, with the account of your "
                "credentials."
            )
        if status:
            return UserError(f"Kaggle answered {status} for {name}. Try again later.")
        if isinstance(error, requests.RequestException):
            return _Unreachable(
                f"{name} is not whole in the download cache, and Kaggle cannot be reached. Check the "
                "network (on Kaggle, turn Internet on or attach the model), and run the command again to "
                "go on."
            )
        if isinstance(error, OSError):
            fix = (
                "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Check its permissions"
            )
            return UserError(
                f"Cannot write {name} to the download cache: {error.strerror}. {fix}, or move it with "
                "KAGGLEHUB_CACHE."
            )
        return UserError(
            f"kagglehub could not fetch {name}: {error}. In a Kaggle notebook, attach it with Add Input; "
            f"elsewhere, check the handle and your credentials. {_LOG_IN}"
        )


class _Unreachable(UserError):
    pass
