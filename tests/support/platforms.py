"""Stand-ins for the modules that Kaggle and Colab put in a kernel. They raise what the real ones raise.

Read in `patches/kaggle_web_client.py` and `patches/kaggle_secrets.py` of Kaggle/docker-python, and in
`drive.py`, `_message.py` and `userdata.py` of googlecolab/colabtools.
"""

import sys
import types
from pathlib import Path


class BackendError(Exception):
    """Kaggle's service answered 200, but not with what was asked for."""


class CredentialError(Exception):
    """The kernel has no token for Kaggle's service."""


def kaggle(monkeypatch, secrets, trouble=None):
    """`trouble` is None, "no token" or "odd answer"."""

    class UserSecretsClient:
        def __init__(self):
            if trouble == "no token":
                raise CredentialError("A JWT Token is required to call Kaggle")

        def get_secret(self, label):
            if trouble == "odd answer":
                raise BackendError("Unexpected response from the service.")
            if label not in secrets:  # Its client turns every HTTP error into this built-in one.
                raise ConnectionError("Connection error trying to communicate with service.")
            return secrets[label]

    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    _add(monkeypatch, "kaggle_web_client", BackendError=BackendError, CredentialError=CredentialError)
    _add(monkeypatch, "kaggle_secrets", BackendError=BackendError, UserSecretsClient=UserSecretsClient)


class ColabError(Exception):
    pass


class MessageError(ColabError):
    """The browser refused a request."""


class NotebookAccessError(Exception):
    pass


class SecretNotFoundError(ColabError):
    pass


def colab(monkeypatch, trouble=None):
    """An account without secrets. `trouble` is None, "access denied" or "mount failed"."""

    def mount(mountpoint):
        if trouble == "access denied":
            raise MessageError("Error: credential propagation was unsuccessful")
        if trouble == "mount failed":
            raise ValueError("mount failed")
        Path(mountpoint, "MyDrive").mkdir(parents=True, exist_ok=True)

    def get(key):
        raise SecretNotFoundError(f"Secret {key} does not exist.")

    monkeypatch.setenv("COLAB_RELEASE_TAG", "test")
    missing = {"NotebookAccessError": NotebookAccessError, "SecretNotFoundError": SecretNotFoundError}
    _add(
        monkeypatch,
        "google.colab",
        drive=_add(monkeypatch, "google.colab.drive", mount=mount),
        errors=_add(monkeypatch, "google.colab.errors", Error=ColabError),
        userdata=_add(monkeypatch, "google.colab.userdata", get=get, **missing),
        output=None,
    )


def _add(monkeypatch, name, **members):
    module = types.ModuleType(name)
    vars(module).update(members)
    monkeypatch.setitem(sys.modules, name, module)
    return module
